"""What a device computes, as pure functions of a job."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from fedjax_ssp.core import trees
from fedjax_ssp.core.local import local_steps
from fedjax_ssp.core.messages import ChannelStates, Messages, Snapshot, Upload
from fedjax_ssp.core.method import Work
from fedjax_ssp.core.sampling import batch_rows, mix
from fedjax_ssp.core.task import Constants, Task
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.methods.nowait_ssp import Verdict, unchanged
from fedjax_ssp.models.network import Variables
from fedjax_ssp.models.objective import Batch
from fedjax_ssp.transforms import faults
from fedjax_ssp.transforms.privacy.dp_sgd import PrivateExamples

# What a job draws random numbers for.
REGULAR, EXTRA, JUDGING, DOWNLOAD, UPLOAD, FAULT, OFFER = range(7)
_GRADIENT_STREAM = 2**30


class Job(NamedTuple):
    """Its randomness comes from the seed, the device and the iteration alone."""

    device: Any
    iteration: Any
    steps: Any  # 0 for an offer
    extra_steps: Any  # of the hold before it
    updates: Any  # applied by the server at the download
    share: Any
    difference: Any = 0  # whether only that from the device's copy is downloaded
    extra: Any = 0  # whether a held device takes these steps, to send them if they win

    def key(self, seed: Any, purpose: int) -> jax.Array:
        key = jax.random.key(seed)
        for number in (self.device, self.iteration, purpose):
            key = jax.random.fold_in(key, number)
        return key


class Shard(NamedTuple):
    """A device's examples are `size` rows from `offset` on."""

    x: Any
    y: Any
    offset: Any
    size: Any


class TrainState(NamedTuple):
    """A model in local training. A device keeps the last one, to go on from it at the gate."""

    params: PyTree
    stats: PyTree
    opt_state: PyTree
    tilt: PyTree
    updates: Any


