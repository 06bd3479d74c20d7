"""The devices' workers: starting them, and replacing one that has failed."""

import enum
import json
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from fedjax_ssp.config import Config, code_references
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.data.tables.schema.file_summary import Summary, read_summary
from fedjax_ssp.deploy.calls import Call, Calls
from fedjax_ssp.deploy.messages import LAST_TICKET, A, Answer, Interrupt, Open, Opened, Order, Prepare, Prepared
from fedjax_ssp.errors import InputError, RunError
from fedjax_ssp.fleet.tables import DeviceLocation
from fedjax_ssp.inputs import plugins
from fedjax_ssp.net import wire
from fedjax_ssp.net.transport import Failure, Transport
from fedjax_ssp.setup.experiment import Experiment

START_SECONDS = 600
ATTEMPTS = 3
_LOOK_SECONDS = 1.0
_log = logging.getLogger(__name__)


class Stage(enum.Enum):
    """How far a device has come. It passes through the first five in order, and a failure sends it back."""

    ABSENT = enum.auto()  # not connected; the pool keeps trying
    OPENING = enum.auto()  # reading its file
    OPENED = enum.auto()  # waiting for the task, or for the questions of an analysis
    PREPARING = enum.auto()  # building and compiling the task
    READY = enum.auto()  # for jobs
    DISMISSED = enum.auto()  # not connected, and not tried again


@dataclass
class WorkerRecord:
    """What a pool knows of one device."""

    name: str | int
    stage: Stage = Stage.ABSENT
    call: Call | None = None  # the order that it follows while it is opening or preparing
    summary: Summary | None = None  # of its own file
    failures: int = 0  # since its last update


R = TypeVar("R", bound=WorkerRecord)


class Pool(ABC, Generic[R]):
    """Takes each device through its stages. A device's number is its place in `records`."""

    def __init__(
        self, transport: Transport, records: list[R], on_answer: Callable[[int, Answer], None] | None = None
    ) -> None:
        self.calls = Calls(transport, on_answer)
        self.records = records
        self._transport = transport

    @abstractmethod
    def describe(self, device: int) -> str:
        """Return the device's name for messages."""

    @abstractmethod
    def fail(self, device: int, failure: Failure) -> None:
        """Disconnect a device that has failed, and decide when to try it again."""

    @abstractmethod
    def _due_for_a_try(self) -> list[int]:
        """Return the absent devices to connect to now."""

    @abstractmethod
    def _connected(self, device: int) -> None:
        """Give a device its first order."""

    @abstractmethod
    def _answered(self, device: int, answer: Any) -> None:
        """Move a device on that has finished opening or preparing."""

    def at(self, *stages: Stage) -> list[int]:
        """Return the devices that are at any of these stages."""
        return [device for device, record in enumerate(self.records) if record.stage in stages]

    def ready(self) -> list[int]:
        return self.at(Stage.READY)

    def is_ready(self, device: int) -> bool:
        return self.records[device].stage is Stage.READY

    def starting(self) -> list[int]:
        return self.at(Stage.OPENING, Stage.PREPARING)

    def note_update(self, device: int) -> None:
        """Forgive the earlier failures of a device whose update has arrived."""
        self.records[device].failures = 0

    def dismiss(self, device: int, stage: Stage = Stage.DISMISSED) -> None:
        """Stop and disconnect a device. With `Stage.ABSENT`, it is tried again."""
        record = self.records[device]
        if record.stage in (Stage.OPENING, Stage.PREPARING, Stage.READY):
            self.calls.ask(device, Interrupt(LAST_TICKET), 0)  # a thread cannot be killed
        self.calls.disconnect(device)
        record.stage = stage
        record.call = None

    def recover(self) -> bool:
        """Take the next steps in bringing absent devices in. Return whether one has become ready."""
        for device in self._due_for_a_try():
            if self._transport.connect(device):
                self._connected(device)
        has_come = False
        for device, record in enumerate(self.records):
            call = record.call
            if call is None or not call.is_over:
                continue
            record.call = None
            if call.failure:
                self.fail(device, call.failure)
            else:
                self._answered(device, call.answer)
                has_come |= self.is_ready(device)
        return has_come

    def _begin(self, device: int, stage: Stage, order: Order[A]) -> Call[A]:
        record = self.records[device]
        record.stage = stage
        record.call = call = self.calls.ask(device, order, START_SECONDS)
        return call


