"""Checks the config's expressions against the tables' columns and a site's policy, before any is computed."""

import logging
from collections.abc import Container, Iterable, Iterator, Sequence

import numpy as np

from fedjax_ssp.config.formula import model_columns
from fedjax_ssp.data.dataset import Dataset
from fedjax_ssp.data.tables import site_rules
from fedjax_ssp.data.tables.expression_cells import TableCells
from fedjax_ssp.data.tables.formats import Table
from fedjax_ssp.data.tables.missing import columns_named
from fedjax_ssp.data.tables.plan import ReadingPlan
from fedjax_ssp.data.tables.spelling import MISSING_IN_TEXT, is_among, tidied
from fedjax_ssp.errors import Declined, InputError, MissingColumn, suggest
from fedjax_ssp.expressions.expression import Expression, nodes_of
from fedjax_ssp.expressions.syntax import Node
from fedjax_ssp.expressions.variables import Variables
from fedjax_ssp.inputs.text import column_names

_log = logging.getLogger(__name__)


def require_columns(plan: ReadingPlan, tables: Sequence[Table]) -> None:
    """Refuse an expression that reads a column which is absent or not released, and a variable with a taken name."""
    _require_own_names(plan, tables)
    checked = set(plan.variables)
    for expression in plan.expressions:
        for node in nodes_of(expression.root):
            if node.kind != "column" or (name := node.value) in checked:
                continue
            key = expression.source.key
            site_rules.require_not_forbidden(plan, name, key)
            if lacking := next((table for table in tables if name not in table.cells), None):
                hint = _meant_by(node, expression, [*lacking.columns, *plan.variables])
                error = expression.source.mistake(node.start, f"{lacking.path} has no column {name}.{hint}")
                raise MissingColumn(str(error), name, key)
            site_rules.require_no_identifier(plan, tables, name, key)
            checked.add(name)
    for name, key in ({} if plan.how.model else model_columns(plan.config)).items():
        site_rules.require_not_forbidden(plan, name, key)
    if plan.by and plan.by not in checked:
        site_rules.require_not_forbidden(plan, plan.by, "data.by")
        if all(plan.by in table.cells for table in tables):
            site_rules.require_no_identifier(plan, tables, plan.by, "data.by")


def _meant_by(node: Node, expression: Expression, columns: Sequence[str]) -> str:
    """Return a hint on what a name that is no column may stand for."""
    if node.value in ("na", "nan", "null", "none"):
        return " To test for a missing value, write missing(x) or not missing(x). To make one, write blank()."
    hint = suggest(node.value, columns)
    if expression.source.text[: node.start].rstrip().endswith(("==", "!=")):
        hint += f" If it is a value, put it in quotes, as in '{expression.source.written(node)}'."
    return hint


def _require_own_names(plan: ReadingPlan, tables: Sequence[Table]) -> None:
    keys = plan.keys
    raw_only: dict[str, Sequence[str | None]] = {
        "data.device_column": [plan.device],
        "data.group_column": column_names([plan.group, keys.group_column]),
        "data.text_column": [plan.text],
        "data.missing": columns_named(keys.missing),
    }
    for name, expression in plan.variables.items():
        key = expression.source.key
        if taken := next((table for table in tables if name in table.cells), None):
            problem = f"has a column {name} already. Give the derived variable another name."
            if plan.consent and not plan.consent.forbids(name):
                raise Declined(f"{key}: this site's table {problem}")
            raise InputError(f"{key}: {taken.path} {problem}")
        for other, names in raw_only.items():
            if name in names:
                raise InputError(f"{other}: is for a column of the file, but {name} is derived, by {key}")
        if blank := [level for level in expression.levels if tidied(level).lower() in MISSING_IN_TEXT]:
            raise InputError(
                f"{key}: the text {blank[0]!r} is read as a missing value. Write blank(), or another text."
            )


