"""The device's program: what it computes, as pure functions of a job and of its state."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from fedjax_ssp.core import trees
from fedjax_ssp.core.accumulation import MicroBatches
from fedjax_ssp.core.fetching import fetched
from fedjax_ssp.core.local import local_steps
from fedjax_ssp.core.messages import Messages, Report, Snapshot, Upload, typed_like
from fedjax_ssp.core.method import Sending, Work
from fedjax_ssp.core.sampling import mix, shuffling_sampler
from fedjax_ssp.core.seams import OwnExamples, Verdict
from fedjax_ssp.core.task import Constants, Task
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.core.variables import Batch, DeviceState, TrainState, Variables

# What a job draws random numbers for.
REGULAR, EXTRA, JUDGING, DOWNLOAD, UPLOAD, SENDING, OFFER = range(7)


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


class _Trained(NamedTuple):
    end: TrainState
    loss: jax.Array  # this and the next are sums over the steps
    gradients: tuple[PyTree, jax.Array] | None  # with their squared norms


def first_state(task: Task, constants: Constants, start: Variables) -> DeviceState:
    """Every device begins with it."""
    method = task.make_method(constants)
    optimizer = task.local.optimizer(constants.numbers, 0, 0)
    opt_state = optimizer.init(start.trained) if task.local.keeps_optimizer else None
    state = Messages(task, method).first_state().beginning(start, opt_state)
    return state._replace(transforms={one.name: one.init_device(start.params) for one in method.transforms})


class DeviceProgram:
    """Built inside a traced function. With `most_steps`, it runs under `vmap`, and its loops have that length."""

    def __init__(
        self, task: Task, constants: Constants, shard: Shard, batch_size: int, most_steps: int | None = None
    ) -> None:
        self._task = task
        self._constants = constants
        self._shard = shard
        self._batch_size = batch_size
        self._most_steps = most_steps
        self._method = method = task.make_method(constants)
        self._messages = Messages(task, method)
        assert method.extra_work
        self._extra = method.extra_work
        parts = MicroBatches(task.local.micro_batch, task.objective.weight)
        self._sampler = method.sampler or shuffling_sampler(
            method.gradient, self._extra.examples, task.local.whole_passes, task.has_statistics, parts
        )

    def work(
        self, job: Job, download: Snapshot, memory: PyTree, state: DeviceState, kept: Any, after: Any = None
    ) -> tuple[Upload, TrainState | None]:
        """One job: compare, train and encode. Return the upload, and what the device keeps for its next hold.

        The hold before it began at `kept`, and ended at `after`. If that is not given, its steps are taken here.
        """
        task = self._task
        latest = self._messages.decode_download(download)
        correction = self._method.tilt(latest.shared, memory)
        verdict = Verdict.unchanged(latest.params)
        was_sound = _is_sound(state.optimizer)  # some optimisers begin with an infinity
        if task.saves_up_extra_work:
            verdict, state = self._judge(
                job, job.extra_steps > 0, latest, correction, state, lambda: (kept, self._after_hold(job, kept, after))
            )

        start = state.at_work(verdict.model, latest.stats, correction, job.updates)
        if not task.local.keeps_optimizer:
            start = start._replace(opt_state=self._optimizer(job.updates, 0).init(start.trained))
        end, loss, gradients = self._train(job, REGULAR, start, start.params, 0, job.steps)
        reached, delta, stats = end.params, trees.subtract(end.params, start.params), end.stats

        if self._extra.timing.extra_job_steps:  # all the steps of an extra job are extra work
            verdict, judged = self._judge(job, job.extra > 0, latest, correction, state, lambda: (start, end))
            reached = trees.where(job.extra, verdict.model, reached)
            delta = trees.zero_unless(job.extra == 0, delta)
            stats = trees.where((job.extra == 0) | verdict.comparison.replaced, stats, latest.stats)
            state = self._moved_on(judged, end, job.extra == 0)
        else:
            state = self._moved_on(state, end)

        replacement = verdict.replacement if task.takes_extra_steps else None
        gradient = _mean_and_variance(gradients, job.steps) if gradients else (None, None)
        work = Work(delta, reached, job.share, job.steps, task.local.effective_steps(job.steps), replacement, *gradient)
        message, state = self._transformed(job, self._messages.compose(work, memory), state)

        state = state._replace(copy=None if state.copy is None else latest.params)
        wire, up, finite = self._messages.encode_upload(message, state, self._key(job, UPLOAD))
        finite &= trees.all_finite(Variables({}, stats, {}).on(state)) & (_is_sound(state.optimizer) | ~was_sound)
        report = Report(finite, *verdict.comparison, train_loss=loss / job.steps)
        return Upload(wire, stats, report.as_sent(), state._replace(up=up)), end if task.saves_up_extra_work else None

    def extra_steps(self, job: Job, kept: TrainState, so_far: TrainState, first: Any, last: Any) -> TrainState:
        """Those from `first` up to `last`, of a hold that began at `kept`."""
        return self._train(job, EXTRA, so_far, kept.params, first, last).end

    def offer(self, job: Job, state: DeviceState, kept: TrainState, after: TrainState | None = None) -> PyTree:
        """A hold's extra update, for the server to judge. No state moves on, since it may be rejected."""
        proposal = self._extra.propose(kept.params, self._after_hold(job, kept, after).params, job.share)
        return self._messages.encode_offer(self._transformed(job, proposal, state)[0], self._key(job, OFFER))

    def simulate(
        self, job: Job, latest: Snapshot, memory: PyTree, state: DeviceState, kept: Any, after: Any = None
    ) -> tuple[Upload, TrainState | None]:
        """`work`, after the server's side of the download."""
        messages, key = self._messages, self._key(job, DOWNLOAD)
        wire, down = messages.encode_download(latest, state.down, key)
        if messages.downloads_differences:
            decoded = messages.decode_difference(messages.encode_difference(latest.params, state.copy, key), state.copy)
            wire = wire._replace(params=trees.where(job.difference, decoded, wire.params))
        return self.work(job, wire, memory, state._replace(down=down), kept, after)

    def _after_hold(self, job: Job, kept: TrainState, after: TrainState | None) -> TrainState:
        return after or self.extra_steps(job, kept, kept, 0, job.extra_steps)

    def _judge(
        self,
        job: Job,
        is_due: Any,
        latest: Snapshot,
        correction: PyTree,
        state: DeviceState,
        extra_work: Callable[[], tuple[TrainState, TrainState]],
    ) -> tuple[Verdict, DeviceState]:
        """`extra_work` gives its start and its end. The state after it is kept only if its update is."""

        def loss(params: PyTree, batch: Batch) -> jax.Array:
            variables = Variables(params, latest.stats, self._constants.frozen).on(state)
            return self._task.objective.evaluation_loss(variables, batch)

        trained = state.learnt()
        skipped = Verdict.unchanged(latest.params), trained

        def judge() -> tuple[Verdict, DeviceState]:
            start, end = extra_work()
            proposal = self._extra.propose(start.params, end.params, job.share)
            compared = self._sampler.comparison(self._examples(job, JUDGING), loss, latest.params)
            verdict = self._extra.on_device(*compared, latest.params, proposal, correction)
            return optax.tree.cast_like((verdict, self._moved_on(trained, end, verdict.comparison.replaced)), skipped)

        if self._most_steps is None:
            verdict, trained = jax.lax.cond(is_due, judge, lambda: skipped)
        else:  # a `cond` would give each lane a copy of all the examples
            verdict, trained = trees.where(is_due, judge(), skipped)
        return verdict, state.having(trained)

    def _moved_on(self, state: DeviceState, end: TrainState, is_kept: Any = True) -> DeviceState:
        return state.having(trees.where(is_kept, end.learnt(self._task.local.keeps_optimizer), state.learnt()))

    def _transformed(self, job: Job, message: PyTree, state: DeviceState) -> tuple[PyTree, DeviceState]:
        states, key = dict(state.transforms), self._key(job, SENDING)
        for one in self._method.transforms:
            if one.on_send:
                update = self._messages.update_in(message)
                sent = one.on_send(update, states[one.name], Sending(job.device, job.share, key))
                update, states[one.name] = typed_like(sent, (update, states[one.name]))
                message = self._messages.with_update(message, update)
                key = jax.random.fold_in(key, 1)
        return message, state._replace(transforms=states)

    def _train(self, job: Job, purpose: int, start: TrainState, anchor: PyTree, first: Any, last: Any) -> _Trained:
        """Take the steps from `first` up to `last`. `anchor` is where step 0 began."""
        method, examples = self._method, self._examples(job, purpose)

        def loss(whole: PyTree, drawn: tuple[Batch, jax.Array], carried: PyTree) -> tuple[jax.Array, PyTree]:
            stats, total = carried
            value, stats = self._task.objective.training_loss(Variables(whole, stats, self._constants.frozen), *drawn)
            return value, (stats, total + jnp.asarray(value, total.dtype))

        def gradient(loss: Any, whole: PyTree, step: jax.Array) -> Any:
            carried, slope = self._sampler.gradient(examples, lambda whole, *drawn: loss(whole, drawn), whole, step)
            return (jnp.zeros(()), carried or (start.stats, jnp.full((), jnp.nan))), slope

        def steer(slope: PyTree, state: Any, whole: PyTree = None) -> tuple[PyTree, Any]:
            opt_state, sums, step = state
            slopes = start.with_trained(slope)
            shared = slopes.params
            sums = sums and trees.add(sums, (shared, trees.dot(shared, shared)))
            if start.correction is not None:
                shared = trees.add(shared, start.correction)
            if method.penalty is not None:
                shared = trees.add(shared, jax.grad(method.penalty)(start.with_trained(whole).params, anchor))
            # The run moves on during a regular job. A held device is already ahead of it.
            done = jnp.where(job.extra, 0, step / last) if purpose == REGULAR else 1
            slope = slopes._replace(params=shared).trained
            updates, opt_state = self._optimizer(start.updates, done).update(slope, opt_state, whole)
            carried = updates, (opt_state, sums, step + 1)
            return self._task.sharding.constrain(carried) if self._task.sharding else carried

        sums = (trees.zeros(start.params), jnp.zeros(())) if method.needs_gradient and purpose == REGULAR else None
        (whole, (opt_state, sums, _), _), (stats, total) = local_steps(
            loss,
            optax.GradientTransformation(optax.init_empty_state, steer),
            start.trained,
            lambda number: first + number,
            (start.opt_state, sums, jnp.zeros(())),
            steps=last - first,
            at_most=self._most_steps,
            state=(start.stats, jnp.zeros(())),
            gradient=gradient,
        )
        return _Trained(start.with_trained(whole)._replace(stats=stats, opt_state=opt_state), total, sums)

    def _optimizer(self, updates: Any, done: Any) -> optax.GradientTransformation:
        return self._task.local.optimizer(self._constants.numbers, updates, done)

    def _examples(self, job: Job, purpose: int) -> OwnExamples:
        def take(rows: jax.Array, counts: jax.Array) -> Batch:
            x, y = jax.tree.map(lambda array: jnp.take(array, shard.offset + rows // stride, 0, mode="clip"), shard[:2])
            x, y = fetched(source, x, y, rows % stride)
            for one in self._method.transforms:
                if one.on_example:  # one at a time, so that no example can leak into another's gradient
                    x, y = jax.vmap(one.on_example, (0, 0, None))(self._task.objective.features(x), y, job.device)
            batch = Batch(x, y, counts)
            return self._task.sharding.split_examples(batch) if self._task.sharding else batch

        shard, seed = self._shard, mix(self._constants.seed, job.device, job.iteration, purpose)
        source = self._task.on_disk
        stride = source.stride if source else 1
        return OwnExamples(take, shard.size * stride, self._batch_size, job.device, seed, self._key(job, purpose))

    def _key(self, job: Job, purpose: int) -> jax.Array:
        return job.key(self._constants.seed, purpose)


def _is_sound(opt_state: PyTree) -> jax.Array:
    return trees.all_finite([*filter(trees.is_float, jax.tree.leaves(opt_state))])


def _mean_and_variance(sums: tuple[PyTree, jax.Array], steps: jax.Array) -> tuple[PyTree, jax.Array]:
    total, squared_norms = sums
    mean = trees.scale(1 / steps, total)
    spread = jnp.maximum(squared_norms / steps - trees.dot(mean, mean), 0)
    return mean, jnp.where(steps > 1, spread / jnp.maximum(steps - 1, 1), -1.0)
