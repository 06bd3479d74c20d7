"""The server of a real run. Its jobs are computed by the devices, whose word on an upload is not trusted."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from fedjax_ssp.data.dataset import Examples
from fedjax_ssp.executors.device import DOWNLOAD, Job
from fedjax_ssp.executors.local_server import LocalServer
from fedjax_ssp.executors.messages import MALFORMED
from fedjax_ssp.executors.server import ServerState
from fedjax_ssp.executors.shapes import Stores
from fedjax_ssp.executors.task import Task
from fedjax_ssp.methods.method import Receipt
from fedjax_ssp.transports import wire


class RemoteExecutor(LocalServer):
    def __init__(self, task: Task, shapes: Stores, validation: Examples | None, send: Callable[..., None]) -> None:
        """`send(job, **content)` orders the job from its device."""
        super().__init__(task, shapes, validation)
        self._send = send
        self._down_states: dict[int, Any] = {}  # of the jobs in flight
        self._tickets: dict[int, int] = {}  # of the uploads that have been delivered
        self._accepted: dict[int, list[Any]] = {}  # for the workers that have had an update taken

        def download(state: ServerState, channel: Any, job: Job) -> Any:
            return self._server.messages.encode_download(
                self._server.snapshot(state), channel, job.key(task.config.seed, DOWNLOAD)
            )

        self._download, blank = jax.jit(download), self._blank
        # Compile now, and not while the clock runs.
        self._download(self._state, blank.channels.down, Job(0, 0, 1, 0, 0, 1.0))
        self._receive(
            self._inbox, 0, blank.upload, blank.memory, blank.channels, Receipt(1.0, 1.0, 0, self._state.version, 1)
        )
        self._commit(self._state, self._inbox)
        if blank.offer is not None:
            self._judge(self._state, blank.offer, self._validation)

    def start(self, job: Job, due: int) -> None:
        if not job.steps:
            self._send(job)
            return
        device, accepted = job.device, self._accepted.get(job.device)
        download, self._down_states[device] = self._download(self._state, self._stored("channels", device).down, job)
        memory = (
            wire.arrays(self._stored("memory", device)) if device in self._stores["memory"] and not accepted else None
        )
        self._send(job, download=wire.arrays(download), accepted=accepted, memory=memory)

    def deliver(self, device: int, ticket: int, sent: Any) -> None:
        try:
            upload = wire.tree_like(self._shapes.upload._replace(channels=None), sent)
            if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(upload[:2])):
                upload = upload._replace(report=np.array([0, *upload.report[1:]], np.float32))
        except ValueError:
            upload = self._blank.upload._replace(report=np.array([MALFORMED, 0, 0, 0], np.float32))
        channels = self._blank.channels._replace(down=self._down_states.pop(device))
        self._stores["upload"][device], self._tickets[device] = upload._replace(channels=channels), ticket

    def deliver_offer(self, device: int, sent: Any) -> None:
        try:
            self._stores["offer"][device] = wire.tree_like(self._shapes.offer, sent)
        except ValueError:
            self._stores["offer"][device] = self._blank.offer  # zeros change nothing

    def receive(self, device: int, receipt: Receipt) -> None:
        if self._stores["upload"][device].report[0] > 0:
            self._accepted[device] = [self._tickets[device], *receipt._replace(version=int(self._state.version))]
        super().receive(device, receipt)

    def worker_lost(self, device: int) -> None:
        self._accepted.pop(device, None)
