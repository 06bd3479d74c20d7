"""Turns `[compare]` into one config and one search space for each method, on equal terms."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import ValidationError

from fedjax_ssp.config import CompareConfig, Config, Goal, Range, flatten, with_keys
from fedjax_ssp.errors import InputError, suggest
from fedjax_ssp.features import OFF, for_any_method
from fedjax_ssp.methods import METHODS, PLAIN
from fedjax_ssp.setup.methods import find_method
from fedjax_ssp.setup.user_code import UserCode
from fedjax_ssp.studies.spaces import built_in_search

# Anything else would give a method another fleet, data set, model or grid.
_OWN_KEYS = ("method.", "local.", "compression.", "fleet.turn")
REFERENCES = ("pooled", "alone")


def any_method(config: Config) -> dict[str, Any]:
    """One that this config can be run with."""
    return {"method.name": "asp", "method.partial_work": False} | for_any_method(config)


# On one device, this is plain local training.
_PLAIN = any_method(Config()) | OFF | PLAIN | {"method.balance": False}


@dataclass(frozen=True)
class Entrant:
    label: str
    config: Config
    search: dict[str, Range | list[Any]]
    reference: str | None = None  # one of `REFERENCES`
    starts: list[dict[str, Any]] = field(default_factory=list)  # the first trials of a built-in search

    @property
    def folder_name(self) -> str:
        return re.sub(r"[^\w+-]", "_", self.label)

    def without_built_in(self, key: str) -> "Entrant":
        """If its search is the built-in one, without that key."""

        def without(keys: dict[str, Any]) -> dict[str, Any]:
            return {name: value for name, value in keys.items() if name != key}

        starts = [*map(without, self.starts)]
        different = [start for place, start in enumerate(starts) if start not in starts[:place]]
        return replace(self, search=without(self.search), starts=different) if starts else self

    def configured(self, values: Mapping[str, Any]) -> Config:
        """Keys may reach into a table, as `local.optimizer_options.momentum` does."""
        return with_keys(self.config, _with_tables(values))


def find_entrants(config: Config, labels: Sequence[str]) -> list[Entrant]:
    compare = config.compare
    known = [*METHODS, *REFERENCES, *compare.settings, *labels]
    for label in compare.search:
        if label not in ("all", *known) and ":" not in label:
            raise InputError(f"compare.search.{label}: no such method.{suggest(label, known)}")
    for label, keys in compare.settings.items():
        if label not in (*METHODS, *REFERENCES) and ":" not in label and "method.name" not in _leaves(keys):
            raise InputError(
                f"compare.settings.{label}: not a method, and gives no method.name.{suggest(label, METHODS)}"
            )
    entrants = [_entrant(config, label) for label in labels]
    names = [entrant.folder_name.lower() for entrant in entrants]
    if repeated := [entrant.label for place, entrant in enumerate(entrants) if names[place] in names[:place]]:
        raise InputError(f"--methods: {repeated[0]} is given twice")
    return entrants


def _entrant(config: Config, label: str) -> Entrant:
    compare = config.compare
    own = _own_keys(compare.settings.get(label, {}), f"compare.settings.{label}")
    name = own.get("method.name", label)
    reference = name if name in REFERENCES else None
    if not reference:
        find_method(name)
    shared = _own_keys(compare.settings.get(name, {}), f"compare.settings.{name}")
    settings = shared | own | (_PLAIN if reference else {"method.name": name})
    search: dict[str, Range | list[Any]] = {}
    for scope in ("all", name, label):
        where = f"compare.search.{scope}"
        for key, values in _own_keys(compare.search.get(scope, {}), where).items():
            if (key not in settings or scope == label) and (not reference or key.startswith("local.")):
                search[key] = _values(values, f"{where}.{key}")
    base = with_keys(config.model_copy(update={"compare": CompareConfig()}), _with_tables(settings))
    base = _without_others_keys(base, settings)
    if compare.built_in_search and not search:
        search, starts = built_in_search(base, set(settings), is_federated=not reference)
        return Entrant(label, base, search, reference, starts)
    entrant = Entrant(label, base, search, reference)
    for key, values in search.items():
        for value in values if isinstance(values, list) else bounds(entrant, key, values):
            entrant.configured({key: value})
    return entrant


def _without_others_keys(config: Config, settings: Mapping[str, Any]) -> Config:
    """Alone, a method is refused these keys. In a comparison, they are meant for the entrants that can use them."""
    pace = UserCode().pace(config)
    unusable = {"offer_every": not pace.max_extra_steps, "partial_work": not pace.rounds}
    keys = [f"method.{key}" for key, is_unusable in unusable.items() if is_unusable and getattr(config.method, key)]
    return with_keys(config, {key: any_method(config)[key] for key in keys if key not in settings})


def race_score(config: Config) -> str:
    return config.compare.score or next((goal.score for goal in config.stop.goals()), "accuracy")


def race_goal(config: Config) -> Goal | None:
    score = race_score(config)
    value = config.compare.target or getattr(config.stop, score)
    return None if value is None else Goal(score, value)


def bounds(entrant: Entrant, key: str, values: Range) -> tuple[float, float]:
    """Whole numbers where the key takes only those."""
    whole = isinstance(flatten(entrant.config).get(key), int) or key in ("local.steps", "local.epochs", "fleet.turn")
    return (round(values.low), round(values.high)) if whole else (values.low, values.high)


def _values(values: Any, key: str) -> Range | list[Any]:
    if isinstance(values, list) and values:
        return values
    try:
        return Range.model_validate(values)
    except ValidationError:
        raise InputError(f"{key}: give a list of values, or {{low, high}} with 0 < low < high") from None


def _own_keys(table: Mapping[str, Any], where: str) -> dict[str, Any]:
    keys = _leaves(table)
    for key in keys:
        if not key.startswith(_OWN_KEYS):
            hint = suggest(key, [name for name in flatten(Config()) if name.startswith(_OWN_KEYS)])
            allowed = "method.*, local.*, compression.* and fleet.turn"
            raise InputError(f"{where}.{key}: methods may differ only in {allowed}.{hint}")
    return keys


def _leaves(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    leaves: dict[str, Any] = {}
    for name, value in table.items():
        is_branch = isinstance(value, Mapping) and not {"low", "high"} & set(value)
        leaves |= _leaves(value, f"{prefix}{name}.") if is_branch else {prefix + name: value}
    return leaves


def _with_tables(values: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    nested: dict[str, Any] = {}
    for key, value in values.items():
        *path, name = key.split(".")
        table = nested
        for part in path:
            table = table.setdefault(part, {})
        table[name] = value
    return nested
