"""Deals examples out to devices. Every example is used once, and no device is left empty."""

import numpy as np

from fedjax_ssp.config import DataConfig
from fedjax_ssp.errors import InputError


def partition(config: DataConfig, labels: np.ndarray, step_seconds: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return each example's device."""
    examples, devices = len(labels), len(step_seconds)
    if devices > examples:
        raise InputError(f"data.devices: {devices:,} devices, but only {examples:,} examples")
    order = rng.permutation(examples)
    owner = np.empty(examples, np.int64)
    in_equal_parts = np.arange(examples) * devices // examples
    if config.partition == "iid":
        owner[order] = in_equal_parts
        return owner
    if labels.ndim > 1 or (config.partition != "by_speed" and labels.dtype.kind == "f"):
        raise InputError(f"data.partition: {config.partition} needs one class label an example")
    by_label = order[np.argsort(labels[order], kind="stable")]
    if config.partition == "by_speed":
        owner[by_label] = np.argsort(step_seconds, kind="stable")[in_equal_parts]
        return owner
    counts = np.unique(labels, return_counts=True)[1]
    if config.partition == "labels":
        owner[by_label] = _few_labels_each(counts, devices, config.labels_per_device, rng)
        return owner
    owner[by_label] = np.concatenate([_dirichlet(count, devices, config.alpha, rng) for count in counts])
    return _fill_empty(owner, devices, rng)


def _dirichlet(count: int, devices: int, alpha: float, rng: np.random.Generator) -> np.ndarray:
    ends = np.cumsum(rng.dirichlet(np.full(devices, alpha)))
    return np.minimum(np.searchsorted(ends, (np.arange(count) + 0.5) / count), devices - 1)


def _fill_empty(owner: np.ndarray, devices: int, rng: np.random.Generator) -> np.ndarray:
    """Give each empty device one example. Drawing again until none is empty might never end."""
    empty = np.flatnonzero(np.bincount(owner, minlength=devices) == 0)
    spare = np.delete(np.arange(len(owner)), np.unique(owner, return_index=True)[1])
    owner[rng.choice(spare, len(empty), replace=False)] = empty
    return owner


def _few_labels_each(counts: np.ndarray, devices: int, each: int, rng: np.random.Generator) -> np.ndarray:
    classes = len(counts)
    if not each <= classes <= each * devices:
        raise InputError(f"data.labels_per_device: {devices} devices with {each} each cannot hold {classes} labels")
    label_of_seat = rng.permutation(classes)[np.arange(devices * each) % classes]
    device_of_seat = np.repeat(rng.permutation(devices), each)
    owners = []
    for label, count in enumerate(counts):
        holders = device_of_seat[label_of_seat == label]
        if len(holders) > count:
            raise InputError(f"data.labels_per_device: a label with {count} examples is due on {len(holders)} devices")
        owners.append(holders[np.arange(count) % len(holders)])
    return np.concatenate(owners)


def hold_out(owner: np.ndarray, share: float, seed: int, key: str | None) -> np.ndarray:
    """Mark a share of each device's examples, always leaving it one. `owner` is sorted.

    A device's choice does not depend on the others, so a real device makes the same one alone. With a `key`
    to blame, at least one example in all is marked.
    """
    sizes = np.bincount(owner)
    # A device that is due less than half an example gives one by lot, or small devices would give none at all.
    lot = _scrambled(seed, np.arange(len(sizes))) / 2.0**64 < share * sizes
    quota = np.minimum(np.maximum(np.floor(share * sizes + 0.5), lot), np.maximum(sizes - 1, 0))
    if key and not quota.any():
        if sizes.max() < 2:
            raise InputError(f"{key}: no device has an example to spare; give a test part, or use fewer devices")
        quota[sizes.argmax()] = 1
    rank = np.arange(len(owner)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    order = np.lexsort((_scrambled(seed, owner, rank), owner))
    held = np.empty(len(owner), bool)
    held[order] = rank < quota[owner[order]]
    return held


def _scrambled(*parts: int | np.ndarray) -> np.ndarray:
    """Hash whole numbers, with SplitMix64's finaliser."""
    state = np.ones(1, np.uint64)
    for part in parts:
        state = state + np.asarray(part).astype(np.uint64)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            state = (state ^ (state >> shift)) * np.uint64(factor)
    return state
