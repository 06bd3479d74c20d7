"""A table's columns, as a question: each device summarises its rows, and the summaries give one encoding."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fedjax_ssp.data.dataset import Dataset, Examples
from fedjax_ssp.data.tables.schema.merging import Agreement, agree_on_columns
from fedjax_ssp.data.tables.schema.table_summary import TableSummary, declared_orders, summarise
from fedjax_ssp.data.tables.spelling import category_names
from fedjax_ssp.question import Holder, Question


class OwnRows(NamedTuple):
    """Some rows of a device's table, and how to summarise them."""

    data: Dataset
    rows: np.ndarray  # those for training
    min_people: int | None = 1  # device must have a value for a column's mean to be disclosed; None discloses no mean
    bins: int = 0

    @property
    def examples(self) -> Examples:
        return self.data.train.take(self.rows)

    @property
    def ids(self) -> np.ndarray | None:
        """Each row's person, or None if each row is a different person."""
        group = self.data.train.group
        return None if group is None else group[self.rows]


class KnownColumns(NamedTuple):
    """What the config says about the columns before any device is asked."""

    categories: Mapping[str, Sequence[str]]  # the categorical columns, with any spellings that are known to differ
    bins: int = 0
    needs_means: bool = True  # to scale a column; an exact fit does without


def _ask(holder: Holder, given: None) -> TableSummary:
    """Return a device's summary, with the categories spelt as that device has typed them."""
    info = holder.training.data.tabular
    table = summarise(*holder.training)
    typed = {
        name: dict(zip(info.categories[name], spellings, strict=True)) for name, spellings in info.spellings.items()
    }
    categories = {name: [typed[name][level] for level in levels] for name, levels in table.categories.items()}
    return table._replace(categories=categories, orders=declared_orders(categories, info.levels))


def _combine(tables: Mapping[str, TableSummary], known: KnownColumns) -> Agreement:
    """Return the agreed columns, after giving each category one spelling across the devices."""
    columns = {column for table in tables.values() for column in table.categories}
    spellings = [known.categories, *(table.categories for table in tables.values())]
    names = {column: category_names([by_column.get(column, ()) for by_column in spellings]) for column in columns}

    def respelt(by_column: Mapping[str, list[str]]) -> dict[str, list[str]]:
        return {column: [names[column][level] for level in levels] for column, levels in by_column.items()}

    def in_one_spelling(table: TableSummary) -> TableSummary:
        return table._replace(categories=respelt(table.categories), orders=respelt(table.orders or {}))

    return agree_on_columns({device: in_one_spelling(table) for device, table in tables.items()}, *known)


# A real device answers it once, as part of the `Summary` of its file.
COLUMNS = Question("columns", _ask, _combine)
