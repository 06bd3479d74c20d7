"""Writes `events.jsonl` and `metrics.csv`, and counts the outcomes of updates."""

import csv
import io
import json
import logging
import math
import os
import re
import typing
from collections.abc import Iterable, Sequence
from typing import Any

from fedjax_ssp.core.messages import EXPLODED, FAILED, MALFORMED, OVERSHOT, Report
from fedjax_ssp.schedule import events as ev
from fedjax_ssp.storage.folder import RunFolder, finite_or_none
from fedjax_ssp.storage.lost_jobs import LostJobs
from fedjax_ssp.storage.metrics import read_metrics

KINDS: dict[Any, str] = {
    kind: re.sub("(?<=.)([A-Z])", r"_\1", kind.__name__).lower() for kind in typing.get_args(ev.Event)
}
DURATIONS = frozenset(("time", "receiving", "comparing", "training", "computing"))
_COUNTS = ("comparisons", "replacements", "refused_updates", "overshot_updates", "clipped_updates", "arrivals")
_NAMED_REFUSALS = 10
_HOPELESS_STREAK = 20
_HOPELESS_DEVICES = 200
_log = logging.getLogger(__name__)


class EventLog:
    """Holds events until the executor reports on their updates, and then logs them. Without `open`, it only counts."""

    def __init__(self, names: Sequence[str | int], columns: Sequence[str], compares_losses: bool) -> None:
        self.rows: list[dict[str, Any]] = []
        self.counts = dict.fromkeys(_COUNTS, 0)
        self.waiting: list[ev.Event] = []
        self.lost: LostJobs | None = None  # in a run of the user's own trainers
        self._names = names
        self._columns = columns
        self._compares_losses = compares_losses
        self._files: dict[str, typing.BinaryIO] = {}
        self._with_extra: set[int] = set()
        self._refused: set[int] = set()  # since the last finite update
        self._streak = 0
        self._warned: set[int] = set()
        self._training = [0.0, 0.0]  # since the last row: the sums of share times loss, and of the shares
        self._train_loss: float | None = None

    def open(self, folder: RunFolder, state: dict[str, Any] | None) -> None:
        """Cut the files back to the checkpoint, or start them anew."""
        for name in ("events", "metrics"):
            self._files[name] = file = getattr(folder, name).open("ab")
            file.truncate(state["lengths"][name] if state else 0)
        if state:
            self.rows = read_metrics(folder.metrics)
            with folder.metrics.open(encoding="utf-8", newline="") as text:
                self._columns = next(csv.reader(text))  # a continued run keeps them
        else:
            self._write_csv(self._columns)

    def close(self) -> None:
        for file in self._files.values():
            file.close()

    def flush(self) -> None:
        for file in self._files.values():
            file.flush()

    def all_refused(self, devices: int) -> bool:
        """Return whether so many updates in a row, from so many devices, were refused that the run is hopeless."""
        return self._streak >= _HOPELESS_STREAK and len(self._refused) >= min(devices, _HOPELESS_DEVICES)

    @property
    def refused_every_update(self) -> bool:
        return self.counts["refused_updates"] + self.counts["overshot_updates"] == self.counts["arrivals"] > 0

    def refused_names(self) -> list[str | int]:
        return [self._names[device] for device in sorted(self._refused)]

    def train_loss(self) -> float | None:
        """Return the mean training loss of the regular updates since the last call, or the last value if none came."""
        total, shares = self._training
        self._training = [0.0, 0.0]
        if shares:
            self._train_loss = total / shares
        elif self._streak:  # the updates since then were all refused, so that loss is out of date
            self._train_loss = None
        return self._train_loss

    def add_row(self, row: dict[str, Any]) -> None:
        self.rows.append({column: row.get(column) for column in self._columns})
        self._write_csv(list(self.rows[-1].values()))

    def settle(self, reports: Iterable[Report]) -> None:
        """Write the waiting events; there is a report for each arrival among them."""
        events = self.waiting
        self.waiting = []
        unread = iter(reports)
        for event in events:
            if self._files:
                details = zip(event._fields[2:], event[2:], strict=True)
                written = [(key, value) for key, value in details if value or key not in event._field_defaults]
                self._write_event(event, KINDS[type(event)], written)
            if self.lost:
                self.lost.note_event(event)
            match event:
                case ev.Download() if event.compares:
                    self._with_extra.add(event.device)
                case ev.Download():
                    self._with_extra.discard(event.device)
                case ev.Arrival(deferred=False) | ev.Admit():
                    self._arrival(event, next(unread))
                case ev.OfferArrival():
                    self._comparison(event, next(unread))

    def _arrival(self, event: ev.Arrival | ev.Admit, report: Report) -> None:
        if event.device in self._with_extra:
            self._with_extra.discard(event.device)
            self._comparison(event, report)
        is_rejected = isinstance(event, ev.Arrival) and event.extra and report.finite > 0 and not report.replaced
        if self.lost:
            self.lost.note_outcome(event.device, None if is_rejected else not report.finite > 0)
        if is_rejected:
            return  # these zeros are no sign of a sound run, since non-finite work loses its comparison too
        self.counts["arrivals"] += 1
        if report.factor < 1:
            self.counts["clipped_updates"] += 1
            self._write_event(event, "clipped", [("factor", report.factor)])
        if report.finite > 0:
            self._refused = set()
            self._streak = 0
            if math.isfinite(report.train_loss) and not (isinstance(event, ev.Arrival) and event.extra):
                self._training = [self._training[0] + event.share * report.train_loss, self._training[1] + event.share]
            return
        if report.finite in (OVERSHOT, EXPLODED):  # steering will mend that, so it is no sign of a hopeless run
            self.counts["overshot_updates"] += 1
            self._write_event(event, "overshot", [("exploded", report.finite == EXPLODED)])
            return
        self.counts["refused_updates"] += 1
        self._refused.add(event.device)
        self._streak += 1
        reason = {MALFORMED: "wrong shape", FAILED: "its trainer failed"}.get(report.finite, "non-finite")
        self._write_event(event, "refused", [("reason", reason)])
        if event.device not in self._warned and len(self._warned) < _NAMED_REFUSALS:
            self._warned.add(event.device)
            _log.warning("An update of device %r is kept out: %s.", self._names[event.device], reason)

    def _comparison(self, event: ev.Event, report: Report) -> None:
        replaced = bool(report.replaced and report.finite > 0)
        self.counts["replacements"] += replaced
        if not self._compares_losses:
            self._write_event(event, "replacement", [("replaced", replaced)])
            return
        self.counts["comparisons"] += 1
        losses = [("loss_latest", finite_or_none(report.loss_latest)), ("loss_copy", finite_or_none(report.loss_copy))]
        self._write_event(event, "comparison", [*losses, ("replaced", replaced)])

    def _write_event(self, event: ev.Event, kind: str, details: Iterable[tuple[str, Any]]) -> None:
        if self._files:
            name = None if event.device is None else self._names[event.device]
            line = {"time": event.time / ev.NANOSECONDS, "device": name, "kind": kind}
            line |= {key: value / ev.NANOSECONDS if key in DURATIONS else value for key, value in details}
            self._files["events"].write(_encode(line).encode() + b"\n")

    def _write_csv(self, cells: Sequence[Any]) -> None:
        if self._files:
            line = io.StringIO()
            csv.writer(line, lineterminator="\n").writerow(cells)
            self._files["metrics"].write(line.getvalue().encode())
            self._files["metrics"].flush()

    def state(self) -> dict[str, Any]:
        """Return what a checkpoint keeps, after syncing the files to the disk. No event may be waiting."""
        for file in self._files.values():
            file.flush()
            os.fsync(file.fileno())
        return {
            "lengths": {name: os.fstat(file.fileno()).st_size for name, file in self._files.items()},
            "counts": dict(self.counts),
            "with_extra": sorted(self._with_extra),
            "refused": sorted(self._refused),
            "streak": self._streak,
            "training": self._training,
            "train_loss": self._train_loss,
        } | ({"lost": self.lost.state()} if self.lost else {})

    def restore(self, state: dict[str, Any]) -> None:
        self.counts |= state["counts"]
        self._with_extra = set(state["with_extra"])
        self._refused = set(state["refused"])
        self._streak = state["streak"]
        self._training = state["training"]
        self._train_loss = state["train_loss"]
        if self.lost:
            self.lost.restore(state.get("lost", []))


_encode = json.JSONEncoder(ensure_ascii=False).encode


def read_event(line: dict[str, Any], index: dict[str | int, int]) -> ev.Event | None:
    """Return a line's scheduling event, or None for a line about values, such as a comparison."""
    kind = next((kind for kind, name in KINDS.items() if name == line["kind"]), None)
    if kind is None:
        return None
    device = None if line["device"] is None else index[line["device"]]
    line = kind._field_defaults | line | {"device": device}
    return kind(*(ev.nanoseconds(line[key]) if key in DURATIONS else line[key] for key in kind._fields))


def check_lengths(folder: RunFolder, state: dict[str, Any]) -> None:
    """Raise ValueError if a log is shorter than it was when the checkpoint was saved."""
    for name, length in state["lengths"].items():
        path = getattr(folder, name)
        if path.stat().st_size < length:
            raise ValueError(f"{path} is shorter than it was at that save")
