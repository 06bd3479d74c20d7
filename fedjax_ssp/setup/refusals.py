"""The part of refusing idle keys that knows no method, so that an analysis can use it without JAX."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fedjax_ssp.config import KEYS, Config, flatten
from fedjax_ssp.errors import Declined
from fedjax_ssp.setup.idle_data_keys import Reasons


def refuse(idle: Reasons) -> None:
    """Raise an error that names each of these keys with its reason, if there are any."""
    lines = [f"{key}: would have no effect, since {reason}." for key, reason in idle.items()]
    if lines:
        raise Declined("\n".join(lines) + (" Leave it out." if len(lines) == 1 else "\nLeave these keys out."))


def changed_among(config: Config, reasons: Reasons, other_defaults: Sequence[Mapping[str, Any]] = ()) -> Reasons:
    """Return the reasons of those keys that have neither their default nor a value in `other_defaults`."""
    accepted = [flatten(Config()), *other_defaults]
    return {
        key: reasons[key]
        for key, value in flatten(config).items()
        if key in reasons and not any(key in values and values[key] == value for values in accepted)
    }


def all_keys_but(taken: Iterable[str], reason: str) -> Reasons:
    """Return `reason` for every key that is not `taken`."""
    taken = set(taken)
    return {key: reason for key in KEYS if key not in taken}
