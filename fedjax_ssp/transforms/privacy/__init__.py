"""Differential privacy: DP-SGD, noisy sums of devices, and the accountant. docs/privacy.md states the guarantees."""
