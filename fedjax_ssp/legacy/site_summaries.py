"""Reads the sites' summaries from a `sites.json` of any format."""

from typing import Any

_LIFE_TABLE = 21  # its index among the fields of a `Summary`


def site_summaries(saved: dict[str, Any]) -> dict[str, list[Any]]:
    """Return the fields of each site's summary, in today's format.

    Up to format 3, a life table was so coarse that its curve could be far off. No curve is drawn from it again.
    """
    if saved["format_version"] > 3:
        return saved["summaries"]
    return {site: fields[:_LIFE_TABLE] for site, fields in saved["summaries"].items()}
