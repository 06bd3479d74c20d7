"""What the parts of a run need and rule out, and the one function that compares them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

# Each need, and how a message words it.
NEEDS = {
    "single updates": "each device's own update",
    "groups": "rounds or a buffer",
    "any groups": "groups of any size",
    "influence": "one device to affect the others' terms, or later sums",
    "server examples": "examples on the server",
    "exact counts": "exact counts of the examples",
    "scores": "the devices' scores",
    "choice": "to choose a model by its loss on the devices' examples",
    "statistics": "running statistics to travel as they are",
    "extra steps": "a gate with extra steps (method.max_extra_steps)",
    "device judge": "the device to judge its own extra work",
    "free jobs": "jobs that a held device may repeat",
    "deadline": "rounds with a method.deadline",
    "known times": "a device to know when its upload will arrive",
    "simulator": "the simulator",
    "late joins": "shares that can change",
    "scaling": "updates that the server may scale",
    "accounts": "devices that keep an account and masks",
    "aggregator": "to be the aggregator",
    "gradient": "to take the gradients",
    "upload": "to be the upload's channel",
    "download": "to be the download's channel",
}


class Claim(NamedTuple):
    """Of a transform, a method, an engine or a key."""

    key: str  # to blame
    title: str
    needs: Sequence[str] = ()
    rules_out: Mapping[str, str] = {}  # each with its reason, which follows "but"


def find_conflict(claims: Sequence[Claim]) -> str | None:
    """Word the first need that another claim rules out."""
    for claim in claims:
        for need in claim.needs:
            for other in claims:
                if other is not claim and need in other.rules_out:
                    return f"{claim.key}: {claim.title} needs {NEEDS[need]}, but {other.rules_out[need]}."
    return None
