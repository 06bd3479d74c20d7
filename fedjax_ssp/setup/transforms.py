"""The transforms that a config adds to its method, in the order in which they are chained."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from fedjax_ssp.config import Config, MethodConfig
from fedjax_ssp.core.fragments import Fragments
from fedjax_ssp.core.lost_shares import lost_shares
from fedjax_ssp.core.method import Transform
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.data.rules import Rules
from fedjax_ssp.errors import InputError
from fedjax_ssp.methods.nowait_ssp import extra_work
from fedjax_ssp.models.from_scratch import DEFAULT_WIDTH
from fedjax_ssp.privacy.differential import dp_fedavg_transform, dp_sgd_transform, uses_dp_sgd
from fedjax_ssp.privacy.secure_aggregation import fixed_point, refuse_sums_that_cannot_close
from fedjax_ssp.schedule.pace import Pace
from fedjax_ssp.transforms.allowance import extra_allowance
from fedjax_ssp.transforms.averaging import moving_average
from fedjax_ssp.transforms.clipping import clip_to_median
from fedjax_ssp.transforms.compression import (
    compressed_downloads,
    compressed_uploads,
    eden_channel,
    sparse_channel,
    top_k,
    with_error_feedback,
)
from fedjax_ssp.transforms.faults import LIES, byzantine, lying
from fedjax_ssp.transforms.orthogonalisation import orthogonalise
from fedjax_ssp.transforms.robust import robust_mean
from fedjax_ssp.transforms.secure_aggregation import secure_aggregation
from fedjax_ssp.transforms.steering import steering
from fedjax_ssp.transforms.transfers import in_fragments, overlapping

_MIN_UPDATES_FOR_A_MEDIAN = 3
_WIDTH_FOR_THE_FIRST_RATE = 256


class TransformInputs(NamedTuple):
    """What transforms are built from, beside the config. To look for conflicts, `traced` alone is enough."""

    traced: MethodConfig  # `config.method`, with the programs' arguments in place of its traced keys
    model: PyTree = None
    seed: Any = 0
    by_device: Mapping[str, Any] = {}  # as `numbers.device_tables` returns them
    classes: int = 0
    rules: Rules = Rules()
    highest_rate: float = 1.0  # as in `LocalTraining`
    output_axes: PyTree = None  # of the matrices of the user's own trainer


def transforms_of(config: Config, pace: Pace, inputs: TransformInputs) -> Iterator[Transform]:
    """Yield the transforms that the config switches on.

    A later transform wraps the earlier ones, and its functions run after theirs. The order follows an update from the
    device to the saved model, and the comments say where the results depend on it. `config` decides whether a transform
    is on. Its numbers come from `inputs.traced`, so that another value compiles nothing.
    """
    keys, traced, model, tables = config.method, inputs.traced, inputs.model, inputs.by_device

    # What a device does while it is blocked at the gate, and while its messages travel.
    yield _extra_work(config, traced)
    if keys.overlap:
        yield overlapping(traced.overlap)

    # How messages travel, and how the server combines them. A conflict is refused, so at most one sets the aggregator.
    if capacity := median_capacity(config, pace):
        yield robust_mean(model, keys.trim if keys.aggregator == "trimmed_mean" else None, capacity)
    if keys.fragments > 1:
        yield in_fragments(keys.fragments)
    yield from _compression(config, inputs)
    if fixed := fixed_point(config, pace, model, inputs.rules):
        yield secure_aggregation(fixed, inputs.seed)

    # DP-FedAvg adds noise to the sum of the aggregator that it wraps, so it must follow secure aggregation.
    if uses_dp_sgd(config):
        yield dp_sgd_transform(config, tables.get("noise"), tables.get("sampling"))
    elif config.privacy.level:
        yield dp_fedavg_transform(config, tables.get("noise"), model, inputs.seed, fixed)

    if config.model.trainer and not config.privacy.level:
        yield lost_shares()

    # A faulty device spoils its update before the server's defences see it.
    if "faulty" in tables and config.faults.kind not in LIES:
        yield byzantine(config.faults.kind, tables["faulty"], inputs.classes)

    # The allowance must count each update at the norm with which it arrived, so it comes before clipping.
    if keys.allowance and keys.offer_every:
        yield extra_allowance(traced.allowance)
    if keys.clip:
        yield clip_to_median(traced.clip)

    # These act on the server's whole step, and on the model that results from it.
    if keys.orthogonalise:
        boost = traced.whiten if keys.whiten > 1 else None
        yield orthogonalise(traced.orthogonalise, traced.quorum, boost, inputs.output_axes)
    if keys.steer:
        yield _steering(config, inputs)
    if "faulty" in tables and config.faults.kind in LIES:
        yield lying(config.faults.kind, tables["faulty"])
    if keys.average:
        yield moving_average(traced.average)


def _extra_work(config: Config, traced: MethodConfig) -> Transform:
    keys, batch_size = config.method, config.local.batch_size
    # Under DP-SGD a comparison of losses is accounted as a step, so it draws its sample as a step does.
    judge_examples = batch_size if uses_dp_sgd(config) else keys.judge_examples
    steps = 1 if keys.offer_every == "auto" else keys.offer_every  # the programs only ask whether there are any
    return extra_work(traced.extra_scale, keys.extra_weight, judge_examples, steps, batch_size)


def _steering(config: Config, inputs: TransformInputs) -> Transform:
    model, highest_rate = config.model, inputs.highest_rate
    if model.name == "table":  # its scales suit the first rate, and a higher one would fit the noise of a rare outcome
        highest_rate = 1.0
    if model.name == "transformer" and config.local.optimizer != "sgd":  # Adam's best rate falls as the width grows
        highest_rate = min(highest_rate, max(1.0, _WIDTH_FOR_THE_FIRST_RATE / (model.width or DEFAULT_WIDTH)))
    care = 10.0 if model.pretrained and model.tuning == "full" else 1.0  # long steps undo what the weights have learnt
    return steering(highest_rate, config.method.steer is True, care, inputs.output_axes)


def _compression(config: Config, inputs: TransformInputs) -> Iterator[Transform]:
    keys, sent = config.compression, inputs.model
    if sent is not None and config.method.fragments > 1:
        sent = Fragments(sent, config.method.fragments).like
    if keys.upload == "topk":
        yield compressed_uploads(top_k(keys.keep), sent)
    elif keys.upload == "eden":
        yield compressed_uploads(eden_channel(keys.bits, True, inputs.rules.upload_rotations), sent)
    elif keys.upload == "sparse":
        yield compressed_uploads(with_error_feedback(sparse_channel(keys.keep, keys.bits), keys.feedback), sent)
    if keys.download == "eden":
        yield compressed_downloads(eden_channel(keys.bits, unbiased=False, rotations=1), sent)
    elif keys.download == "sparse":
        yield compressed_downloads(sparse_channel(keys.download_keep, keys.bits), sent)


def median_capacity(config: Config, pace: Pace) -> int | None:
    """Return how many updates a median or a trimmed mean has room for, or None for the plain mean."""
    if config.method.aggregator == "mean":
        return None
    devices = config.data.devices or 1
    # Where devices come and go, a round may get more updates than it has slots.
    return pace.buffer or min(devices, 2 * pace.slots(config.fleet.concurrency, devices))


def refuse_unworkable(config: Config, pace: Pace) -> None:
    """Refuse a median or a secure sum for which too few devices work at once."""
    updates = pace.buffer or config.fleet.concurrency
    if config.method.aggregator != "mean" and updates and updates < _MIN_UPDATES_FOR_A_MEDIAN:
        raise InputError(
            f"method.aggregator: {config.method.aggregator} of {updates} updates is their mean, and guards against "
            f"nothing. It needs {_MIN_UPDATES_FOR_A_MEDIAN} in a round or a buffer."
        )
    refuse_sums_that_cannot_close(config, pace)
