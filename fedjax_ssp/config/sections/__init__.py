"""Every key, with its type, limits, default, properties and help."""
