"""Writes the line that a refusal asks the user to put in the config."""

import json
import re
from collections.abc import Mapping, Sequence

_Value = str | Sequence[str] | Mapping[str, Sequence[str]]


def config_line(key: str, value: _Value) -> str:
    """Return `key = value` as one line of TOML."""
    return f"{key} = {_written(value)}"


def _written(value: _Value) -> str:
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, Mapping):
        entries = (f"{_key(name)} = {_written(items)}" for name, items in value.items())
        return f"{{ {', '.join(entries)} }}"
    items = (
        item if re.fullmatch(r"(0|-?[1-9][0-9]{0,14})(\.[0-9]*[1-9])?", item) else _written(item) for item in value
    )
    return f"[{', '.join(items)}]"


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_]+", name) else _written(name)
