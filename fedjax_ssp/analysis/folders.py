"""The folders that `describe` and `evaluate` write."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from fedjax_ssp.analysis import table_one
from fedjax_ssp.analysis.description import Described
from fedjax_ssp.analysis.validation import Validation
from fedjax_ssp.config import Config
from fedjax_ssp.data.survival import kaplan_meier
from fedjax_ssp.data.tables.summaries import require_event_codes
from fedjax_ssp.disclosure.tables import Description
from fedjax_ssp.errors import InputError
from fedjax_ssp.report.formatting import score_notes
from fedjax_ssp.report.writing import write_page
from fedjax_ssp.storage.folder import FORMAT_VERSION, RunFolder, locked, refuse_links, write_csv, write_json

DESCRIPTION, VALIDATION = "description.json", "validation.json"
_TABLE, _CURVES = "table1.csv", "kaplan_meier.csv"
_log = logging.getLogger(__name__)


def require_free(out: Path | None, own: str) -> None:
    """An earlier result of the same kind is replaced, and nothing else is."""
    if out and not (out / own).is_file():
        RunFolder(out).refuse_other_files()
        for name in (name for name in (_TABLE, _CURVES, "run.json") if (out / name).exists()):
            raise InputError(f"{out}: holds {name} already; choose another --out")
    refuse_links([out / "figures"] if out else [])


def finish_description(
    described: Described, config: Config, out: Path | None, more: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """Return the rows of `table1.csv`. `more` goes into `description.json`."""
    from fedjax_ssp.analysis.description_page import description_page  # Matplotlib is slow to import

    sites = described.sites
    if not any(sites.values()):
        raise InputError(
            f"privacy.smallest_cell: no site has {config.privacy.smallest_cell} people, so nothing can be disclosed"
        )
    if table_one.ALL in sites and len(sites) > 1:
        raise InputError(f"a site is called {table_one.ALL}, as the whole is in {_TABLE}. Rename it.")
    require_event_codes([description.event_codes for description in sites.values() if description], config.data)
    rows = table_one.csv_rows(entries := table_one.entries(sites, config.privacy.smallest_cell))
    tables = {site: one.life_table for site, one in sites.items() if one and one.life_table}
    curves = {site: kaplan_meier([table]) for site, table in tables.items()}
    curves |= {table_one.ALL: kaplan_meier([*tables.values()])} if tables else {}
    curves = {site: curve for site, curve in curves.items() if len(curve["time"]) > 1}
    if tables and table_one.ALL not in curves:
        _log.warning("There is no survival curve, since the sites have too few people or events.")
    if out:
        with locked(out):
            found = [one._asdict() for one in described.findings]
            write_json(
                out / DESCRIPTION,
                {"format_version": FORMAT_VERSION, "sites": list(sites), **_rows(sites), "differences": found, **more},
            )
            write_csv(out / _TABLE, rows)
            (out / _CURVES).unlink(missing_ok=True)
            if points := [
                {"site": site, **dict(zip(curve, point, strict=True))}
                for site, curve in curves.items()
                for point in zip(*curve.values(), strict=True)
            ]:
                write_csv(out / _CURVES, points)
            keys = tomli_w.dumps(config.model_dump(exclude_unset=True, exclude_none=True))
            write_page(out, description_page(described, entries, curves, config.privacy.smallest_cell, keys))
    return rows


def _rows(sites: Mapping[str, Description | None]) -> dict[str, Any]:
    """A description leaves no row out, but for those of a site that is too small to say how many it has."""
    described = [description for description in sites.values() if description]
    return {
        "rows_read": sum(description.table.rows for description in described),
        "rows_left_out": {},
        "counts_rounded": any(description.is_rounded for description in described),
        "sites_too_small": [site for site, description in sites.items() if not description],
    }


def finish_validation(validation: Validation, out: Path | None, trained_at: list[str] | None = None) -> dict[str, Any]:
    """Return what `evaluate` prints."""
    from fedjax_ssp.report.statistics_pages import validation_page

    scores = validation.scores | ({"sites": validation.sites} if validation.sites else {})
    scores |= {"sites_that_trained": trained_at} if trained_at else {}
    for note in score_notes(scores):
        _log.warning("%s", note)
    if out:
        with locked(out):
            write_json(out / VALIDATION, {"format_version": FORMAT_VERSION, **scores})
            write_page(out, validation_page(scores, validation.curves))
    return scores
