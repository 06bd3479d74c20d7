"""The server of a real run. Its jobs are computed by the devices."""

import secrets
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from pydantic import TypeAdapter

from fedjax_ssp.core.device import DOWNLOAD, Job
from fedjax_ssp.core.method import Change, Receipt
from fedjax_ssp.core.server import ServerState
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.core.variables import DeviceState
from fedjax_ssp.deploy.device_state import Acknowledgement, StateFolder
from fedjax_ssp.deploy.intake import Intake
from fedjax_ssp.net import wire
from fedjax_ssp.setup.experiment import Experiment
from fedjax_ssp.simulate.local_server import LocalServer


class RemoteExecutor(LocalServer):
    def __init__(self, experiment: Experiment, intake: Intake, send: Callable[..., None], folder: Path | None) -> None:
        """`send(job, **content)` orders the job from its device. Imitated devices keep their states in `folder`."""
        task, shapes = experiment.task, experiment.shapes.stores
        shapes = shapes._replace(
            state=shapes.state.on_server(), upload=shapes.upload._replace(state=shapes.state.on_server())
        )
        super().__init__(task, shapes, experiment.federation.data.validation)
        self._intake, self._send, self._folder = intake, send, folder
        self._config, self._first = experiment.config, self._blank.state
        self._blank = blank = self._blank._replace(state=self._first.on_server())
        self._run = secrets.token_hex(16)
        self._in_flight: dict[int, tuple[int, DeviceState]] = {}  # a job's iteration, and the state once it arrives
        self._delivered: dict[int, int] = {}  # this and the next are the iterations of each device's last such job
        self._arrived: dict[int, int] = {}
        self._tickets: dict[int, int] = {}  # of the uploads that have been delivered
        self._accepted: dict[int, list[Any]] = {}  # for the workers that have had an update taken

        def download(central: ServerState, state: DeviceState, job: Job, as_difference: bool) -> Any:
            messages, key = self._server.messages, job.key(task.seed, DOWNLOAD)
            sent, down = messages.encode_download(self._server.snapshot(central), state.down, key)
            copy = None if state.copy is None else messages.decode_download(sent).params
            if as_difference:
                sent = sent._replace(params=messages.encode_difference(central.params, state.copy, key))
                copy = messages.decode_difference(sent.params, state.copy)
            return sent, state._replace(down=down, copy=copy)

        self._download = jax.jit(download, static_argnums=3)
        # Compile now, and not while the clock runs.
        for as_difference in {False, self._server.messages.downloads_differences}:
            self._download(self._state, blank.state, Job(0, 0, 1, 0, 0, 1.0), as_difference)
        known, receipt = (blank.memory, blank.state), Receipt(1.0, 1.0, 0, self._state.version, 1)
        self._receive(self._state, self._inbox, self._arriving(0), blank.upload, known, receipt)
        self._commit(self._state, self._inbox, Change(1.0, 1.0))
        if blank.offer is not None:
            self._judge(self._state, blank.offer, self._validation, Change(1.0, 1.0))

    def standing(self, device: int) -> Acknowledgement:
        return Acknowledgement(self._run, self._arrived.get(device))

    def start(self, job: Job, due: int) -> None:
        if not job.steps:
            self._send(job)
            return
        device, accepted = job.device, self._accepted.get(job.device)
        self._at_work.add(device)
        download, state = self._download(self._state, self._stored("state", device), job, bool(job.difference))
        self._in_flight[device] = job.iteration, state
        is_forgotten = device in self._stores["memory"] and not accepted
        self._send(
            job,
            download=wire.arrays(download),
            builds_on=self._tickets[device] if job.difference else None,
            accepted=accepted,
            memory=wire.arrays(self._stored("memory", device)) if is_forgotten else None,
            standing=self.standing(device),
        )

    def deliver(self, device: int, ticket: int, sent: Any) -> None:
        self._delivered[device], state = self._in_flight.pop(device)
        self._stores["upload"][device] = self._intake.upload(device, sent, self._blank.upload)._replace(state=state)
        self._tickets[device] = ticket

    def deliver_offer(self, device: int, sent: Any) -> None:
        try:
            self._stores["offer"][device] = wire.tree_like(self._shapes.offer, sent)
        except ValueError:
            self._stores["offer"][device] = self._blank.offer  # zeros change nothing

    def receive(self, device: int, receipt: Receipt) -> None:
        is_sound = self._stores["upload"][device].report[0] > 0
        receipt = receipt._replace(version=int(self._state.version))
        super().receive(device, receipt)
        self._intake.received(device)
        if is_sound and device in self._delivered:
            self._arrived[device] = self._delivered[device]
        # An update that has waited for its group may be from a worker that is gone.
        if is_sound and device in self._tickets:
            # Reading the report waits for the server's step, so it is done only where that may have scaled it.
            factor = float(self._reports[-1][-1]) if self._task.weighs_arrivals else 1.0
            self._accepted[device] = [self._tickets[device], factor, *receipt]

    def commit(self, time: int) -> None:
        if not self._intake.defers(time):
            super().commit(time)

    def commit_deferred(self, total: PyTree, time: int | None) -> None:
        """With `total` as the aggregator's state. With no `time`, nothing is applied."""
        self._inbox = self._inbox._replace(total=total)
        if time is not None:
            super().commit(time)

    def device_states(self, part: Callable[[DeviceState], PyTree]) -> PyTree:
        """None, unless the devices are imitated on this machine."""
        if self._folder is None:
            return None
        devices = range(self._task.devices)
        folders = [StateFolder(self._folder, one, self._config, self._first) for one in devices]
        rows = [part(folder.read(self.standing(one))) for one, folder in enumerate(folders)]
        return jax.tree.map(lambda *leaves: np.stack(leaves), *rows)

    def worker_lost(self, device: int) -> None:
        self._accepted.pop(device, None)
        self._tickets.pop(device, None)

    def state(self) -> tuple[dict[str, Any], dict[str, Any]]:
        (arrays, document), (more_arrays, more) = super().state(), self._intake.state()
        own = {"run": self._run, "delivered": list(self._delivered.items()), "arrived": list(self._arrived.items())}
        return arrays | more_arrays, document | more | own

    def restore(self, arrays: Mapping[str, np.ndarray], document: dict[str, Any]) -> None:
        super().restore(arrays, document)
        self._intake.restore(arrays, document)
        self._run = saved_standing(document, 0).run
        self._delivered, self._arrived = dict(document["delivered"]), dict(document["arrived"])


def saved_standing(document: dict[str, Any], device: int) -> Acknowledgement:
    """From the executor's part of a checkpoint."""
    return TypeAdapter(Acknowledgement).validate_python((document["run"], dict(document["arrived"]).get(device)))
