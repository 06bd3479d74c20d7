"""A run in progress, and the host loop that drives it."""
