"""Gathers what each part of a run needs and rules out, and refuses a conflict by name."""

from collections.abc import Iterator

from fedjax_ssp.config import Config
from fedjax_ssp.core.conflicts import Claim, find_conflict
from fedjax_ssp.core.interfaces import SUM
from fedjax_ssp.core.local import plain_gradient
from fedjax_ssp.core.method import Method
from fedjax_ssp.methods import METHODS
from fedjax_ssp.setup.transforms import TransformInputs, transforms_of

# Why no model may be chosen by its loss on the devices' examples, by `privacy.level`.
_NO_CHOICE = {
    "example": "under privacy.level = example, that loss would cost privacy",
    "device": "privacy.level = device forbids that",
}
_BESIDE_A_TRAINER = {
    "local gradients": "your own trainer (model.trainer) takes its steps itself",
    "examples": "your own trainer (model.trainer) keeps them to itself",
    "server examples": "your own trainer (model.trainer) keeps them to itself",
    "choice": "your own trainer (model.trainer) has no validation split",
}


def conflict_in(config: Config, method: Method, name: str, *more: Claim) -> str | None:
    """Return the message for the first conflict, or None. `method` must not have the config's transforms yet."""
    transforms = [*method.transforms, *transforms_of(config, method.pace, TransformInputs(config.method))]
    claims = [transform.claim() for transform in transforms]
    return find_conflict([*claims, *_claims_of_method(config, method, name), *_claims_of_keys(config), *more])


def _claims_of_method(config: Config, method: Method, name: str) -> Iterator[Claim]:
    """Yield what a method needs and rules out. That follows from its parts, so a method need not declare it."""
    pace = method.pace
    is_grouped = pace.rounds or pace.buffer
    is_real = config.runtime.engine != "simulator"
    needs = {
        "single updates": method.has_memory or method.sends == "model",
        "any groups": pace.step_range,
        "influence": not (name in METHODS and METHODS[name].has_known_weights),
    }
    rules_out = {
        "groups": (not is_grouped, f"{name} has neither"),
        "deadline": (not (pace.rounds and pace.deadline), f"{name} has none here"),
        "extra steps": (is_grouped or not (pace.max_extra_steps and pace.threshold), f"{name} has none here"),
        "free jobs": (method.needs_gradient, f"they would overwrite the gradient that {name} keeps"),
        "single changes": (method.has_memory or method.sends == "model", f"{name} sends or remembers more"),
        "late joins": (method.has_memory, f"{name} weighs each site by its share of all examples"),
        "scaling": (is_real and method.has_memory and method.sends == "model", f"{name} remembers whole models"),
        "aggregator": (method.aggregator is not SUM, f"{name} has an aggregator of its own"),
        "gradient": (method.gradient is not plain_gradient or method.sampler, f"{name} takes its own"),
        "known channels": (method.upload or method.download, f"{name} has a channel of its own"),
        "upload": (method.upload, f"{name} has a channel of its own"),
        "download": (method.download, f"{name} has a channel of its own"),
    }
    reasons = {need: reason for need, (holds, reason) in rules_out.items() if holds}
    yield Claim("method.name", name, [need for need, holds in needs.items() if holds], reasons)
    own_gradient = method.gradient is not plain_gradient or method.sampler
    if method.has_tilt or method.penalty or method.needs_gradient or own_gradient:
        key = "method.drift_correction" if config.method.drift_correction else "method.name"
        yield Claim(key, "drift correction" if config.method.drift_correction else name, ["local gradients"])
    if pace.drops_stale_jobs:
        yield Claim("method", "Pace.cancel" if pace.cancel else "Pace.discard", ["dropped jobs"])
    if pace.judge == "server":
        wanted = ("server examples", "single updates")
        yield Claim("method.judge", "a judging server", wanted, {"device judge": "method.judge is server"})


def _claims_of_keys(config: Config) -> Iterator[Claim]:
    """Yield what the keys need and rule out, apart from what their transforms declare."""
    if (engine := config.runtime.engine) != "simulator":
        yield Claim(
            "runtime.engine", engine, (), dict.fromkeys(("simulator", "known times"), f"the engine is {engine}")
        )
    if config.is_served:
        yield Claim("runtime.engine", engine, (), {"server examples": "the sites keep their own files"})
        yield from (Claim(config.stop.key_of(goal.score), "this stop", ["scores"]) for goal in config.stop.goals())
    if config.is_served and config.runtime.min_sites:
        yield Claim("runtime.min_sites", "a site that joins late", ["late joins"])
    if config.fleet.server_mbps:
        yield Claim("fleet.server_mbps", "that link", ["simulator"], {"known times": "fleet.server_mbps queues them"})
    if config.method.partial_work:
        yield Claim("method.partial_work", "partial work", ["deadline", "known times"])
    if config.data.class_weights == "balanced":
        yield Claim("data.class_weights", "balanced", ["exact counts"])
    if level := config.privacy.level:
        yield Claim("privacy.level", "differential privacy", rules_out={"choice": _NO_CHOICE[level]})
    if config.privacy.level == "example":
        yield Claim(
            "privacy.level", "DP-SGD", ["local gradients"], {"free steps": "privacy.level = example charges every step"}
        )
    if config.privacy.secure_sum:
        no_drops = {"dropped jobs": "privacy.secure_sum fixes an update's staleness before its upload"}
        yield Claim("privacy.secure_sum", "secure aggregation", rules_out=no_drops)
    if config.local.keep_state:
        yield Claim("local.keep_state", "an optimiser state that lasts", ["device judge"])
    if config.model.personal:
        no_choice = {"choice": "the devices keep only the last of their model.personal weights"}
        yield Claim("model.personal", "a model with personal weights", ["device judge"], no_choice)
    if config.model.trainer:
        yield Claim("model.trainer", "your own trainer", rules_out=_BESIDE_A_TRAINER)
    if config.eval.keep == "best":
        yield Claim("eval.keep", "best", ["choice"])
