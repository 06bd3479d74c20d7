"""Temporary."""

from fedjax_ssp.legacy.encodings import encoding_as_in_format_3

__all__ = ["encoding_as_in_format_3"]
