"""A table's columns, as a question: each device summarises its rows, and the summaries give one encoding."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fedjax_ssp.data.columns import Agreement, TableSummary, agree_on_columns, summarise
from fedjax_ssp.data.dataset import Dataset
from fedjax_ssp.data.spelling import category_names
from fedjax_ssp.question import Holder, Question


class OwnRows(NamedTuple):
    data: Dataset
    rows: np.ndarray  # those for training
    fewest: int | None = 1  # people who have a value, for the column's mean to be told; None tells no mean
    rarest: int = 1  # people who have a category, for it to be told


def _ask(holder: Holder, given: None) -> TableSummary:
    """With the categories as this device has typed them."""
    data, table = holder.training.data, summarise(*holder.training)
    typed = {name: dict(zip(data.categories[name], own, strict=True)) for name, own in data.spellings.items()}
    return table._replace(
        categories={name: [typed[name][one] for one in own] for name, own in table.categories.items()}
    )


def _combine(tables: Mapping[str, TableSummary], categories: Mapping[str, Sequence[str]]) -> Agreement:
    """`categories` are the columns that are known to be such, with any spellings that are known to differ."""
    columns = {column for table in tables.values() for column in table.categories}
    spellings = [categories, *(table.categories for table in tables.values())]
    names = {column: category_names([one.get(column, ()) for one in spellings]) for column in columns}

    def in_one_spelling(table: TableSummary) -> TableSummary:
        return table._replace(
            categories={name: [names[name][one] for one in own] for name, own in table.categories.items()}
        )

    return agree_on_columns({who: in_one_spelling(table) for who, table in tables.items()}, categories)


# A real device answers it once, as part of the `Summary` of its file.
COLUMNS = Question("columns", _ask, _combine)
