"""What a device computes, as pure functions of a job."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedjax_ssp.executors.objective import Batch
from fedjax_ssp.executors.task import Constants, Task
from fedjax_ssp.kernels import trees
from fedjax_ssp.kernels.comparison import Comparison, replace_if_better
from fedjax_ssp.kernels.local import descend
from fedjax_ssp.kernels.sampling import batch_rows, mix
from fedjax_ssp.kernels.trees import PyTree
from fedjax_ssp.methods.method import Work
from fedjax_ssp.models.network import Variables

REGULAR, EXTRA, JUDGING = range(3)
MALFORMED = -1


class Job(NamedTuple):
    """Its randomness comes from the seed, the device and the iteration alone."""

    device: Any
    iteration: Any
    steps: Any
    extra_steps: Any
    updates: Any  # applied by the server at the download
    share: Any


class Shard(NamedTuple):
    """A device's examples are `size` rows from `offset` on."""

    x: Any
    y: Any
    offset: Any
    size: Any


class Snapshot(NamedTuple):
    """What a device downloads."""

    params: PyTree
    stats: PyTree
    shared: PyTree


class TrainState(NamedTuple):
    """A model in local training. A device keeps the last one, to go on from it at the gate."""

    params: PyTree
    stats: PyTree
    opt_state: PyTree
    tilt: PyTree
    updates: Any


class Report(NamedTuple):
    """What the log is told about a message."""

    finite: Any  # 1, 0 or MALFORMED
    loss_latest: Any
    loss_copy: Any
    replaced: Any


class Upload(NamedTuple):
    message: PyTree
    stats: PyTree
    report: Any  # a Report, as floats


def pack_report(finite: Any, comparison: Comparison) -> jax.Array:
    return jnp.array([finite, *comparison], jnp.float32)


def _no_comparison(replaced: bool = False) -> Comparison:
    return Comparison(jnp.zeros(()), jnp.zeros(()), jnp.array(replaced))