class Device:
    """Built inside a traced function. With `most_steps`, it runs under `vmap`, and its loops have that length."""

    def __init__(
        self, task: Task, constants: Constants, shard: Shard, batch_size: int, most_steps: int | None = None
    ) -> None:
        self._task, self._constants, self._shard, self._batch_size = task, constants, shard, batch_size
        self._method, self._extra = task.method(constants), task.extra_work(constants)
        self._messages, self._most_steps = Messages(task, self._method), most_steps

    def simulate(
        self, job: Job, latest: Snapshot, memory: PyTree, channels: ChannelStates, kept: Any, after: Any = None
    ) -> Any:
        """A job with what comes before it: the server's side of the download and, unless given, the hold's steps."""
        messages, key = self._messages, job.key(self._constants.seed, DOWNLOAD)
        wire, down = messages.encode_download(latest, channels.down, key)
        if self._task.config.compression.download != "none":
            difference = messages.encode_difference(latest.params, channels.copy, key)
            params = trees.where(job.difference, messages.decode_difference(difference, channels.copy), wire.params)
            wire = wire._replace(params=params)
        return self.work(job, wire, memory, channels._replace(down=down), lambda: self._hold(job, kept, after))

    def simulate_offer(self, job: Job, kept: TrainState, after: TrainState | None = None) -> PyTree:
        return self.offer(job, self._hold(job, kept, after))

    def work(
        self, job: Job, download: Snapshot, memory: PyTree, channels: ChannelStates, proposal: Callable[[], PyTree]
    ) -> tuple[Upload, TrainState | None]:
        """Compare, train and encode. Return the upload, and what the device keeps for its next hold."""
        task, latest = self._task, self._messages.decode_download(download)
        tilt, verdict = self._method.tilt(latest.shared, memory), unchanged(latest.params)
        if task.saves_up_extra_work:
            verdict = self._judge(job, job.extra_steps > 0, latest, proposal, tilt)

        opt_state = task.optimizer(self._constants, job.updates).init(verdict.model)
        start = TrainState(verdict.model, latest.stats, opt_state, tilt, job.updates)
        end, sums = self._train(job, REGULAR, start, start.params, 0, job.steps, self._method.needs_gradient)
        reached, delta, stats = end.params, trees.subtract(end.params, start.params), end.stats

        if task.config.method.offer_every:  # all the steps of an extra job are extra work
            verdict = self._judge(job, job.extra > 0, latest, lambda: self.propose(job, start, end), tilt)
            reached, delta = trees.where(job.extra, verdict.model, reached), trees.zero_unless(job.extra == 0, delta)
            stats = trees.where((job.extra == 0) | verdict.comparison.replaced, stats, latest.stats)

        replacement = verdict.replacement if task.takes_extra_steps else None
        gradient = _mean_and_variance(sums, job.steps) if sums else (None, None)
        work = Work(delta, reached, job.share, job.steps, task.effective_steps(job.steps), replacement, *gradient)
        channels = channels._replace(copy=None if channels.copy is None else latest.params)
        wire, up, finite = self._messages.encode_upload(
            self._as_sent(job, self._messages.compose(work, memory)), channels, job.key(self._constants.seed, UPLOAD)
        )
        report = jnp.array([finite & trees.all_finite(stats), *verdict.comparison], jnp.float32)
        return Upload(wire, stats, report, channels._replace(up=up)), end if task.saves_up_extra_work else None

    def extra_steps(self, job: Job, kept: TrainState, so_far: TrainState, first: Any, last: Any) -> TrainState:
        return self._train(job, EXTRA, so_far, kept.params, first, last)[0]

    def propose(self, job: Job, kept: TrainState, after: TrainState) -> PyTree:
        return self._extra.propose(kept.params, after.params, job.share)

    def offer(self, job: Job, proposal: PyTree) -> PyTree:
        return self._messages.encode_offer(self._as_sent(job, proposal), job.key(self._constants.seed, OFFER))

    def _as_sent(self, job: Job, message: PyTree) -> PyTree:
        faulty, kind = self._constants.faulty, self._task.config.faults.kind
        if faulty is None or kind == "labels":
            return message
        update, key = self._messages.update_in(message), job.key(self._constants.seed, FAULT)
        return self._messages.with_update(message, faults.spoiled(update, kind, key, faulty[job.device]))

    def _hold(self, job: Job, kept: TrainState, after: TrainState | None) -> PyTree:
        return self.propose(job, kept, after or self.extra_steps(job, kept, kept, 0, job.extra_steps))

    def _judge(self, job: Job, is_due: Any, latest: Snapshot, proposal: Callable[[], PyTree], tilt: PyTree) -> Verdict:
        def loss(params: PyTree, batch: Batch) -> jax.Array:
            return self._task.objective.evaluation_loss(Variables(params, latest.stats, self._constants.frozen), batch)

        def private_loss(params: PyTree, examples: PrivateExamples) -> jax.Array:
            """Only the difference is known, so the latest model's loss is given as zero."""
            if params is latest.params:
                return jnp.zeros(())
            clip, key = self._task.config.privacy.loss_clip, job.key(self._constants.seed, JUDGING)
            return examples.difference(loss, params, latest.params, clip, key)

        def judge() -> Verdict:
            if private := self._private_examples(job):
                return self._extra.on_device(private_loss, private, latest.params, proposal(), tilt)
            batch = self._batch(job, JUDGING, 0, self._task.config.method.judge_examples)
            return self._extra.on_device(loss, batch, latest.params, proposal(), tilt)

        if self._most_steps is not None:  # a `cond` would give each lane a copy of all the examples
            return trees.where(is_due, judge(), unchanged(latest.params))
        skipped = unchanged(latest.params)
        return jax.lax.cond(is_due, lambda: optax.tree.cast_like(judge(), skipped), lambda: skipped)

    def _train(
        self,
        job: Job,
        purpose: int,
        start: TrainState,
        anchor: PyTree,
        first: Any,
        last: Any,
        sums_gradients: bool = False,
    ) -> tuple[TrainState, Any]:
        """Take the steps from `first` up to `last`. `anchor` is where step 0 began."""
        task, method, job_key = self._task, self._method, job.key(self._constants.seed, purpose)
        optimizer = task.optimizer(self._constants, start.updates)

        private = self._private_examples(job)

        def draw(number: jax.Array) -> tuple[Batch | None, jax.Array]:
            if private:  # its gradient draws the sample
                return None, jax.random.fold_in(job_key, first + number)
            batch = self._batch(job, purpose, first + number, self._batch_size, task.config.local.epochs is not None)
            batch = batch._replace(counts=jnp.ones_like(batch.counts)) if task.has_statistics else batch
            return batch, jax.random.fold_in(job_key, first + number)

        def loss(params: PyTree, drawn: tuple[Batch, jax.Array], stats: PyTree) -> tuple[jax.Array, PyTree]:
            return task.objective.training_loss(Variables(params, stats, self._constants.frozen), *drawn)

        def gradient(loss: Any, params: PyTree, drawn: tuple[Batch, jax.Array]) -> Any:
            batch, key = drawn
            own_key = jax.random.fold_in(key, _GRADIENT_STREAM)
            if private:
                slope = private.gradient(
                    lambda params, *one: loss(params, one)[0], params, task.config.privacy.clip, own_key
                )
                return (jnp.zeros(()), start.stats), slope
            return method.gradient(lambda params, batch: loss(params, (batch, key)), params, batch, own_key)

        def steer(slope: PyTree, state: Any, params: PyTree = None) -> tuple[PyTree, Any]:
            opt_state, sums = state
            sums = sums and trees.add(sums, (slope, trees.dot(slope, slope)))
            if start.tilt is not None:
                slope = trees.add(slope, start.tilt)
            if method.penalty is not None:
                slope = trees.add(slope, jax.grad(method.penalty)(params, anchor))
            updates, opt_state = optimizer.update(slope, opt_state, params)
            return updates, (opt_state, sums)

        steered = optax.GradientTransformation(optimizer.init, steer)
        state = (start.opt_state, (trees.zeros(start.params), jnp.zeros(())) if sums_gradients else None)
        (params, (opt_state, sums), _), stats = local_steps(
            loss,
            steered,
            start.params,
            draw,
            state,
            steps=last - first,
            at_most=self._most_steps,
            state=start.stats,
            gradient=gradient,
        )
        return start._replace(params=params, stats=stats, opt_state=opt_state), sums

    def _batch(self, job: Job, purpose: int, step: Any, size: int, whole_passes: bool = False) -> Batch:
        seed = mix(self._constants.seed, job.device, job.iteration, purpose)
        return self._take(job, *batch_rows(seed, step, self._shard.size, size, whole_passes))

    def _private_examples(self, job: Job) -> PrivateExamples | None:
        if self._task.config.privacy.level != "example":
            return None
        noise = jnp.take(self._constants.noise, job.device, mode="clip")
        return PrivateExamples(
            lambda rows: self._take(job, rows, jnp.ones(len(rows), bool)),
            self._shard.size,
            self._batch_size,
            noise,
            self._task.bits,
        ).sampled(self._constants.sampling, job.device)

    def _take(self, job: Job, rows: jax.Array, counts: jax.Array) -> Batch:
        x, y = jax.tree.map(lambda array: jnp.take(array, self._shard.offset + rows, 0, mode="clip"), self._shard[:2])
        if self._constants.faulty is not None and self._task.config.faults.kind == "labels":
            classes = len(self._task.objective.encoding.classes or ())
            y = faults.wrong_labels(y, classes, self._constants.faulty[job.device])
        return Batch(x, y, counts)


def _mean_and_variance(sums: tuple[PyTree, jax.Array], steps: jax.Array) -> tuple[PyTree, jax.Array]:
    total, squared_norms = sums
    mean = trees.scale(1 / steps, total)
    spread = jnp.maximum(squared_norms / steps - trees.dot(mean, mean), 0)
    return mean, jnp.where(steps > 1, spread / jnp.maximum(steps - 1, 1), -1.0)
