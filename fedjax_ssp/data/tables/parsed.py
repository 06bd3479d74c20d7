"""What a reader makes of the tables' cells, while the rows are still in the files' order."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fedjax_ssp.data.dataset import TableInfo
from fedjax_ssp.data.tables.features import ColumnCandidate
from fedjax_ssp.data.tables.groups import PersonIds
from fedjax_ssp.data.tables.label_column import Labels
from fedjax_ssp.data.tables.plan import ReadingPlan, TableSet
from fedjax_ssp.data.tables.schema.column import no_features
from fedjax_ssp.errors import InputError


class Inputs(NamedTuple):
    columns: list[np.ndarray]  # of `x`
    info: TableInfo = TableInfo()  # empty for tokens


class Parsed(NamedTuple):
    """The arrays have the training rows, and then the test rows."""

    tables: TableSet  # without the rows that are left out
    inputs: Inputs
    labels: Labels
    devices: np.ndarray | None  # of the training rows alone
    people: PersonIds = PersonIds()
    by: np.ndarray | None = None  # see `Examples.by`


def feature_inputs(plan: ReadingPlan, candidates: Mapping[str, ColumnCandidate], group: str | None) -> Inputs:
    """Return the candidates that are features. Refuse a table that has none."""
    reads = {name: read for name, (read, reason) in candidates.items() if not reason and name != group}
    left_out = {
        name: reason
        for name, (_, reason) in candidates.items()
        if reason and name != plan.device and name not in plan.ignored
    }
    if not reads:
        raise no_features(plan.origin, left_out)
    info = TableInfo(
        names=list(reads),
        categories={name: read.categories for name, read in reads.items() if read.categories is not None},
        spellings={name: read.spellings for name, read in reads.items() if read.spellings is not None},
        levels={name: read.levels for name, read in reads.items() if read.levels},
        units={name: read.unit for name, read in reads.items() if read.unit},
        left_out=left_out,
    )
    return Inputs([read.values for read in reads.values() if read.values is not None], info)


def text_model(plan: ReadingPlan) -> str:
    """Return the pretrained model whose tokenizer reads the text column."""
    if not plan.config.model.pretrained:
        raise InputError("data.text_column: in a table, needs model.pretrained. Any other model takes .txt or .jsonl.")
    return plan.config.model.pretrained
