"""The keys with their defaults and their help, for `--help-keys` and for the manual."""

import functools
import json
from typing import Any, Literal, NamedTuple, get_args, get_origin

from fedjax_ssp.config.whole import Config


class Key(NamedTuple):
    name: str
    default: str  # as in a file; empty if it depends on others, or is off
    choices: list[str]
    help: str


@functools.cache
def sections() -> dict[str, tuple[str, list[Key]]]:
    """What each is about, and its keys."""
    found = {"seed": ("", [_key("seed", Config.model_fields["seed"])])}
    for name, field in Config.model_fields.items():
        if fields := getattr(field.annotation, "model_fields", None):
            found[name] = field.annotation.__doc__ or "", [_key(f"{name}.{key}", one) for key, one in fields.items()]
    return found


def _key(name: str, field: Any) -> Key:
    default = "" if field.default is None else json.dumps(field.default)
    return Key(name, default, _choices(field.annotation), field.description)


def _choices(kind: Any) -> list[str]:
    return (
        list(get_args(kind))
        if get_origin(kind) is Literal
        else [one for part in get_args(kind) for one in _choices(part)]
    )
