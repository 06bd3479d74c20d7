"""What can be added to any method, one file each. A message's *update* is its first part with the model's shapes."""
