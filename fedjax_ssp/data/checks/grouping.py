"""Former names."""

from fedjax_ssp.data.checks.findings import UnsettledGuess

__all__ = ["UnsettledGuess"]
