"""Secure aggregation on real sites: their masks, the helper, and the coordinator's sum."""
