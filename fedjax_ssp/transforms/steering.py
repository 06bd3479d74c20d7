"""Steering of the local learning rate (`method.steer`), by the loss comparison and by the sizes of the steps.

Every rate here is a multiple of the rate with which the run starts. The *size* of a step is the largest share of its
norm by which it moves a weight matrix.

1. A device compares the loss of its first batch before and after its job. If the loss rose by much, or the job's size
   is over 1, the job has *overshot*, and its update is discarded.
2. The server then gives that device a *ceiling* below the job's rate. A job runs at the fleet's rate, or at its
   device's ceiling if that is lower. So a device that lies about its comparison changes only its own rate.
3. If most of the devices at work have a ceiling below the fleet's rate, that rate falls to the highest of those.
4. The server caps the size of its own step, and moves the fleet's rate so that this size meets a falling aim.

docs/explanation/steering.md gives the reasons.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedjax_ssp.core import trees
from fedjax_ssp.core.interfaces import STEERING, JobLosses, SteeringRules
from fedjax_ssp.core.messages import EXPLODED, OVERSHOT
from fedjax_ssp.core.method import Arriving, Method, Transform
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.core.variables import DeviceRate, TrainState
from fedjax_ssp.transforms.matrices import with_outputs_last

# Where a job has overshot, and where it has exploded.
_RISES = 0.25, 10.0  # of the loss, as multiples of it
_JOB_SIZES = 1.0, 4.0
_CEILINGS = 1 / 2, 1 / 8  # as multiples of that job's rate
_RECOVERY = 1.1  # of a ceiling in each sound job, and of the fleet's rate in a round once it has been voted down
_SEARCH, _RETREAT = 2.0, 1 / 4  # the most by which the aim moves the fleet's rate in a round
_AIM, _CAP = 0.8, 0.6  # for the size of a round's step
_USUAL_STEPS = 5  # the sizes are for jobs of this length, and grow with the root of a longer one's
_MOST_STRETCH = 3.0
_SMALLEST_NORM = 0.5  # of a column; or a matrix near zero could neither grow nor change its sign
_MOST_GROWTH = 2.0  # of a norm, as the aim counts it; or long steps would grow the norms and earn longer steps
_LOWEST = 1e-12
_FORWARD_PASS = 1 / 3  # of a step


class Ballot(NamedTuple):
    """The open vote on whether the fleet's rate is too high. Each device votes once, with its ceiling."""

    number: Any
    too_high: Any = 0  # the votes for each side
    fine: Any = 0
    highest: Any = 0.0  # of the ceilings that are below the rate


class SteeringState(NamedTuple):
    first_norms: jax.Array  # of the matrices
    voted_in: jax.Array  # the number of each device's last ballot
    ballot: Ballot = Ballot(1)
    rate: Any = 1.0
    sent_rate: Any = 1.0  # `rate` as of the last commit, since a download changes only then
    growth: Any = _SEARCH  # the most by which the rate may rise in a round
    steps: Any = 0.0  # of a regular job, as a moving mean
    rounds: Any = 0.0  # the sum of the shares of all the updates in the model
    shares: Any = 0.0  # of the updates that the server has taken since its last step


def steering(highest: float, compares_losses: bool, care: float = 1.0, output_axes: PyTree = None) -> Transform:
    """Return the transform. The rate never rises above `highest`, and every size counts `care` times.

    `output_axes` is for matrices in another layout than Flax's.
    """
    job_size = partial(_job_size, care, output_axes)

    def init_server(model: PyTree, devices: int) -> SteeringState:
        first = SteeringState(_norms(model[0], output_axes) / care, jnp.zeros(devices, jnp.int32))
        return jax.tree.map(lambda leaf: jnp.array(leaf, jnp.result_type(leaf)), first)

    def limit(state: SteeringState, before: PyTree, after: PyTree, shares: jax.Array) -> tuple[SteeringState, PyTree]:
        shares = state.shares + shares
        lengths, norms = _step_norms(before, after), _norms(before, output_axes) / care
        size = jnp.max(lengths / jnp.minimum(norms, _MOST_GROWTH * state.first_norms), initial=0)
        rounds, stretch = state.rounds + shares, _stretch(state.steps)
        aim = shares * stretch * _AIM / jnp.sqrt(1 + rounds)
        # Half of the way, since momentum and staleness delay what a new rate does.
        change = jnp.clip(jnp.sqrt(aim / size), _RETREAT, state.growth) ** jnp.minimum(shares, 1)
        rate = jnp.clip(state.rate * change, _LOWEST, highest)
        stepped = state._replace(rate=rate, rounds=rounds, shares=0 * shares)
        is_gathering = size == 0  # as the server does until its quorum
        state = trees.where(is_gathering | (shares == 0), state._replace(shares=shares), stepped)
        longest = shares * stretch * _CAP * norms
        return state._replace(sent_rate=state.rate), _shortened(before, after, lengths, longest)

    def wrap(method: Method) -> Method:
        rules = SteeringRules(
            lambda state: state.sent_rate,
            compares_losses,
            partial(_outcome, job_size),
            partial(_trust, job_size),
            _after_job,
            _on_arrival,
            limit,
        )
        assert method.extra_work
        timing = method.extra_work.timing._replace(steering_steps=compares_losses * _FORWARD_PASS)
        return method._replace(steering=rules, extra_work=method.extra_work._replace(timing=timing))

    def metrics(state: SteeringState) -> dict[str, jax.Array]:
        return {"learning_rate": state.sent_rate}  # the run multiplies it by the scheduled rate

    needs = ("single updates", "influence", "exact losses")
    return Transform(STEERING, wrap, init_server=init_server, needs=needs, key="method.steer", metrics=metrics)


