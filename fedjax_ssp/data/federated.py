"""A data set spread over a fleet, encoded for the model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import psutil

from fedjax_ssp.config import DataConfig
from fedjax_ssp.data.columns import agree_on_columns, recoded, summarise
from fedjax_ssp.data.dataset import Dataset, Examples
from fedjax_ssp.data.declared import Declared
from fedjax_ssp.data.encoding import (
    Encoding,
    by_parts,
    mean_and_variance,
    target_mean_and_variance,
    with_columns,
    with_scaling,
    with_target_scaling,
)
from fedjax_ssp.data.labels import class_weights, find_classes, has_ignored_labels
from fedjax_ssp.data.partition import hold_out, partition
from fedjax_ssp.errors import Declined, InputError

PROBE_EXAMPLES = 4
# A summary of summaries is the same however the rows are grouped, so very many small devices may share one.
_MAX_SUMMARIES = 64


@dataclass(frozen=True)
class FederatedData:
    """In `test` and `validation`, `device` is an index into the fleet, -1 for a stranger, or None."""

    x: np.ndarray
    y: np.ndarray
    rows: np.ndarray  # the training examples, one device's after another's
    sizes: np.ndarray
    test: Examples
    validation: Examples | None
    encoding: Encoding
    test_is_held_out: bool
    examples: int  # training, validation and test together
    test_examples: int
    all_labels: np.ndarray | None = None  # in the order of `rows`, if `y` holds only some devices'

    @property
    def offsets(self) -> np.ndarray:
        return np.cumsum(self.sizes) - self.sizes

    def shares(self) -> list[float]:
        return (self.sizes / self.sizes.sum()).tolist()

    def rows_of(self, devices: np.ndarray) -> np.ndarray:
        return self.rows[self._places(devices)]

    def labels_of(self, devices: np.ndarray) -> np.ndarray:
        return self.y[self.rows_of(devices)] if self.all_labels is None else self.all_labels[self._places(devices)]

    def only(self, devices: np.ndarray) -> "FederatedData":
        """Without the other devices' training inputs, but for the first few, on which models are probed."""
        kept = np.union1d(self.rows_of(devices), np.arange(min(PROBE_EXAMPLES, len(self.x))))
        rows = np.where(np.isin(self.rows, kept), np.searchsorted(kept, self.rows), len(kept))
        return replace(self, x=self.x[kept], y=self.y[kept], rows=rows, all_labels=self.y[self.rows])

    def _places(self, devices: np.ndarray) -> np.ndarray:
        sizes = self.sizes[devices]
        return np.repeat(self.offsets[devices] - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum())


def federate(
    data: Dataset,
    config: DataConfig,
    step_seconds: np.ndarray,
    seed: int,
    own_loss: bool,
    kept: Mapping[str, Any],
    declared: Declared | None = None,
) -> FederatedData:
    """`kept` are fields of the encoding that an earlier run has settled."""
    encoding = replace(find_encoding(data, config, own_loss), **kept)
    y = encoding.encode_labels(data.train.y, data.label_numbers)
    index = {name: device for device, name in enumerate(data.device_names() or ())}
    owner = _owners(data.train, index)
    if owner is None:
        owner = partition(config, y, step_seconds, np.random.default_rng([seed, 1]))

    rows, test_rows, validation_rows = split_rows(owner, data, config, seed)
    sizes = np.bincount(owner[rows], minlength=len(index))
    if declared:
        require_declared(data, declared, bool(config.standardise))
        if data.is_table:
            encoding = with_columns(encoding, declared.agreement(data.columns or [], bool(config.standardise)))
    elif data.is_table:
        encoding = encoding if encoding.table else _with_columns(encoding, data, config, rows, sizes)
    elif config.standardise:
        encoding = with_scaling(encoding, *mean_and_variance(encoding, data.train.x[rows]))
    if config.standardise and (targets := target_mean_and_variance(encoding, y[rows], own_loss)):
        encoding = with_target_scaling(encoding, *(declared.target_moments() if declared else targets))
    if config.class_weights:
        of_class = np.bincount(y[rows], minlength=encoding.outputs)
        encoding = replace(encoding, class_weights=class_weights(config.class_weights, encoding.classes, of_class))

    encoding = replace(encoding, **kept)
    whole = Examples(stored(data, data.train.x, encoding), y, owner)
    if data.test is None:
        test = whole.take(np.asarray(test_rows))
    else:
        test_y = encoding.encode_labels(data.test.y, data.label_numbers)
        test = Examples(stored(data, data.test.x, encoding), test_y, _owners(data.test, index))
    validation = None if validation_rows is None else whole.take(validation_rows)
    counts = len(y) + (0 if data.test is None else len(test.x)), len(test.x)
    return FederatedData(whole.x, y, rows, sizes, test, validation, encoding, data.test is None, *counts)


