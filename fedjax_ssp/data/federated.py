"""A data set spread over a fleet, encoded for the model."""

from dataclasses import dataclass, replace

import numpy as np

from fedjax_ssp.config import DataConfig
from fedjax_ssp.data.dataset import Dataset, Examples
from fedjax_ssp.data.encoding import Encoding, find_classes, moments
from fedjax_ssp.data.partition import hold_out, partition
from fedjax_ssp.errors import InputError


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

    @property
    def offsets(self) -> np.ndarray:
        return np.cumsum(self.sizes) - self.sizes

    @property
    def examples(self) -> int:
        return len(self.x) + (0 if self.test_is_held_out else len(self.test.x))

    def rows_of(self, devices: np.ndarray) -> np.ndarray:
        sizes = self.sizes[devices]
        return self.rows[np.repeat(self.offsets[devices] - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum())]


def federate(data: Dataset, config: DataConfig, step_seconds: np.ndarray, seed: int, own_loss: bool) -> FederatedData:
    rng = np.random.default_rng([seed, 1])
    encoding = _encoding(data, config, own_loss)
    y = encoding.encode_labels(data.train.y, data.label_numbers)
    index = {name: device for device, name in enumerate(data.device_names() or ())}
    owner = _owners(data.train, index)
    if owner is None:
        owner = partition(config, y, step_seconds, rng)

    def split_off(rows: np.ndarray, share: float, key: str) -> tuple[np.ndarray, np.ndarray]:
        held = hold_out(owner[rows], share, rng, key)
        return rows[~held], rows[held]

    rows = np.argsort(owner, kind="stable")
    if data.test is None:
        rows, test_rows = split_off(rows, config.test_share, "data.test_share")
    if config.validation_share:
        rows, validation_rows = split_off(rows, config.validation_share, "data.validation_share")
    if config.standardise:
        mean, deviation = moments(encoding, data.train.x[rows])
        encoding = replace(encoding, mean=mean, deviation=deviation, tokens=None)

    whole = Examples(encoding.store(data.train.x), y, owner)
    if data.test is None:
        test = whole.take(test_rows)
    else:
        test_y = encoding.encode_labels(data.test.y, data.label_numbers)
        test = Examples(encoding.store(data.test.x), test_y, _owners(data.test, index))
    validation = whole.take(validation_rows) if config.validation_share else None
    return FederatedData(whole.x, y, rows, np.bincount(owner[rows]), test, validation, encoding, data.test is None)


def _owners(examples: Examples, index: dict[str, int]) -> np.ndarray | None:
    if examples.device is None:
        return None
    names, places = np.unique(examples.device, return_inverse=True)
    return np.array([index.get(name, -1) for name in names.tolist()])[places]


def _encoding(data: Dataset, config: DataConfig, own_loss: bool) -> Encoding:
    x, y = data.train.x, data.train.y
    if config.pool > 1 and (x.ndim < 3 or config.pool > min(x.shape[1:3])):
        raise InputError(f"data.pool: needs images of at least {config.pool} pixels a side, not {x.shape[1:]}")
    classes = find_classes(data, config.task, own_loss)
    pixels, tokens = x.dtype == np.uint8, None
    if data.alphabet is not None:
        tokens = len(data.alphabet) + 1
    elif x.dtype.kind in "iu" and not pixels and config.pool == 1:
        parts = [x] if data.test is None else [x, data.test.x]
        if all(part.min() >= 0 and part.max() < 2**31 - 1 for part in parts):
            tokens = max(int(part.max()) for part in parts) + 1
    label_shape = () if classes and y[0].size == 1 else y.shape[1:]
    return Encoding(
        classes, x.shape[1:], label_shape, pixels, tokens, config.pool, columns=data.columns, alphabet=data.alphabet
    )
