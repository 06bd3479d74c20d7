"""Gives tables that lack the column `site` the name of each row's site, where the config reads that column."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from fedjax_ssp.config.formula import SITE
from fedjax_ssp.data.sources.parts import name_of
from fedjax_ssp.data.tables.formats import Table
from fedjax_ssp.data.tables.formats.text_arrays import TEXT
from fedjax_ssp.data.tables.plan import ReadingPlan, TableSet
from fedjax_ssp.data.tables.spelling import MISSING_IN_TEXT
from fedjax_ssp.errors import Declined


def with_site_column(plan: ReadingPlan, tables: TableSet) -> TableSet:
    if not plan.adds_site:
        return tables
    return tables.replaced([_with_site(plan, *named) for named in (*tables.train.items(), *tables.test.items())])


def _with_site(plan: ReadingPlan, device: str | None, table: Table) -> Table:
    if SITE in table.cells:
        return table
    if plan.consent:
        device = plan.consent.site
    elif plan.how.is_one_site:
        device = name_of(Path(table.path))
    elif plan.keys.device_column:
        device = None
    if device:
        if device.lower() in MISSING_IN_TEXT:
            raise Declined(f"the site's name {device!r} would be read as a missing value in the column {SITE}")
        cells = pd.array([device], TEXT).take(np.zeros(len(table.cells), int))
    elif plan.device in table.cells and not plan.consent:
        cells = table.cells[plan.device].array
    else:
        raise Declined(
            f"the config reads the column {SITE}, which the table lacks, and nothing names its rows' sites. Give a "
            "folder with a table for each site, or name the sites' column in data.device_column."
        )
    return replace(
        table,
        cells=table.cells.assign(**{SITE: cells}),
        unmarked=table.unmarked | {SITE},
        computed=table.computed | {SITE},
    )
