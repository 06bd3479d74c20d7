"""Applies `runtime.sites` to local data, so that a rehearsal uses the sites that the served study would ask.

Files and table rows are selected before their cells are read. A site that is left out then adds no category, label or
error to the run.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from fedjax_ssp.config import Config
from fedjax_ssp.data.dataset import Dataset, Examples
from fedjax_ssp.errors import InputError, suggest
from fedjax_ssp.inputs.text import column_name

if TYPE_CHECKING:  # pandas is slow to import
    from fedjax_ssp.data.tables.formats import Table

Name = TypeVar("Name", bound=str | None)
T = TypeVar("T")


def select_named(by_site: Mapping[Name, T], config: Config, origin: str) -> dict[Name, T]:
    """Return the entries of the selected sites."""
    sites = config.runtime.sites
    _require_sites([str(name) for name in by_site], sites, origin)
    return {name: entry for name, entry in by_site.items() if not sites or name in sites}


def select_files(files: Mapping[Name, T], config: Config) -> dict[Name, T]:
    """Return the selected sites' tables, if each file of `data.source` is one site. Otherwise return all."""
    if None in files or config.data.device_column:
        return dict(files)
    return select_named(files, config, config.data.source)


def select_rows(tables: "dict[str | None, Table]", config: Config, origin: str) -> "dict[str | None, Table]":
    """Return the tables with only the selected sites' rows, if a column names each row's site."""
    sites, column = config.runtime.sites, column_name(config.data.device_column or "device")
    files_are_sites = None not in tables and not config.data.device_column
    if not sites or files_are_sites or any(column not in table.cells for table in tables.values()):
        return tables
    owners = {name: table.text(column) for name, table in tables.items()}
    _require_sites(np.unique(np.concatenate(list(owners.values()))).tolist(), sites, origin)
    selected = {name: table.take(np.isin(owners[name], sites)) for name, table in tables.items()}
    return {name: table for name, table in selected.items() if len(table.cells)}


def select_examples(data: Dataset, config: Config) -> Dataset:
    """Return the data without the other sites' examples. Test examples that name no site all stay."""
    sites = config.runtime.sites
    if not sites:
        return data
    if (names := data.device_names()) is None:
        raise InputError(
            f"runtime.sites: {data.origin} names no sites. Give a folder with a file for each site, or name the "
            "sites' column in data.device_column."
        )
    _require_sites(names, sites, data.origin)
    test = data.test and _of_sites(data.test, sites)
    if test and not len(test.y):
        raise InputError(f"runtime.sites: none of these sites has a test example in {config.data.test or data.origin}")
    return replace(data, train=_of_sites(data.train, sites), test=test)


def _of_sites(examples: Examples, sites: list[str]) -> Examples:
    if examples.device is None:
        return examples
    is_selected = np.isin(examples.device, sites)
    return examples if is_selected.all() else examples.take(is_selected)


def _require_sites(names: Collection[str], sites: list[str], origin: str) -> None:
    known = set(names)
    for site in sites:
        if site not in known:
            raise InputError(f"runtime.sites: {origin} has no site {site!r}.{suggest(site, list(names)[:1000])}")
