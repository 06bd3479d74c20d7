"""`describe`: Table 1 and the survival curves, from each site's description of its table."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

import tomli_w

from fedjax_ssp.analysis import folders, table_one
from fedjax_ssp.analysis.ask import Analysis, Ask
from fedjax_ssp.analysis.description import DESCRIPTION, Descriptions, differences_between, with_agreed_numbers
from fedjax_ssp.config import Config
from fedjax_ssp.data.checks.differences import Difference
from fedjax_ssp.data.survival import kaplan_meier
from fedjax_ssp.data.tables.schema.agreement import require_event_codes
from fedjax_ssp.disclosure import studies
from fedjax_ssp.errors import InputError
from fedjax_ssp.report.writing import write_page
from fedjax_ssp.storage.folder import FORMAT_VERSION, locked, write_csv, write_json

_log = logging.getLogger(__name__)


class Described(NamedTuple):
    """The result of `describe`."""

    sites: Descriptions
    findings: list[Difference]  # where the sites differ
    rows: table_one.TableOne


def _run(ask: Ask[None], config: Config) -> Described:
    """Ask each site for its description, and make Table 1 of them."""
    sites = with_agreed_numbers(ask.each(DESCRIPTION))
    about_sites = ask.about_sites()
    min_cell_size = config.privacy.smallest_cell
    if not any(sites.values()):
        raise InputError(f"privacy.smallest_cell: no site has {min_cell_size} people, so nothing can be disclosed")
    if table_one.ALL in sites and len(sites) > 1:
        raise InputError(f"a site is called {table_one.ALL}, as the whole is in {folders.TABLE_ONE}. Rename it.")
    require_event_codes([description.event_codes for description in sites.values() if description], config.data)

    entries = table_one.entries(sites, min_cell_size)
    described = Described(sites, differences_between(sites), table_one.csv_rows(entries))
    curves = _survival_curves(sites)
    if ask.out:
        from fedjax_ssp.analysis.description_page import description_page  # Matplotlib is slow to import

        with locked(ask.out):
            write_json(ask.out / folders.DESCRIPTION, _summary(sites, described.findings) | about_sites)
            write_csv(ask.out / folders.TABLE_ONE, described.rows)
            _write_curves(ask.out / folders.CURVES, curves)
            keys = tomli_w.dumps(config.model_dump(exclude_unset=True, exclude_none=True))
            write_page(ask.out, description_page(sites, described.findings, entries, curves, min_cell_size, keys))
    return described


def _survival_curves(sites: Descriptions) -> dict[str, Any]:
    """Return the Kaplan-Meier curve of each site that is large enough to have one, and that of all the sites."""
    tables = {site: answer.life_table for site, answer in sites.items() if answer and answer.life_table}
    if not tables:
        return {}
    curves = {site: kaplan_meier([table]) for site, table in tables.items()}
    curves[table_one.ALL] = kaplan_meier(list(tables.values()))
    curves = {site: curve for site, curve in curves.items() if len(curve["time"]) > 1}
    if table_one.ALL not in curves:
        _log.warning("There is no survival curve, since the sites have too few people or events.")
    return curves


def _write_curves(path: Path, curves: dict[str, Any]) -> None:
    path.unlink(missing_ok=True)
    points = [
        {"site": site, **dict(zip(curve, point, strict=True))}
        for site, curve in curves.items()
        for point in zip(*curve.values(), strict=True)
    ]
    if points:
        write_csv(path, points)


def _summary(sites: Descriptions, findings: list[Difference]) -> dict[str, Any]:
    """Return the content of `description.json`."""
    described = [description for description in sites.values() if description]
    return {
        "format_version": FORMAT_VERSION,
        "sites": list(sites),
        "rows_read": sum(description.table.rows for description in described),
        "rows_left_out": {},  # but for those of a site that is too small to say how many it has
        "counts_rounded": any(description.is_rounded for description in described),
        "sites_too_small": [site for site, description in sites.items() if not description],
        "differences": [finding._asdict() for finding in findings],
    }


DESCRIBE = Analysis(studies.DESCRIBE.name, (DESCRIPTION,), _run)
