"""The battery's data. Each function returns training, validation and test examples, which no run's seed changes."""

import inspect
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.datasets import load_digits, make_friedman2

import fedjax_ssp as fs
from fedjax_ssp.data.dataset import Dataset
from fedjax_ssp.data.sources.frames import Frames

CHARACTERS = 96  # printable ASCII, and one code for all else
USERS, ITEMS = 200, 100
_WINDOW = 16
_MODULES = ("argparse", "tarfile", "_pydecimal", "pathlib", "difflib")


class Splits(NamedTuple):
    """Examples in random order. The first `held_out` are for validation, as many for testing, and the rest train."""

    x: Any  # an array, or a table
    y: np.ndarray
    held_out: int
    device: np.ndarray | None = None

    @property
    def training(self) -> slice:
        return slice(2 * self.held_out, None)

    def scored(self, on_validation: bool) -> slice:
        return slice(self.held_out) if on_validation else slice(self.held_out, 2 * self.held_out)

    def for_run(self, on_validation: bool) -> Dataset | Frames:
        """Return the training examples, with the validation or the test examples as the run's test split."""
        training, scored = self.training, self.scored(on_validation)
        if isinstance(self.x, pd.DataFrame):
            table = self.x.assign(label=self.y)
            return fs.from_frame(table[training], test=table[scored])
        device = None if self.device is None else self.device[training]
        return fs.from_arrays(self.x[training], self.y[training], device=device, test=(self.x[scored], self.y[scored]))


def _fashion(side: int, examples: int = 14_000) -> tuple[np.ndarray, np.ndarray]:
    """Return Fashion-MNIST's first images, without their margins and shrunk to `side`, and their labels."""
    train = fs.load_data(fs.load_config(None, {"data.source": "fashion_mnist"})).train
    images = np.asarray(train.x[:examples], np.float32).reshape(-1, 28, 28)[:, 2:26, 2:26] / 255
    return images.reshape(-1, side, 24 // side, side, 24 // side).mean(axis=(2, 4)), np.asarray(train.y[:examples])


def garments() -> Splits:
    images, labels = _fashion(8)
    return Splits(images[..., None], labels, 2000)


def garments_as_targets() -> Splits:
    pixels = _fashion(8)[0].reshape(-1, 64)
    return Splits(pixels, pixels, 1000)


def garment_masks() -> Splits:
    """Return noisy images, in which each pixel is background, clothing, or a shoe or bag."""
    images, labels = _fashion(8, 4000)
    masks = (images > 0.2) * (1 + np.isin(labels, (5, 7, 8, 9)))[:, None, None]
    noisy = images + np.random.default_rng(0).normal(0, 0.1, images.shape)
    return Splits(noisy[..., None].astype(np.float32), masks, 400)


def digits() -> Splits:
    x, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(y))
    return Splits(x[order] / 16, y[order], 400)


def smooth_function() -> Splits:
    """Return four noisy outputs of a random network, whose ten inputs have scales from 0.3 to 3 and are not centred."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(8000, 10))
    y = np.tanh(x @ rng.normal(size=(10, 16)) / 2) @ rng.normal(size=(16, 4))
    y = y / y.std(axis=0) + 0.3 * rng.normal(size=y.shape)
    return Splits((x + 0.5) * np.geomspace(0.3, 3, 10), (y - y.mean(axis=0)) / y.std(axis=0), 1000)


def impedance() -> Splits:
    """Return Friedman's second problem, in hundreds of ohms. One input stays below 1, and another reaches 1,760."""
    x, y = make_friedman2(6000, noise=125, random_state=0)
    return Splits(x, y / 100, 1000)


def ratings() -> Splits:
    """Return noisy ratings of rank four. Each user's are on one of two devices, and some items are far more popular."""
    rng = np.random.default_rng(0)
    popularity = 1 / np.arange(10, 10 + ITEMS)
    users, items = rng.integers(USERS, size=24_000), rng.choice(ITEMS, 24_000, p=popularity / popularity.sum())
    tastes, traits = rng.normal(0, 0.7, (USERS, 4)), rng.normal(0, 0.7, (ITEMS, 4))
    stars = 3 + (tastes[users] * traits[items]).sum(axis=1) + rng.normal(0, 0.5, len(users))
    return Splits(np.stack([users, items], axis=1), stars, 2000, users % 2)


def credit() -> Splits:
    """Return a made-up table of loans, of which about 4% default. The risk is nearly linear, and hard to predict."""
    rng, rows = np.random.default_rng(0), 20_000
    table = pd.DataFrame(
        {
            "income": rng.lognormal(10.5, 0.6, rows).round(),
            "amount": rng.lognormal(9, 0.8, rows).round(),
            "age": rng.integers(20, 75, rows),
            "utilisation": rng.beta(2, 3, rows).round(3),
            "late_payments": rng.poisson(0.4, rows),
            "accounts": rng.poisson(5, rows),
            "home": rng.choice(["rent", "own", "mortgage"], rows),
            "purpose": rng.choice(["car", "debt", "house", "study", "travel", "other"], rows),
        }
    )
    risk = 0.4 * np.log(table.amount / table.income) + 2 * table.utilisation + 0.5 * table.late_payments
    risk += 0.4 * (table.home == "rent") + 0.3 * (table.purpose == "debt") - 0.015 * table.age
    return Splits(table, (rng.random(rows) < expit(risk.to_numpy() - 3.5)).astype(int), 6000)


def rare_incomes(file: Path) -> Splits:
    """Return the Adult census with only a tenth of its high incomes, which are then 3% of the rows."""
    table = pd.read_csv(file, skipinitialspace=True).sample(frac=1, random_state=0)
    is_high = (table.pop("target") == ">50K").to_numpy()
    kept = ~is_high | (np.arange(len(table)) % 10 == 0)
    table = table.drop(columns=["fnlgwt", "education", "native_country"])
    return Splits(table[kept].reset_index(drop=True), is_high[kept].astype(int), 6000)


def _windows(texts: Sequence[str]) -> Splits:
    """Cut each text into windows, with the next characters as labels. Several texts are one device each."""
    rows, device = [], []
    for index, text in enumerate(texts):
        codes = np.frombuffer(" ".join(text.split()).encode("ascii", "replace"), np.uint8).astype(np.int32) - 32
        whole = len(codes) // (_WINDOW + 1)
        rows.append(codes[: whole * (_WINDOW + 1)].reshape(whole, -1).clip(0, CHARACTERS - 1))
        device += [index] * whole
    order = np.random.default_rng(0).permutation(len(device))
    windows = np.concatenate(rows)[order]
    return Splits(windows[:, :-1], windows[:, 1:], 400, np.array(device)[order] if len(texts) > 1 else None)


def python_sources() -> Splits:
    return _windows([inspect.getsource(import_module(name)) for name in _MODULES])


def python_manual() -> Splits:
    return _windows([" ".join(topics.values())])


def plays(file: Path) -> Splits:
    return _windows([file.read_text()])
