"""Stale synchronous training in which a device keeps training while it waits (after patent CN113191504B).

A device that leads the slowest one by `threshold` updates is held at the gate, as in `ssp`. Then:

1. It takes extra steps for as long as it is held. They move its model from `end` to `after`.
2. It proposes the extra update `e = extra_scale * p_i * (after - end)`, where `p_i` is its share of the data.
3. When the gate opens, it downloads `latest`, and compares the losses of `latest` and of the copy `latest + e`.
4. If the copy's loss is lower, the copy replaces `latest`. Otherwise `e = 0`.
5. It trains from there by `delta`. On arrival, `w += e + server_learning_rate * p_i * delta`.

There are two variants:

- With `judge = "server"`, the device first uploads `e` as an *offer*, and the server does steps 3 and 4.
- With `offer_every = k`, as in `nowait_plus`, a held device saves nothing up. It repeats *extra jobs*: it downloads,
  takes `k` steps, forms `e` and compares as above, and uploads `e` alone.

`nowait_ssp` below is the gate and step 5. `extra_work` gives steps 1 to 4 to any method whose pace has extra steps, and
`core/job_program.py` runs them.
"""

from typing import Any, Literal

import jax

from fedjax_ssp.core import trees
from fedjax_ssp.core.comparison import Comparison, is_lower, replace_if_better
from fedjax_ssp.core.interfaces import ExtraWorkRules, Verdict
from fedjax_ssp.core.method import Method, Transform, Work
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.methods.ssp import ssp
from fedjax_ssp.schedule.pace import HoldTiming


def nowait_ssp(
    threshold: int, server_learning_rate: float, max_extra_steps: int, judge: Literal["device", "server", "none"]
) -> Method:
    """Return SSP with extra steps at the gate. On each arrival, `w += e + server_learning_rate * p_i * delta`."""

    def send(work: Work, memory: PyTree) -> PyTree:
        regular = trees.scale(server_learning_rate * work.share, work.delta)
        return regular if work.replacement is None else trees.add(regular, work.replacement)

    pace = ssp(threshold, server_learning_rate).pace._replace(max_extra_steps=max_extra_steps, judge=judge)
    # `send` has done step 5's weighting, so the server only adds.
    return Method(pace, send=send, receive=lambda message, memory, receipt: (message, memory), sends="weighted change")


def extra_work(
    extra_scale: float, extra_weight: str, judge_examples: int, offer_every: int, batch_size: int
) -> Transform:
    """Return the transform that gives a method the rules of extra work: steps 1 to 4 above."""

    def wrap(method: Method) -> Method:
        rules = _rules(method, extra_scale, extra_weight == "share", judge_examples, offer_every, batch_size)
        return method._replace(extra_work=rules)

    transform = Transform("extra work in jobs of its own", wrap, key="method.offer_every")
    if not offer_every:
        return transform
    rules_out = {
        "jobs in turn": "method.offer_every gives it extra jobs",
        "dropped jobs": "extra jobs could keep the slowest device stale for ever. Set method.offer_every = 0",
    }
    return transform._replace(needs=("extra steps", "device judge", "free jobs"), rules_out=rules_out)


def _rules(
    method: Method, scale: float, by_share: bool, examples: int, job_steps: int, batch_size: int
) -> ExtraWorkRules:
    """Return the rules for the judge that the method's pace names."""

    def extra_steps(time_held: int, step_time: int) -> int:
        return min(time_held // step_time, method.pace.max_extra_steps)

    def propose(end: PyTree, after: PyTree, share: jax.Array) -> PyTree:
        # The gate lets many devices go at once, and their whole updates together would overshoot.
        default = scale * (share if by_share else 1.0)
        custom = method.extra_weight(share)
        return trees.scale(default if custom is None else custom, trees.subtract(after, end))

    def compare(loss: Any, batch: Any, latest: PyTree, extra: PyTree, correction: PyTree) -> Verdict:
        penalty = 0.0 if correction is None else trees.dot(correction, extra)
        accept = method.accept or is_lower
        model, comparison = replace_if_better(loss, latest, extra, batch, penalty=penalty, accept=accept)
        return Verdict(model, trees.zero_unless(comparison.replaced, extra), comparison)

    def always_accept(loss: Any, batch: Any, latest: PyTree, extra: PyTree, correction: PyTree) -> Verdict:
        return Verdict(trees.add(latest, extra), extra, Comparison.skipped(replaced=True))

    def never_accept(loss: Any, batch: Any, latest: PyTree, extra: PyTree, correction: PyTree) -> Verdict:
        return Verdict.unchanged(latest)

    two_forward_passes = 2 * examples / (3 * batch_size)  # in steps; a forward pass costs a third of a step
    timing = HoldTiming(extra_steps, extra_job_steps=job_steps)
    unjudged = ExtraWorkRules(propose, never_accept, never_accept, examples, timing)
    if method.pace.judge == "device":
        return unjudged._replace(on_device=compare, timing=timing._replace(comparison_steps=two_forward_passes))
    if method.pace.judge == "server":
        return unjudged._replace(on_server=compare, timing=timing._replace(sends_offer=True))
    return unjudged._replace(on_device=always_accept, compares_losses=False)