def absent_values(plan: ReadingPlan, tables: Sequence[TableCells]) -> dict[str, str]:
    """Return a message and a hint for each text that a column is compared with and never has: likely a typing error.

    They are refused if these tables are all the study's data. One site's table, or new rows, may truly lack a level.
    """
    found = dict(_absent_values(plan, tables))
    is_whole = not (plan.consent or plan.how.model or plan.how.is_one_site)
    for message, hint in found.items():
        if is_whole:
            raise InputError(f"{message}\n{hint}")
        if plan.consent or not plan.how.describes:
            _log.warning("%s: %s\n%s", plan.origin, message, hint)
    if not plan.public:
        for cells in tables:
            _require_same_coding_at_site(plan, cells)
            _refuse_near_misses(plan, cells)
    return found


def _require_same_coding_at_site(plan: ReadingPlan, cells: TableCells) -> None:
    """A column may be among the categories for a formula or for `data.by`, which says nothing about its coding."""
    present = {name: cells.table.distinct(name)[1].tolist() for name in plan.levels if name in cells.table.cells}
    listed = [name for name, found in present.items() if any(is_among(cell, plan.levels[name]) for cell in found)]
    table = "this site's table" if plan.consent else None
    require_same_coding(cells, plan.variables, plan.expressions, table, {*listed, *cells.table.computed, plan.device})


def _refuse_near_misses(plan: ReadingPlan, cells: TableCells) -> None:
    """Refuse a cell that is a compared text but for a full stop or wide letters. It would count as another value."""
    for _, name, constant in plan.variables.raw_tests(plan.expressions):
        if not isinstance(text := constant.value, str) or name in cells.table.computed:
            continue
        places, written = cells.table.distinct(name)
        plain = written.str.normalize("NFKC").str.rstrip(".")
        is_near = ((plain != written.str.normalize("NFC")) & (plain.str.lower() == text.lower())).to_numpy(bool).copy()
        for at in np.flatnonzero(is_near):
            is_near[at] = not is_among(written.iloc[at], [*plan.levels.get(name, ()), *plan.missing_codes(name)])
        advice = ". Correct it or, if it is another value, list all the levels in data.levels."
        cells.table.require(~is_near[places], name, f"must not be nearly {text!r}, with which it is compared", advice)


def require_same_coding(
    cells: TableCells,
    variables: Variables,
    expressions: Iterable[Expression],
    table: str | None = None,
    exempt: Container[str] | None = None,
) -> None:
    """Refuse a table that has bare codes where an expression expects words, or the reverse. No row would match."""
    exempt = cells.rules.categories if exempt is None else exempt
    for expression, name, constant in variables.raw_tests(expressions):
        if name not in exempt and cells.is_of_another_kind(name, constant.value):
            own = f"codes, as in {name} == 1" if isinstance(constant.value, str) else f"words, as in {name} == 'yes'"
            problem = (
                f"{name} holds nothing like this in {table or cells.table.path}, which has no value labels for it. "
                f"Compare it with its {own}, or write its values as the study does, at a site with fedjax-ssp policy "
                f"--recode {name}. If it only lacks this value, list all the levels in data.levels."
            )
            raise Declined(str(expression.source.mistake(constant.start, problem)))


def require_values_somewhere(parts: Sequence[Dataset]) -> None:
    """Refuse a text that no site's file has, given the files that were each read alone."""
    for message in parts[0].tabular.absent_values:
        if all(message in part.tabular.absent_values for part in parts):
            raise InputError(f"{message}\n{parts[0].tabular.absent_values[message]}")


def _absent_values(plan: ReadingPlan, tables: Sequence[TableCells]) -> Iterator[tuple[str, str]]:
    for expression, name, constant in plan.variables.raw_tests(plan.expressions):
        value = constant.value
        if isinstance(value, str):
            known = [text for cells in tables for text in cells.known_values(name)]
            is_absent = not any(np.any(cells.equals(name, value) == 1) for cells in tables)
            is_absent = is_absent and not is_among(tidied(value), map(tidied, known))
        else:
            is_absent = all(cells.is_of_another_kind(name, value) for cells in tables)
            known = tables[0].known_values(name) if is_absent else []
        if is_absent:
            some = ", ".join(text[:40] for text in [*dict.fromkeys(filter(None, known))][:8])
            hint = suggest(str(value), known[:1000]).strip() or f"It has {some or 'no values'}."
            message = str(expression.source.mistake(constant.start, f"{name} never has this value."))
            yield message, f"{hint} If the value is right, list it in data.levels."
