"""One real device. Its public methods are the messages that it answers, and their calls overlap."""

import json
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import jax
import numpy as np
import platformdirs
from pydantic import Field, TypeAdapter, validate_call

from fedjax_ssp.cache import Cache
from fedjax_ssp.config import Config, code_references, with_keys
from fedjax_ssp.core.device import DeviceProgram, Job, Shard, first_state
from fedjax_ssp.core.fetching import require_fetched
from fedjax_ssp.core.messages import Snapshot, Upload
from fedjax_ssp.core.method import Receipt
from fedjax_ssp.core.server import ServerProgram
from fedjax_ssp.core.shapes import find_shapes
from fedjax_ssp.core.task import Task
from fedjax_ssp.core.variables import Variables
from fedjax_ssp.data.dataset import Examples, Reader
from fedjax_ssp.data.encoding import Encoding, read_encoding
from fedjax_ssp.data.own_file import Encoded, OwnFile
from fedjax_ssp.data.rules import Rules
from fedjax_ssp.data.sources.load import find_data
from fedjax_ssp.deploy.device_state import Acknowledgement, StateFolder
from fedjax_ssp.deploy.own_model import OwnModel
from fedjax_ssp.errors import Declined, InputError
from fedjax_ssp.features import FEATURES
from fedjax_ssp.features.feature import OwnDevice
from fedjax_ssp.inputs import plugins
from fedjax_ssp.net import wire
from fedjax_ssp.question import Holder, Question
from fedjax_ssp.scoring.evaluator import Evaluator
from fedjax_ssp.scoring.question import SCORES, VALIDATION_LOSS, HeldOut
from fedjax_ssp.setup.task import make_task, with_sharding
from fedjax_ssp.setup.user_code import UserCode

# Those about a model. Each is an order of its name.
QUESTIONS = {question.name: question for question in (SCORES, VALIDATION_LOSS)}
Answer = dict[str, Any]
Whole = Annotated[int, Field(ge=0, lt=2**31)]
JobOrder = tuple[Whole, Whole, Whole, Whole, Whole, Annotated[float, Field(ge=0, le=1)], Whole, Whole]
Pacing = tuple[int, int, int]
# A held device looks up from its work this often.
_CHUNK_SECONDS = 0.02
_TIMED_STEPS = 3


def _trusting(config: str) -> Config:
    resolved = Config(**json.loads(config))
    plugins.search_folder(resolved.runtime.module_folder)
    return with_keys(resolved, {"model.start_from": None})


def _reader_of(config: Config, encoding: Encoding) -> Reader | None:
    """An imitated device is sent only the places of examples that stay on the disk."""
    if encoding.form not in ("tokens", "images"):
        return None
    if (reader := find_data(None, config, encoding).reader) is None:
        raise InputError("data.source: the devices read these examples from the disk, so it must name them")
    return reader


def whole_upload(upload: Upload) -> Any:
    return wire.arrays(upload._replace(state=None))


class Parts(NamedTuple):
    """In what one worker differs from another. The defaults trust the coordinator."""

    folder: Path | None = None  # of the device's state; by default, among the user's own on its machine
    accept: Callable[[str], Config] = _trusting
    spend: Callable[[int], None] | None = None  # told of steps before they are taken
    outgoing: Callable[[Upload], Any] = whole_upload
    disclose: Callable[[Question, Holder, Variables], Any] | None = None  # answers in place of `Question.ask`
    accelerators: int | None = None  # in place of `runtime.accelerators_per_device`


