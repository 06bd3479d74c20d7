"""A site under differential privacy: its file, its account, and what it spends."""
