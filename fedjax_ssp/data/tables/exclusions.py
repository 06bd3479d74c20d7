"""Counts the rows that the reader has left out, by site and by reason."""

import numpy as np
import pandas as pd

from fedjax_ssp.data.checks.copies import COPIES
from fedjax_ssp.data.flow import Excluded
from fedjax_ssp.data.tables.cohort import ELIGIBLE, Cohort
from fedjax_ssp.data.tables.groups import devices_named
from fedjax_ssp.data.tables.parsed import Parsed
from fedjax_ssp.data.tables.people import NOBODY, person_ids
from fedjax_ssp.data.tables.plan import ReadingPlan, TableSet


def count_excluded(plan: ReadingPlan, read: TableSet, cohort: Cohort, parsed: Parsed) -> dict[str, Excluded]:
    """Return the counts of each site that has lost rows. Rows that name no site are under the empty name."""
    if read.rows == parsed.tables.rows:
        return {}
    unlabelled = 2 * len(plan.keys.where)
    group = parsed.people.column
    parts = []
    named = [*read.train.items(), *read.test.items()]
    for (device, table), steps, used in zip(named, cohort.steps, parsed.tables.all, strict=True):
        is_lost = ~table.cells.index.isin(used.cells.index)
        part = {
            "site": "" if plan.consent or plan.how.is_one_site else devices_named(plan, device, table)[is_lost],
            "step": np.where(steps == ELIGIBLE, unlabelled, steps)[is_lost],
        }
        ids = person_ids([table], group)[is_lost] if group and group != COPIES else None
        lines = np.flatnonzero(is_lost).astype(np.uint64)
        parts.append(pd.DataFrame(part | {"person": lines if ids is None else np.where(ids == NOBODY, lines, ids)}))
    cells = pd.concat(parts).groupby(["site", "step"]).person.agg(["size", "nunique"])
    counts = cells["size"].unstack(fill_value=0).reindex(columns=range(unlabelled + 1), fill_value=0)
    fewest = cells["nunique"].groupby("site").min()
    return {
        str(site): Excluded(rows[:-1], rows[-1], people)
        for site, rows, people in zip(counts.index, counts.to_numpy().tolist(), fewest.tolist(), strict=True)
    }
