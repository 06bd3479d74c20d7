"""Splits examples into training, test and validation. A person's rows stay together."""

from typing import NamedTuple

import numpy as np

from fedjax_ssp.config import DataConfig
from fedjax_ssp.data.dataset import Dataset
from fedjax_ssp.data.hashing import distinct, hashes_of, occurrence_numbers, row_hashes, scrambled
from fedjax_ssp.data.tables.spelling import is_among, tidied
from fedjax_ssp.errors import InputError

_MAX_WATCHED_CLASSES = 20  # with more, a class may be absent from a split
_COMMON_CLASS = 30  # examples
_RANDOM_BITS = 36


class Split(NamedTuple):
    """Indices into `Dataset.train`."""

    training: np.ndarray  # sorted by device
    test: np.ndarray | None
    validation: np.ndarray | None


def split_rows(
    owner: np.ndarray, data: Dataset, config: DataConfig, seed: int, has_classes: bool, may_be_none: bool = False
) -> Split:
    """Return a split that is stratified by device and by class. With `may_be_none`, a held-out split may be empty."""
    group = data.train.group
    classes = _strata(data, config) if has_classes and not data.reads_literally else None
    rows = np.argsort(owner.astype(np.min_scalar_type(owner.max())), kind="stable")  # a narrow type sorts much faster
    held_out: list[np.ndarray | None] = []
    shares = {"test": config.test_share if data.test is None else 0, "validation": config.validation_share}
    for stream, (use, share) in enumerate(shares.items()):
        if use == "test" and (is_test := data.train.is_test) is not None:
            held_out.append(rows[is_test[rows]])
            rows = rows[~is_test[rows]]
            if len(np.unique(owner[rows])) < len(np.unique(owner)):
                raise InputError("data.test_where: leaves a device no row to train on. Use fewer devices.")
            continue
        if not share:
            held_out.append(None)
            continue
        key = None if may_be_none else f"data.{use}_share"
        remaining = owner[rows], None if group is None else group[rows], None if classes is None else classes[rows]
        is_held_out = _hold_out_people(*remaining, share, 2 * seed + stream, key)
        held_out.append(rows[is_held_out])
        rows = rows[~is_held_out]
    return Split(rows, *held_out)


def split_independently(data: Dataset, config: DataConfig, secret: bytes) -> Split:
    """Return a split for DP-SGD, in which a keyed hash assigns each person independently.

    A stratified split looks at the other people, so adding one person could move many.
    """
    train = data.train
    ids = train.group
    if ids is None:
        labels = _label_hashes(train.y) if train.y.ndim == 1 else row_hashes(train.y, None, {})
        ids = scrambled(
            row_hashes(train.x, data.tabular.names if data.is_table else None, data.tabular.categories), labels
        )
        ids = scrambled(ids, occurrence_numbers(ids))
    draws = hashes_of((person.tobytes() for person in ids), key=secret) / 2.0**64
    test_share = config.test_share if data.test is None else 0
    parts = np.digitize(draws, [test_share, test_share + (1 - test_share) * (config.validation_share or 0)])
    test, validation, rows = (np.flatnonzero(parts == part) for part in range(3))
    if not len(rows) or (test_share and not len(test)) or (config.validation_share and not len(validation)):
        raise InputError("the draws left a part empty")
    return Split(rows, test if test_share else None, validation if config.validation_share else None)


def training_share(config: DataConfig, has_test_part: bool) -> float:
    """Return the expected share of the examples that is trained on."""
    return (1 if has_test_part else 1 - config.test_share) * (1 - (config.validation_share or 0))


