"""Secure aggregation on real sites: their terms and masks, the helper, and the coordinator's sum."""
