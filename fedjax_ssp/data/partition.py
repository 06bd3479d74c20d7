"""Partitions examples among devices, IID or not. Every example is used once, and no device is left empty."""

import numpy as np

from fedjax_ssp.config import DataConfig
from fedjax_ssp.errors import InputError


def partition(config: DataConfig, labels: np.ndarray, step_seconds: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return each example's device."""
    examples = len(labels)
    devices = len(step_seconds)
    if devices > examples:
        raise InputError(f"data.devices: {devices:,} devices, but only {examples:,} examples or people")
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
    """Return the device of each of one class's examples, in shares drawn from a Dirichlet distribution."""
    ends = np.cumsum(rng.dirichlet(np.full(devices, alpha)))
    return np.minimum(np.searchsorted(ends, (np.arange(count) + 0.5) / count), devices - 1)


def _fill_empty(owner: np.ndarray, devices: int, rng: np.random.Generator) -> np.ndarray:
    """Give each empty device one example. Drawing again until none is empty might never end."""
    empty = np.flatnonzero(np.bincount(owner, minlength=devices) == 0)
    spare = np.delete(np.arange(len(owner)), np.unique(owner, return_index=True)[1])
    owner[rng.choice(spare, len(empty), replace=False)] = empty
    return owner


def _few_labels_each(counts: np.ndarray, devices: int, each: int, rng: np.random.Generator) -> np.ndarray:
    """Return each example's device, in order of label, such that a device holds only `each` labels."""
    classes = len(counts)
    if not each <= classes <= each * devices:
        raise InputError(f"data.labels_per_device: {devices} devices with {each} each cannot hold {classes} labels")
    label_of_slot = rng.permutation(classes)[np.arange(devices * each) % classes]
    device_of_slot = np.repeat(rng.permutation(devices), each)
    owners = []
    for label, count in enumerate(counts):
        holders = device_of_slot[label_of_slot == label]
        if len(holders) > count:
            raise InputError(f"data.labels_per_device: a label with {count} examples is due on {len(holders)} devices")
        owners.append(holders[np.arange(count) % len(holders)])
    return np.concatenate(owners)
