"""What can be chained to any method, one file each. `setup/transforms.py` turns the keys into a chain."""
