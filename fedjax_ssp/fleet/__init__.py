"""Fleets as users bring them: synthetic, from tables, from FedScale, or measured in a real run."""
