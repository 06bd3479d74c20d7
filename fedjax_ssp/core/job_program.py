"""What a device (a client) computes, as pure functions of a job and the device's state.

`JobProgram.work` is one job: decode the download, take local steps, and encode the upload. A device that is held at the
gate does *extra work*, in one of two ways:

- In *extra jobs* (`method.offer_every`, the default of `nowait_plus`). Such a job trains, compares the losses with and
  without its update, and uploads the update, or zeros if it lost.
- *Saved up*. The device takes extra steps from where its last job ended. Its next job compares the losses first, and
  trains from the winner.

With `method.overlap`, a device also trains through its upload and its next download. See `head_start.py`.

The steps and the losses come from a Flax model (`device.py`), or from the user's own trainer (`trainers/jobs.py`).
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from fedjax_ssp.core import trees
from fedjax_ssp.core.head_start import hold_back, starting_point
from fedjax_ssp.core.interfaces import JobLosses, Verdict
from fedjax_ssp.core.job import DOWNLOAD, EXTRA, OFFER, REGULAR, SENDING, UPLOAD, Job
from fedjax_ssp.core.messages import MessageCodec, Report, Snapshot, Upload, cast_like
from fedjax_ssp.core.method import Sending, Work, given
from fedjax_ssp.core.task import Constants, Task
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.core.variables import DeviceState, TrainState, Variables, joined


class Trained(NamedTuple):
    end: TrainState
    loss_sum: jax.Array
    first_loss: jax.Array
    gradient_sums: tuple[PyTree, jax.Array] | None  # of the gradients and of their squared norms


def first_state(task: Task, constants: Constants, start: Variables) -> DeviceState:
    """Return the state with which every device begins."""
    method = task.make_method(constants)
    optimizer = task.local.optimizer(constants.numbers, 0, 0)
    opt_state = optimizer.init(start.trained) if task.local.keeps_optimizer else None
    channel_states = MessageCodec(task, method).first_state(start.params)
    return channel_states._replace(
        optimizer=opt_state,
        personal=start.personal,
        own=start.params if method.start else None,
        unsent=trees.zeros(start.params) if method.fragments > 1 else None,
        transforms={transform.name: transform.init_device(start.params) for transform in method.transforms},
    )


def keeping(task: Task, end: TrainState) -> TrainState | None:
    """Return what a device keeps of a job that has ended at `end`, to train on from."""
    if task.overlaps and task.saves_up_extra_work:
        return end._replace(held=trees.zeros(end.params))
    return end if task.trains_between_jobs else None


class JobProgram(ABC):
    """One device's pure functions. Build it inside a traced function. A subclass takes the steps and the losses.

    With `max_steps`, every loop has that fixed length and there are no branches, so that it can run under `vmap`.
    """

    def __init__(self, task: Task, constants: Constants, max_steps: int | None = None) -> None:
        self._task = task
        self._constants = constants
        self._max_steps = max_steps
        self._method = method = task.make_method(constants)
        self._messages = MessageCodec(task, method)
        assert method.extra_work
        self._extra_rules = method.extra_work

    @abstractmethod
    def _train(self, job: Job, purpose: int, start: TrainState, anchor: PyTree, first: Any, last: Any) -> Trained:
        """Take the local steps `first` to `last - 1` from `start`. `anchor` holds the parameters before step 0."""

    @abstractmethod
    def _loss_after(self, job: Job, start: TrainState, end: TrainState) -> jax.Array:
        """Return the loss at `end`, on the examples of the job's first loss."""

    @abstractmethod
    def _comparison(self, job: Job, latest: Snapshot, personal: PyTree) -> tuple[Callable[..., Any], Any]:
        """Return `loss(params, batch)` and the batch, by which extra work is judged."""

    def simulate(
        self, job: Job, latest: Snapshot, memory: PyTree, state: DeviceState, kept: Any, after: Any = None
    ) -> tuple[Upload, TrainState | None]:
        """Encode the download as the server would, then `work`. The simulator runs both sides in one program."""
        messages = self._messages
        key = self._key(job, DOWNLOAD)
        wire, state = messages.encode_download(latest, state, job.steps, key)
        if messages.downloads_differences:
            difference = messages.encode_difference(latest.params, state.copy, key, job.fragment)
            decoded = messages.decode_difference(difference, state.copy)
            wire = wire._replace(params=trees.where(job.difference, decoded, wire.params))
        return self.work(job, wire, memory, state, kept, after)

    def work(
        self, job: Job, download: Snapshot, memory: PyTree, state: DeviceState, kept: Any, after: Any = None
    ) -> tuple[Upload, TrainState | None]:
        """Run one job. Return the upload, and the `TrainState` to keep if the device trains between jobs.

        `kept` is where the last job ended, and `after` is where the steps since then ended. Without `after`,
        those steps are taken here.
        """
        task = self._task
        latest = self._messages.decode_download(download)
        correction = given(self._method.tilt, device=job.device, personal=state.personal)(latest.shared, memory)
        verdict = Verdict.unchanged(latest.params)
        optimizer_before = state.optimizer

        # 1. Take up the work since the last job: the overlapped steps, and the extra work that was saved up.
        progress = None
        if task.overlaps:
            after = self._trained_on(job, kept, after)
            progress, state = self._overlapped(job, kept, after, state)
        if task.saves_up_extra_work:
            verdict, state = self._judge(
                job, job.extra_steps > 0, latest, correction, state, lambda: self._hold(job, kept, after)
            )

        # 2. Take the local steps.
        origin = verdict.model
        params = starting_point(self._method, job, origin, state, progress)
        opt_state = state.optimizer
        if not task.local.keeps_optimizer:
            opt_state = self._optimizer(job.updates, 0).init(joined(params, state.personal))
        start = TrainState(params, latest.stats, opt_state, correction, job.updates, state.personal, latest.rate)
        end, loss_sum, first_loss, gradient_sums = self._train(job, REGULAR, start, start.params, 0, job.steps)
        without_overlap = params if progress is None else starting_point(self._method, job, origin, state, None)
        overshoot = self._overshoot(job, without_overlap, start, end, first_loss, loss_sum / job.steps)
        params = end.params
        delta = trees.subtract(end.params, origin)
        stats = end.stats

        # 3. In an extra job, those steps were extra work: judge them, and send them as the replacement with no delta.
        # Regular and extra jobs share one compiled program, so `job.extra` selects the results.
        if self._extra_rules.timing.extra_job_steps:
            extra_work = start._replace(params=origin), end
            verdict, state = self._judge(job, job.extra > 0, latest, correction, state, lambda: extra_work)
            params = trees.where(job.extra, verdict.model, params)
            delta = trees.zero_unless(job.extra == 0, delta)
            stats = trees.where((job.extra == 0) | verdict.comparison.replaced, stats, latest.stats)
            state = self._keep_local_state(state, end, job.extra == 0)
        else:
            state = self._keep_local_state(state, end)

        # 4. Make the method's message, and let the transforms change it.
        replacement = verdict.replacement if task.takes_extra_steps else None
        gradient, variance = _mean_and_variance(gradient_sums, job.steps) if gradient_sums else (None, None)
        effective_steps = task.local.effective_steps(job.steps)
        if task.overlaps:
            effective_steps *= 1 + self._method.overlap * job.overlap_steps / job.steps
        work = Work(delta, params, job.share, job.steps, effective_steps, replacement, gradient, variance)
        work = work._replace(device=job.device, personal=state.personal, fragment=jnp.int32(job.fragment))
        work, unsent = hold_back(self._method, work)
        state = state._replace(own=None if state.own is None else end.params, unsent=unsent)
        message, state = self._apply_on_send(job, self._messages.compose(work, memory), state)

        # 5. Encode the message. NaN or infinity anywhere, even in what stays on the device, discards the update.
        if state.copy is not None:
            state = state._replace(copy=latest.params)
        wire, up, finite = self._messages.encode_upload(message, state, self._key(job, UPLOAD), job.fragment)
        finite &= trees.all_finite((stats, state.personal, state.own, unsent))
        finite &= _stayed_finite(state.optimizer, optimizer_before)
        if overshoot is not None:  # nothing of such a job is sent or kept
            finite = jnp.where(overshoot, overshoot, finite)
            wire = trees.zero_unless(overshoot == 0, wire)
            sound = start._replace(rate=0 * start.rate) if task.overlaps else start  # those steps would overshoot too
            stats, end = trees.where(overshoot, (latest.stats, sound), (stats, end))
        report = Report(finite, *verdict.comparison, train_loss=loss_sum / job.steps)
        upload = Upload(wire, stats, report.as_sent(), state._replace(up=up))
        return upload, keeping(task, end)

    def extra_steps(self, job: Job, kept: TrainState, so_far: TrainState, first: Any, last: Any) -> TrainState:
        """Take the steps `first` to `last - 1` of those between two jobs, from `so_far`. They began at `kept`."""
        return self._train(job, EXTRA, so_far, kept.params, first, last).end

    def offer(self, job: Job, state: DeviceState, kept: TrainState, after: TrainState | None = None) -> PyTree:
        """Return a hold's extra update, encoded for the server to judge. No state advances, since it may lose."""
        proposal = self._extra_rules.propose(kept.params, self._trained_on(job, kept, after).params, job.share)
        message, _ = self._apply_on_send(job, proposal, state)
        return self._messages.encode_offer(message, self._key(job, OFFER))

    def _trained_on(self, job: Job, kept: TrainState, after: TrainState | None) -> TrainState:
        """Return where the steps since the last job ended, and take them now if that has not been done."""
        return after or self.extra_steps(job, kept, kept, 0, job.steps_between)

    def _hold(self, job: Job, kept: TrainState, after: TrainState | None) -> tuple[TrainState, TrainState]:
        """Return two states whose parameters differ by the extra steps of the hold."""
        after = self._trained_on(job, kept, after)
        return kept if after.held is None else kept._replace(params=trees.subtract(after.params, after.held)), after

    def _overlapped(
        self, job: Job, kept: TrainState, after: TrainState, state: DeviceState
    ) -> tuple[PyTree, DeviceState]:
        """Return the progress of the overlapped steps, and the device's state after them. Non-finite steps are lost."""
        progress = trees.subtract(after.params, kept.params)
        if after.held is not None:
            progress = trees.subtract(progress, after.held)
        counts = (job.overlap_steps > 0) & trees.all_finite((progress, after.personal))
        counts &= _stayed_finite(after.opt_state, state.optimizer)
        return trees.zero_unless(counts, progress), self._keep_local_state(state, after, counts)

    def _overshoot(
        self, job: Job, origin: PyTree, start: TrainState, end: TrainState, before: jax.Array, mean: jax.Array
    ) -> Any:
        """Return the code of a job that has overshot, or 0. Return None if the rate is not steered.

        The job's size is measured from `origin`, so that it includes the overlapped steps, which nothing else checks.
        """
        steering = self._method.steering
        if steering is None:
            return None
        whole = job._replace(steps=job.steps + job.overlap_steps), start._replace(params=origin), end
        if not steering.compares_losses:
            return steering.outcome(*whole, None)

        after = self._loss_after(job, start, end)
        if start.correction is not None:
            after += trees.dot(start.correction, trees.subtract(end.params, start.params))
        return steering.outcome(*whole, JobLosses(before, after, mean))

    def _judge(
        self,
        job: Job,
        has_extra_work: Any,
        latest: Snapshot,
        correction: PyTree,
        state: DeviceState,
        extra_work: Callable[[], tuple[TrainState, TrainState]],
    ) -> tuple[Verdict, DeviceState]:
        """Compare `latest` with and without the extra update, and return the verdict and the device's state.

        `extra_work()` returns the states before and after the extra steps. What those steps did to the optimiser's
        state and the personal weights is kept only if the extra update is accepted.
        """
        local = DeviceState(optimizer=state.optimizer, personal=state.personal)
        skipped = Verdict.unchanged(latest.params), local

        def judge() -> tuple[Verdict, DeviceState]:
            start, end = extra_work()
            proposal = self._extra_rules.propose(start.params, end.params, job.share)
            batch_loss, batch = self._comparison(job, latest, state.personal)
            verdict = self._extra_rules.on_device(batch_loss, batch, latest.params, proposal, correction)
            judged = verdict, self._keep_local_state(local, end, verdict.comparison.replaced)
            return optax.tree.cast_like(judged, skipped)

        if has_extra_work is False:  # known when the program is compiled
            verdict, local = skipped
        elif has_extra_work is True:
            verdict, local = judge()
        elif self._max_steps is None:
            verdict, local = jax.lax.cond(has_extra_work, judge, lambda: skipped)
        else:  # under `vmap`, a `cond` would give each lane a copy of all the examples
            verdict, local = trees.where(has_extra_work, judge(), skipped)
        return verdict, state._replace(optimizer=local.optimizer, personal=local.personal)

    def _keep_local_state(self, state: DeviceState, end: TrainState, condition: Any = True) -> DeviceState:
        """Return `state` with the optimiser's state and the personal weights of `end`, if `condition` holds."""
        opt_state = end.opt_state if self._task.local.keeps_optimizer else None
        optimizer, personal = trees.where(condition, (opt_state, end.personal), (state.optimizer, state.personal))
        return state._replace(optimizer=optimizer, personal=personal)

    def _apply_on_send(self, job: Job, message: PyTree, state: DeviceState) -> tuple[PyTree, DeviceState]:
        """Pass the message's update through each transform's `on_send`."""
        states = dict(state.transforms)
        key = self._key(job, SENDING)
        for transform in self._method.transforms:
            if transform.on_send:
                update = self._messages.update_of(message)
                sent = transform.on_send(update, states[transform.name], Sending(job.device, job.share, key))
                update, states[transform.name] = cast_like(sent, (update, states[transform.name]))
                message = self._messages.with_update(message, update)
                key = jax.random.fold_in(key, 1)
        return message, state._replace(transforms=states)

    def _optimizer(self, updates: Any, progress: Any, rate: Any = None) -> optax.GradientTransformation:
        return self._task.local.optimizer(self._constants.numbers, updates, progress, rate)

    def _key(self, job: Job, purpose: int) -> jax.Array:
        return job.key(self._constants.seed, purpose)


def _stayed_finite(opt_state: PyTree, before: PyTree) -> jax.Array:
    """Return whether an optimiser's state is finite, or was not before. Some optimisers start with an infinity."""

    def is_finite(state: PyTree) -> jax.Array:
        return trees.all_finite([*filter(trees.is_float, jax.tree.leaves(state))])

    return is_finite(opt_state) | ~is_finite(before)


def _mean_and_variance(sums: tuple[PyTree, jax.Array], steps: jax.Array) -> tuple[PyTree, jax.Array]:
    """Return a job's mean gradient and that mean's sampling variance, which is -1 after a single step."""
    total, squared_norms = sums
    mean = trees.scale(1 / steps, total)
    spread = jnp.maximum(squared_norms / steps - trees.dot(mean, mean), 0)
    return mean, jnp.where(steps > 1, spread / jnp.maximum(steps - 1, 1), -1.0)
