"""Runs `describe` on data that this machine holds. It has no model, so it imports no JAX."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_ssp.analysis import folders, settings
from fedjax_ssp.analysis.describe import DESCRIBE, Described, LocalRows
from fedjax_ssp.analysis.local_ask import MAX_SITES, LocalAsk, all_rows_of, by_site, site_names
from fedjax_ssp.analysis.table_one import ALL
from fedjax_ssp.config import Config, with_keys
from fedjax_ssp.data.dataset import Dataset, Reading, natural_order
from fedjax_ssp.data.flow import Flow, by_criterion
from fedjax_ssp.data.sources.frames import Frames
from fedjax_ssp.data.sources.load import device_tables, read_data
from fedjax_ssp.data.tables.expression_checks import require_values_somewhere
from fedjax_ssp.data.tables.schema.question import OwnRows
from fedjax_ssp.disclosure import rehearsal
from fedjax_ssp.disclosure.cells import People, rounding_step
from fedjax_ssp.disclosure.exclusions import excludes_few, released_ineligible
from fedjax_ssp.disclosure.tables import SiteTable
from fedjax_ssp.errors import InputError

_SMALL_SITES = "small sites together"


def describe(config: Config, given: Dataset | Frames | None, out: Path | None) -> Described:
    """Make Table 1. Each file of a folder is read by itself, so that a file that differs is described, not refused."""
    config = settings.for_description(config)
    folders.require_free(out, folders.DESCRIPTION)

    def read(keys: dict[str, Any], is_one_site: bool = False) -> OwnRows:
        data = read_data(given, with_keys(config, keys), Reading(describes=True, is_one_site=is_one_site))
        if not data.is_table or isinstance(given, Dataset):
            raise InputError("describe: is for tables, and for what from_frame returns")
        settings.refuse_unread(config, data)
        return all_rows_of(data)

    min_cell_size = config.privacy.smallest_cell
    if given is None and not config.data.device_column and (files := device_tables(config)):
        sites = {name: read({"data.source": str(path), "runtime.sites": []}, True) for name, path in files.items()}
        require_values_somewhere([rows.data for rows in sites.values()])
        emptied = {}
    else:
        table = read({})
        sites = _sites_to_describe(table, min_cell_size)
        emptied = _emptied_sites(table.data, sites, config)
    tables = {name: SiteTable(rows.data, rows.rows, config, min_cell_size) for name, rows in sites.items()}
    at_real_sites = rehearsal.refusals_to_start({} if ALL in sites else sites, config, None)
    at_real_sites += rehearsal.findings_on_log_rank({} if ALL in sites else tables, config)
    local = LocalRows(tables if min_cell_size == 1 else {}, emptied)
    return DESCRIBE.run(LocalAsk(local, out, tables, at_real_sites), config)


def _sites_to_describe(table: OwnRows, min_cell_size: int) -> dict[str, OwnRows]:
    """Return the rows of each site of one table. Sites with too few people are described together."""
    names = site_names(table)
    if len(names) > MAX_SITES:
        raise InputError(f"describe: takes up to {MAX_SITES:,} sites, but {table.data.origin} names {len(names):,}")
    if not names:
        return {ALL: table}
    sites = {
        name: rows._replace(data=_excluding_at(table.data, [name])) for name, rows in by_site(table, names).items()
    }
    small = [name for name, rows in sites.items() if People(rows.ids, 1).total(len(rows.rows)) < min_cell_size]
    if len(small) > 1:
        rows = np.concatenate([sites.pop(name).rows for name in small])
        sites[_SMALL_SITES] = table._replace(data=_excluding_at(table.data, small), rows=rows)
    return sites


def _excluding_at(data: Dataset, sites: list[str]) -> Dataset:
    """Return the data with the counts of only these sites' excluded rows."""
    return replace(data, excluded={site: data.excluded[site] for site in sites if site in data.excluded})


def _emptied_sites(data: Dataset, described: dict[str, OwnRows], config: Config) -> dict[str, Flow]:
    """Return the flow of each site that has only excluded rows."""
    counted = {site for rows in described.values() for site in rows.data.excluded}
    min_cell_size = config.privacy.smallest_cell
    flows = {}
    for site in natural_order(data.excluded.keys() - counted):
        own = _excluding_at(data, [site])
        rounding = rounding_step(excludes_few(own, min_cell_size), min_cell_size)
        flows[site] = Flow(by_criterion(config.data.where, released_ineligible(own, rounding)), 0, rounding > 1)
    return flows