class Worker:
    """Each order has a higher ticket than the last, and ends it. A repeated order gets the first answer again.

    `pacing` is the least time, in nanoseconds, of an imitated device's download, step and upload.
    """

    _KINDS = ("open", "prepare", "interrupt", "work", "offer", "hold", "finish")

    def __init__(self, config: Config, own: UserCode, parts: Parts, device: int, file: OwnFile | None = None) -> None:
        self.config, self.device, self.file = config, device, file
        self._own, self._parts = own, parts
        self._changed, self._busy = threading.Condition(), threading.Lock()
        self._ticket = self._answered = -1
        self._answer: Answer = {}
        self._sent: tuple[int, Upload] | None = None  # the last upload, by its ticket
        self._copies: dict[int, Any] = {}  # of the model, by the ticket of the job that decoded it

    def handle(self, message: bytes) -> bytes:
        order = wire.decode(message)
        return wire.encode({"call": order["call"], "answer": self.follow(order)})

    def follow(self, order: dict[str, Any]) -> Answer:
        if order["kind"] in QUESTIONS:
            return self.ask(order["kind"], **order["arguments"])
        if order["kind"] not in self._KINDS:
            raise ValueError(f"no such message: {order['kind']!r}")
        return getattr(self, order["kind"])(**order["arguments"])

    def open(self, path: str, earlier: str | None) -> Answer:
        """`earlier` is the encoding of a run that is continued by the rules with which it began."""
        saved = read_encoding(json.loads(earlier)) if earlier else None
        try:
            self.file = OwnFile(self.config, path, self.device, self._own.has_loss(self.config), saved)
            return {"summary": json.dumps(self.file.summary())}
        except InputError as error:
            return {"error": str(error)}

    @validate_call
    def prepare(
        self,
        config: str,
        encoding: str,
        picked_by: list[str],
        start: Any,
        base: str | None,
        examples: Any,
        disclosed_size: int | None,
        code: dict[str, str],
    ) -> Answer:
        """Build and compile everything, and time a step. An imitated device is sent its examples and their count."""
        self.config = resolved = self._parts.accept(config)
        agreed = TypeAdapter(Encoding).validate_json(encoding)
        self._require_same_code(resolved, code)
        encoded = self.file.encoded(agreed) if self.file else Encoded(Examples(**examples), None, None)
        training = encoded.training
        told = self.file.disclosed_size if self.file else disclosed_size or len(training.y)
        known = self.device, training, told, Rules() if self.file else agreed.rules
        self.plans = {one.name: one.own_plan(resolved, OwnDevice(*known, one.name in picked_by)) for one in FEATURES}

        reader = self.file.reader if self.file else _reader_of(resolved, agreed)
        network, task = make_task(resolved, agreed, self._own, self.plans, Cache(), reader)
        keys = {"runtime.accelerators_per_device": self._parts.accelerators or resolved.runtime.accelerators_per_device}
        task = with_sharding(task, with_keys(resolved, keys), network, self.device)
        if base != (network.pretrained and network.pretrained.digest):
            raise InputError(f"model.pretrained: its copy of {resolved.model.pretrained} is not the coordinator's")
        sent = wire.tree_like(task.start.without_base(), start)
        # Placed once, or each evaluation would copy a pretrained model again.
        start = sent._replace(frozen=task.put(task.start.frozen | sent.frozen))
        task, self._base = replace(task, start=start), base

        def held_out(part: Examples | None) -> HeldOut | None:
            if part is None:
                return None
            evaluate = Evaluator(task, part, jax.local_devices()[:1])
            evaluate(task.start)
            return HeldOut(task.objective, evaluate, part.y, curves=True, ids=part.group)

        validation = encoded.validation if resolved.eval.keep == "best" else None
        self._holder = Holder(self.file and self.file.own_rows(), held_out(encoded.evaluated), held_out(validation))

        self.task = task.tuned_for(jax.default_backend())
        self.shapes = find_shapes(self.task, training.x, training.y)
        self._compile(self.task, training)
        return {"step_time": self._rehearse()}

    def _require_same_code(self, config: Config, digests: dict[str, str]) -> None:
        for key, name in code_references(config):
            if name in digests and digests[name] != plugins.source_digest(name, key):
                raise Declined(f"{key}: this machine's code for {name} is not the coordinator's")

    def _compile(self, task: Task, examples: Examples) -> None:
        inputs = task.put((task.constants(), Shard(examples.x, examples.y, 0, len(examples.y))))

        def program(function: Callable[..., Any]) -> Callable[..., Any]:
            size = task.batch_size(len(examples.y))
            compiled = task.jit(lambda inputs, *rest: function(DeviceProgram(task, inputs[0], inputs[1], size), *rest))
            return lambda *rest: compiled(inputs, *rest)

        self._work, self._offer = program(DeviceProgram.work), program(DeviceProgram.offer)
        self._extra_steps = program(DeviceProgram.extra_steps)
        server = ServerProgram(task, task.constants())

        def remember(upload: Upload, memory: Any, factor: float, receipt: Receipt) -> Any:
            """The device works out its own memory as the server does, so that it need not travel."""
            message = server.open(upload)
            message = server.scaled(message, factor, task.start.params) if task.weighs_arrivals else message
            return server.receive(upload, message, memory, upload.state, receipt)[1]

        self._remember, self._add_difference = task.jit(remember), jax.jit(server.messages.decode_difference)
        first = jax.device_get(task.jit(partial(first_state, task))(inputs[0], task.start._replace(frozen={})))
        folder = self._parts.folder or platformdirs.user_state_path("fedjax-ssp") / "devices"
        self._states, self._state = StateFolder(folder, self.device, self.config, first), first

    def _rehearse(self) -> int:
        zeros, download, difference = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), self.shapes)
        job, self._memory = Job(0, 0, _TIMED_STEPS, 0, 0, 1.0), zeros.memory
        # The count of updates is a Python number in every job, and another type would compile again.
        self._kept = self._after = zeros.kept and self.task.put(zeros.kept._replace(updates=0))
        for _ in range(2):
            started = time.monotonic_ns()
            upload, _ = jax.device_get(self._work(job, download, self._memory, self._state, self._kept, self._after))
            self._step_time = max(1, (time.monotonic_ns() - started) // _TIMED_STEPS)
        self._remember(upload, self._memory, 1.0, Receipt(1.0, 1.0, 0, 0, 1))
        if difference is not None:
            self._add_difference(difference, download.params)
        if self.task.saves_up_extra_work:
            self._extra_steps(job, self._kept, self._after, 0, 0)
        if zeros.offer is not None:
            self._offer(job, self._state, self._kept, self._after)
        return self._step_time

    @validate_call
    def ask(self, name: str, model: Any, standing: Acknowledgement) -> Answer:
        question, variables = QUESTIONS[name], self._variables(model, standing)
        if self._parts.disclose:
            answer = self._parts.disclose(question, self._holder, variables)
        else:
            answer = question.ask(self._holder, variables)
        return {"answer": answer and answer._asdict()}

    @validate_call
    def own_model(self, model: Any, standing: Acknowledgement) -> OwnModel:
        variables, objective = self._variables(model, standing), self.task.objective
        scores = SCORES.put({self.device: self._holder}, variables, objective)
        return OwnModel(variables, self.config, objective.encoding, self._base, self._own.model is not None, scores)

    @validate_call
    def finish(self, model: Any, standing: Acknowledgement, name: str) -> Answer:
        """Keep the final model as this device has it, and say where."""
        self.own_model(model, standing).keep(path := self._states.path(standing) / "model", name)
        return {"path": str(path)}

    def _variables(self, model: Any, standing: Acknowledgement) -> Variables:
        start = self.task.start
        variables = start.moved_to(wire.tree_like(start.changing(), model))
        return variables.on(self._states.read(standing)) if start.differs_by_device else variables

    @validate_call
    def interrupt(self, ticket: int) -> Answer:
        with self._changed:
            self._ticket = max(self._ticket, ticket)
            self._changed.notify_all()
        return {}

    @validate_call
    def work(
        self,
        ticket: int,
        job: JobOrder,
        download: Any,
        builds_on: int | None,
        accepted: Any,
        memory: Any,
        standing: Acknowledgement,
        pacing: Pacing,
    ) -> Answer:
        """Compare and train. `accepted` is the ticket, factor and receipt of the last update taken."""

        def compute() -> Answer:
            if memory is not None:  # a new worker is told it once
                self._memory = wire.tree_like(self.shapes.stores.memory, memory)
            elif self.task.method.has_memory and self._sent and accepted and self._sent[0] == accepted[0]:
                factor, *receipt = accepted[1:]
                self._memory = jax.device_get(self._remember(self._sent[1], self._memory, factor, Receipt(*receipt)))
            own = self._states.begin_job(standing)
            self._state = own._replace(down=self._state.down, copy=self._state.copy)
            self._pause(ticket, time.monotonic_ns() + pacing[0])
            order = Job(*job)
            compares = bool(order.extra_steps or order.extra)
            self._spend(order.steps + (compares and self.task.pace.judge == "device"))
            started, latest = time.monotonic_ns(), self._downloaded(ticket, download, builds_on)
            upload, self._kept = self._work(order, latest, self._memory, self._state, self._kept, self._after)
            upload, self._after = jax.device_get(upload), self._kept
            require_fetched(self.task.on_disk, upload)
            self._sent = ticket, upload
            self._states.end_job(standing, order.iteration, upload.state)
            steps = order.steps + self.task.extra_work.timing.comparison_steps * compares
            self._step_time = max(1, round((time.monotonic_ns() - started) / steps))
            self._pause(ticket, started + round(steps * pacing[1]))
            computing = time.monotonic_ns() - started
            self._pause(ticket, time.monotonic_ns() + pacing[2])
            return {"upload": self._parts.outgoing(upload), "computing": computing}

        return self.once(ticket, compute)

    def _spend(self, steps: int) -> None:
        if self._parts.spend:
            self._parts.spend(steps)

    def _downloaded(self, ticket: int, sent: Any, builds_on: int | None) -> Snapshot:
        """The copy that it builds on is kept too, since this job may never arrive."""
        shapes = self.shapes
        if builds_on is None:
            latest = wire.tree_like(shapes.download, sent)
            self._copies = {} if shapes.difference is None else {ticket: latest.params}
            return latest
        latest, copy = wire.tree_like(shapes.download._replace(params=shapes.difference), sent), self._copies[builds_on]
        self._copies = {builds_on: copy, ticket: jax.device_get(self._add_difference(latest.params, copy))}
        return latest._replace(params=self._copies[ticket])

    @validate_call
    def offer(self, ticket: int, job: JobOrder, pacing: Pacing) -> Answer:
        def compute() -> Answer:
            self._pause(ticket, time.monotonic_ns() + pacing[2])
            offer = self._offer(Job(*job), self._state, self._kept, self._after)
            require_fetched(self.task.on_disk, offer)
            return {"offer": wire.arrays(offer)}

        return self.once(ticket, compute)

    @validate_call
    def hold(self, ticket: int, job: JobOrder, pacing: Pacing, end: bool = False) -> Answer:
        """Train until the next ticket, or for the job's `extra_steps`. The same order with `end` asks for the count."""

        def compute() -> Answer:
            order, done, started = Job(*job), 0, time.monotonic_ns()
            finished, chunk = started, max(1, int(_CHUNK_SECONDS * 1e9 / max(pacing[1], self._step_time)))
            while done < order.extra_steps and self._ticket == ticket:
                last = min(done + chunk, order.extra_steps)
                self._spend(last - done)
                after = jax.block_until_ready(self._extra_steps(order, self._kept, self._after, done, last))
                if not self._pause(ticket, started + last * pacing[1]):
                    break  # an imitated device would not have finished these steps
                self._after, done, finished = after, last, time.monotonic_ns()
            return {"steps": done, "computing": finished - started}

        self.interrupt(ticket + end)
        return self.once(ticket, compute)

    def once(self, ticket: int, compute: Callable[[], Answer]) -> Answer:
        """End the order before, and answer this one, unless that has been done."""
        started = time.monotonic_ns()
        self.interrupt(ticket)
        with self._busy:
            if ticket > self._answered:
                self._answer, self._answered = compute() | {"in_all": time.monotonic_ns() - started}, ticket
            return self._answer if ticket == self._answered else {}

    def _pause(self, ticket: int, until: int) -> bool:
        """Return whether the time came before the next ticket."""
        left = (until - time.monotonic_ns()) / 1e9
        with self._changed:
            return left <= 0 or not self._changed.wait_for(lambda: self._ticket != ticket, left)