def _outcome(
    job_size: Callable[..., jax.Array], job: Any, start: TrainState, end: TrainState, losses: JobLosses | None
) -> jax.Array:
    """Return `OVERSHOT`, `EXPLODED`, or 0 for a job that is sound or that no lower rate would mend."""
    size = job_size(_step_norms(start.params, end.params), start.params, job.steps)
    overshot, exploded = (~(size <= most) for most in _JOB_SIZES)  # written so that NaN is too large
    if losses:
        rise = losses.after - losses.before
        # An easy first batch has a loss near zero, which any step may raise by a large share.
        usual = jnp.maximum(jnp.abs(losses.before), jnp.abs(losses.mean))
        overshot |= (rise > _RISES[0] * usual) | ~jnp.isfinite(rise)
        overshot &= jnp.isfinite(losses.before)
        exploded |= ~(rise <= _RISES[1] * jnp.abs(losses.before))
    return jnp.where(overshot & (start.rate > _LOWEST), jnp.where(exploded, EXPLODED, OVERSHOT), 0)


def _trust(job_size: Callable[..., jax.Array], own: DeviceRate, params: PyTree, change: PyTree) -> jax.Array:
    """Return 1, or less for an update of a size that its device should have reported as an explosion."""
    size = job_size(_plain_norms(change), params, own.steps)
    return jnp.minimum(_JOB_SIZES[1] / size, 1) ** 2


def _after_job(own: DeviceRate, outcome: jax.Array) -> DeviceRate:
    lowered = [factor * own.job for factor in _CEILINGS]
    ceiling = jnp.select([outcome == OVERSHOT, outcome == EXPLODED], lowered, _RECOVERY * own.ceiling)
    return own._replace(ceiling=jnp.maximum(ceiling, _LOWEST))


def _on_arrival(state: SteeringState, own: DeviceRate, arriving: Arriving, share: jax.Array) -> SteeringState:
    weight = jnp.where(arriving.extra, 0, jnp.where(state.steps > 0, share, 1))
    state = state._replace(steps=state.steps + weight * (own.steps - state.steps))
    return _vote(state, own.ceiling, arriving.sender, arriving.at_work)


def _vote(state: SteeringState, ceiling: jax.Array, sender: jax.Array, at_work: jax.Array) -> SteeringState:
    """Count a device's vote. A majority has an honest device in it, and the rate falls no lower than its ceiling."""
    ballot = state.ballot
    votes = state.voted_in[sender] != ballot.number
    objects = votes & (ceiling < state.rate)
    highest = jnp.where(objects, jnp.maximum(ballot.highest, ceiling), ballot.highest)
    ballot = Ballot(ballot.number, ballot.too_high + objects, ballot.fine + (votes & ~objects), highest)
    voters = jnp.sum(at_work >= 0)
    falls = 2 * ballot.too_high > voters
    return state._replace(
        rate=jnp.where(falls, jnp.clip(highest, _CEILINGS[1] * state.rate, state.rate), state.rate),
        growth=jnp.where(falls, _RECOVERY, state.growth),
        ballot=trees.where(falls | (2 * ballot.fine >= voters), Ballot(ballot.number + 1), ballot),
        voted_in=state.voted_in.at[sender].set(ballot.number),
    )


def _job_size(care: float, output_axes: PyTree, lengths: jax.Array, params: PyTree, steps: Any) -> jax.Array:
    """Return the size of a job whose steps moved the matrices by `lengths`, as that of a job of the usual length."""
    return care * jnp.max(lengths / _norms(params, output_axes), initial=0) / _stretch(steps)


def _stretch(steps: Any) -> jax.Array:
    return jnp.clip(jnp.sqrt(steps / _USUAL_STEPS), 1, _MOST_STRETCH)


def _is_matrix(leaf: jax.Array) -> bool:
    return leaf.ndim > 1 and leaf.size > 0


def _matrices(params: PyTree) -> list[jax.Array]:
    return [*filter(_is_matrix, jax.tree.leaves(params))]


def _plain_norms(tree: PyTree) -> jax.Array:
    return jnp.array([*map(trees.norm, _matrices(tree))])


def _norms(params: PyTree, output_axes: PyTree) -> jax.Array:
    least = [
        _SMALLEST_NORM * math.sqrt(kernel.shape[-1]) for kernel in _matrices(with_outputs_last(params, output_axes))
    ]
    return jnp.maximum(_plain_norms(params), jnp.array(least))


def _step_norms(before: PyTree, after: PyTree) -> jax.Array:
    return _plain_norms(trees.subtract(_matrices(after), _matrices(before)))


def _shortened(before: PyTree, after: PyTree, lengths: jax.Array, longest: jax.Array) -> PyTree:
    """Return `after`, with each matrix at most its `longest` step away from `before`."""
    limits = zip(lengths > longest, longest / lengths, strict=True)

    def shortened(old: jax.Array, new: jax.Array) -> jax.Array:
        if not _is_matrix(old):
            return new
        is_too_long, factor = next(limits)
        return jnp.where(is_too_long, trees.add(old, trees.subtract(new, old), factor), new)

    return jax.tree.map(shortened, before, after)
