"""A whole config, and how its keys are listed, merged and checked."""

import reprlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import ValidationError

from fedjax_ssp.config.expressions import Expressions, parse_expressions
from fedjax_ssp.config.key import Key, Section
from fedjax_ssp.config.problems import describe, unknown_key
from fedjax_ssp.config.sections.compare import CompareConfig
from fedjax_ssp.config.sections.data import DataConfig
from fedjax_ssp.config.sections.fleet import FaultsConfig, FleetConfig
from fedjax_ssp.config.sections.model import ModelConfig
from fedjax_ssp.config.sections.privacy import PrivacyConfig
from fedjax_ssp.config.sections.running import CheckpointConfig, EvalConfig, RuntimeConfig, StopConfig
from fedjax_ssp.config.sections.training import EXACT_FIT, CompressionConfig, LocalConfig, MethodConfig
from fedjax_ssp.config.values import Natural
from fedjax_ssp.errors import InputError
from fedjax_ssp.inputs.paths import local_path, path_or_url

_NAMED_SOURCES = ("digits", "fashion_mnist", "shakespeare")
_MAX_NESTING = 20
_LINE_WIDTH = 100


class Config(Section):
    """All the keys of one run. `docs/reference/keys.md` lists them.

    Printing a config shows the keys that differ from their defaults.

    Args:
        sections: `seed`, and each section by its name, as a dict of its keys.

    Example:
        >>> ssp = fs.Config(method={"name": "ssp"}, stop={"time": 60})
        >>> ssp.replace(method={"threshold": 3})
        Config(method={'name': 'ssp', 'threshold': 3}, stop={'time': 60.0})
    """

    seed: Annotated[Natural, Key(accepted_by=("newton", "describe"))] = 0
    """The seed of everything that is random."""
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    fleet: FleetConfig = FleetConfig()
    local: LocalConfig = LocalConfig()
    method: MethodConfig = MethodConfig()
    compression: CompressionConfig = CompressionConfig()
    faults: FaultsConfig = FaultsConfig()
    privacy: PrivacyConfig = PrivacyConfig()
    stop: StopConfig = StopConfig()
    eval: EvalConfig = EvalConfig()
    runtime: RuntimeConfig = RuntimeConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    compare: CompareConfig = CompareConfig()

    def __init__(self, *unnamed: Any, **sections: Any) -> None:
        if unnamed:
            raise InputError("Config: takes its sections by name, as Config(stop={...}). load_config reads a file.")
        try:
            super().__init__(**sections)
        except ValidationError as error:
            known = [*SECTIONS, *KEYS]
            raise InputError("\n".join(describe(problem, known) for problem in error.errors())) from None
        _ = self.expressions  # a mistake in one is refused here, before any file is read or any site is asked
        if self.model.formula and "name" not in self.method.model_fields_set:
            super().__init__(**sections | {"method": self.method.model_dump(exclude_unset=True) | {"name": EXACT_FIT}})

    @property
    def expressions(self) -> Expressions:
        """The filters, derived variables and formulas, parsed."""
        return parse_expressions(self.data, self.model)

    @property
    def is_served(self) -> bool:
        """Whether the devices are real sites, which join a coordinator."""
        return self.runtime.engine == "sites"

    @property
    def is_exact_fit(self) -> bool:
        """Whether the run fits a regression exactly, by Newton's method."""
        return self.method.name == EXACT_FIT

    def replace(self, **sections: Any) -> "Config":
        """Return a copy with some keys changed and the others kept: `config.replace(seed=1, local={"steps": 10})`."""
        dumped = {
            name: keys.model_dump(exclude_unset=True) for name, keys in sections.items() if isinstance(keys, Section)
        }
        return with_keys(self, sections | dumped)

    def __repr__(self) -> str:
        changed = nested(changed_keys(self))
        arguments = [f"{name}={_shortened(value)}" for name, value in changed.items()]
        if len(one_line := f"Config({', '.join(arguments)})") <= _LINE_WIDTH:
            return one_line
        return "Config(\n" + "".join(f"    {argument},\n" for argument in arguments) + ")"

    __str__ = __repr__


def _shortened(value: Any) -> str:
    """Return the `repr` of a section's keys, with long lists, tables and texts cut short."""
    if not isinstance(value, dict):
        return repr(value)
    short = reprlib.Repr()
    short.maxstring = _LINE_WIDTH
    short.maxlevel = 2
    return "{" + ", ".join(f"{name!r}: {short.repr(item)}" for name, item in value.items()) + "}"


