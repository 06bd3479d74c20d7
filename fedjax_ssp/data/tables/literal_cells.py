"""Former names."""

from fedjax_ssp.legacy.cells import raw_rows

__all__ = ["raw_rows"]