class Device:
    """Built inside a traced function."""

    def __init__(self, task: Task, constants: Constants, shard: Shard, batch_size: int) -> None:
        self._task, self._constants, self._shard, self._batch_size = task, constants, shard, batch_size
        self._method = task.method(constants)

    def iterate(self, job: Job, latest: Snapshot, memory: PyTree, kept: TrainState | None) -> tuple[Upload, Any]:
        """Take the extra steps of the hold before this job, then compare and train."""
        judges = kept is not None and self._task.pace.judge != "server"
        return self.work(job, latest, memory, (lambda: self.extra_update(job, kept)) if judges else None)

    def work(self, job: Job, latest: Snapshot, memory: PyTree, extra_update: Any) -> tuple[Upload, Any]:
        """Return the upload, and what the device keeps. `extra_update()` is needed only after extra steps."""
        method = self._method
        tilt = method.tilt(latest.shared, memory)
        start, replacement, comparison = latest.params, None, _no_comparison()
        if extra_update is not None:
            start, replacement, comparison = jax.lax.cond(
                job.extra_steps > 0,
                lambda: self._compare(job, latest, extra_update(), tilt),
                lambda: (latest.params, trees.zeros(latest.params), _no_comparison()),
            )
        optimizer = self._task.optimizer(self._constants, job.updates)
        fresh = TrainState(start, latest.stats, optimizer.init(start), tilt, job.updates)
        end, sums = self.train(job, REGULAR, fresh, 0, job.steps, track_gradient=method.needs_gradient)
        delta = trees.subtract(end.params, start)
        gradient = _mean_and_variance(sums[0], sums[1], job.steps) if sums else (None, None)
        work = Work(delta, end.params, job.share, job.steps, self._effective_steps(job), replacement, *gradient)
        message = method.send(work, memory)
        upload = Upload(message, end.stats, pack_report(trees.all_finite((message, end.stats)), comparison))
        return upload, end if self._task.takes_extra_steps else None

    def extra_update(self, job: Job, kept: Any) -> PyTree:
        after, _ = self.train(job, EXTRA, kept, 0, job.extra_steps)
        return self.scale_extra(job, trees.subtract(after.params, kept.params))

    def scale_extra(self, job: Job, extra: PyTree) -> PyTree:
        return trees.scale(self._method.extra_weight(job.share), extra)

    def train(
        self,
        job: Job,
        kind: int,
        start: TrainState,
        first: Any,
        last: Any,
        track_gradient: bool = False,
        anchor: PyTree = None,
    ) -> tuple[TrainState, Any]:
        """Take the steps from `first` up to `last`. Optionally sum the raw gradients and their squared norms.

        `anchor` is where step 0 began, if `first` is later.
        """
        task, penalty = self._task, self._method.penalty
        optimizer = task.optimizer(self._constants, start.updates)
        seed = self._seed(job, kind)
        key = jax.random.key(self._constants.seed)
        for number in (job.device, job.iteration, kind):
            key = jax.random.fold_in(key, number)

        def loss(params: PyTree, stats: PyTree, step: jax.Array) -> tuple[jax.Array, PyTree]:
            batch = self._batch(seed, step, self._batch_size, whole_passes=task.config.local.epochs is not None)
            if task.has_statistics:
                batch = batch._replace(counts=jnp.ones_like(batch.counts))
            variables = Variables(params, stats, self._constants.frozen)
            return task.objective.training_loss(variables, batch, jax.random.fold_in(key, step))

        def take_step(step: jax.Array, carry: tuple) -> tuple:
            params, stats, opt_state, sums = carry
            gradient, stats = jax.grad(loss, has_aux=True)(params, stats, step)
            if track_gradient:
                sums = trees.add(sums, (gradient, trees.dot(gradient, gradient)))
            if start.tilt is not None:
                gradient = trees.add(gradient, start.tilt)
            if penalty is not None:
                gradient = trees.add(gradient, jax.grad(penalty)(params, start.params if anchor is None else anchor))
            params, opt_state = descend(optimizer, params, opt_state, gradient)
            return params, stats, opt_state, sums

        sums = (trees.zeros(start.params), jnp.zeros(())) if track_gradient else None
        params, stats, opt_state, sums = jax.lax.fori_loop(first, last, take_step, (*start[:3], sums))
        return start._replace(params=params, stats=stats, opt_state=opt_state), sums

    def _compare(self, job: Job, latest: Snapshot, extra: PyTree, tilt: PyTree) -> tuple[PyTree, PyTree, Comparison]:
        if self._task.pace.judge == "none":
            return trees.add(latest.params, extra), extra, _no_comparison(replaced=True)

        def loss(params: PyTree, batch: Batch) -> jax.Array:
            variables = Variables(params, latest.stats, self._constants.frozen)
            return self._task.objective.evaluation_loss(variables, batch)

        batch = self._batch(self._seed(job, JUDGING), 0, self._task.config.method.judge_examples)
        penalty = 0.0 if tilt is None else trees.dot(tilt, extra)
        start, comparison = replace_if_better(loss, latest.params, extra, batch, penalty=penalty)
        return start, trees.zero_unless(comparison.replaced, extra), comparison

    def _seed(self, job: Job, kind: int) -> jax.Array:
        return mix(self._constants.seed, job.device, job.iteration, kind)

    def _batch(self, seed: jax.Array, step: Any, size: int, whole_passes: bool = False) -> Batch:
        rows, counts = batch_rows(seed, step, self._shard.size, size, whole_passes)
        x, y = (jnp.take(array, self._shard.offset + rows, axis=0, mode="clip") for array in self._shard[:2])
        return Batch(x, y, counts)

    def _effective_steps(self, job: Job) -> jax.Array:
        local = self._task.config.local
        momentum = local.optimizer_options.get("momentum", 0.0) if local.optimizer == "sgd" else 0.0
        return (job.steps - momentum * (1 - momentum ** (1.0 * job.steps)) / (1 - momentum)) / (1 - momentum)


def _mean_and_variance(total: PyTree, squared_norms: jax.Array, steps: jax.Array) -> tuple[PyTree, jax.Array]:
    mean = trees.scale(1 / steps, total)
    spread = jnp.maximum(squared_norms / steps - trees.dot(mean, mean), 0)
    return mean, jnp.where(steps > 1, spread / jnp.maximum(steps - 1, 1), -1.0)
