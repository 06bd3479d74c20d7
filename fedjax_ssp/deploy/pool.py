"""The devices' workers: starting them, and replacing one that has failed."""

import dataclasses
import json
import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from fedjax_ssp.config import Config, code_references
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.data.tables.summaries import Summary, read_summary
from fedjax_ssp.deploy.calls import Call, Calls
from fedjax_ssp.errors import InputError, RunError
from fedjax_ssp.fleet.tables import Site
from fedjax_ssp.inputs import plugins
from fedjax_ssp.net import wire
from fedjax_ssp.net.transport import Transport
from fedjax_ssp.setup.experiment import Experiment

START_SECONDS, ATTEMPTS = 600, 3
LAST_TICKET = 2**62  # it ends whatever a worker is doing
_LOOK_SECONDS = 1.0
_log = logging.getLogger(__name__)


class WorkerPool:
    """With no `sites`, the devices are imitated on this machine from the coordinator's data."""

    def __init__(self, transport: Transport, names: Sequence[str | int], sites: Sequence[Site] | None) -> None:
        self.calls, self.names, self.sites = Calls(transport), names, sites
        self.imitates = not sites or all(site.imitated for site in sites)
        self.have_own_files = bool(sites)
        self.summaries: dict[int, Summary] = {}
        self.away: set[int] = set()
        self.starting: dict[int, tuple[Call, Callable[[int, dict[str, Any]], None]]] = {}
        self.without_machine: set[int] = set()
        self.failures: Counter[int] = Counter()  # since each device's last update
        self.earlier: Encoding | None = None  # of a run that is continued by the rules with which it began
        self._transport, self._next_look = transport, 0.0

    def start(self) -> None:
        for device in range(len(self.names)):
            self._transport.connect(device)

    def describe(self, device: int) -> str:
        node = self.sites[device].node if self.sites else None
        return f"Device {self.names[device]!r}" + (f" on node {node}" if node else "")

    def present(self) -> list[int]:
        return [device for device in range(len(self.names)) if device not in self.away]

    def may_return(self) -> set[int]:
        return self.without_machine

    def survey(self) -> dict[str, Summary]:
        """Have each device read its file. Return the summaries by a name fit for messages."""
        assert self.sites
        answers = self._gather([self._open(device) for device in self.present()])
        if problems := [f"{self.describe(at)}: {one['error']}" for at, one in enumerate(answers) if "error" in one]:
            raise InputError("\n".join(problems))
        self.summaries = dict(enumerate(read_summary(answer["summary"]) for answer in answers))
        return {f"{self.describe(at)}, {self.sites[at].data}": summary for at, summary in self.summaries.items()}

    def prepare(self, experiment: Experiment) -> list[int]:
        """Wait until every device has built and compiled the task. Return the nanoseconds of their steps."""
        self._experiment = experiment
        _log.info("Starting %d devices.", len(self.names))
        return [answer["step_time"] for answer in self._gather([self._prepare(device) for device in self.present()])]

    def round_trip(self, device: int) -> int:
        """The nanoseconds of a call that carries nothing."""

        def once() -> int:
            started = time.monotonic_ns()
            self._gather([self.calls.ask(device, "interrupt", START_SECONDS, ticket=-1)])
            return time.monotonic_ns() - started

        return min(once() for _ in range(3))

    def fail(self, device: int, cause: str) -> None:
        self.dismiss(device)
        self.failures[device] += 1
        again = self.failures[device] <= ATTEMPTS
        outlook = "It may rejoin." if again else "It is left out from now on."
        _log.warning("%s has failed: %s. %s", self.describe(device), cause.rstrip("."), outlook)
        if again:
            self.without_machine.add(device)

    def dismiss(self, device: int) -> None:
        if device not in self.away or device in self.starting:
            self.calls.ask(device, "interrupt", 0, ticket=LAST_TICKET)  # a thread cannot be killed
        self._transport.disconnect(device)
        self.calls.fail(device, "it is gone")
        del self.calls.lost[device]
        self.away.add(device)
        self.starting.pop(device, None)

    def recover(self) -> bool:
        """Take the next steps in bringing failed devices back. Return whether one is back."""
        away = len(self.away)
        for device in filter(self._transport.connect, self._due_for_a_try()):
            self.without_machine.remove(device)
            first = (self._open, self._opened) if self.have_own_files else (self._prepare, self._back)
            self.starting[device] = first[0](device), first[1]
        for device, (call, then) in list(self.starting.items()):
            if call.is_over:
                self.fail(device, str(call.failure)) if call.answer is None else then(device, call.answer)
        return len(self.away) < away

    def _due_for_a_try(self) -> list[int]:
        if time.monotonic() < self._next_look:
            return []
        self._next_look = time.monotonic() + _LOOK_SECONDS
        return sorted(self.without_machine)

    def _opened(self, device: int, answer: dict[str, Any]) -> None:
        if "error" in answer or read_summary(answer["summary"]).digest != self.summaries[device].digest:
            self.fail(device, answer.get("error", "its data file has changed"))
        else:
            self.starting[device] = self._prepare(device), self._back

    def _back(self, device: int, _: dict[str, Any]) -> None:
        del self.starting[device]
        self.away.remove(device)
        _log.info("%s is back.", self.describe(device))

    def _open(self, device: int) -> Call:
        assert self.sites
        return self.calls.ask(
            device, "open", START_SECONDS, path=self.sites[device].data, earlier=as_json(self.earlier)
        )

    def _prepare(self, device: int) -> Call:
        experiment = self._experiment
        task, data, pretrained = experiment.task, experiment.federation.data, experiment.network.pretrained
        examples = None if self.have_own_files else data.examples_of(device)._asdict()
        named = code_references(experiment.config) if experiment.config.is_served else []
        return self.calls.ask(
            device,
            "prepare",
            START_SECONDS,
            config=self._config_to_send().model_dump_json(),
            encoding=as_json(task.objective.encoding),
            picked_by=[name for name, plan in experiment.plans.items() if device in plan.picked],
            start=wire.arrays(task.start.without_base()),
            base=pretrained and pretrained.digest,
            examples=examples,
            disclosed_size=None if self.have_own_files else int(data.public_sizes[device]),
            code={name: plugins.source_digest(name, key) for key, name in named},
        )

    def _config_to_send(self) -> Config:
        return self._experiment.config

    def _gather(self, calls: list[Call]) -> list[dict[str, Any]]:
        self.calls.wait_for(calls)
        if failed := next((call for call in calls if call.answer is None), None):
            raise RunError(f"{self.describe(failed.device)} could not start: {failed.failure}")
        return [call.answer or {} for call in calls]


def as_json(encoding: Encoding | None) -> str | None:
    return json.dumps(dataclasses.asdict(encoding)) if encoding else None
