"""Differential privacy and secure aggregation on the host: what follows from the keys of `[privacy]`.

The mathematics is in `transforms/privacy/` and `transforms/secure_aggregation.py`. What real sites add, such as masks
and a privacy account on disk, is in `sites/`.
"""
