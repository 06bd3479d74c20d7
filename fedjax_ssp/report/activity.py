"""What each device did and when, from `events.jsonl`."""

import itertools
import json
from array import array
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_ssp.features import FEATURES

STATES = ("training", "extra steps", "comparing", "sending", "waiting", "no slot", "offline")
TRAINING, EXTRA, COMPARING, SENDING, WAITING, NO_SLOT, OFFLINE = range(len(STATES))
_MAX_LANES = 40
_LEAD_BINS = 400

Name = str | int


class Lane:
    """One device's states, each lasting until the next begins."""

    def __init__(self) -> None:
        self.starts, self.states = array("d", [-1.0]), array("b", [OFFLINE])

    def begin(self, time: float, state: int) -> None:
        self.starts.append(max(time, self.starts[-1]))
        self.states.append(state)

    def at(self, times: np.ndarray) -> np.ndarray:
        return np.array(self.states)[np.searchsorted(self.starts, times, "right") - 1]


@dataclass
class Activity:
    end: float
    step_seconds: dict[Name, float]  # of every device, the fastest first
    lanes: dict[Name, Lane]  # of a few devices, evenly spread by speed
    highest_leads: np.ndarray  # in equal parts of the run; NaN where nothing arrived
    updates: Counter[Name] = field(default_factory=Counter)
    kept: Counter[Name] = field(default_factory=Counter)
    rejected: Counter[Name] = field(default_factory=Counter)
    refused: Counter[Name] = field(default_factory=Counter)
    scaled: Counter[Name] = field(default_factory=Counter)  # messages that a transform has shortened
    cut_off: defaultdict[Name, float] = field(default_factory=lambda: defaultdict(float))  # sums of the shares lost
    extra_jobs: Counter[Name] = field(default_factory=Counter)
    marks: dict[Name, str] = field(default_factory=dict)  # a word for each device that is set apart
    slowest_job: float = 0.0

    def share_cut_off(self, device: Name) -> float:
        """How much of its length a message of the device lost, on average."""
        return self.cut_off[device] / max(1, self.updates[device] + self.extra_jobs[device])

    def leads_by_round(self) -> np.ndarray:
        """`highest_leads` in parts that each span the slowest job, so that the rhythm of the rounds does not show."""
        width = int(min(_LEAD_BINS, self.slowest_job / self.end * _LEAD_BINS + 1))
        return np.fmax.reduceat(self.highest_leads, np.arange(0, _LEAD_BINS - width + 1, width))

    def lead_varies(self) -> bool:
        """Behind a gate, it is at the threshold from the first rounds on."""
        leads = self.leads_by_round()[1:]
        return len(np.unique(leads[~np.isnan(leads)])) > 1

    def record(self, event: dict[str, Any]) -> None:
        time, device, kind = event["time"], event["device"], event["kind"]
        if kind == "arrival" and event.get("extra"):
            self.extra_jobs[device] += 1
        elif kind == "arrival":
            self.updates[device] += 1
            self.slowest_job = max(self.slowest_job, event["receiving"] + event["training"])
            part = min(int(time / self.end * _LEAD_BINS), _LEAD_BINS - 1)
            if not self.highest_leads[part] >= event["lead"]:
                self.highest_leads[part] = event["lead"]
        elif kind in ("comparison", "replacement"):
            (self.kept if event["replaced"] else self.rejected)[device] += 1
        elif kind == "refused":
            self.refused[device] += 1
        elif "factor" in event:
            self.scaled[device] += 1
            self.cut_off[device] += 1 - event["factor"]
        if device in self.lanes:
            _mark(self.lanes[device], event)


def _mark(lane: Lane, event: dict[str, Any]) -> None:
    """How a job or a hold was spent is told by the event that ends it."""
    time, since = event["time"], lane.starts[-1]
    match event["kind"]:
        case "join" | "end_turn":
            lane.begin(time, NO_SLOT)
        case "leave":
            lane.begin(time, OFFLINE)
        case "download" | "offer":
            lane.begin(time, SENDING)
        case "hold":
            lane.begin(time, WAITING)
        case "arrival" if event.get("extra"):  # its steps come before the comparison
            trained = since + event["receiving"] + event["training"]
            lane.begin(since + event["receiving"], EXTRA)
            lane.begin(trained, COMPARING)
            lane.begin(min(time, trained + event["comparing"]), SENDING)
        case "arrival":
            compared = since + event["receiving"] + event["comparing"]
            lane.begin(since + event["receiving"], COMPARING)
            lane.begin(compared, TRAINING)
            lane.begin(min(time, compared + event["training"]), SENDING)
        case "drop" if event["computing"]:
            lane.begin(time - event["computing"], TRAINING)
        case "release":
            lane.states[-1] = EXTRA
            lane.begin(min(time, since + event["computing"]), WAITING)


def read_activity(events: Path, manifest: Mapping[str, Any], summary: Mapping[str, Any]) -> Activity:
    end, speeds = summary["time"], summary.get("step_seconds", manifest["step_seconds"])  # a real run measures them
    by_speed = dict(sorted(zip(manifest["devices"], speeds, strict=True), key=lambda pair: pair[1]))
    names = list(by_speed)
    shown = np.unique(np.linspace(0, len(names) - 1, _MAX_LANES).round().astype(int))
    activity = Activity(end or 1.0, by_speed, {names[at]: Lane() for at in shown}, np.full(_LEAD_BINS, np.nan))
    activity.marks = {name: word for one in FEATURES for name, word in one.marked_devices(summary).items()}
    with events.open(encoding="utf-8", newline="\n") as lines:
        # A run that goes on may be in the middle of a line.
        for event in map(json.loads, itertools.takewhile(lambda line: line.endswith("\n"), lines)):
            if event["time"] > end:
                break
            activity.record(event)
    if activity.updates.total() < summary.get("updates", 0):
        raise ValueError("it is cut short")
    for lane in activity.lanes.values():
        # The log does not say how the job or hold in progress at the stop was being spent.
        if lane.states[-1] in (SENDING, WAITING):
            lane.begin(lane.starts[-1], -1)
    return activity
