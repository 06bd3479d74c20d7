"""The server of a real run. Its jobs are computed by the devices, whose word on an upload is not trusted."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from fedjax_ssp.core.device import DOWNLOAD, Job
from fedjax_ssp.core.messages import MALFORMED, ChannelStates
from fedjax_ssp.core.method import Receipt
from fedjax_ssp.core.server import ServerState
from fedjax_ssp.core.shapes import Stores
from fedjax_ssp.core.task import Task
from fedjax_ssp.data.dataset import Examples
from fedjax_ssp.net import wire
from fedjax_ssp.simulate.local_server import LocalServer


class RemoteExecutor(LocalServer):
    def __init__(self, task: Task, shapes: Stores, validation: Examples | None, send: Callable[..., None]) -> None:
        """`send(job, **content)` orders the job from its device."""
        super().__init__(task, shapes, validation)
        self._send = send
        self._channels: dict[int, ChannelStates] = {}  # that hold once the jobs in flight have arrived
        self._tickets: dict[int, int] = {}  # of the uploads that have been delivered
        self._accepted: dict[int, list[Any]] = {}  # for the workers that have had an update taken

        def download(state: ServerState, channels: ChannelStates, job: Job, as_difference: bool) -> Any:
            messages, key = self._server.messages, job.key(task.config.seed, DOWNLOAD)
            sent, down = messages.encode_download(self._server.snapshot(state), channels.down, key)
            copy = None if channels.copy is None else messages.decode_download(sent).params
            if as_difference:
                sent = sent._replace(params=messages.encode_difference(state.params, channels.copy, key))
                copy = messages.decode_difference(sent.params, channels.copy)
            return sent, channels._replace(down=down, copy=copy)

        self._download, blank = jax.jit(download, static_argnums=3), self._blank
        # Compile now, and not while the clock runs.
        for as_difference in {False, task.config.compression.download != "none"}:
            self._download(self._state, blank.channels, Job(0, 0, 1, 0, 0, 1.0), as_difference)
        known, receipt = (blank.memory, blank.channels), Receipt(1.0, 1.0, 0, self._state.version, 1)
        self._receive(self._state, self._inbox, 0, self._devices_at_work(), blank.upload, known, receipt)
        self._commit(self._state, self._inbox, 1.0)
        if blank.offer is not None:
            self._judge(self._state, blank.offer, self._validation, 1.0)

    def start(self, job: Job, due: int) -> None:
        if not job.steps:
            self._send(job)
            return
        device, accepted = job.device, self._accepted.get(job.device)
        self._at_work.add(device)
        channels = self._stored("channels", device)
        download, self._channels[device] = self._download(self._state, channels, job, bool(job.difference))
        memory = (
            wire.arrays(self._stored("memory", device)) if device in self._stores["memory"] and not accepted else None
        )
        builds_on = self._tickets[device] if job.difference else None
        self._send(job, download=wire.arrays(download), builds_on=builds_on, accepted=accepted, memory=memory)

    def deliver(self, device: int, ticket: int, sent: Any) -> None:
        try:
            upload = wire.tree_like(self._shapes.upload._replace(channels=None), sent)
            if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(upload[:2])):
                upload = upload._replace(report=np.array([0, *upload.report[1:]], np.float32))
        except ValueError:
            upload = self._blank.upload._replace(report=np.array([MALFORMED, 0, 0, 0], np.float32))
        channels = self._channels.pop(device)
        self._stores["upload"][device], self._tickets[device] = upload._replace(channels=channels), ticket

    def deliver_offer(self, device: int, sent: Any) -> None:
        try:
            self._stores["offer"][device] = wire.tree_like(self._shapes.offer, sent)
        except ValueError:
            self._stores["offer"][device] = self._blank.offer  # zeros change nothing

    def receive(self, device: int, receipt: Receipt) -> None:
        # An update that has waited for its group may be from a worker that is gone.
        is_known = self._stores["upload"][device].report[0] > 0 and device in self._tickets
        receipt = receipt._replace(version=int(self._state.version))
        super().receive(device, receipt)
        if is_known:
            # Reading the report waits for the server's step, so it is done only where that may have clipped.
            factor = float(self._reports[-1][-1]) if self._task.config.method.clip else 1.0
            self._accepted[device] = [self._tickets[device], factor, *receipt]

    def worker_lost(self, device: int) -> None:
        self._accepted.pop(device, None)
        self._tickets.pop(device, None)
