"""The keys with their defaults and their help, for `--help-keys` and for the manual."""

import functools
import json
from typing import Any, Literal, NamedTuple, get_args, get_origin

from pydantic.fields import FieldInfo

from fedjax_ssp.config.whole import SECTIONS, Config


class KeyHelp(NamedTuple):
    name: str
    default: str  # as in a file; empty if the default depends on other keys, or the key is off
    choices: list[str]
    help: str


@functools.cache
def sections() -> dict[str, tuple[str, list[KeyHelp]]]:
    """Return each section's description and the help of its keys, by the section's name."""
    found = {"seed": ("", [_help_of("seed", Config.model_fields["seed"])])}
    for name, section in SECTIONS.items():
        keys = [_help_of(f"{name}.{key}", field) for key, field in section.model_fields.items()]
        found[name] = _on_one_line(section.__doc__), keys
    return found


def _help_of(name: str, field: FieldInfo) -> KeyHelp:
    default = "" if field.default is None else json.dumps(field.default)
    return KeyHelp(name, default, _choices(field.annotation), _on_one_line(field.description))


def _on_one_line(text: str | None) -> str:
    return " ".join((text or "").split())


def _choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for part in get_args(annotation) for choice in _choices(part)]
