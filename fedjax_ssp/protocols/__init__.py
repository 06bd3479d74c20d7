"""A protocol: a list of analyses that runs under one approval, and ends in one report."""
