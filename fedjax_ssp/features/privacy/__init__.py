"""`[privacy]`: differential privacy and secure aggregation, which must know of each other."""