SECTIONS: dict[str, type[Section]] = {
    name: type(field.default) for name, field in Config.model_fields.items() if isinstance(field.default, Section)
}
# The properties of every key, by its full name.
KEYS: dict[str, Key] = {"seed": Config.properties_of("seed")} | {
    f"{section_name}.{name}": section.properties_of(name)
    for section_name, section in SECTIONS.items()
    for name in section.model_fields
}


def keys_where(has_property: Callable[[Key], object]) -> list[str]:
    """Return the full names of the keys with a property, as in `keys_where(lambda key: not key.sent)`."""
    return [name for name, key in KEYS.items() if has_property(key)]


def flatten(config: Config | Mapping[str, Any]) -> dict[str, Any]:
    """Return the values by their keys' full names, as `{"method.threshold": 2}`. A table in a section stays whole."""
    flat: dict[str, Any] = {}
    for name, value in (config.model_dump() if isinstance(config, Section) else config).items():
        if isinstance(value, Mapping) and "." not in name:
            flat |= {f"{name}.{key}": item for key, item in value.items()}
        else:
            flat[name] = value
    return flat


def nested(values: Mapping[str, Any]) -> dict[str, Any]:
    """Undo `flatten`."""
    sections: dict[str, Any] = {}
    for key, value in values.items():
        section, _, name = key.rpartition(".")
        table = sections.setdefault(section, {}) if section else sections
        table[name] = value
    return sections


def given_keys(config: Config) -> dict[str, Any]:
    """Return the values of the keys that were given, even if they were given their defaults."""
    return flatten(config.model_dump(exclude_unset=True))


def changed_keys(config: Config) -> dict[str, Any]:
    """Return the values that differ from the schema's defaults."""
    return flatten(config.model_dump(exclude_defaults=True))


def code_references(config: Config) -> list[tuple[str, str]]:
    """Return each `package.module:name` in the config, as a pair of its key and itself."""
    values = flatten(config)
    references = []
    for key in keys_where(lambda key: key.holds == "code"):
        names = values[key] if isinstance(values[key], list) else [values[key]]
        references += [(key, name) for name in names if name and ":" in name]
    return references


def with_keys(config: Config, overrides: Mapping[str, Any]) -> Config:
    """Return `config` with some keys changed."""
    return validate(merge(anchor_paths(given_keys(config), Path()), overrides))


def with_absolute_paths(config: Config) -> Config:
    """Return `config` with its relative paths resolved from the working folder."""
    return with_keys(config, {})


def checked_config(config: Config | None) -> Config:
    """Return the user's config, or the default one, with absolute paths."""
    if config is not None and not isinstance(config, Config):
        raise InputError(f"config: expected a fedjax_ssp.Config, but got {type(config).__name__}")
    return Config() if config is None else with_absolute_paths(config)


def merge(values: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Lay `overrides` over flat `values`. Two tables are joined, and a key that an override replaces is dropped."""
    changes = anchor_paths(flatten(overrides), Path())
    replaced = keys_where(lambda key: key.replaced_by and changes.get(key.replaced_by) is not None)
    merged = {key: value for key, value in values.items() if key not in replaced}
    for key, value in changes.items():
        both_tables = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = merged[key] | value if both_tables else value
    return merged


def anchor_paths(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Return flat `values` with each relative path resolved from `folder`."""

    def is_path(key: str, value: Any) -> bool:
        if key not in KEYS or not isinstance(value, str):
            return False
        if KEYS[key].holds == "hub model":
            return value.startswith((".", "~", "/")) or local_path(value, key, folder).exists()
        if key == "data.source" and (value in _NAMED_SOURCES or value.startswith("tfds:")):
            return False
        return KEYS[key].holds == "path"

    def anchored(key: str, value: str) -> str:
        return str((path_or_url if KEYS[key].may_be_url else local_path)(value, key, folder))

    return {key: anchored(key, value) if is_path(key, value) else value for key, value in values.items()}


def validate(values: Mapping[str, Any]) -> Config:
    """Return the config with these flat values, or raise an `InputError` that names the wrong ones."""
    for key, value in values.items():
        if key not in KEYS:
            raise InputError(unknown_key(key[:200], KEYS))
        _refuse_oversized(key, value)
    return Config(**nested(values))


def _refuse_oversized(key: str, value: Any, depth: int = 0) -> None:
    """Refuse a value that is nested too deeply, or a whole number that TOML cannot hold."""
    if depth > _MAX_NESTING:
        raise InputError(f"{key}: nested more than {_MAX_NESTING} deep")
    if isinstance(value, int) and abs(value) >= 2**63:
        raise InputError(f"{key}: a whole number must be below 2^63")
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            _refuse_oversized(key, item, depth + 1)
