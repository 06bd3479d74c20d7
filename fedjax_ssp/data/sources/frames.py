"""Reads a pandas DataFrame as its CSV file would be read."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from fedjax_ssp.config import Config
from fedjax_ssp.data.dataset import FROM_FRAME, Dataset, Reading
from fedjax_ssp.errors import InputError, suggest
from fedjax_ssp.inputs.text import column_name

if TYPE_CHECKING:  # pandas is slow to import
    from fedjax_ssp.data.tables.formats import Table


@dataclass(frozen=True)
class Frames:
    """What `from_frame` returns. How its columns are read depends on the config, as for a file."""

    train: "Table"
    test: "Table | None"
    label: str | None
    device: str | None
    group: str | None
    categories: list[str]  # the columns that the frame holds as Categoricals
    typed_labels: dict[str, Any]  # each label as the frame holds it, by its text

    def read(self, config: Config, how: Reading, origin: str = FROM_FRAME) -> Dataset:
        from fedjax_ssp.data.tables.examples import from_tables, reader_for

        keys = config.data
        text = keys.text_column and column_name(keys.text_column)
        label = self._label_under(config)
        for table in filter(None, (self.train, self.test)):
            if text and text not in table.columns:
                raise InputError(f"data.text_column: {table.path} has no column {text}")
        if not self.device and keys.device_column and column_name(keys.device_column) not in self.train.columns:
            raise InputError(f"data.device_column: {self.train.path} has no column {keys.device_column}")
        roles = {"label_column": label or "", "device_column": self.device or keys.device_column}
        group = self.group or keys.group_column
        coded = reader_for(how).categorical_columns(self.train, self.categories)
        keys = keys.model_copy(update=roles | {"group_column": group, "categories": keys.categories + coded})
        test: dict[str | None, Table] = {None: self.test} if self.test else {}
        data = from_tables(origin, {None: self.train}, test, config.model_copy(update={"data": keys}), how)
        return replace(data, labels=replace(data.labels, typed=self.typed_labels if label == self.label else {}))

    def _label_under(self, config: Config) -> str | None:
        """Return the label's column. A formula's outcome or a derived label needs no `label` from `from_frame`."""
        named = column_name(config.data.label_column)
        variables = config.expressions.variables
        if named in variables:
            if self.label not in (None, *variables.raw_columns([named])):
                raise InputError(f"{FROM_FRAME}: label is {self.label}, but the config derives the label {named}")
            return named
        if config.model.formula and self.label != named:
            if self.label:
                raise InputError(f"{FROM_FRAME}: label is {self.label}, but the outcome in model.formula is {named}")
            if named not in self.train.columns:
                raise InputError(
                    f"model.formula: {FROM_FRAME} has no column {named}.{suggest(named, self.train.columns)}"
                )
            return named
        if (self.label is None) != (config.data.task == "next_token"):
            raise InputError(
                f"{FROM_FRAME}: give label=None if data.task is next_token, or if the config derives the label or "
                "has a formula, and only then"
            )
        return self.label


def from_frame(
    frame: Any, label: str | None = "label", device: str | None = None, *, group: str | None = None, test: Any = None
) -> Frames:
    """Make a data set from a pandas DataFrame. It is read as its CSV would be, under the keys for tables.

    Args:
        frame: One row for each example. It may hold text and missing values.
        label: The label's column. None leaves it to `model.formula`, or to a `data.label_column` that is derived.
        device: The column of each row's device. With no such column, `data.partition` decides.
        group: The column whose equal values are one person.
        test: A frame of test rows.

    Example:
        >>> frame = pd.DataFrame(x, columns=["age", "dose", "weight"]).assign(ill=y)
        >>> fs.train(data=fs.from_frame(frame, label="ill"), config=config).model.columns
        ['age', 'dose', 'weight']
    """
    import pandas as pd

    from fedjax_ssp.data.tables.formats.table import Wanted
    from fedjax_ssp.data.tables.formats.typed import frame_table

    frames = {FROM_FRAME: frame} | ({} if test is None else {f"{FROM_FRAME}: test": test})
    for key, name in (("label", label), ("device", device), ("group", group)):
        if not isinstance(name, str | int | None):
            raise InputError(f"{FROM_FRAME}: {key} must be a column's name, but is {type(name).__name__}")
    label, device, group = (None if name is None else column_name(str(name)) for name in (label, device, group))
    tables: list[Table] = []
    typed: dict[str, Any] = {}
    for origin, given in frames.items():
        if not isinstance(given, pd.DataFrame):
            raise InputError(f"{origin}: expected a pandas DataFrame, but got {type(given).__name__}")
        required = [name for name in (label, None if tables else device) if name]
        tables.append(frame_table(origin, given, Wanted(required, {})))
        if label:
            places, texts = tables[-1].distinct(label)
            firsts = np.unique(places, return_index=True)[1]
            labels = given.iloc[firsts, [column_name(str(name)) for name in given.columns].index(label)].tolist()
            written = zip(texts.tolist(), labels, strict=True)
            typed |= {text: float(text) if isinstance(value, float) else value for text, value in written if text}
    coded = [column_name(str(name)) for name, kind in frame.dtypes.items() if isinstance(kind, pd.CategoricalDtype)]
    are_plain = all(isinstance(value, int | float) for value in typed.values())
    test_table = None if test is None else tables[1]
    return Frames(tables[0], test_table, label, device, group, [*filter(None, coded)], typed if are_plain else {})
