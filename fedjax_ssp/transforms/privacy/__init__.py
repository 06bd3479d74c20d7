"""DP-SGD, noisy sums of devices, and the accountant. docs/how-to/privacy.md states the guarantees."""
