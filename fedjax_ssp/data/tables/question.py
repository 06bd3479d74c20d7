"""A table's columns, as a question: each device summarises its rows, and the summaries give one encoding."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fedjax_ssp.data.dataset import Dataset, Examples
from fedjax_ssp.data.tables.columns import Agreement, TableSummary, agree_on_columns, declared_orders, summarise
from fedjax_ssp.data.tables.spelling import category_names
from fedjax_ssp.question import Holder, Question


class OwnRows(NamedTuple):
    data: Dataset
    rows: np.ndarray  # those for training
    fewest: int | None = 1  # people who have a value, for the column's mean to be sent; None sends no mean
    bins: int = 0

    @property
    def examples(self) -> Examples:
        return self.data.train.take(self.rows)

    @property
    def ids(self) -> np.ndarray | None:
        """Each row's person, or None if each row is a different person."""
        group = self.data.train.group
        return None if group is None else group[self.rows]


class Known(NamedTuple):
    categories: Mapping[str, Sequence[str]]  # the columns that are such, with any spellings that are known to differ
    bins: int = 0
    needs_means: bool = True  # to scale a column; an exact fit does without


def _ask(holder: Holder, given: None) -> TableSummary:
    """With the categories as this device has typed them."""
    data, table = holder.training.data, summarise(*holder.training)
    typed = {name: dict(zip(data.categories[name], own, strict=True)) for name, own in data.spellings.items()}
    categories = {name: [typed[name][one] for one in own] for name, own in table.categories.items()}
    return table._replace(categories=categories, orders=declared_orders(categories, data.levels))


def _combine(tables: Mapping[str, TableSummary], known: Known) -> Agreement:
    columns = {column for table in tables.values() for column in table.categories}
    spellings = [known.categories, *(table.categories for table in tables.values())]
    names = {column: category_names([one.get(column, ()) for one in spellings]) for column in columns}

    def respelt(levels: Mapping[str, list[str]]) -> dict[str, list[str]]:
        return {column: [names[column][one] for one in own] for column, own in levels.items()}

    def in_one_spelling(table: TableSummary) -> TableSummary:
        return table._replace(categories=respelt(table.categories), orders=respelt(table.orders or {}))

    return agree_on_columns({who: in_one_spelling(table) for who, table in tables.items()}, *known)


# A real device answers it once, as part of the `Summary` of its file.
COLUMNS = Question("columns", _ask, _combine)
