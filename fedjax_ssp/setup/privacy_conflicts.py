"""Refuses, with the reason, whatever would void a guarantee."""

from fedjax_ssp.config import Config
from fedjax_ssp.core.local import plain_gradient
from fedjax_ssp.core.method import Method
from fedjax_ssp.core.seams import SUM
from fedjax_ssp.errors import InputError
from fedjax_ssp.schedule.workload import slots_of
from fedjax_ssp.transforms.privacy import device_level

Rules = list[tuple[object, str]]


def refuse_privacy_conflicts(config: Config, method: Method, name: str) -> None:
    privacy, rules = config.privacy, Rules()
    rules += _example_level(config, method, name) if privacy.level == "example" else []
    rules += _device_level(config, method, name) if privacy.level == "device" else []
    rules += _secure_sums(config, method, name) if privacy.secure_sum else []
    _refuse_first(rules)


def refuse_for_fleet_and_model(config: Config, method: Method, has_statistics: bool) -> None:
    privacy, buffer = config.privacy, method.pace.buffer or 0
    if not (privacy.level or privacy.secure_sum):
        return
    key = "privacy.level" if privacy.level else "privacy.secure_sum"
    slots = min(slots_of(config, method.pace, config.data.devices or 1), config.fleet.concurrency or 10**9)
    too_few = f"but only {slots} devices are at work at once, so no sum could be closed"
    _refuse_first(
        [
            (
                has_statistics,
                f"{key}: the model has running statistics, as BatchNorm has, which would leave a device unprotected. "
                "Use GroupNorm or LayerNorm.",
            ),
            (privacy.secure_sum > slots, f"privacy.secure_sum: is {privacy.secure_sum}, {too_few}"),
            (
                buffer > slots and (privacy.secure_sum or privacy.level == "device"),
                f"method.buffer: is {buffer}, {too_few}",
            ),
        ]
    )


def _refuse_first(rules: Rules) -> None:
    if message := next((message for applies, message in rules if applies), None):
        raise InputError(message)


def _example_level(config: Config, method: Method, name: str) -> Rules:
    under, goals = "under privacy.level = example", config.stop.goals() if config.is_served else []
    return [
        (method.pace.judge == "server", f"method.judge: {under}, no example may go to the server to judge on"),
        (method.gradient is not plain_gradient, f"privacy.level: {name} takes its own gradients, which have no noise"),
        (
            config.data.class_weights == "balanced",
            f"data.class_weights: {under}, the classes' counts are secret. Give the weights.",
        ),
        (goals, f"stop.{goals and goals[0].score}: {under}, the sites send no scores"),
    ]


def _device_level(config: Config, method: Method, name: str) -> Rules:
    keys, under, pace = config.method, "under privacy.level = device", method.pace
    others = f"Use {', '.join(device_level.METHODS)}, or level example."
    return [
        (
            not (pace.rounds or pace.buffer),
            f"privacy.level: device needs rounds or a buffer, which {name} has not. {others}",
        ),
        (
            name not in device_level.METHODS,
            f"privacy.level: in {name}, one device may affect other terms or later sums. {others}",
        ),
        (keys.aggregator != "mean", f"method.aggregator: {under}, one device must not decide which others count"),
        (
            keys.clip,
            f"method.clip: {under}, one device must not affect how others are clipped. privacy.clip does the clipping.",
        ),
    ]


def _secure_sums(config: Config, method: Method, name: str) -> Rules:
    keys, needs = config.method, "needs each device's own update, which privacy.secure_sum hides"
    return [
        (keys.clip, f"method.clip: {needs}"),
        (keys.aggregator != "mean", f"method.aggregator: {keys.aggregator} {needs}"),
        (method.pace.judge == "server", f"method.judge: a judging server {needs}"),
        (config.compression.upload != "none", f"compression.upload: decoding {needs}"),
        (
            method.has_memory and keys.drift_correction,
            f"method.drift_correction: the server's memory of a device {needs}",
        ),
        (method.has_memory, f"method.name: the memory that {name} keeps of a device {needs}"),
        (method.upload or method.aggregator is not SUM, f"method.name: the channel or aggregator of {name} {needs}"),
        (method.sends == "model", f"method.name: {name} mixes in one model at a time, so it {needs}"),
        (method.pace.step_range, f"method.name: {name} applies groups of any size, which privacy.secure_sum rules out"),
    ]
