"""Examples: where they come from, and which device has which."""
