"""Runs `describe` on data that this machine holds. It has no model, so it imports no JAX."""

from pathlib import Path
from typing import Any

import numpy as np

from fedjax_ssp.analysis import folders, settings
from fedjax_ssp.analysis.describe import DESCRIBE, Described
from fedjax_ssp.analysis.local_ask import MAX_SITES, LocalAsk, all_rows_of, by_site, site_names
from fedjax_ssp.analysis.table_one import ALL
from fedjax_ssp.config import Config, with_keys
from fedjax_ssp.data.dataset import Dataset, Reading
from fedjax_ssp.data.sources.frames import Frames
from fedjax_ssp.data.sources.load import device_tables, read_data
from fedjax_ssp.data.tables.schema.question import OwnRows
from fedjax_ssp.disclosure import rehearsal
from fedjax_ssp.disclosure.cells import People
from fedjax_ssp.disclosure.tables import SiteTable
from fedjax_ssp.errors import InputError

_SMALL_SITES = "small sites together"


def describe(config: Config, given: Dataset | Frames | None, out: Path | None) -> Described:
    """Make Table 1. Each file of a folder is read by itself, so that a file that differs is described, not refused."""
    config = settings.for_description(config)
    folders.require_free(out, folders.DESCRIPTION)

    def read(keys: dict[str, Any]) -> OwnRows:
        data = read_data(given, with_keys(config, keys), Reading(describes=True))
        if not data.is_table or isinstance(given, Dataset):
            raise InputError("describe: is for tables, and for what from_frame returns")
        settings.refuse_unread(config, data)
        return all_rows_of(data)

    min_cell_size = config.privacy.smallest_cell
    if given is None and not config.data.device_column and (files := device_tables(config)):
        sites = {name: read({"data.source": str(path), "runtime.sites": []}) for name, path in files.items()}
    else:
        sites = _sites_to_describe(read({}), min_cell_size)
    tables = {name: SiteTable(rows.data, rows.rows, config, min_cell_size) for name, rows in sites.items()}
    at_real_sites = rehearsal.refusals_to_start({} if ALL in sites else sites, config, None)
    return DESCRIBE.run(LocalAsk(None, out, tables, at_real_sites), config)


def _sites_to_describe(table: OwnRows, min_cell_size: int) -> dict[str, OwnRows]:
    """Return the rows of each site of one table. Sites with too few people are described together."""
    names = site_names(table)
    if len(names) > MAX_SITES:
        raise InputError(f"describe: takes up to {MAX_SITES:,} sites, but {table.data.origin} names {len(names):,}")
    sites = by_site(table, names) or {ALL: table}
    small = [name for name, rows in sites.items() if People(rows.ids, 1).total(len(rows.rows)) < min_cell_size]
    if len(small) > 1:
        sites[_SMALL_SITES] = table._replace(rows=np.concatenate([sites.pop(name).rows for name in small]))
    return sites
