"""One real device. Its public methods are the messages that it answers, and their calls overlap."""

import json
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any

import jax
import numpy as np
from pydantic import Field, TypeAdapter, validate_call

from fedjax_ssp import plugins
from fedjax_ssp.config import Config, code_references, with_keys
from fedjax_ssp.core.device import Device, Job, Shard, TrainState
from fedjax_ssp.core.messages import Snapshot, Upload
from fedjax_ssp.core.method import Receipt
from fedjax_ssp.core.server import Server
from fedjax_ssp.core.shapes import find_shapes
from fedjax_ssp.core.task import Task
from fedjax_ssp.data.dataset import Examples
from fedjax_ssp.data.encoding import Encoding, read_encoding
from fedjax_ssp.data.own_file import OwnFile
from fedjax_ssp.errors import Declined, InputError
from fedjax_ssp.models.network import Variables
from fedjax_ssp.net import wire
from fedjax_ssp.reuse import Reuse
from fedjax_ssp.scoring.evaluator import Evaluator
from fedjax_ssp.scoring.tally import Tally, tally_of
from fedjax_ssp.setup.experiment import make_task
from fedjax_ssp.setup.privacy import spent_at_start
from fedjax_ssp.setup.user_code import UserCode
from fedjax_ssp.transforms.privacy.accounting import mechanism_for
from fedjax_ssp.transforms.privacy.dp_sgd import sampling_of

Answer = dict[str, Any]
Whole = Annotated[int, Field(ge=0, lt=2**31)]
JobOrder = tuple[Whole, Whole, Whole, Whole, Whole, Annotated[float, Field(ge=0, le=1)], Whole, Whole]
Pacing = tuple[int, int, int]
# A held device looks up from its work this often.
_CHUNK_SECONDS = 0.02
_TIMED_STEPS = 3


