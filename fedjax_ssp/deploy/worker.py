"""One real device. It follows the orders of `messages.py`, which arrive in several threads at once."""

import json
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import platformdirs

from fedjax_ssp.cache import Cache
from fedjax_ssp.config import Config, code_references, with_keys
from fedjax_ssp.core.fetching import require_fetched
from fedjax_ssp.core.job import Job
from fedjax_ssp.core.job_program import first_state
from fedjax_ssp.core.messages import Snapshot, Upload
from fedjax_ssp.core.method import Receipt
from fedjax_ssp.core.server import ServerProgram
from fedjax_ssp.core.shapes import find_shapes
from fedjax_ssp.core.task import Constants, Task
from fedjax_ssp.core.variables import Variables
from fedjax_ssp.data.dataset import Examples, Reader
from fedjax_ssp.data.device_file import DeviceFile, EncodedSplits
from fedjax_ssp.data.encoding import Encoding, read_encoding
from fedjax_ssp.data.rules import Rules
from fedjax_ssp.data.sources.load import find_data
from fedjax_ssp.deploy.between_jobs import BetweenJobs, StepTime
from fedjax_ssp.deploy.device_state import StateFolder
from fedjax_ssp.deploy.messages import (
    AboutModel,
    Acknowledgement,
    Answer,
    Answered,
    Evaluate,
    Finish,
    Finished,
    Held,
    Interrupt,
    Offered,
    Open,
    Opened,
    Order,
    Prepare,
    Prepared,
    Probe,
    Probed,
    RunJob,
    SendOffer,
    TakeExtraSteps,
    Validate,
    Worked,
    read_order,
)
from fedjax_ssp.deploy.own_model import OwnModel
from fedjax_ssp.deploy.own_programs import OwnPrograms
from fedjax_ssp.deploy.tickets import Tickets
from fedjax_ssp.errors import Declined, InputError
from fedjax_ssp.inputs import plugins
from fedjax_ssp.net import wire
from fedjax_ssp.privacy.differential import own_budget
from fedjax_ssp.question import Holder, Question
from fedjax_ssp.scoring.evaluator import Evaluator
from fedjax_ssp.scoring.question import SCORES, HeldOut
from fedjax_ssp.setup.numbers import device_tables
from fedjax_ssp.setup.task import make_task, with_sharding
from fedjax_ssp.setup.user_code import UserCode

_ORDERS: tuple[type[Order], ...] = (
    Open,
    Prepare,
    Probe,
    Interrupt,
    RunJob,
    SendOffer,
    TakeExtraSteps,
    Evaluate,
    Validate,
    Finish,
)
_TIMED_STEPS = 3


def _trusting(config: str) -> Config:
    resolved = Config(**json.loads(config))
    plugins.search_folder(resolved.runtime.module_folder)
    return with_keys(resolved, {"model.start_from": None})


def _reader_of(config: Config, encoding: Encoding) -> Reader | None:
    """Return the reader of examples that stay on the disk, of which an imitated device is sent only the places."""
    if encoding.form not in ("tokens", "images"):
        return None
    if (reader := find_data(None, config, encoding).reader) is None:
        raise InputError("data.source: the devices read these examples from the disk, so it must name them")
    return reader


def _without_copy(own: Any, sent: np.ndarray) -> Any:
    """Return the array that was sent, or the device's own if that is the same, since the task keeps it anyway."""
    return own if np.array_equal(own, sent) else sent


def whole_upload(upload: Upload) -> Any:
    return wire.arrays(upload._replace(state=None))


class WorkerOptions(NamedTuple):
    """How a site's worker differs from a trusting one, which has the defaults."""

    folder: Path | None = None  # of the device's state; by default, among the user's own on its machine
    accept: Callable[[str], Config] = _trusting  # reads the coordinator's config
    spend: Callable[[int], None] | None = None  # charges steps to a privacy account, before they are taken
    outgoing: Callable[[Upload], Any] = whole_upload  # returns what is sent of an update
    disclose: Callable[[Question, Holder, Variables], Any] | None = None  # answers in place of `Question.ask`
    accelerators: int | None = None  # in place of `runtime.accelerators_per_device`


