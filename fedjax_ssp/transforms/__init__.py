"""What can be chained to any method, one file each. `features/` makes them from their keys."""
