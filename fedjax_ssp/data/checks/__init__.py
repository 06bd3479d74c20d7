"""Checks on a table: entry errors, copies, identifiers, and differences between sites."""