class Worker:
    """A job's order has a higher ticket than the last, and ends it. A repeated order gets the first answer again."""

    def __init__(
        self, config: Config, user_code: UserCode, options: WorkerOptions, device: int, file: DeviceFile | None = None
    ) -> None:
        self.config = config
        self.device = device
        self.file = file
        self._user_code = user_code
        self._options = options
        self._tickets = Tickets()
        self._busy = threading.Lock()
        self._answered_ticket = -1
        self._answer = Answer()
        self._sent: tuple[int, Upload] | None = None  # the last upload, by its ticket
        self._copies: dict[int | None, Any] = {}  # of the model, by the ticket of the job that decoded it

    def handle(self, message: wire.Bytes) -> wire.Bytes:
        """Return the encoded answer to an encoded order."""
        sent = wire.decode(message)
        answer = self.follow(read_order(sent["kind"], sent["arguments"], _ORDERS))
        return wire.encode({"call": sent["call"], "answer": answer.sent_fields()})

    def follow(self, order: Order) -> Answer:
        match order:
            case RunJob():
                return self.work(order)
            case TakeExtraSteps():
                return self.hold(order)
            case SendOffer():
                return self.offer(order)
            case AboutModel():
                return self.answer_question(order)
            case Interrupt():
                self.interrupt(order.ticket)
                return Answer()
            case Probe():
                return Probed(filler=np.zeros(order.wanted, np.uint8))
            case Open():
                return self.open(order)
            case Prepare():
                return self.prepare(order)
            case Finish():
                return self.finish(order)
        raise ValueError(f"no such message: {order.kind!r}")

    def open(self, order: Open) -> Opened:
        earlier = read_encoding(json.loads(order.earlier)) if order.earlier else None
        try:
            self.file = DeviceFile(self.config, order.path, self.device, self._user_code.has_loss(self.config), earlier)
            return Opened(summary=json.dumps(self.file.summary()))
        except InputError as error:
            return Opened(error=str(error))

    def prepare(self, order: Prepare) -> Prepared:
        self.config = resolved = self._options.accept(order.config)
        agreed = read_encoding(json.loads(order.encoding))
        self._require_same_code(resolved, order.code)
        encoded = self.file.encoded(agreed) if self.file else EncodedSplits(Examples(**order.examples), None, None)
        training = encoded.training
        disclosed_size = self.file.disclosed_size if self.file else order.disclosed_size or len(training.y)
        self.budgets = own_budget(resolved, training, disclosed_size, Rules() if self.file else agreed.rules)
        tables = device_tables(resolved, self.budgets, [self.device] if order.is_faulty else [])

        reader = self.file.reader if self.file else _reader_of(resolved, agreed)
        network, task = make_task(resolved, agreed, self._user_code, tables, Cache(), reader)
        keys = {
            "runtime.accelerators_per_device": self._options.accelerators or resolved.runtime.accelerators_per_device
        }
        task = with_sharding(task, with_keys(resolved, keys), network, self.device)
        if order.base != (network.pretrained and network.pretrained.digest):
            raise InputError(f"model.pretrained: its copy of {resolved.model.pretrained} is not the coordinator's")
        own = task.start.without_pretrained()
        sent = jax.tree.map(_without_copy, own, wire.tree_like(own, order.start))
        # Placed once, or each evaluation would copy a pretrained model again.
        start = sent._replace(frozen=task.put(task.start.frozen | sent.frozen))
        task = replace(task, start=start)
        self._base = order.base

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
        return Prepared(step_time=self._warm_up())

    def _require_same_code(self, config: Config, digests: dict[str, str]) -> None:
        for key, name in code_references(config):
            if name in digests and digests[name] != plugins.source_digest(name, key):
                raise Declined(f"{key}: this machine's code for {name} is not the coordinator's")

    def _compile(self, task: Task, examples: Examples) -> None:
        constants = task.put(task.constants())
        programs = OwnPrograms(task, constants, examples, self.config)
        self._work: Callable[..., Any] = programs.work
        self._extra_steps: Callable[..., Any] = programs.extra_steps
        self._offer = programs.offer
        self._compile_bookkeeping(task, constants)

    def _compile_bookkeeping(self, task: Task, constants: Constants) -> None:
        """Set up what the device keeps from job to job, whatever takes its steps."""
        server = ServerProgram(task, task.constants())

        def remember(upload: Upload, memory: Any, factor: float, receipt: Receipt) -> Any:
            """Return the device's new memory. It is worked out here as on the server, so that it need not travel."""
            message = server.open(upload)
            message = server.scaled(message, factor, task.start.params) if task.weighs_arrivals else message
            return server.receive(upload, message, memory, upload.state, receipt)[1]

        self._remember = task.jit(remember)
        self._add_difference = jax.jit(server.messages.decode_difference)
        first = jax.device_get(task.jit(partial(first_state, task))(constants, task.start._replace(frozen={})))
        folder = self._options.folder or platformdirs.user_state_path("fedjax-ssp") / "devices"
        self._states = StateFolder(folder, self.device, self.config, first)
        self._state = first

    def _warm_up(self) -> int:
        """Run each program once on zeros, so that it compiles now. Return the nanoseconds of a step."""
        zeros, download, difference = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), self.shapes)
        job = Job(0, 0, _TIMED_STEPS, 0, 0, 1.0)
        self._memory = zeros.memory
        # The count of updates is a Python number in every job, and another type would compile again.
        kept = zeros.kept and self.task.put(zeros.kept._replace(updates=0))
        for _ in range(2):
            started = time.monotonic_ns()
            upload = None  # or two would be in memory at once
            upload, _ = jax.device_get(self._work(job, download, self._memory, self._state, kept, kept))
            step_time = max(1, (time.monotonic_ns() - started) // _TIMED_STEPS)
        if self.task.method.has_memory:
            self._remember(upload, self._memory, 1.0, Receipt(1.0, 1.0, 0, 0, 1))
        if difference is not None:
            self._add_difference(difference, download.params)
        if self.task.trains_between_jobs:
            self._extra_steps(job, kept, kept, 0, 0)
        if zeros.offer is not None:
            self._offer(job, self._state, kept, kept)
        self._await_first_job(job, kept, step_time)
        return step_time

    def _await_first_job(self, job: Job, kept: Any, step_time: int) -> None:
        self._between = self._steps_after(job, kept, StepTime(step_time))

    def answer_question(self, order: AboutModel) -> Answered:
        variables = self._variables(order.model, order.acknowledgement)
        if self._options.disclose:
            answer = self._options.disclose(order.question, self._holder, variables)
        else:
            answer = order.question.ask(self._holder, variables)
        return Answered(answer=answer and answer._asdict())

    def own_model(self, model: Any, acknowledged: Acknowledgement) -> OwnModel:
        """Return the model that was sent, with this device's personal weights and its scores here."""
        variables = self._variables(model, acknowledged)
        objective = self.task.objective
        scores = SCORES.ask_all({self.device: self._holder}, variables, objective)
        return OwnModel(
            variables, self.config, objective.encoding, self._base, self._user_code.model is not None, scores
        )

    def finish(self, order: Finish) -> Finished:
        path = self._states.path(order.acknowledgement) / "model"
        self.own_model(order.model, order.acknowledgement).keep(path, order.name)
        return Finished(path=str(path))

    def _variables(self, model: Any, acknowledged: Acknowledgement) -> Variables:
        start = self.task.start
        variables = start.with_shared_part(wire.tree_like(start.shared_part(), model))
        if start.has_personal_weights:
            return variables._replace(personal=self._states.read(acknowledged).personal)
        return variables

    def interrupt(self, ticket: int) -> None:
        """End any order that has a lower ticket."""
        self._tickets.advance_to(ticket)

    def work(self, order: RunJob) -> Answer:
        ticket = order.ticket
        pacing = order.pacing
        pause = partial(self._tickets.pause, ticket)

        def compute(received: int) -> Worked:
            self._update_memory(order)
            saved = self._states.begin_job(order.acknowledgement)
            self._state = saved.with_server_part(self._state)
            job, overlap = self._after_download(order)
            compares = bool(job.extra_steps or job.extra)
            # A comparison on the device reads its examples, and costs as much privacy as a step.
            self._spend(job.steps + 1 if compares and self.task.pace.judge == "device" else job.steps)
            started = time.monotonic_ns()
            known = self._memory, self._state, self._between.kept, self._between.after
            upload, kept = self._work(job, self._downloaded(order), *known)
            upload = jax.device_get(upload)
            require_fetched(self.task.on_disk, upload)
            self._sent = (ticket, upload) if self.task.method.has_memory else None
            self._states.end_job(order.acknowledgement, job.iteration, upload.state)
            steps = job.steps + self.task.extra_work.timing.comparing(compares)
            step_time = StepTime(max(1, round((time.monotonic_ns() - started) / steps)), pacing.step)
            self._between = self._steps_after(job, kept, step_time)
            pause(started + round(steps * pacing.step))
            computing = time.monotonic_ns() - started
            self.overlap_soon(ticket)
            pause(time.monotonic_ns() + pacing.upload)
            sent = self._options.outgoing(upload)
            return Worked(upload=sent, computing=computing, in_all=time.monotonic_ns() - received, **overlap)

        return self.once(ticket, compute)

    def _after_download(self, order: RunJob) -> tuple[Job, dict[str, Any]]:
        """Wait out an imitated download. Return the job with its overlapped steps, and their fields of `Worked`."""
        job = Job(*order.job)._replace(overlap_steps=0, upload_steps=0)
        between, pacing = self._between, order.pacing
        downloaded_at = time.monotonic_ns() + pacing.download
        overlap = {}
        if self.task.overlaps and order.continues:
            between.overlap(order.ticket, pacing.step and pacing.download // pacing.step)
            steps, computing = between.overlapped
            job = job._replace(overlap_steps=steps, upload_steps=between.upload_steps)
            overlap = {"overlap_steps": steps, "upload_steps": job.upload_steps, "overlapping": computing}
        self._tickets.pause(order.ticket, downloaded_at)
        return job, overlap

    def _steps_after(self, job: Job, kept: Any, step_time: StepTime) -> BetweenJobs:
        def take_steps(job: Job, kept: Any, so_far: Any, first: int, last: int) -> Any:
            self._spend(last - first)
            return self._extra_steps(job, kept, so_far, first, last)

        return BetweenJobs(take_steps, self._tickets, Job(job.device, job.iteration + 1, 0, 0, 0, 0.0), kept, step_time)

    def overlap_soon(self, ticket: int) -> None:
        """Under `method.overlap`, train in the background until the next ticket."""
        if self.task.overlaps and self._tickets.current == ticket:
            self._between.overlap_soon(ticket)

    def _update_memory(self, order: RunJob) -> None:
        """Bring the method's memory up to date with the last update that the server has taken."""
        if order.memory is not None:
            self._memory = wire.tree_like(self.shapes.stores.memory, order.memory)
        elif self.task.method.has_memory and self._sent and order.accepted:
            ticket, factor, *receipt = order.accepted
            if ticket == self._sent[0]:
                self._memory = jax.device_get(self._remember(self._sent[1], self._memory, factor, Receipt(*receipt)))

    def _spend(self, steps: int) -> None:
        if self._options.spend:
            self._options.spend(steps)

    def _downloaded(self, order: RunJob) -> Snapshot:
        """Decode a job's download. The copy that it builds on is kept too, since this job may never arrive."""
        shapes = self.shapes
        if not Job(*order.job).difference:
            latest = wire.tree_like(shapes.download, order.download)
            self._copies = {} if shapes.difference is None else {order.ticket: latest.params}
            return latest
        latest = wire.tree_like(shapes.download._replace(params=shapes.difference), order.download)
        copy = self.task.start.params if order.builds_on is None else self._copies[order.builds_on]
        params = jax.device_get(self._add_difference(latest.params, copy))
        self._copies = {order.builds_on: copy, order.ticket: params}
        return latest._replace(params=params)

    def offer(self, order: SendOffer) -> Answer:
        def compute(received: int) -> Offered:
            self._tickets.pause(order.ticket, time.monotonic_ns() + order.pacing.upload)
            offer = self._offer(Job(*order.job), self._state, self._between.kept, self._between.after)
            require_fetched(self.task.on_disk, offer)
            return Offered(offer=wire.arrays(offer), in_all=time.monotonic_ns() - received)

        return self.once(order.ticket, compute)

    def hold(self, order: TakeExtraSteps) -> Answer:
        """Train until the next ticket, or for the job's `extra_steps`. No step overlaps until the hold's end."""

        def compute(received: int) -> Held:
            steps, computing = self._between.hold(order.ticket, Job(*order.job).extra_steps)
            return Held(steps=steps, computing=computing, in_all=time.monotonic_ns() - received)

        if not order.end:
            return self.once(order.ticket, compute)
        self.interrupt(order.ticket + 1)
        answer = self.once(order.ticket, compute)
        with self._busy:
            self.overlap_soon(order.ticket + 1)
        return answer

    def once(self, ticket: int, compute: Callable[[int], Answer]) -> Answer:
        """End the order before, and answer this one unless that has been done. `compute` gets the time it came."""
        received = time.monotonic_ns()
        self.interrupt(ticket)
        with self._busy:
            if ticket > self._answered_ticket:
                self._answer = Answer()  # the last one may hold a model
                self._between.wait()
                self._answer = compute(received)
                self._answered_ticket = ticket
            return self._answer if ticket == self._answered_ticket else Answer()
