"""Opens what earlier releases wrote, and imitates how they read their data."""
