"""Temporary."""

from fedjax_ssp.legacy.site_summaries import site_summaries

__all__ = ["site_summaries"]
