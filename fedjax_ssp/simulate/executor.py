"""What the host loop asks of an executor."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple, Protocol, TypeAlias

import jax
import numpy as np

from fedjax_ssp.core.device import Job
from fedjax_ssp.core.messages import Report
from fedjax_ssp.core.method import Change, Receipt
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.core.variables import DeviceState, Variables
from fedjax_ssp.errors import InputError
from fedjax_ssp.schedule.events import NANOSECONDS

Accelerator: TypeAlias = Any  # a `jax.Device`, which mypy sees as a type only in some orders of reading


class Rows(NamedTuple):
    """Named arrays with a leading axis of this length, which are fetched a row at a time."""

    like: dict[str, Any]  # the shape and type of one row of each
    length: int
    rows: Iterator[dict[str, np.ndarray]]


class Executor(Protocol):
    """Calls take effect in order, but the work may be done at any time before its result is needed."""

    accelerators: list[Accelerator]

    def start(self, job: Job, due: int) -> None:
        """Begin a job from the global model as it stands. A job with no regular steps makes an offer."""

    def cancel(self, device: int) -> None:
        """The device's job is lost."""

    def forget(self, device: int) -> None:
        """The device has given up its slot."""

    def receive(self, device: int, receipt: Receipt) -> None:
        """The device's update arrives. The executor fills in the receipt's `version`."""

    def commit(self, time: int) -> None:
        """Apply what has arrived to the global model."""

    def judge(self, device: int, time: int) -> None:
        """Compare the device's offer with the global model."""

    def reports(self) -> list[Report]:
        """One for each `receive` and `judge` since the last call."""

    def model(self) -> Variables:
        """The global model as it is scored and saved, valid until the next call."""

    def personal_weights(self) -> PyTree:
        """Return the personal weights (`model.personal`) with a row for each device, or None if they stay remote."""

    def device_states(self, part: Callable[[DeviceState], PyTree]) -> PyTree:
        """That part of them, with a row for each device."""

    def aggregator_state(self) -> PyTree:
        """Of an aggregator other than the plain sum. Its arrays may have a leading axis of copies."""

    def state(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Named arrays or `Rows`, valid until the next call, and a JSON document. It runs no job."""

    def restore(self, arrays: Mapping[str, np.ndarray], document: dict[str, Any]) -> None: ...


class Changes:
    """Times each change of the global model. float32 could not tell the times of a long run apart."""

    def __init__(self) -> None:
        self.last = 0

    def at(self, time: int) -> Change:
        since_last, self.last = time - self.last, time
        return Change(time / NANOSECONDS, since_last / NANOSECONDS)


def padded(devices: Collection[int], length: int) -> np.ndarray:
    """Filled up with -1, so that its shape never changes."""
    return np.array([*devices, *[-1] * (length - len(devices))], np.int32)


def _name(prefix: str, path: tuple) -> str:
    return ":".join([prefix, *(jax.tree_util.keystr((part,), simple=True) for part in path)]).replace("/", "|")


def name_arrays(prefix: str, tree: PyTree) -> dict[str, Any]:
    """Orbax refuses empty arrays, and they hold nothing."""
    named = [(_name(prefix, path), leaf) for path, leaf in jax.tree.leaves_with_path(tree) if leaf.size]
    if twice := [name for name, count in Counter(name for name, _ in named).items() if count > 1]:
        raise InputError(f"model: two arrays would be saved as {twice[0]}; leave ':' and '|' out of their names")
    return dict(named)


def find_arrays(prefix: str, shapes: PyTree, arrays: Mapping[str, np.ndarray], rows: tuple[int, ...] = ()) -> PyTree:
    """Undo `name_arrays`. `rows` is the leading shape to give an empty array."""

    def find(path: tuple, shape: Any) -> np.ndarray:
        return (
            arrays[_name(prefix, path)].astype(shape.dtype, copy=False)
            if shape.size and 0 not in rows
            else np.zeros((*rows, *shape.shape), shape.dtype)
        )

    return jax.tree.map_with_path(find, shapes)
