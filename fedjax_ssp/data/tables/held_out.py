"""Finds the rows that `data.test_where` holds out for testing."""

from typing import NoReturn

import numpy as np

from fedjax_ssp.data.checks.copies import COPIES
from fedjax_ssp.data.tables.cells import joined
from fedjax_ssp.data.tables.cohort import Cohort
from fedjax_ssp.data.tables.parsed import Parsed
from fedjax_ssp.data.tables.plan import ReadingPlan
from fedjax_ssp.errors import Declined, InputError

_KEY = "data.test_where"


def held_out_rows(plan: ReadingPlan, cohort: Cohort, parsed: Parsed) -> np.ndarray | None:
    """Return whether each used row is a test row, or None without the key. Refuse a split that would mislead."""
    if not cohort.meets_test:
        return None
    if parsed.tables.test:
        raise InputError(f"{_KEY}: the data has a test part already")
    pairs = zip(cohort.meets_test, cohort.tables.all, parsed.tables.all, strict=True)
    truth = joined([meets[eligible.cells.index.isin(used.cells.index)] for meets, eligible, used in pairs])
    if (is_unknown := np.isnan(truth)).any():
        remedy = "Exclude such rows with data.where, or decide them with missing(...)."
        _refuse(parsed, is_unknown, f"is neither true nor false, since a value is missing. {remedy}")
    is_test = truth == 1
    if not is_test.any() and not (plan.consent or plan.how.is_one_site):
        raise InputError(f"{_KEY}: no row of {plan.origin} meets it")
    _require_training_rows(plan, parsed, is_test)
    if (ids := parsed.people.ids) is not None and (is_shared := is_test & np.isin(ids, ids[~is_test])).any():
        who = "a copy of a training row" if parsed.people.column == COPIES else "a row of someone who is trained on"
        flag = "the site's --group-column none" if plan.consent else 'data.group_column = "none"'
        _refuse(
            parsed,
            is_shared,
            f"holds out {who}, which would flatter the scores. Split by something that is the same in all of a "
            f"person's rows, or keep one side of them with data.where. If the rows are independent, {flag} says so.",
        )
    return is_test


def _require_training_rows(plan: ReadingPlan, parsed: Parsed, is_test: np.ndarray) -> None:
    advice = "To test on a whole site, leave it out with runtime.sites, and evaluate the model there."
    ids = parsed.people.ids
    people = np.count_nonzero(~is_test) if ids is None else len(np.unique(ids[~is_test]))
    if people < (plan.config.privacy.smallest_cell if plan.consent else 1):  # a site says the same of 0 as of a few
        where = "this site too few people" if plan.consent else f"no row of {plan.origin}"
        raise Declined(f"{_KEY}: leaves {where} to train on. {advice}")
    if parsed.devices is not None and not plan.consent:
        for site in np.setdiff1d(parsed.devices[is_test], parsed.devices[~is_test]).tolist():
            raise InputError(f"{_KEY}: leaves the site {site!r} no row to train on. {advice}")


def _refuse(parsed: Parsed, rows: np.ndarray, problem: str) -> NoReturn:
    """Refuse the first of some rows."""
    row = int(rows.argmax())
    for table in parsed.tables.all:
        if row < len(table.cells):
            break
        row -= len(table.cells)
    raise table.error(row, f"{_KEY}: {problem}")
