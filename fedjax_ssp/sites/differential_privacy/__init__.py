"""Differential privacy on real sites: their terms, files and accounts, and what the coordinator knows of those."""
