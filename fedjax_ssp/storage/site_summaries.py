"""The sites' summaries in `sites.json`, of any format."""

from typing import Any

_LIFE_TABLE = 21  # its place among the fields of a `Summary`


def site_summaries(saved: dict[str, Any]) -> dict[str, list[Any]]:
    """Return each site's summary as today's fields.

    Up to format 3, a life table was so coarse that its curve could be far off. No curve is drawn from it again.
    """
    if saved["format_version"] > 3:
        return saved["summaries"]
    return {site: fields[:_LIFE_TABLE] for site, fields in saved["summaries"].items()}