def require_declared(data: Dataset, declared: Declared, standardise: bool) -> None:
    if standardise and not data.is_table:
        raise Declined("data.standardise: under privacy.level = example, the examples' means are secret")
    declared.require_for(data.columns or () if data.is_table else (), [*data.categories, *data.left_out])


def stored(data: Dataset, x: np.ndarray, encoding: Encoding) -> np.ndarray:
    """Some of the data's inputs, as an accelerator keeps them."""
    table, columns = encoding.table, data.columns
    if not (table and columns):
        return encoding.store(x)
    if 8 * len(x) * sum(column.width for column in table) > psutil.virtual_memory().total:
        widest = max(table, key=lambda column: column.width)
        raise InputError(
            f"{data.origin}: a feature for each category does not fit in memory; {widest.name} alone makes "
            f"{widest.width:,}. Put it in data.ignore_columns."
        )
    return by_parts(lambda part: encoding.store(recoded(part, columns, data.categories, table)), x)


def _with_columns(
    encoding: Encoding, data: Dataset, config: DataConfig, rows: np.ndarray, sizes: np.ndarray
) -> Encoding:
    fewest, step = 1 if config.standardise else None, -(-len(sizes) // _MAX_SUMMARIES)
    summaries = {
        str(number): summarise(data.train.x[own], data.columns or [], data.categories, data.left_out, fewest)
        for number, own in enumerate(np.split(rows, np.cumsum(sizes)[step - 1 : -1 : step]))
    }
    # The reader has judged the columns already, on more rows.
    return with_columns(encoding, agree_on_columns(summaries, declared=list(data.categories)))


def split_rows(
    owner: np.ndarray, data: Dataset, config: DataConfig, seed: int, may_be_none: bool = False
) -> tuple[np.ndarray, np.ndarray | None, np.ndarray | None]:
    """Return the rows for training, by device, and those held out for testing and for validation."""
    rows, test, validation = np.argsort(owner, kind="stable"), None, None
    if data.test is None:
        held = hold_out(owner[rows], config.test_share, 2 * seed, None if may_be_none else "data.test_share")
        rows, test = rows[~held], rows[held]
    if config.validation_share:
        held = hold_out(owner[rows], config.validation_share, 2 * seed + 1, "data.validation_share")
        rows, validation = rows[~held], rows[held]
    return rows, test, validation


def _owners(examples: Examples, index: dict[str, int]) -> np.ndarray | None:
    if examples.device is None:
        return None
    names, places = np.unique(examples.device, return_inverse=True)
    return np.array([index.get(name, -1) for name in names.tolist()])[places]


def find_encoding(data: Dataset, config: DataConfig, own_loss: bool) -> Encoding:
    x, y = data.train.x, data.train.y
    if config.pool > 1 and (x.ndim < 3 or config.pool > min(x.shape[1:3])):
        raise InputError(f"data.pool: needs images of at least {config.pool} pixels a side, not {x.shape[1:]}")
    if (data.x_layout or data.vocabulary) and (config.standardise or config.pool > 1):
        raise InputError("data.standardise, data.pool: need inputs that are one array of numbers")
    classes = find_classes(data, config, own_loss)
    pixels, tokens = x.dtype == np.uint8 and not data.x_layout, data.vocabulary
    if data.alphabet is not None:
        tokens = len(data.alphabet) + 1
    elif x.dtype.kind in "iu" and x.dtype != np.uint8 and config.pool == 1 and not tokens:
        parts = [x] if data.test is None else [x, data.test.x]
        if all(part.dtype.kind in "iu" and part.min() >= 0 and part.max() < 2**31 - 1 for part in parts):
            tokens = max(int(part.max()) for part in parts) + 1
    label_shape = () if classes and y[0].size == 1 else y.shape[1:]
    if config.class_weights and (not classes or label_shape):
        raise InputError("data.class_weights: needs one class label an example")
    return Encoding(
        classes,
        x.shape[1:],
        label_shape,
        pixels,
        tokens,
        config.pool,
        positive=config.positive or None,
        ignores_labels=bool(classes)
        and (
            config.task == "next_token" or any(has_ignored_labels(part.y) for part in (data.train, data.test) if part)
        ),
        **{
            name: getattr(data, name)
            for name in ("columns", "alphabet", "header", "text_column", "x_layout", "y_layout")
        },
    )
