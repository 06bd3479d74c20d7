"""The local steps and the losses of a Flax model, with which `job_program.py` runs a job."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from fedjax_ssp.core import trees
from fedjax_ssp.core.accumulation import MicroBatches
from fedjax_ssp.core.fetching import Fetcher
from fedjax_ssp.core.interfaces import DeviceExamples, Sampler
from fedjax_ssp.core.job import JUDGING, REGULAR, Job
from fedjax_ssp.core.job_program import JobProgram, Trained
from fedjax_ssp.core.local import local_steps
from fedjax_ssp.core.messages import Snapshot
from fedjax_ssp.core.method import given
from fedjax_ssp.core.sampling import shuffling_sampler
from fedjax_ssp.core.task import Constants, Task
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.core.variables import Batch, TrainState, Variables, joined, split_off


class Shard(NamedTuple):
    """A device's examples: `size` rows of `x` and `y`, starting at `offset`.

    For examples on the disk, `x` holds their places. Or, if the host has read ahead (`read_ahead.py`), `x` and `y` hold
    only the rows that are needed, and `numbers` says which those are.
    """

    x: Any
    y: Any
    offset: Any
    size: Any
    numbers: Any = None

    def take(self, rows: jax.Array, on_disk: Fetcher | None) -> tuple[Any, Any]:
        """Return the inputs and labels of these rows of the device."""

        def at(indices: jax.Array) -> Any:
            return jax.tree.map(lambda array: jnp.take(array, indices, 0, mode="clip"), (self.x, self.y))

        if on_disk is None:
            return at(self.offset + rows)
        if self.numbers is None:
            places, y = at(self.offset + rows // on_disk.stride)
            return on_disk.fetched(places, y, rows % on_disk.stride)
        wanted = self.offset * on_disk.stride + rows
        return on_disk.split(*at(jnp.searchsorted(self.numbers, wanted, method="scan_unrolled")))


class DeviceProgram(JobProgram):
    """The pure functions of a device that has the examples of `shard`."""

    def __init__(
        self, task: Task, constants: Constants, shard: Shard, batch_size: int, max_steps: int | None = None
    ) -> None:
        super().__init__(task, constants, max_steps)
        self._shard = shard
        self._batch_size = batch_size

    def _train(self, job: Job, purpose: int, start: TrainState, anchor: PyTree, first: Any, last: Any) -> Trained:
        """In here, `weights` are the shared parameters joined with the personal weights."""
        method = self._method
        examples = self._examples(job, purpose)

        def loss(weights: PyTree, batch_and_key: tuple[Batch, jax.Array], carry: PyTree) -> tuple[jax.Array, PyTree]:
            stats, loss_sum, first_loss = carry
            variables = Variables(weights, stats, self._constants.frozen)
            value, stats = self._task.objective.training_loss(variables, *batch_and_key)
            return value, (stats, loss_sum + jnp.asarray(value, loss_sum.dtype), first_loss)

        def gradient(loss: Any, weights: PyTree, step: jax.Array) -> Any:
            """Return a step's gradient. `local_steps` passes the step's number, and the sampler draws its batch."""
            carry, grads = self._sampler(job, split_off(weights, start.personal)[1]).gradient(
                examples, lambda weights, batch, key: loss(weights, (batch, key)), weights, step
            )
            if carry is None:  # DP-SGD discloses no loss
                carry = start.stats, jnp.full((), jnp.nan), jnp.zeros(())
            stats, loss_sum, first_loss = carry
            return (jnp.zeros(()), (stats, loss_sum, jnp.where(step == first, loss_sum, first_loss))), grads

        def penalty(params: PyTree, personal: PyTree) -> Any:
            assert method.penalty
            return given(method.penalty, device=job.device, personal=personal)(params, anchor)

        def corrected_update(grads: PyTree, state: Any, weights: PyTree = None) -> tuple[PyTree, Any]:
            """Add the method's correction and penalty to the shared gradient, then call the local optimiser."""
            opt_state, sums, held, step = state
            shared, personal = split_off(grads, start.personal)
            if sums is not None:
                sums = trees.add(sums, (shared, trees.dot(shared, shared)))
            if start.correction is not None:
                shared = trees.add(shared, start.correction)
            if method.penalty is not None:
                pulls = jax.grad(penalty, (0, 1))(*split_off(weights, start.personal))
                shared, personal = trees.add((shared, personal), pulls)
            # The learning-rate schedule advances during a regular job, and stands still during extra work.
            progress = jnp.where(job.extra, 0, step / last) if purpose == REGULAR else 1
            optimizer = self._optimizer(start.updates, progress, start.rate)
            updates, opt_state = optimizer.update(joined(shared, personal), opt_state, weights)
            if held is not None:
                into_hold = first + step - job.upload_steps
                is_held = (into_hold >= 0) & (into_hold < job.extra_steps)
                held = trees.where(is_held, trees.add(held, split_off(updates, start.personal)[0]), held)
            result = updates, (opt_state, sums, held, step + 1)
            return self._task.sharding.constrain(result) if self._task.sharding else result

        sums = (trees.zeros(start.params), jnp.zeros(())) if method.needs_gradient and purpose == REGULAR else None
        local, (stats, loss_sum, first_loss) = local_steps(
            loss,
            optax.GradientTransformation(optax.init_empty_state, corrected_update),
            joined(start.params, start.personal),
            batches=lambda number: first + number,
            opt_state=(start.opt_state, sums, start.held, jnp.zeros(())),
            steps=last - first,
            at_most=self._max_steps,
            state=(start.stats, jnp.zeros(()), jnp.zeros(())),
            gradient=gradient,
        )
        opt_state, sums, held, _ = local.opt_state
        params, personal = split_off(local.params, start.personal)
        end = start._replace(params=params, stats=stats, opt_state=opt_state, personal=personal, held=held)
        return Trained(end, loss_sum, first_loss, sums)

    def _loss_after(self, job: Job, start: TrainState, end: TrainState) -> jax.Array:
        """Pass the first step's batch once more, with the same dropout."""

        def loss(weights: PyTree, batch: Batch, key: jax.Array) -> Any:
            variables = Variables(weights, start.stats, self._constants.frozen)
            return self._task.objective.training_loss(variables, batch, key)

        sampler = self._sampler(job, end.personal)
        assert sampler.loss
        weights = joined(end.params, end.personal)
        return sampler.loss(self._examples(job, REGULAR), loss, weights, jnp.zeros((), jnp.int32))

    def _comparison(self, job: Job, latest: Snapshot, personal: PyTree) -> tuple[Callable[..., Any], Any]:
        def loss(params: PyTree, batch: Batch) -> jax.Array:
            variables = Variables(params, latest.stats, self._constants.frozen, personal)
            return self._task.comparison_loss(variables, batch)

        return self._sampler(job, personal).comparison(self._examples(job, JUDGING), loss, latest.params)

    def _sampler(self, job: Job, personal: PyTree) -> Sampler:
        task, method = self._task, self._method
        gradient = given(method.gradient, device=job.device, personal=personal)
        micro_batches = MicroBatches(task.local.micro_batch, task.objective.weight)
        return method.sampler or shuffling_sampler(
            gradient, self._extra_rules.examples, task.local.whole_passes, task.has_statistics, micro_batches
        )

    def _examples(self, job: Job, purpose: int) -> DeviceExamples:
        """Return access to the device's examples, with the random numbers of one part of the job."""
        shard = self._shard
        on_disk = self._task.on_disk
        stride = on_disk.stride if on_disk else 1

        def take(rows: jax.Array, mask: jax.Array) -> Batch:
            x, y = shard.take(rows, on_disk)
            for transform in self._method.transforms:
                if transform.on_example:  # one example at a time, so that under DP-SGD none can affect another
                    x, y = jax.vmap(transform.on_example, (0, 0, None))(self._task.objective.features(x), y, job.device)
            batch = Batch(x, y, mask)
            return self._task.sharding.split_examples(batch) if self._task.sharding else batch

        seed = job.seed(self._constants.seed, purpose)
        return DeviceExamples(take, shard.size * stride, self._batch_size, job.device, seed, self._key(job, purpose))


def calling(task: Task) -> Callable[..., Any]:
    """Return a function that calls a method of `DeviceProgram`. To compile it, make its first two arguments static."""

    def compute(method: Any, batch_size: int, constants: Constants, shard: Shard, *arguments: Any) -> Any:
        return method(DeviceProgram(task, constants, shard, batch_size), *arguments)

    return compute
