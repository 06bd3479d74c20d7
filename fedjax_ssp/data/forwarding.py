"""Temporary: lets the old flat names of `Dataset` and `Encoding` reach their new records."""

from dataclasses import replace
from operator import attrgetter
from typing import Any


def forward(record: Any, paths: dict[str, str]) -> None:
    record.FORWARDED = paths = {name: path for name, path in paths.items() if "." in path}
    for name, path in paths.items():
        setattr(record, name, property(attrgetter(path)))
    plain_init = record.__init__

    def init(self: Any, *args: Any, **fields: Any) -> None:
        if "pixels" in paths and len(args) == 4 and isinstance(args[3], bool):
            fields["pixels"] = args[3]
            args = args[:3]
        plain_init(self, *args, **{name: value for name, value in fields.items() if name not in paths})
        for name in fields.keys() & paths.keys():
            group, field = paths[name].split(".")
            object.__setattr__(self, group, replace(getattr(self, group), **{field: fields[name]}))

    record.__init__ = init


def flat(fields: Any) -> dict[str, Any]:
    """From `vars` or `asdict` of an encoding."""
    from fedjax_ssp.data.encoding import STORED_NAMES

    if "tabular" not in fields:
        return dict(fields)
    found = {}
    for name, path in STORED_NAMES.items():
        group, _, field = path.partition(".")
        value = fields[group]
        found[name] = (value if isinstance(value, dict) else vars(value))[field] if field else value
    return found
