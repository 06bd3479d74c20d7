"""A table's columns, as a question: each device summarises its rows, and the summaries give one encoding."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fedjax_ssp.data.columns import Agreement, TableSummary, agree_on_columns, summarise
from fedjax_ssp.data.dataset import Dataset, Examples
from fedjax_ssp.data.small_cells import People
from fedjax_ssp.data.spelling import category_names
from fedjax_ssp.question import Holder, Question


class OwnRows(NamedTuple):
    data: Dataset
    rows: np.ndarray  # those for training
    fewest: int | None = 1  # people who have a value, for the column's mean to be told; None tells no mean
    rarest: int = 1  # people who have a category, for it to be told
    bins: int = 0

    @property
    def examples(self) -> Examples:
        return self.data.train.take(self.rows)

    @property
    def people(self) -> People:
        group = self.data.train.group
        return People(None if group is None else group[self.rows], self.rarest)


class Known(NamedTuple):
    categories: Mapping[str, Sequence[str]]  # the columns that are such, with any spellings that are known to differ
    bins: int = 0
    needs_means: bool = True  # to scale a column; an exact fit does without


def _ask(holder: Holder, given: None) -> TableSummary:
    """With the categories as this device has typed them."""
    data, table = holder.training.data, summarise(*holder.training)
    typed = {name: dict(zip(data.categories[name], own, strict=True)) for name, own in data.spellings.items()}
    return table._replace(
        categories={name: [typed[name][one] for one in own] for name, own in table.categories.items()}
    )


def _combine(tables: Mapping[str, TableSummary], known: Known) -> Agreement:
    columns = {column for table in tables.values() for column in table.categories}
    spellings = [known.categories, *(table.categories for table in tables.values())]
    names = {column: category_names([one.get(column, ()) for one in spellings]) for column in columns}

    def in_one_spelling(table: TableSummary) -> TableSummary:
        return table._replace(
            categories={name: [names[name][one] for one in own] for name, own in table.categories.items()}
        )

    return agree_on_columns({who: in_one_spelling(table) for who, table in tables.items()}, *known)


# A real device answers it once, as part of the `Summary` of its file.
COLUMNS = Question("columns", _ask, _combine)
