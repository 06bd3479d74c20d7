"""Differential privacy on real sites: each site's account, and the coordinator's part."""
