"""Runs `describe` on data that this machine holds. It has no model, so it imports no JAX."""

from collections.abc import Container, Sequence
from contextlib import suppress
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


def describe(
    config: Config, given: Dataset | Frames | None, out: Path | None, must_round: Container[str] = ()
) -> Described:
    """Make Table 1. `must_round` has the sites whose counts a protocol rounds."""
    config = settings.for_description(config)
    folders.require_free(out, folders.DESCRIPTION)
    sites, emptied = _read_sites(config, given)
    tables = _tables(sites, config)
    for name, table in tables.items():
        table.must_round = name in must_round
    at_real_sites = rehearsal.refusals_to_start({} if ALL in sites else sites, config, None)
    at_real_sites += rehearsal.findings_on_log_rank({} if ALL in sites else tables, config)
    local = LocalRows(tables if config.privacy.smallest_cell == 1 else {}, emptied)
    return DESCRIBE.run(LocalAsk(local, out, tables, at_real_sites), config)


def sites_that_round(configs: Sequence[Config]) -> set[str]:
    """Return the sites that would round all their counts in a protocol with these descriptions."""
    if len(configs) < 2:
        return set()
    descriptions = []
    for config in map(settings.for_description, configs):
        with suppress(InputError):  # it is reported when that analysis has its turn
            descriptions.append(_tables(_read_sites(config, None)[0], config))
    return rehearsal.sites_that_round(descriptions, max(config.privacy.smallest_cell for config in configs))


def _tables(sites: dict[str, OwnRows], config: Config) -> dict[str, SiteTable]:
    return {name: SiteTable(rows.data, rows.rows, config, config.privacy.smallest_cell) for name, rows in sites.items()}


def _read_sites(config: Config, given: Dataset | Frames | None) -> tuple[dict[str, OwnRows], dict[str, Flow]]:
    """Return each site's rows, and the flows of sites with none. Each file is read by itself, so that it may differ."""

    def read(keys: dict[str, Any], is_one_site: bool = False) -> OwnRows:
        data = read_data(given, with_keys(config, keys), Reading(describes=True, is_one_site=is_one_site))
        if not data.is_table or isinstance(given, Dataset):
            raise InputError("describe: is for tables, and for what from_frame returns")
        settings.refuse_unread(config, data)
        return all_rows_of(data)

    if given is None and not config.data.device_column and (files := device_tables(config)):
        sites = {name: read({"data.source": str(path), "runtime.sites": []}, True) for name, path in files.items()}
        require_values_somewhere([rows.data for rows in sites.values()])
        return sites, {}
    table = read({})
    sites = _sites_to_describe(table, config.privacy.smallest_cell)
    return sites, _emptied_sites(table.data, sites, config)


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
