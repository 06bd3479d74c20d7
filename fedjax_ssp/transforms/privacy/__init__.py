"""Differential privacy: DP-SGD, device-level privacy (DP-FedAvg), and the accounting of epsilon."""
