"""Stale synchronous training in which a held device keeps training (after patent CN113191504B).

A device that leads the slowest one by `threshold` updates is held at the gate, as in `ssp`. There:

1. It takes extra steps for as long as it is held, and gets from `end` to `after`.
2. It proposes the extra update `e = extra_scale * p_i * (after - end)`, where `p_i` is its share of the data.
3. When the gate opens, it downloads `latest`, and the copy `latest + e` is compared with it.
4. If the copy's loss is lower, the copy replaces `latest`. Otherwise `e = 0`.
5. It trains from there by `delta`, and on arrival `w += e + server_learning_rate * p_i * delta`.

With `judge = "server"`, the device sends `e` ahead as an offer, and the server does steps 3 and 4. With
`offer_every = k`, a held device saves nothing up: it downloads, takes `k` steps, compares and uploads, again and again.

`nowait_ssp` takes the gate from `ssp` and adds step 5. `extra_work` gives the rules of steps 1 to 4 to any method
whose pace has extra steps, and `core/device.py` follows them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from fedjax_ssp.config import MethodConfig
from fedjax_ssp.core import trees
from fedjax_ssp.core.comparison import Comparison, is_lower, replace_if_better
from fedjax_ssp.core.method import Method, Work
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.methods.ssp import ssp
from fedjax_ssp.schedule.pace import HoldTiming
from fedjax_ssp.transforms.drift_correction import with_drift_correction
from fedjax_ssp.transforms.momentum import adding_updates


def nowait_ssp(config: MethodConfig) -> Method:
    def send(work: Work, memory: PyTree) -> PyTree:
        regular = trees.scale(config.server_learning_rate * work.share, work.delta)
        return regular if work.replacement is None else trees.add(regular, work.replacement)

    pace = ssp(config).pace._replace(max_extra_steps=config.max_extra_steps, judge=config.judge)
    # `send` has done step 5's weighting, so the server only adds.
    method = Method(
        pace, send=send, receive=lambda message, memory, receipt: (message, memory), sends="weighted change"
    )
    method = adding_updates(method, 1.0, config.server_momentum)
    return with_drift_correction(method) if config.drift_correction else method


class Verdict(NamedTuple):
    model: PyTree  # the copy or `latest`
    replacement: PyTree  # `e` or zeros
    comparison: Comparison


# (loss(params, examples), examples, latest, e, what the method adds to each gradient or None) -> Verdict
Judge = Callable[[Callable[[PyTree, Any], jax.Array], Any, PyTree, PyTree, PyTree], Verdict]


class ExtraWork(NamedTuple):
    """All that the engine knows of extra work."""

    propose: Callable[[PyTree, PyTree, jax.Array], PyTree]
    on_device: Judge  # with some of its own examples
    on_offer: Judge  # on the server, with its validation examples, if `timing` has `e` sent ahead
    timing: HoldTiming
    compares_losses: bool = True


def extra_work(method: Method, config: MethodConfig, batch_size: int) -> ExtraWork:
    def extra_steps(held: int, step_time: int) -> int:
        return min(held // step_time, method.pace.max_extra_steps)

    def propose(end: PyTree, after: PyTree, share: jax.Array) -> PyTree:
        # The gate lets many devices go at once, and their whole updates together would overshoot.
        usual = config.extra_scale * (share if config.extra_weight == "share" else 1.0)
        own = method.extra_weight(share)
        return trees.scale(usual if own is None else own, trees.subtract(after, end))

    def compare(loss: Any, examples: Any, latest: PyTree, e: PyTree, tilt: PyTree) -> Verdict:
        penalty = 0.0 if tilt is None else trees.dot(tilt, e)
        accept = method.accept or is_lower
        model, comparison = replace_if_better(loss, latest, e, examples, penalty=penalty, accept=accept)
        return Verdict(model, trees.zero_unless(comparison.replaced, e), comparison)

    def always(loss: Any, examples: Any, latest: PyTree, e: PyTree, tilt: PyTree) -> Verdict:
        return Verdict(trees.add(latest, e), e, Comparison.skipped(replaced=True))

    def never(loss: Any, examples: Any, latest: PyTree, e: PyTree, tilt: PyTree) -> Verdict:
        return unchanged(latest)

    two_forward_passes = 2 * config.judge_examples / (3 * batch_size)  # in steps, of which a pass is a third
    timing = HoldTiming(extra_steps, offer_every=config.offer_every)
    return {
        "device": ExtraWork(propose, compare, never, timing._replace(comparison_steps=two_forward_passes)),
        "server": ExtraWork(propose, never, compare, timing._replace(sends_offer=True)),
        "none": ExtraWork(propose, always, never, timing, compares_losses=False),
    }[method.pace.judge]


def unchanged(latest: PyTree) -> Verdict:
    return Verdict(latest, trees.zeros(latest), Comparison.skipped(replaced=False))
