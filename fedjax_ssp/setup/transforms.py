"""Turns the config's keys into transforms. A new one is registered here, with what the rest must know of its keys."""

from typing import Any, NamedTuple

from fedjax_ssp.config import Config, MethodConfig
from fedjax_ssp.core.method import Transform
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.data.rules import Rules
from fedjax_ssp.methods.nowait_ssp import extra_work
from fedjax_ssp.schedule.pace import Pace
from fedjax_ssp.setup import privacy, secure_aggregation
from fedjax_ssp.setup.workload import slots_of
from fedjax_ssp.transforms import allowance, averaging, clipping, compression, faults, orthogonalisation, robust

# Keys of `[method]` that are arguments of the compiled programs, and those of which a program knows only on or off.
RATES = ("server_momentum", "extra_scale", "clip", "allowance", "orthogonalise", "quorum", "whiten", "average")
SWITCHES = ("clip", "allowance", "orthogonalise", "whiten", "average", "offer_every")
# Keys of other sections whose values reach the programs by `Setting.by_device`.
BY_DEVICE = ("faults.devices", "privacy.epsilon", "privacy.delta", "privacy.noise", "privacy.steps")
# Values that turn transforms off: those that some methods rule out, and all that training in one place has no use for.
FOR_ANY_METHOD = {"method.aggregator": "mean", "method.offer_every": 0}
NO_LEVEL = dict.fromkeys(("privacy.level", "privacy.epsilon", "privacy.noise", "privacy.steps"))
IN_ONE_PLACE = {
    "method.server_momentum": None,
    "method.clip": 0.0,
    "method.orthogonalise": 0.0,
    "method.whiten": 1.0,
    "method.balance": False,
    "compression.upload": "none",
    "compression.download": "none",
    "faults.devices": 0,
    **NO_LEVEL,
    "privacy.secure_sum": 0,
}


class Setting(NamedTuple):
    """What the transforms are made for. Conflicts are found before the model is known, when only `keys` is given."""

    keys: MethodConfig  # whose rates may be traced
    model: PyTree = None
    seed: Any = 0
    by_device: dict[str, Any] = {}  # noqa: RUF012
    classes: int = 0
    rules: Rules = Rules()


def transforms_of(config: Config, pace: Pace, setting: Setting) -> list[Transform]:
    """In the order in which they are chained."""
    given, (keys, model, seed, by_device, classes, rules) = config.method, setting
    fixed = secure_aggregation.fixed_point(config, pace, model, rules)
    compared = privacy.compared_examples(config)
    extra_job_steps = 1 if given.offer_every == "auto" else given.offer_every  # the programs only ask if there are any
    found = [
        extra_work(keys.extra_scale, keys.extra_weight, compared, extra_job_steps, config.local.batch_size),
        robust.robust_mean(model, given.trim if given.aggregator == "trimmed_mean" else None, room)
        if (room := votes(config, pace))
        else None,
        *_compression(config, model, rules.upload_rotations),
        secure_aggregation.transform(fixed, seed),
        privacy.transform(config, model, seed, by_device, room=fixed.rounding_error if fixed else lambda: 0.0),
        faults.byzantine(config.faults.kind, by_device["faulty"], classes) if "faulty" in by_device else None,
        allowance.extra_allowance(keys.allowance) if given.allowance and given.offer_every else None,
        clipping.clip_to_median(keys.clip) if given.clip else None,
        orthogonalisation.orthogonalise(keys.orthogonalise, keys.quorum, keys.whiten if given.whiten > 1 else None)
        if given.orthogonalise
        else None,
        averaging.moving_average(keys.average) if given.average else None,
    ]
    return [transform for transform in found if transform]


def unread_keys(config: Config) -> dict[str, str]:
    """Those that this config's transforms do not read, each with the reason."""
    channels, level = config.compression, config.privacy.level
    unread = {
        "method.trim": (config.method.aggregator != "trimmed_mean", "it is for method.aggregator = trimmed_mean"),
        "method.max_extra_steps": (config.method.offer_every, "method.offer_every sets the extra steps"),
        "method.allowance": (not config.method.offer_every, "it is for method.offer_every"),
        "method.whiten": (not config.method.orthogonalise, "it is for method.orthogonalise"),
        "method.quorum": (not config.method.orthogonalise, "it is for method.orthogonalise"),
        "compression.bits": ("eden" not in (channels.upload, channels.download), "it is for eden"),
        "compression.keep": (channels.upload != "topk", "it is for compression.upload = topk"),
        "faults.kind": (not config.faults.devices, "faults.devices names no device"),
        "privacy.delta": (not level, "it is for privacy.level"),
        "privacy.clip": (not level, "it is for privacy.level"),
        "privacy.public": (level != "example", "it is for privacy.level = example"),
        "privacy.loss_clip": (level != "example", "it is for privacy.level = example"),
        "privacy.secure_range": (not config.privacy.secure_sum, "it is for privacy.secure_sum"),
        "local.micro_batch": (level == "example", "a private step chooses how many examples it takes at once"),
        "method.judge_examples": (level == "example", "a private comparison draws its sample as a step does"),
    }
    return {key: reason for key, (is_unread, reason) in unread.items() if is_unread}


def votes(config: Config, pace: Pace) -> int | None:
    """The updates that a median has room for. Where devices come and go, a round may have more than its slots."""
    if config.method.aggregator == "mean":
        return None
    devices = config.data.devices or 1
    return pace.buffer or min(devices, 2 * slots_of(config, pace, devices))


def _compression(config: Config, model: PyTree, rotations: int) -> list[Transform]:
    keys, found = config.compression, []
    if keys.upload != "none":
        is_sparse = keys.upload == "topk"
        channel = compression.top_k(keys.keep) if is_sparse else compression.eden_channel(keys.bits, True, rotations)
        found.append(compression.compressed_uploads(channel, model))
    if keys.download != "none":
        found.append(compression.compressed_downloads(keys.bits, model))
    return found
