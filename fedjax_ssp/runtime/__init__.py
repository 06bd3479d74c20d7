"""The same gate and methods on real processes and the real clock, with Ray."""
