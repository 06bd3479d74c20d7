"""Flax modules, and one way to call any of them."""