class Worker:
    """Each order has a higher ticket than the last, and ends it. A repeated order gets the first answer again.

    `pacing` is the least time, in nanoseconds, of an imitated device's download, step and upload.
    """

    kinds: tuple[str, ...] = ("open", "prepare", "evaluate", "interrupt", "work", "offer", "hold")

    def __init__(self, config: Config, own: UserCode, device: int) -> None:
        self._config, self._own, self._device = config, own, device
        self._file: OwnFile | None = None
        self._changed, self._busy = threading.Condition(), threading.Lock()
        self._ticket = self._answered = -1
        self._answer: Answer = {}
        self._sent: tuple[int, Upload] | None = None  # the last upload, by its ticket
        self._copies: dict[int, Any] = {}  # of the model, by the ticket of the job that decoded it

    def handle(self, message: bytes) -> bytes:
        order = wire.decode(message)
        return wire.encode({"call": order["call"], "answer": self.follow(order)})

    def follow(self, order: dict[str, Any]) -> Answer:
        if order["kind"] not in self.kinds:
            raise ValueError(f"no such message: {order['kind']!r}")
        return getattr(self, order["kind"])(**order["arguments"])

    def open(self, path: str, earlier: str | None) -> Answer:
        """`earlier` is the encoding of a run that began under format 1 or 2."""
        saved = read_encoding(json.loads(earlier)) if earlier else None
        try:
            self._file = OwnFile(self._config, path, self._device, self._own.has_loss(self._config), saved)
            return {"summary": json.dumps(self._file.summary())}
        except InputError as error:
            return {"error": str(error)}

    @validate_call
    def prepare(
        self,
        config: str,
        encoding: str,
        format_1: bool,
        faulty: bool,
        start: Any,
        base: str | None,
        examples: Any,
        told_size: int | None,
        code: dict[str, str],
    ) -> Answer:
        """Build and compile everything, and time a step. An imitated device is sent its examples and their count."""
        resolved, agreed = self._accept(config), TypeAdapter(Encoding).validate_json(encoding)
        self._require_same_code(resolved, code)
        training, evaluated = self._file.encoded(agreed) if self._file else (Examples(**examples), None)
        self._network, task = make_task(resolved, agreed, self._own, format_1, (self._device,) * faulty, Reuse())
        if base != (self._network.pretrained and self._network.pretrained.digest):
            raise InputError(f"model.pretrained: its copy of {resolved.model.pretrained} is not the coordinator's")
        sent = wire.tree_like(task.start.without_base(), start)
        task = replace(task, start=sent._replace(frozen=task.start.frozen | sent.frozen))
        if resolved.privacy.level == "example":
            told = self._file.summary().training_examples if self._file else told_size or len(training.y)
            spent = spent_at_start(resolved, agreed.is_format_2 and not self._file)
            mechanism = mechanism_for(resolved.privacy, resolved.local.batch_size, told, spent)
            sampling = sampling_of(np.array([len(training.y)]), np.array([told]), training.group)
            task = replace(task, mechanisms=[mechanism], sampling=sampling)
        if evaluated:
            self._evaluate, self._labels = Evaluator(task, evaluated, jax.local_devices()[:1]), evaluated.y
            self._evaluate(task.start)

        self._task = task.tuned_for(jax.default_backend())
        self._shapes = find_shapes(self._task, training.x, training.y)
        self._comparison_steps = task.hold_timing().comparison_steps
        self._compile(self._task, training)
        return {"step_time": self._rehearse()}

    def _require_same_code(self, config: Config, digests: dict[str, str]) -> None:
        for key, name in code_references(config):
            if name in digests and digests[name] != plugins.source_digest(name, key):
                raise Declined(f"{key}: this machine's code for {name} is not the coordinator's")

    def _accept(self, config: str) -> Config:
        resolved = Config(**json.loads(config))
        plugins.search_folder(resolved.runtime.module_folder)
        return with_keys(resolved, {"model.start_from": None})

    def _compile(self, task: Task, examples: Examples) -> None:
        inputs = jax.device_put((task.constants(), Shard(examples.x, examples.y, 0, len(examples.y))))

        def program(function: Callable[..., Any]) -> Callable[..., Any]:
            size = task.batch_size(len(examples.y))
            compiled = jax.jit(lambda inputs, *rest: function(Device(task, inputs[0], inputs[1], size), *rest))
            return lambda *rest: compiled(inputs, *rest)

        def work(device: Device, job: Job, download: Any, known: Any, kept: TrainState, after: TrainState) -> Any:
            return device.work(job, download, known[0], known[1], lambda: device.propose(job, kept, after))

        self._work, self._extra_steps = program(work), program(Device.extra_steps)
        self._offer = program(lambda device, job, *states: device.offer(job, device.propose(job, *states)))
        server = Server(task, task.constants())

        def remember(upload: Upload, known: Any, factor: float, receipt: Receipt) -> Any:
            """The device works out its own memory as the server does, so that it need not travel."""
            message = server.open(upload)
            message = server.scaled(message, factor, task.start.params) if task.config.method.clip else message
            return server.receive(upload, message, known[0], known[1], receipt)[1:]

        self._remember, self._add_difference = jax.jit(remember), jax.jit(server.messages.decode_difference)
        self._first_channels = server.messages.first_states()

    def _rehearse(self) -> int:
        zeros, download, difference = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), self._shapes)
        job, self._known = Job(0, 0, _TIMED_STEPS, 0, 0, 1.0), jax.device_get((zeros.memory, self._first_channels))
        # The count of updates is a Python number in every job, and another type would compile again.
        self._kept = self._after = zeros.kept and jax.device_put(zeros.kept._replace(updates=0))
        for _ in range(2):
            started = time.monotonic_ns()
            upload, _ = jax.device_get(self._work(job, download, self._known, self._kept, self._after))
            self._step_time = max(1, (time.monotonic_ns() - started) // _TIMED_STEPS)
        self._remember(upload, self._known, 1.0, Receipt(1.0, 1.0, 0, 0, 1))
        if difference is not None:
            self._add_difference(difference, download.params)
        if self._task.saves_up_extra_work:
            self._extra_steps(job, self._kept, self._after, 0, 0)
        if zeros.offer is not None:
            self._offer(job, self._kept, self._after)
        return self._step_time

    def evaluate(self, model: Any) -> Answer:
        return {"tally": self._tally(self._variables(model))._asdict()}

    def _variables(self, model: Any) -> Variables:
        start = self._task.start
        return wire.tree_like(start._replace(frozen={}), model)._replace(frozen=start.frozen)

    def _tally(self, variables: Variables) -> Tally:
        """Of this device's held-out examples."""
        return tally_of(self._task.objective, self._evaluate(variables), self._labels, curves=True)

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
        pacing: Pacing,
    ) -> Answer:
        """Compare and train. `accepted` is the ticket, clipping factor and receipt of the last update taken."""

        def compute() -> Answer:
            if memory is not None:  # a new worker is told it once
                self._known = wire.tree_like(self._shapes.stores.memory, memory), self._known[1]
            elif self._sent and accepted and self._sent[0] == accepted[0]:
                factor, *receipt = accepted[1:]
                self._known = jax.device_get(self._remember(self._sent[1], self._known, factor, Receipt(*receipt)))
            self._pause(ticket, time.monotonic_ns() + pacing[0])
            order = Job(*job)
            compares = bool(order.extra_steps or order.extra)
            self._spend(order.steps + (compares and self._task.pace.judge == "device"))
            started, latest = time.monotonic_ns(), self._downloaded(ticket, download, builds_on)
            upload, self._kept = self._work(order, latest, self._known, self._kept, self._after)
            upload, self._after = jax.device_get(upload), self._kept
            self._sent = ticket, upload
            steps = order.steps + self._comparison_steps * compares
            self._step_time = max(1, round((time.monotonic_ns() - started) / steps))
            self._pause(ticket, started + round(steps * pacing[1]))
            computing = time.monotonic_ns() - started
            self._pause(ticket, time.monotonic_ns() + pacing[2])
            return {"upload": self._to_send(upload), "computing": computing}

        return self._once(ticket, compute)

    def _spend(self, steps: int) -> None:
        """Called before any step is taken."""

    def _to_send(self, upload: Upload) -> Any:
        return wire.arrays(upload._replace(channels=None))

    def _downloaded(self, ticket: int, sent: Any, builds_on: int | None) -> Snapshot:
        """The copy that it builds on is kept too, since this job may never arrive."""
        shapes = self._shapes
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
            return {"offer": wire.arrays(self._offer(Job(*job), self._kept, self._after))}

        return self._once(ticket, compute)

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
        return self._once(ticket, compute)

    def _once(self, ticket: int, compute: Callable[[], Answer]) -> Answer:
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
