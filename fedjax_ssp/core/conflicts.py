"""Finds the parts of a run that cannot be used together.

Each part lists what it needs and what it rules out. For example, clipping needs each device's own update, and secure
aggregation rules that out. So no part has to know the others.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

# Each need, with its wording in the message "KEY: TITLE needs WORDING, but REASON."
NEEDS = {
    "single updates": "each device's own update",
    "groups": "rounds or a buffer",
    "any groups": "groups of any size",
    "influence": "one device to affect the others' terms, or later sums",
    "server examples": "examples on the server",
    "exact counts": "exact counts of the examples",
    "exact losses": "to compare losses without noise",
    "scores": "the devices' scores",
    "choice": "to choose a model by its loss on the devices' examples",
    "statistics": "running statistics to travel as they are",
    "extra steps": "a gate with extra steps (method.max_extra_steps)",
    "device judge": "the device to judge its own extra work",
    "free jobs": "jobs that a held device may repeat",
    "single changes": "messages that hold nothing but a change of the model",
    "known channels": "the channels of [compression], or none",
    "jobs in turn": "every job to move its device's clock",
    "free steps": "steps that cost no privacy",
    "dropped jobs": "to drop any stale job",
    "deadline": "rounds with a method.deadline",
    "known times": "a device to know when its upload will arrive",
    "simulator": "the simulator",
    "late joins": "shares that can change",
    "scaling": "updates that the server may scale",
    "accounts": "devices that keep an account and masks",
    "aggregator": "to be the aggregator",
    "gradient": "to take the gradients",
    "local gradients": "the gradient of each local step",
    "examples": "to change the examples",
    "upload": "to be the upload's channel",
    "download": "to be the download's channel",
}


class Claim(NamedTuple):
    """What a transform, a method, an executor or a config key needs and rules out."""

    key: str  # the config key that the error message names
    title: str
    needs: Sequence[str] = ()
    rules_out: Mapping[str, str] = {}  # need -> the reason, worded to follow "but"


def find_conflict(claims: Sequence[Claim]) -> str | None:
    """Return an error message for the first need that another claim rules out, or None."""
    for claim in claims:
        for need in claim.needs:
            for other in claims:
                if other is not claim and need in other.rules_out:
                    return f"{claim.key}: {claim.title} needs {NEEDS[need]}, but {other.rules_out[need]}."
    return None
