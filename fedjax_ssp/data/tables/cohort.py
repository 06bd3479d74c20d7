"""Chooses the eligible rows by `data.where`, and gives them their derived variables, before any other step."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from fedjax_ssp.data.checks import entry_errors
from fedjax_ssp.data.checks.codings import shared_value_labels
from fedjax_ssp.data.checks.findings import enforce
from fedjax_ssp.data.tables.cells import in_shared_unit, joined
from fedjax_ssp.data.tables.consent import MIN_CELL_SIZE
from fedjax_ssp.data.tables.derived import Computation, Undefined
from fedjax_ssp.data.tables.expression_cells import CellRules, TableCells
from fedjax_ssp.data.tables.expression_checks import absent_values
from fedjax_ssp.data.tables.formats import Table
from fedjax_ssp.data.tables.plan import ReadingPlan, TableSet
from fedjax_ssp.errors import Declined, InputError

ELIGIBLE = -1
# A site says the same of nobody as of a few people, and names no criterion.
TOO_FEW_ELIGIBLE = "data.where: leaves this site too few people"
_log = logging.getLogger(__name__)


class Cohort(NamedTuple):
    """The eligible rows. Each list has an entry for each table."""

    tables: TableSet  # with the derived columns
    steps: list[np.ndarray]  # of each row that was read: `ELIGIBLE`, or its place in `Excluded.ineligible`
    computations: Sequence[Computation] = ()
    absent_values: Mapping[str, str] = {}
    quantities: Sequence[str] = ()  # the raw columns that some expression has read as numbers
    meets_test: Sequence[np.ndarray] = ()  # the truth of `plan.test_where` in each eligible row


def select(plan: ReadingPlan, tables: TableSet) -> Cohort:
    """Apply each criterion to the rows that have met those before it, and then derive the variables."""
    if not plan.expressions:
        return Cohort(tables, [np.full(len(table.cells), ELIGIBLE, np.int16) for table in tables.all])
    rules = cell_rules(plan, tables.all)
    raw = plan.variables.raw_columns(name for expression in plan.expressions for name in expression.columns)
    marked = [replace(table, unmarked=table.unmarked | (plan.no_numbers - {*raw})) for table in tables.all]
    absent = absent_values(plan, [TableCells(table, rules) for table in marked])
    chosen, steps, computations, meets_test = [], [], [], []
    quantities: set[str] = set()
    for table in marked:
        eligible, step = _eligible(plan, table, rules, quantities)
        computation = Computation(eligible, plan.variables, rules)
        chosen.append(computation.with_variables(plan.derived))
        # An undefined outcome would pass for a missing one. Other values matter only in a row that has an outcome.
        outcomes = [plan.variables.get(plan.variables.original(name or "")) for name in (plan.label, plan.time)]
        refuse_undefined(plan, [found for found in computation.undefined if found.expression in outcomes])
        if plan.test_where:
            meets_test.append(computation.truth(plan.test_where))
        quantities.update(computation.cells.numeric)
        steps.append(step)
        computations.append(computation)
    selected = replace(tables.replaced(chosen), unfiltered=tables if plan.keys.where else None)
    return Cohort(selected, steps, computations, absent, sorted(quantities), meets_test)


def require_enough_people(plan: ReadingPlan, ids: np.ndarray | None, rows: int) -> None:
    """Refuse a filter that leaves a site only a few people, given the person of each row that is used."""
    if not (plan.consent and plan.keys.where):
        return
    if (rows if ids is None else len(pd.unique(ids))) < plan.config.privacy.smallest_cell:
        raise Declined(TOO_FEW_ELIGIBLE)


def check_used_rows(plan: ReadingPlan, cohort: Cohort, used: Sequence[Table]) -> None:
    """Refuse an undefined value in a row that is used, and look at the columns behind the expressions as at others."""
    if not cohort.computations:
        return
    for computation, table in zip(cohort.computations, used, strict=True):
        refuse_undefined(plan, [found.among(table) for found in computation.undefined])
    if plan.public:
        return
    cells = [computation.cells for computation in cohort.computations]
    tables = [part.table for part in cells]
    for name in cohort.quantities:
        values = joined([part.numbers(name) for part in cells])
        in_shared_unit(tables, name, [part.numeric[name] for part in cells])
        enforce(entry_errors.missing_codes(tables, name, np.where(np.isinf(values), np.nan, values), plan.keys.missing))


def written_units(plan: ReadingPlan, cohort: Cohort) -> dict[str, str]:
    """Return the unit of each column that an expression has read as numbers. A site's must be that of enough rows."""
    units = {}
    for name in () if plan.public else cohort.quantities:
        for computation in cohort.computations:
            has_number = np.isfinite(computation.cells.numbers(name))
            if has_number.sum() >= (MIN_CELL_SIZE if plan.consent else 1):
                units[name] = next(iter(computation.cells.numeric[name].units), "")
    return {name: unit for name, unit in units.items() if unit}


def cell_rules(plan: ReadingPlan, tables: Sequence[Table]) -> CellRules:
    model = plan.how.model
    labels = shared_value_labels([{name: coded.labels for name, coded in table.coded.items()} for table in tables])
    categories = {name: plan.levels.get(name, []) for name in plan.categories}
    return CellRules(
        plan.keys.missing, categories, (model.tabular.value_labels if model else {}) | labels, not plan.public
    )


def refuse_undefined(plan: ReadingPlan, undefined: Iterable[Undefined]) -> None:
    """Refuse the first. Under example-level privacy they count as missing, since a refusal would disclose one row."""
    for found in undefined:
        if not found.rows.any():
            continue
        if plan.public:
            _log.warning("%s\nUnder privacy.level = example, such a value counts as missing.", found.error())
        else:
            raise found.error()


def _eligible(plan: ReadingPlan, table: Table, rules: CellRules, quantities: set[str]) -> tuple[Table, np.ndarray]:
    """Return the eligible rows, and the step of each row. Add the columns that are read as numbers to `quantities`."""
    steps = np.full(len(table.cells), ELIGIBLE, np.int16)
    rows = np.arange(len(steps))
    for at, criterion in enumerate(plan.config.expressions.where):
        computation = Computation(table, plan.variables, rules)
        truth = computation.truth(criterion)
        refuse_undefined(plan, computation.undefined)
        quantities.update(computation.cells.numeric)
        steps[rows[truth == 0]] = 2 * at
        steps[rows[np.isnan(truth)]] = 2 * at + 1
        meets = truth == 1
        if plan.consent and meets.sum() < plan.config.privacy.smallest_cell:
            raise Declined(TOO_FEW_ELIGIBLE)
        if not meets.any():
            raise InputError(
                f"data.where: no row of {table.path} is left after {criterion.text}. Change the criterion or, if "
                "that is one site's table, name the other sites in runtime.sites."
            )
        if not meets.all():
            table, rows = table.take(meets), rows[meets]
    return table, steps