def hold_out(
    owner: np.ndarray, share: float, seed: int, key: str | None, strata: np.ndarray | None = None
) -> np.ndarray:
    """Return a mask that holds out a share of each device's examples, always leaving it one. `owner` is sorted.

    A device's choice does not depend on the other devices, so a real device makes the same choice alone. With a config
    `key` to blame, at least one example in all is held out.
    """
    sizes = np.bincount(owner)
    # A device that is due less than half an example gives one by chance, or small devices would give none at all.
    is_drawn = scrambled(seed, np.arange(len(sizes))) / 2.0**64 < share * sizes
    quota = np.minimum(np.maximum(np.floor(share * sizes + 0.5), is_drawn), np.maximum(sizes - 1, 0)).astype(int)
    if key and not quota.any():
        if sizes.max() < 2:
            remedy = "give a test part" if key == "data.test_share" else "set it to 0"
            raise InputError(f"{key}: no device has an example to spare; {remedy}, or use fewer devices")
        quota[sizes.argmax()] = 1
    starts = np.cumsum(sizes) - sizes
    rank = np.arange(len(owner)) - starts[owner]
    held_out = np.empty(len(owner), bool)
    if strata is None:
        held_out[np.lexsort((scrambled(seed, owner, rank), owner))] = rank < quota[owner]
        return held_out

    # Each device lines up its classes, the rarest first, and takes examples at even distances.
    cells, places, counts = distinct(owner * (strata.max() + 1) + strata)
    lined_up = np.argsort(np.lexsort((counts, cells // (strata.max() + 1)))).astype(np.uint64)
    order = np.argsort(lined_up[places] << _RANDOM_BITS | scrambled(seed, owner, rank) >> 64 - _RANDOM_BITS)
    divisors = np.maximum(sizes, 1)
    random_offset = (scrambled(seed, np.arange(len(sizes)), sizes) % divisors.astype(np.uint64)).astype(int)
    is_due_one = 2 * counts[places[order[starts]]] * quota >= sizes
    offset = np.where(is_due_one, (sizes + 1) // 2 % divisors, random_offset)
    wanted = quota[owner]
    held_out[order] = (rank * wanted + offset[owner]) % sizes[owner] + wanted >= sizes[owner]
    return held_out


def _strata(data: Dataset, config: DataConfig) -> np.ndarray | None:
    """Return each example's stratum, or None for no stratification.

    Strata come from the labels as written, which a device orders alike whether or not it knows the other devices'
    labels.
    """
    if data.train.y[0].size > 1:
        return None
    labels, places, rows = data.distinct_labels
    is_even = rows.min() >= max(_COMMON_CLASS, 0.75 * rows.mean())
    if is_even and data.train.device is None and not data.is_read_from_tables:
        return None  # balanced arrays gain nothing from it, and released programs keep their results
    if config.positive:
        return np.array([is_among(label, config.positive) for label in labels.tolist()], int)[places]
    if data.labels.numbers:
        return np.unique([data.labels.numbers[label] for label in labels.tolist()], return_inverse=True)[1][places]
    return places


def _hold_out_people(
    owner: np.ndarray, group: np.ndarray | None, classes: np.ndarray | None, share: float, seed: int, key: str | None
) -> np.ndarray:
    """Return a mask that holds out whole people. A person on several devices counts at the first."""
    person = np.arange(len(owner))
    devices = owner
    if group is not None:
        _, firsts, places = np.unique(group, return_index=True, return_inverse=True)
        person = np.argsort(np.argsort(owner[firsts], kind="stable"))[places]
        devices = np.sort(owner[firsts])
    strata = classes
    if classes is not None and group is not None:
        lowest = np.full(len(devices), classes.max())
        highest = np.zeros(len(devices), int)
        np.minimum.at(lowest, person, classes)
        np.maximum.at(highest, person, classes)
        strata = lowest * (classes.max() + 1) + highest
    held_out = hold_out(devices, share, seed, key, strata)
    if classes is not None and key:
        _put_each_class_on_both_sides(held_out, devices, person, classes, seed)
    if group is not None:  # a device whose people were all decided elsewhere keeps them
        is_emptied = np.bincount(owner, ~held_out[person]) == 0
        held_out[person[is_emptied[owner]]] = False
    return held_out[person]


def _put_each_class_on_both_sides(
    held_out: np.ndarray, devices: np.ndarray, person: np.ndarray, classes: np.ndarray, seed: int
) -> None:
    """Change `held_out` so that each class is in both splits. A class that is rare on every device may be missed."""
    has_room = classes.max() < max(2, held_out.sum())
    if (
        classes.max() >= _MAX_WATCHED_CLASSES
        or np.bincount(2 * classes + held_out[person], minlength=2 * classes.max() + 2).all()
    ):
        return
    for label in range(classes.max() + 1):
        members = np.flatnonzero(np.bincount(person[classes == label], minlength=len(held_out)))
        if len(members) and held_out[members].all():
            held_out[members[scrambled(seed, members).argmin()]] = False
        elif len(members) > 1 and not held_out[members].any() and has_room:
            spare = members[np.bincount(devices, ~held_out)[devices[members]] > 1]
            held_out[spare[np.argsort(scrambled(seed, spare))[:1]]] = True


def _label_hashes(y: np.ndarray) -> np.ndarray:
    """Return a hash of each label, the same for `1` and `1.0`. One missing value makes many programs write floats."""
    labels, places, _ = distinct(y)
    return hashes_of(tidied(str(label)).encode() for label in labels.tolist())[places]
