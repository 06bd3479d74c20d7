"""Reads the fleet table and the availability table."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedjax_ssp.config import MAX_DEVICES
from fedjax_ssp.data.tables.formats import Table, read_table
from fedjax_ssp.errors import InputError, suggest
from fedjax_ssp.inputs.paths import local_path
from fedjax_ssp.schedule.events import nanoseconds
from fedjax_ssp.schedule.fleet import Fleet

_LINK_COLUMNS = ("download_mbps", "upload_mbps", "latency_seconds")
_KNOWN_COLUMNS = ("device", "step_seconds", "node", "data", *_LINK_COLUMNS)
_LINK_WORDS = {"up|out": "upload_mbps", "down|dl": "download_mbps", "ping|rtt|delay|lag": "latency_seconds"}
_MIN_STEP_SECONDS = 1e-7
_MAX_SECONDS = 1e12
_SUMMARY_ROWS = ("total", "totals", "grand total", "sum", "average")
_log = logging.getLogger(__name__)


class DeviceLocation(NamedTuple):
    """Where a real device runs, and where its data is."""

    node: str
    data: str
    imitated: bool  # it runs on this machine, slowed to the table's speeds


def read_sites(path: Path, on_cluster: bool) -> dict[str, DeviceLocation] | None:
    """Return where each device runs and its data lies, or None if the fleet table has no column `data`.

    On a cluster, a path is left to its node. On this machine, a relative path starts from the table's folder.
    """
    table = read_table(path, ["device", "node", "data"] if on_cluster else ["device"])
    if "data" not in table.columns:
        return None
    names = list(_rows_by_device(table))
    files = table.text("data").tolist()
    if on_cluster:
        rows = zip(names, table.text("node").tolist(), files, strict=True)
        return {name: DeviceLocation(node, file, imitated=False) for name, node, file in rows}
    files = [str(local_path(file, f"{path}, column data", path.parent)) for file in files]
    imitated = "step_seconds" in table.columns
    return {name: DeviceLocation("", file, imitated) for name, file in zip(names, files, strict=True)}


def _rows_by_device(table: Table) -> dict[str, int]:
    if len(table.cells) > MAX_DEVICES:
        raise InputError(f"{table.path}: {len(table.cells):,} devices, but the limit is {MAX_DEVICES:,}")
    row_of: dict[str, int] = {}
    for row, name in enumerate(table.text("device").tolist()):
        if row_of.setdefault(name, row) != row:
            raise table.error(row, f"device {name!r} is already on line {table.cells.index[row_of[name]]}")
    if row and name.casefold() in _SUMMARY_ROWS:
        raise table.error(row, f"{name!r} looks like a row of totals; delete it, or give the device another name")
    return row_of


def read_fleet(path: Path, data_names: Sequence[str] | None, skips_others: bool = False) -> tuple[Fleet, list[str]]:
    """Return the fleet and its devices' names, in the order of `data_names` where the data has them.

    A row for any other device is refused, unless `skips_others`.
    """
    table = read_table(path, ["device", "step_seconds"])
    _name_unknown_columns(table)
    row_of = _rows_by_device(table)
    names = list(row_of)

    steps = table.numbers("step_seconds")
    down = table.numbers("download_mbps", math.inf)
    up = table.numbers("upload_mbps", math.inf)
    latency = table.numbers("latency_seconds", 0.0)
    table.require((steps > 0) & (steps <= _MAX_SECONDS), "step_seconds", "must be above 0 and at most 1e12")
    table.require(steps >= _MIN_STEP_SECONDS, "step_seconds", "must be at least 1e-7")
    table.require(down >= 1e-9, "download_mbps", "must be above 0")
    table.require(up >= 1e-9, "upload_mbps", "must be above 0")
    table.require((latency >= 0) & (latency <= _MAX_SECONDS), "latency_seconds", "must be from 0 to 1e12")

    if data_names is not None:
        if missing := [name for name in data_names if name not in row_of]:
            raise InputError(f"{path}: no row for the data's device {missing[0]!r} ({len(missing)} missing in all)")
        if not skips_others and (unknown := set(names).difference(data_names)):
            row = min(row_of[name] for name in unknown)
            raise table.error(row, f"device {names[row]!r} has no examples in the data")
        names = list(data_names)
    order = [row_of[name] for name in names]
    return Fleet(steps[order], down[order], up[order], latency[order]), names


def _name_unknown_columns(table: Table) -> None:
    """Warn of columns that are not used. A link under another name would otherwise silently be instant."""
    absent = [link for link in _LINK_COLUMNS if link not in table.columns]
    for name in table.columns:
        if name in _KNOWN_COLUMNS:
            continue
        if near := [link for link in absent if name.startswith(link[:4])]:
            raise InputError(f"{table.path}: unknown column {name}. Did you mean {near[0]}?")
        likely = [link for words, link in _LINK_WORDS.items() if link in absent and re.search(words, name)]
        advice = f" If it describes the link, name it {' or '.join(likely or absent)}." if absent else ""
        _log.warning("%s: the column %s is not used.%s", table.path, name, advice)


def read_availability(path: Path, names: Sequence[str], skips_others: bool = False) -> dict[int, list[int]]:
    """Return the times at which each device joins and leaves. Intervals that touch or overlap are one."""
    table = read_table(path, ["device", "online_from", "online_until"])
    starts = table.numbers("online_from")
    ends = table.numbers("online_until", math.inf)
    table.require((starts >= 0) & (starts <= _MAX_SECONDS), "online_from", "must be from 0 to 1e12")
    table.require(ends >= starts, "online_until", "must not be before online_from")
    index = {name: device for device, name in enumerate(names)}
    intervals: defaultdict[int, list[tuple[int, float]]] = defaultdict(list)
    for row, name in enumerate(table.text("device").tolist()):
        if name not in index and skips_others:
            continue
        if name not in index:
            raise table.error(row, f"device {name!r} is not in the fleet.{suggest(name, names[:1000])}")
        end = nanoseconds(ends[row]) if ends[row] <= _MAX_SECONDS else math.inf
        intervals[index[name]].append((nanoseconds(starts[row]), end))
    return {device: _switches(spans) for device, spans in intervals.items()}


def _switches(intervals: list[tuple[int, float]]) -> list[int]:
    times: list[float] = []
    for start, end in sorted(intervals):
        if times and start <= times[-1]:
            times[-1] = max(times[-1], end)
        elif end > start:
            times += [start, end]
    return [int(time) for time in times if np.isfinite(float(time))]
