"""Turns FedScale's two pickled tables into a fleet table and an availability table."""

import codecs
import csv
import math
import pickle
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_ssp.errors import InputError
from fedjax_ssp.inputs.text import as_spreadsheet_text

_MAX_BYTES = 2**30
_MAX_INTERVALS = 50_000_000
_MBPS_PER_KBPS = 1024 / 1e6


class _NumberType:
    """Stands in for a pickled NumPy dtype, so that none of NumPy's own unpickling code runs."""

    def __init__(self, code: str, *_: Any) -> None:
        self.dtype = np.dtype(code)
        if self.dtype.kind not in "biuf":
            raise pickle.UnpicklingError(f"it holds NumPy values of type {code}, which are not numbers")

    def __setstate__(self, state: tuple) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])

    def read(self, raw: bytes | str) -> list:
        return np.frombuffer(raw.encode("latin1") if isinstance(raw, str) else raw, self.dtype).tolist()


class _NumberList(list):
    """Stands in for a pickled NumPy array."""

    def __init__(self, *_: Any) -> None:
        super().__init__()

    def __setstate__(self, state: tuple) -> None:
        self.extend(state[2].read(state[4]))


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            "collections.OrderedDict": OrderedDict,
            "_codecs.encode": lambda text, _: codecs.encode(text, "latin1"),
            "numpy.dtype": _NumberType,
            "numpy.ndarray": _NumberList,
            "numpy.core.multiarray._reconstruct": _NumberList,
            "numpy.core.multiarray.scalar": lambda number_type, raw: number_type.read(raw)[0],
            "numpy.core.numeric._frombuffer": lambda raw, number_type, *_: number_type.read(raw),
        }
        found = allowed.get(f"{module}.{name}".replace("numpy._core", "numpy.core"))
        if found is None:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}; only plain containers and numbers are read")
        return found


def _read(path: Path) -> dict[Any, Any]:
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise ValueError("it is larger than the limit of 1 GiB")
        with path.open("rb") as file:
            table = _PlainUnpickler(file, encoding="latin1").load()
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise InputError(f"{path}: cannot be read as a FedScale table: {error}") from error
    if not isinstance(table, dict) or not table:
        raise InputError(f"{path}: expected a dict keyed by device id")
    return table


def convert(capacity: Path, trace: Path | None, out: Path, batch_size: int, days: float, devices: int | None) -> int:
    """Write `devices.csv` and, given a trace, `online.csv` into `out`. Return the number of devices."""
    speeds = dict(list(_read(capacity).items())[:devices])
    tables = {"devices.csv": [("device", "step_seconds", "download_mbps", "upload_mbps")]}
    tables["devices.csv"] += _rows(capacity, speeds, lambda entry: [_speeds(entry, batch_size)])
    if trace:
        traces = list(_read(trace).values())
        if strange := [device for device in speeds if not str(device).isdecimal()]:
            raise InputError(f"{capacity}: the id {strange[0]!r} is no whole number, so it has no trace")
        # As in FedScale, which has far fewer traces than devices.
        hours = {device: traces[int(device) % len(traces)] for device in speeds}
        tables["online.csv"] = [("device", "online_from", "online_until")]  # type: ignore[list-item]
        tables["online.csv"] += _rows(trace, hours, lambda entry: list(_intervals(entry, days * 86400)) or [(0, 0)])
    if existing := [name for name in tables if (out / name).exists()]:
        raise InputError(f"{out / existing[0]} exists already; choose another --out")
    out.mkdir(parents=True, exist_ok=True)
    for name, rows in tables.items():
        with (out / name).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(rows)
    return len(speeds)


def _rows(path: Path, table: dict[Any, Any], rows_of: Any) -> list[Any]:
    rows: list[Any] = []
    for device, entry in table.items():
        name = as_spreadsheet_text(str(device))
        try:
            rows += [(name, *row) for row in rows_of(entry)]
        except KeyError as error:
            raise InputError(f"{path}: device {device!r} has no {error}") from error
        except (TypeError, ValueError, OverflowError) as error:
            raise InputError(f"{path}: device {device!r}: {error}") from error
        if len(rows) > _MAX_INTERVALS:
            raise InputError(f"{path}: over {_MAX_INTERVALS:,} intervals; lower --days or --devices")
    return rows


def _speeds(entry: dict[str, Any], batch_size: int) -> tuple[float, float, float]:
    forward_ms = float(entry["computation"])
    kbps = float(entry["communication"])
    if not (0 < forward_ms < math.inf and 0 < kbps < math.inf):
        raise ValueError("computation and communication must be above 0")
    return 3 * batch_size * forward_ms / 1000, kbps * _MBPS_PER_KBPS, kbps * _MBPS_PER_KBPS


def _intervals(entry: dict[str, Any], horizon: float) -> Iterator[tuple[float, float]]:
    period = float(entry["finish_time"])
    starts = list(entry["active"])
    ends = list(entry["inactive"])
    if not period > 0 or horizon / period * max(1, len(starts)) > _MAX_INTERVALS:
        raise ValueError(f"finish_time is too short: {period}")
    if len(starts) - len(ends) not in (0, 1):
        raise ValueError("active and inactive differ in length")
    for repeat in range(max(1, math.ceil(horizon / period))):
        offset = repeat * period if repeat else 0.0
        for start, end in zip(starts, [*ends, period], strict=False):
            if offset + start < horizon:
                yield offset + start, min(offset + end, horizon)
