"""Turns `[compare]` into one config and one search space for each method, on equal terms."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import ValidationError

from fedjax_ssp.config import CompareConfig, Config, Goal, Range, flatten, keys_where, with_keys
from fedjax_ssp.config.whole import SECTIONS
from fedjax_ssp.errors import InputError, suggest
from fedjax_ssp.methods import METHODS
from fedjax_ssp.setup.methods import MethodFactory, find_method
from fedjax_ssp.setup.user_code import UserCode
from fedjax_ssp.studies.python_methods import Definitions
from fedjax_ssp.studies.spaces import built_in_search

REFERENCES = ("pooled", "alone")
# Any other key would give a method another fleet, data set, model or grid of evaluations.
_PER_METHOD = keys_where(lambda key: key.per_method)
_DEFAULTS = flatten(Config())
# With these, a federation of one device is plain local training.
_PLAIN = {"method.name": "asp"} | {key: _DEFAULTS[key] for key in keys_where(lambda key: key.federated_only)}


def any_method(config: Config) -> dict[str, Any]:
    """Return a method that any config can be run with, and the defaults of the keys that it would rule out."""
    ruled_out = ["method.partial_work", "method.offer_every", "method.aggregator"]
    ruled_out += ["method.overlap", "method.fragments", "compression.download"]  # by its turns of one job
    if config.privacy.level == "device":
        ruled_out += ["privacy.level", "privacy.epsilon", "privacy.noise", "privacy.steps"]
    return {"method.name": "asp"} | {key: _DEFAULTS[key] for key in ruled_out}


@dataclass(frozen=True)
class Entrant:
    """One method in a comparison, with its config and the values to try in tuning."""

    label: str
    config: Config
    search: dict[str, Range | list[Any]]
    reference: str | None = None  # one of `REFERENCES`
    starts: list[dict[str, Any]] = field(default_factory=list)  # the first trials of a built-in search
    method: MethodFactory | None = None  # if it is a function from Python

    def code(self, shared: UserCode) -> UserCode:
        """Return the user's code that all entrants share, with this one's method."""
        return shared._replace(method=self.method)

    @property
    def folder_name(self) -> str:
        return re.sub(r"[^\w+-]", "_", self.label)

    def without_built_in(self, key: str) -> "Entrant":
        """Return the entrant without this key in its search, if that search is the built-in one."""

        def without(keys: dict[str, Any]) -> dict[str, Any]:
            return {name: value for name, value in keys.items() if name != key}

        starts = [*map(without, self.starts)]
        different = [start for place, start in enumerate(starts) if start not in starts[:place]]
        return replace(self, search=without(self.search), starts=different) if starts else self

    def configured(self, values: Mapping[str, Any]) -> Config:
        """Return the config of a trial. A key may reach into a table, as `local.optimizer_options.momentum` does."""
        return with_keys(self.config, _with_tables(values))


def find_entrants(config: Config, labels: Sequence[str], definitions: Definitions | None = None) -> list[Entrant]:
    """Return an entrant for each label: a method, a reference, or a name in `compare.settings` or `definitions`."""
    definitions = definitions or {}
    compare = config.compare
    known = [*METHODS, *REFERENCES, *compare.settings, *labels]
    for label in compare.search:
        if label not in ("all", *known) and ":" not in label:
            raise InputError(f"compare.search.{label}: no such method.{suggest(label, known)}")
    for label, keys in compare.settings.items():
        has_name = "method.name" in _leaves(keys)
        if label in definitions and has_name:
            raise InputError(f"compare.settings.{label}.method.name: would have no effect, since methods defines it")
        if label not in (*METHODS, *REFERENCES, *definitions) and ":" not in label and not has_name:
            raise InputError(
                f"compare.settings.{label}: not a method, and gives no method.name.{suggest(label, METHODS)}"
            )
    entrants = [_entrant(config, label, definitions.get(label, label)) for label in labels]
    names = [entrant.folder_name.lower() for entrant in entrants]
    if repeated := [entrant.label for place, entrant in enumerate(entrants) if names[place] in names[:place]]:
        raise InputError(f"--methods: {repeated[0]} is given twice")
    return entrants


def _entrant(config: Config, label: str, definition: str | MethodFactory) -> Entrant:
    compare = config.compare
    of_label = _per_method_keys(compare.settings.get(label, {}), f"compare.settings.{label}")
    own = UserCode() if isinstance(definition, str) else UserCode(method=definition)
    name = own.method_name() if own.method else of_label.get("method.name", definition)
    reference = name if name in REFERENCES else None
    if not (reference or own.method):
        find_method(name)
    of_method = _per_method_keys(compare.settings.get(name, {}), f"compare.settings.{name}")
    settings = of_method | of_label | (_PLAIN if reference else {"method.name": name})
    search: dict[str, Range | list[Any]] = {}
    for scope in ("all", name, label):
        where = f"compare.search.{scope}"
        for key, values in _per_method_keys(compare.search.get(scope, {}), where).items():
            if (key not in settings or scope == label) and (not reference or key.startswith("local.")):
                search[key] = _values(values, f"{where}.{key}")
    base = with_keys(config.model_copy(update={"compare": CompareConfig()}), _with_tables(settings))
    base = _without_others_keys(base, settings, own)
    if compare.built_in_search and not search:
        search, starts = built_in_search(base, set(settings), own, is_federated=not reference)
        return Entrant(label, base, search, reference, starts, own.method)
    entrant = Entrant(label, base, search, reference, method=own.method)
    for key, values in search.items():
        for value in values if isinstance(values, list) else bounds(entrant, key, values):
            entrant.configured({key: value})
    return entrant


def _without_others_keys(config: Config, settings: Mapping[str, Any], own: UserCode) -> Config:
    """Reset the shared keys that this method would refuse. They are meant for the entrants that can use them."""
    pace = own.pace(config)
    unusable = []
    if config.method.offer_every and not pace.max_extra_steps:
        unusable.append("method.offer_every")
    if config.method.partial_work and not pace.rounds:
        unusable.append("method.partial_work")
    return with_keys(config, {key: _DEFAULTS[key] for key in unusable if key not in settings})


def race_score(config: Config) -> str:
    """Return the score on which the methods are compared."""
    return config.compare.score or next((goal.score for goal in config.stop.goals()), "accuracy")


def race_goal(config: Config) -> Goal | None:
    """Return the value of that score that the methods race to reach, if the config gives one."""
    score = race_score(config)
    value = config.compare.target or dict(config.stop.goals()).get(score)
    return None if value is None else Goal(score, value)


def bounds(entrant: Entrant, key: str, values: Range) -> tuple[float, float]:
    """Return the ends of a range, rounded if the key takes only whole numbers."""
    whole = isinstance(flatten(entrant.config).get(key), int) or key in ("local.steps", "local.epochs", "fleet.turn")
    return (round(values.low), round(values.high)) if whole else (values.low, values.high)


def _values(values: Any, key: str) -> Range | list[Any]:
    if isinstance(values, list) and values:
        return values
    try:
        return Range.model_validate(values)
    except ValidationError:
        raise InputError(f"{key}: give a list of values, or {{low, high}} with 0 < low < high") from None


def _per_method_keys(table: Mapping[str, Any], where: str) -> dict[str, Any]:
    """Return a table of `[compare]` by full keys, and refuse a key in which methods may not differ."""
    keys = _leaves(table)
    for key in keys:
        section_and_name = ".".join(key.split(".")[:2])  # a key may reach into a table
        # A misspelt key of such a section is refused later, with the nearest key.
        section = SECTIONS.get(key.partition(".")[0])
        if section_and_name not in _PER_METHOD and not (section and section.every_key.per_method and "." in key):
            allowed = "method.*, local.*, compression.* and fleet.turn"
            raise InputError(f"{where}.{key}: methods may differ only in {allowed}.{suggest(key, _PER_METHOD)}")
    return keys


def _leaves(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested tables to dotted keys. A range `{low, high}` stays whole."""
    leaves: dict[str, Any] = {}
    for name, value in table.items():
        is_branch = isinstance(value, Mapping) and not {"low", "high"} & set(value)
        leaves |= _leaves(value, f"{prefix}{name}.") if is_branch else {prefix + name: value}
    return leaves


def _with_tables(values: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Undo `_leaves`."""
    nested: dict[str, Any] = {}
    for key, value in values.items():
        *path, name = key.split(".")
        table = nested
        for part in path:
            table = table.setdefault(part, {})
        table[name] = value
    return nested
