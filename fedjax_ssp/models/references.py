"""The levels and the row with which a table's model compares the others."""

import numpy as np

from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.data.tables.spelling import tidied
from fedjax_ssp.errors import Declined, suggest
from fedjax_ssp.inputs.text import column_name


def reference_levels(encoding: Encoding, wanted: dict[str, str]) -> dict[str, str]:
    """Return each column's reference level: the one that `model.reference` names, or else its first."""
    levels = {column.name: column.levels for column in encoding.tabular.columns or () if column.categories}
    references = {name: column_levels[0] for name, column_levels in levels.items()}
    for written_name, written_level in wanted.items():
        name, level = column_name(written_name), tidied(written_level)
        if name not in levels:
            raise Declined(
                f"model.reference: {name} is no column of categories.{suggest(name, levels)} See data.categories."
            )
        labelled = encoding.tabular.value_labels.get(name, {}).get(level, level)
        spellings = (level, level.lower(), labelled, labelled.lower())
        matches = [spelling for spelling in spellings if spelling in levels[name]]
        if not matches:
            raise Declined(f"model.reference: {name} has no level {level!r} among {', '.join(levels[name][:12])}")
        references[name] = matches[0]
    return references


def average_row(encoding: Encoding, wanted: dict[str, str]) -> np.ndarray:
    """Return the raw row with each number at its mean in training, and each category at its reference level."""
    names = encoding.tabular.names or []  # `model.reference` may also name a column of the propensity
    references = reference_levels(encoding, {name: wanted[name] for name in wanted if column_name(name) in names})
    return np.array(
        [
            column.categories.index(references[column.name]) if column.categories else mean
            for column, (mean, _) in zip(encoding.tabular.columns or (), encoding.scaling_of_columns, strict=True)
        ],
        float,
    )
