"""The entry point from tables to a data set. It chooses the reader, and sorts what the reader returns."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from fedjax_ssp.config import Config
from fedjax_ssp.data.checks.copies import COPIES
from fedjax_ssp.data.dataset import Dataset, Examples, LabelInfo, Reading, TextInfo
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.data.site_selection import select_rows
from fedjax_ssp.data.tables import cohort, expression_checks, site_rules
from fedjax_ssp.data.tables.cells import words_for_no_and_yes
from fedjax_ssp.data.tables.exclusions import count_excluded
from fedjax_ssp.data.tables.formats import Table
from fedjax_ssp.data.tables.formats.table import first_violation
from fedjax_ssp.data.tables.groups import row_devices
from fedjax_ssp.data.tables.held_out import held_out_rows
from fedjax_ssp.data.tables.label_column import Labels
from fedjax_ssp.data.tables.ordering import Unsorted, sort_examples
from fedjax_ssp.data.tables.parsed import Parsed
from fedjax_ssp.data.tables.plan import ReadingPlan, Tables, TableSet, make_plan, require_named_columns
from fedjax_ssp.data.tables.reader import TableReader
from fedjax_ssp.data.tables.row_identity import row_identities
from fedjax_ssp.data.tables.site_column import with_site_column
from fedjax_ssp.inputs.text import column_name
from fedjax_ssp.legacy.tables import Format2Reader, Format3Reader

_NO_EXAMPLES = Examples(np.zeros((0, 0)), np.zeros(0))
_UNNAMED = "a site's own ids"  # in place of the name of a group column that is forbidden


def reader_for(how: Reading) -> type[TableReader]:
    """Return today's reader, or for a model of an earlier release the reader with which it was trained."""
    if how.reads_literally:
        return Format2Reader
    return TableReader if how.rules.obeys_declarations else Format3Reader


def from_tables(origin: str, train: Tables, test: Tables, config: Config, how: Reading) -> Dataset:
    """Return the examples in some tables, in an order that does not depend on the order of their rows."""
    train = select_rows(train, config, origin)
    data, rows, test_rows = _read(make_plan(origin, train, config, how), TableSet(train, test))
    del train, test  # the cells take more room than the examples, which can now have it
    pa.default_memory_pool().release_unused()

    info = data.tabular
    examples, order = sort_examples(rows, info.names)
    if info.row_identities is not None:
        info = replace(info, row_identities=info.row_identities[order])
    return replace(data, train=examples, test=test_rows and sort_examples(test_rows, info.names)[0], tabular=info)


def rows_to_predict(table: Table, encoding: Encoding) -> np.ndarray:
    """Return a table's raw rows, read as the model's training rows were."""
    how = Reading(reads_literally=encoding.rules.reads_literally, model=encoding)
    return reader_for(how).read_new_rows(table, encoding)


def _read(plan: ReadingPlan, tables: TableSet) -> tuple[Dataset, Unsorted, Unsorted | None]:
    """Return a data set that lacks only its examples, the training examples, and the test examples."""
    site_rules.require_own_header(plan, list(tables.train.values()))
    plan = site_rules.with_identifiers(plan, tables.all)
    with_site = with_site_column(plan, tables)
    expression_checks.require_columns(plan, with_site.all)
    require_named_columns(plan)
    eligible = cohort.select(plan, with_site)
    parsed = reader_for(plan.how)(plan).read(eligible.tables)
    cohort.require_enough_people(plan, parsed.people.ids, parsed.tables.rows)
    cohort.check_used_rows(plan, eligible, parsed.tables.all)
    is_test = held_out_rows(plan, eligible, parsed)

    headers = {**tables.all[0].headers, **_written_names(plan)}
    info = replace(parsed.inputs.info, headers=headers, absent_values=dict(eligible.absent_values))
    info = replace(info, units=cohort.written_units(plan, eligible) | info.units, lends_labels=_lends_labels(tables))
    if plan.how.describes:
        info = replace(info, answers=_answers(parsed))
    if plan.consent:
        info = replace(info, row_identities=_row_identities(tables.train, parsed.tables.train))
    group = parsed.people.column
    data = Dataset(
        _NO_EXAMPLES,
        origin=plan.origin,
        group_column=_UNNAMED if group and group != COPIES and plan.forbids(group) else group,
        excluded=count_excluded(plan, tables, eligible, parsed),
        unlabelled=eligible.tables.rows - parsed.tables.rows,
        tabular=info,
        text=TextInfo(column=plan.text),
        labels=LabelInfo(
            numbers=_number_of_each(parsed.labels),
            events=_event_labels(plan, parsed.tables),
            extremes=_extreme_labels(plan, parsed),
        ),
    )
    split = parsed.tables.training_rows
    test = _part(parsed, slice(split, None), row_devices(plan, parsed.tables.test)) if tables.test else None
    return data, _part(parsed, slice(split), parsed.devices)._replace(is_test=is_test), test


def _lends_labels(tables: TableSet) -> bool:
    labels = [{name: coded.labels for name, coded in table.coded.items()} for table in tables.train.values()]
    return any(of_table != labels[0] for of_table in labels)


def _written_names(plan: ReadingPlan) -> dict[str, str]:
    return {column_name(written): written for written in plan.keys.derive}


def _answers(parsed: Parsed) -> dict[str, list[str]]:
    (columns, info), table = parsed.inputs, parsed.tables.all[0]
    numeric = [pair for pair in zip(info.names or (), columns, strict=False) if pair[0] not in info.categories]
    return {name: words for name, values in numeric if (words := words_for_no_and_yes(table, name, values))}


def _part(parsed: Parsed, rows: slice, devices: np.ndarray | None) -> Unsorted:
    y, numbers = parsed.labels
    sort_labels = numbers if np.isfinite(numbers).all() else y
    people = None if parsed.people.ids is None else parsed.people.ids[rows]
    by = None if parsed.by is None else parsed.by[rows]
    return Unsorted([column[rows] for column in parsed.inputs.columns], y[rows], devices, people, sort_labels[rows], by)


def _row_identities(as_written: Tables, used: Tables) -> np.ndarray:
    """Return a hash of each row that is used, from its cells as they are in the file, which no key changes."""
    return row_identities(
        [table.take(table.cells.index.isin(used[name].cells.index)) for name, table in as_written.items()]
    )


def _number_of_each(labels: Labels) -> dict[str, float]:
    """Return the number of each label, if the labels are held as text and all have one."""
    if labels.y.dtype.kind != "U" or not np.isfinite(labels.numbers).all():
        return {}
    different, firsts = np.unique(labels.y, return_index=True)
    return dict(zip(different.tolist(), labels.numbers[firsts].tolist(), strict=True))


def _extreme_labels(plan: ReadingPlan, parsed: Parsed) -> dict[float, str]:
    tables, y = parsed.tables.all, parsed.labels.y
    if not (plan.config.model.family and plan.label and plan.keys.task == "regression" and y.dtype.kind == "f"):
        return {}
    values = [y.min(), y.max(), *y[y != np.round(y)][:1]]
    return {
        value: first_violation(tables, y != value, plan.label, "must fit model.family", ".") or "" for value in values
    }


def _event_labels(plan: ReadingPlan, tables: TableSet) -> list[str]:
    if not (plan.time and plan.label):
        return []
    return sorted({cell for table in tables.all for cell in table.distinct(plan.label)[1].tolist()})
