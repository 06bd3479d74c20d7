"""Evaluation by the devices, each on its own held-out examples, while the training goes on."""

import contextlib
import time
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
import ray
from ray.exceptions import RayError

from fedjax_ssp.executors.executor import Executor
from fedjax_ssp.executors.task import Task
from fedjax_ssp.realtime.dispatcher import Dispatcher
from fedjax_ssp.realtime.pool import WorkerPool


class Poll:
    """One evaluation. It counts the devices that answer in time."""

    def __init__(self, calls: dict[int, Any], weights: list[int], measures: list[str], seconds: float) -> None:
        self._calls, self._weights, self._measures = calls, weights, measures
        self._deadline = time.monotonic() + seconds

    def is_over(self, wait: bool = False) -> bool:
        left, calls = max(0, self._deadline - time.monotonic()), list(self._calls.values())
        return not calls or not ray.wait(calls, num_returns=len(calls), timeout=left * wait)[1] or wait or not left

    def means(self, devices: Iterable[int] | None = None) -> dict[str, float | None]:
        answers = {}
        for device in self._calls.keys() & set(self._calls if devices is None else devices):
            with contextlib.suppress(RayError):
                if ray.wait([self._calls[device]], timeout=0)[0]:
                    answers[device] = ray.get(self._calls[device])
        weights = [self._weights[device] for device in answers]
        return {
            name: float(np.average([one[name] for one in answers.values()], weights=weights)) if answers else None
            for name in self._measures
        }


class DeviceScorer:
    def __init__(self, pool: WorkerPool, server: Executor, dispatcher: Dispatcher, task: Task) -> None:
        self._pool, self._server, self._dispatcher = pool, server, dispatcher
        self._measures, self._seconds = ["loss", *task.objective.metrics], task.config.runtime.timeout

    def ask(self) -> Poll:
        model = jax.device_get(self._server.model()._replace(frozen={}))
        calls = {device: self._pool.actors[device].evaluate.remote(model) for device in self._dispatcher.present()}
        weights = [summary.evaluated_examples for summary in self._pool.summaries]
        return Poll(calls, weights, self._measures, self._seconds)

    def means(self, version: Any) -> dict[str, float | None]:
        self._last = self.ask()
        self._last.is_over(wait=True)
        return self._last.means()

    def slowest_quarter_accuracy(self) -> float | None:
        order = np.argsort(self._dispatcher.speeds.step_seconds(), kind="stable").tolist()
        return self._last.means(order[-max(1, len(order) // 4) :]).get("accuracy")