class TrainingPool(Pool[R]):
    """A pool that the dispatcher can train on."""

    imitates: bool  # whether the devices keep to the speeds of a simulated fleet
    have_own_files: bool

    @abstractmethod
    def prepare(self, experiment: Experiment) -> list[int]:
        """Wait for the devices to build and compile the task. Return the nanoseconds of each one's step."""

    @abstractmethod
    def may_return(self) -> set[int]:
        """Return the devices that are worth waiting for when no other can work."""

    def _prepare_order(self, device: int, experiment: Experiment, config: Config) -> Prepare:
        """Return the order with which a device builds the task. `config` is the experiment's, as the device gets it."""
        task = experiment.task
        data = experiment.federation.data
        pretrained = experiment.network.pretrained
        named = code_references(experiment.config) if experiment.config.is_served else []
        return Prepare(
            config=config.model_dump_json(),
            encoding=as_json(task.objective.encoding),
            is_faulty=device in experiment.faulty_devices,
            start=wire.arrays(
                experiment.trainers.model.first if experiment.trainers else task.start.without_pretrained()
            ),
            base=pretrained.digest if pretrained else None,
            examples=None if self.have_own_files else data.examples_of(device)._asdict(),
            disclosed_size=None if self.have_own_files else int(data.public_sizes[device]),
            code={name: plugins.source_digest(name, key) for key, name in named},
        )


class WorkerPool(TrainingPool[WorkerRecord]):
    """Trusted devices, which must all start. With no `sites`, they are imitated from the coordinator's data.

    `earlier` is the encoding of an older run, which is continued by the rules with which it began.
    """

    def __init__(
        self,
        transport: Transport,
        names: Sequence[str | int],
        sites: Sequence[DeviceLocation] | None,
        earlier: Encoding | None = None,
    ) -> None:
        super().__init__(transport, [WorkerRecord(name) for name in names])
        self.imitates = not sites or all(site.imitated for site in sites)
        self.have_own_files = bool(sites)
        self._sites = sites or ()
        self._earlier = earlier
        self._next_look = 0.0

    def start(self) -> None:
        for device, record in enumerate(self.records):
            self._transport.connect(device)
            record.stage = Stage.OPENED

    def describe(self, device: int) -> str:
        name = f"Device {self.records[device].name!r}"
        node = self._sites[device].node if self._sites else None
        return f"{name} on node {node}" if node else name

    def may_return(self) -> set[int]:
        return set(self.at(Stage.ABSENT))

    def survey(self) -> dict[str, Summary]:
        """Have each device read its file. Return the summaries, each by a name that is fit for messages."""
        answers = self._gather([self._open(device) for device in range(len(self.records))], Stage.OPENED)
        problems = [f"{self.describe(device)}: {answer.error}" for device, answer in enumerate(answers) if answer.error]
        if problems:
            raise InputError("\n".join(problems))
        summaries = {}
        for device, answer in enumerate(answers):
            self.records[device].summary = summary = read_summary(answer.summary)
            summaries[f"{self.describe(device)}, {self._sites[device].data}"] = summary
        return summaries

    def prepare(self, experiment: Experiment) -> list[int]:
        self._experiment = experiment
        _log.info("Starting %d devices.", len(self.records))
        calls = [self._prepare(device) for device in range(len(self.records))]
        return [answer.step_time for answer in self._gather(calls, Stage.READY)]

    def fail(self, device: int, failure: Failure) -> None:
        record = self.records[device]
        record.failures += 1
        may_rejoin = record.failures <= ATTEMPTS
        self.dismiss(device, Stage.ABSENT if may_rejoin else Stage.DISMISSED)
        outlook = "It may rejoin." if may_rejoin else "It is left out from now on."
        _log.warning("%s has failed: %s. %s", self.describe(device), failure.cause.rstrip("."), outlook)

    def _due_for_a_try(self) -> list[int]:
        if time.monotonic() < self._next_look:
            return []
        self._next_look = time.monotonic() + _LOOK_SECONDS
        return self.at(Stage.ABSENT)

    def _connected(self, device: int) -> None:
        if self.have_own_files:
            self._open(device)
        else:
            self._prepare(device)

    def _answered(self, device: int, answer: Opened | Prepared) -> None:
        record = self.records[device]
        if isinstance(answer, Prepared):
            record.stage = Stage.READY
            _log.info("%s is back.", self.describe(device))
        elif answer.error:
            self.fail(device, Failure(answer.error))
        elif not record.summary or read_summary(answer.summary).digest != record.summary.digest:
            self.fail(device, Failure("its data file has changed"))
        else:
            self._prepare(device)

    def _open(self, device: int) -> Call[Opened]:
        order = Open(self._sites[device].data, as_json(self._earlier) if self._earlier else None)
        return self._begin(device, Stage.OPENING, order)

    def _prepare(self, device: int) -> Call[Prepared]:
        order = self._prepare_order(device, self._experiment, self._experiment.config)
        return self._begin(device, Stage.PREPARING, order)

    def _gather(self, calls: list[Call[A]], then: Stage) -> list[A]:
        """Wait for the answers of devices that must not fail, and move those on to the stage `then`."""
        self.calls.wait_for(calls)
        for call in calls:
            if call.failure:
                raise RunError(f"{self.describe(call.device)} could not start: {call.failure.cause}")
            self.records[call.device].stage = then
            self.records[call.device].call = None
        return [call.answer for call in calls if call.answer]


def as_json(encoding: Encoding) -> str:
    return json.dumps(encoding.to_json())
