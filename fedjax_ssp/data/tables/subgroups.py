"""Reads the column `data.by` as categories, whatever role it has besides."""

from collections.abc import Sequence

import numpy as np

from fedjax_ssp.data.checks.codings import ValueLabels
from fedjax_ssp.data.dataset import Subgroups
from fedjax_ssp.data.tables import site_rules
from fedjax_ssp.data.tables.cells import read_categories
from fedjax_ssp.data.tables.features import require_in_every_table
from fedjax_ssp.data.tables.formats import Table
from fedjax_ssp.data.tables.levels import refuse_unlisted, with_listed_levels
from fedjax_ssp.data.tables.mixed_codings import require_matching_files
from fedjax_ssp.data.tables.plan import ReadingPlan
from fedjax_ssp.data.tables.value_labels import use_by_keys, with_value_labels
from fedjax_ssp.errors import Declined

MAX_SUBGROUPS = 50


def read_subgroups(
    plan: ReadingPlan, tables: Sequence[Table], value_labels: ValueLabels, is_trusted: bool
) -> tuple[Subgroups, np.ndarray]:
    """Return the levels, and each row's place among them or -1. `is_trusted` if a site knows who its people are."""
    name = plan.by
    assert name
    require_in_every_table(tables, [name])
    if name in plan.ignored:  # the other steps have passed it over
        use = use_by_keys(plan.config, name, [name])
        require_matching_files(plan, tables, {name: use}.get)
        tables, value_labels = with_value_labels(tables, {name: use}.get)
        if name in plan.levels:
            tables = [with_listed_levels(table, {name: plan.levels[name]}, value_labels) for table in tables]
            for table in tables:
                refuse_unlisted(table, name, table.levels[name].names, plan.missing_codes(name))
    read = read_categories(tables, name, plan.missing_codes(name))
    if read.values is None or len(categories := read.categories or []) > MAX_SUBGROUPS:
        raise Declined(
            f"data.by: {name} has more than {MAX_SUBGROUPS} values. Make groups of them in data.derive, with if_else."
        )
    if not is_trusted:
        site_rules.require_few_values(plan, name, read.values)
    codes = np.nan_to_num(read.values, nan=-1).astype(np.int16)
    return Subgroups(name, categories, read.spellings or [], read.levels, value_labels.get(name, {})), codes
