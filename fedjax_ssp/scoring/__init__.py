"""Scores a model on test and validation examples, keeps the best model, and detects divergence."""
