"""Who is held out, for testing and for validation. A person's rows stay together."""

from typing import NamedTuple

import numpy as np

from fedjax_ssp.config import DataConfig
from fedjax_ssp.data.dataset import Dataset
from fedjax_ssp.data.hashing import distinct, hashes_of, occurrence_numbers, row_hashes, scrambled
from fedjax_ssp.data.tables.spelling import is_among, tidied
from fedjax_ssp.errors import InputError

_MAX_WATCHED_CLASSES, _COMMON, _LOT_BITS = 20, 30, 36


class Split(NamedTuple):
    """Rows of the data's training part."""

    training: np.ndarray  # by device
    test: np.ndarray | None
    validation: np.ndarray | None


def split_rows(
    owner: np.ndarray, data: Dataset, config: DataConfig, seed: int, has_classes: bool, may_be_none: bool = False
) -> Split:
    """Each device holds out its share of each class."""
    group, classes = data.train.group, _strata(data, config) if has_classes and not data.reads_literally else None
    rows = np.argsort(owner.astype(np.min_scalar_type(owner.max())), kind="stable")  # a narrow type sorts far sooner
    held: list[np.ndarray | None] = []
    shares = {"test": config.test_share if data.test is None else 0, "validation": config.validation_share}
    for stream, (use, share) in enumerate(shares.items()):
        if not share:
            held.append(None)
            continue
        key = None if may_be_none else f"data.{use}_share"
        own = owner[rows], None if group is None else group[rows], None if classes is None else classes[rows]
        is_held = _hold_out_people(*own, share, 2 * seed + stream, key)
        held.append(rows[is_held])
        rows = rows[~is_held]
    return Split(rows, *held)


def split_by_lot(data: Dataset, config: DataConfig, secret: bytes) -> Split:
    """Each person alone, in secret. Under a rule that looks at the others, one more person would move many."""
    train = data.train
    ids = train.group
    if ids is None:
        labels = _label_hashes(train.y) if train.y.ndim == 1 else row_hashes(train.y, None, {})
        ids = scrambled(
            row_hashes(train.x, data.tabular.names if data.is_table else None, data.tabular.categories), labels
        )
        ids = scrambled(ids, occurrence_numbers(ids))
    draws = hashes_of((one.tobytes() for one in ids), key=secret) / 2.0**64
    test_share = config.test_share if data.test is None else 0
    parts = np.digitize(draws, [test_share, test_share + (1 - test_share) * (config.validation_share or 0)])
    test, validation, rows = (np.flatnonzero(parts == part) for part in range(3))
    if not len(rows) or (test_share and not len(test)) or (config.validation_share and not len(validation)):
        raise InputError("the draws left a part empty")
    return Split(rows, test if test_share else None, validation if config.validation_share else None)


def training_share(config: DataConfig, has_test_part: bool) -> float:
    return (1 if has_test_part else 1 - config.test_share) * (1 - (config.validation_share or 0))


def hold_out(
    owner: np.ndarray, share: float, seed: int, key: str | None, strata: np.ndarray | None = None
) -> np.ndarray:
    """Mark a share of each device's examples, always leaving it one. `owner` is sorted.

    A device's choice does not depend on the others, so a real device makes the same one alone. With a `key`
    to blame, at least one example in all is marked.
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
    held = np.empty(len(owner), bool)
    if strata is None:
        held[np.lexsort((scrambled(seed, owner, rank), owner))] = rank < quota[owner]
        return held

    # Each device lines up its classes, the rarest first, and takes examples at even distances.
    cells, places, counts = distinct(owner * (strata.max() + 1) + strata)
    lined_up = np.argsort(np.lexsort((counts, cells // (strata.max() + 1)))).astype(np.uint64)
    order = np.argsort(lined_up[places] << _LOT_BITS | scrambled(seed, owner, rank) >> 64 - _LOT_BITS)
    some = np.maximum(sizes, 1)
    by_lot = (scrambled(seed, np.arange(len(sizes)), sizes) % some.astype(np.uint64)).astype(int)
    is_due_one = 2 * counts[places[order[starts]]] * quota >= sizes
    offset = np.where(is_due_one, (sizes + 1) // 2 % some, by_lot)
    wanted = quota[owner]
    held[order] = (rank * wanted + offset[owner]) % sizes[owner] + wanted >= sizes[owner]
    return held


def _strata(data: Dataset, config: DataConfig) -> np.ndarray | None:
    """From the labels as written, which a device orders alike whether or not it knows the others'."""
    if data.train.y[0].size > 1:
        return None
    labels, places, rows = data.distinct_labels
    is_even = rows.min() >= max(_COMMON, 0.75 * rows.mean())
    if is_even and data.train.device is None and not data.is_read_from_tables:
        return None  # such arrays gain nothing, and released programs keep their figures
    if config.positive:
        return np.array([is_among(label, config.positive) for label in labels.tolist()], int)[places]
    if data.labels.numbers:
        return np.unique([data.labels.numbers[label] for label in labels.tolist()], return_inverse=True)[1][places]
    return places


def _hold_out_people(
    owner: np.ndarray, group: np.ndarray | None, classes: np.ndarray | None, share: float, seed: int, key: str | None
) -> np.ndarray:
    """`owner` is sorted. Someone with rows on several devices is decided by the first."""
    person, devices = np.arange(len(owner)), owner
    if group is not None:
        _, firsts, places = np.unique(group, return_index=True, return_inverse=True)
        person = np.argsort(np.argsort(owner[firsts], kind="stable"))[places]
        devices = np.sort(owner[firsts])
    strata = classes
    if classes is not None and group is not None:
        lowest, highest = np.full(len(devices), classes.max()), np.zeros(len(devices), int)
        np.minimum.at(lowest, person, classes)
        np.maximum.at(highest, person, classes)
        strata = lowest * (classes.max() + 1) + highest
    held = hold_out(devices, share, seed, key, strata)
    if classes is not None and key:
        _put_each_class_on_both_sides(held, devices, person, classes, seed)
    if group is not None:  # a device whose people were all decided elsewhere keeps them
        is_emptied = np.bincount(owner, ~held[person]) == 0
        held[person[is_emptied[owner]]] = False
    return held[person]


def _put_each_class_on_both_sides(
    held: np.ndarray, devices: np.ndarray, person: np.ndarray, classes: np.ndarray, seed: int
) -> None:
    """Where each device has too few of a class to be due one, all may have missed it."""
    has_room = classes.max() < max(2, held.sum())
    if (
        classes.max() >= _MAX_WATCHED_CLASSES
        or np.bincount(2 * classes + held[person], minlength=2 * classes.max() + 2).all()
    ):
        return
    for label in range(classes.max() + 1):
        members = np.flatnonzero(np.bincount(person[classes == label], minlength=len(held)))
        if len(members) and held[members].all():
            held[members[scrambled(seed, members).argmin()]] = False
        elif len(members) > 1 and not held[members].any() and has_room:
            spare = members[np.bincount(devices, ~held)[devices[members]] > 1]
            held[spare[np.argsort(scrambled(seed, spare))[:1]]] = True


def _label_hashes(y: np.ndarray) -> np.ndarray:
    """One missing value in a column makes many programs write all its `1` as `1.0`."""
    labels, places, _ = distinct(y)
    return hashes_of(tidied(str(label)).encode() for label in labels.tolist())[places]
