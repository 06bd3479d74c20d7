"""A whole configuration, and how its keys are listed, merged and checked."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fedjax_ssp.config.problems import describe, unknown_key
from fedjax_ssp.config.schema import (
    CheckpointConfig,
    CompareConfig,
    CompressionConfig,
    DataConfig,
    EvalConfig,
    FaultsConfig,
    FleetConfig,
    LocalConfig,
    MethodConfig,
    ModelConfig,
    Natural,
    PrivacyConfig,
    RuntimeConfig,
    Section,
    StopConfig,
)
from fedjax_ssp.errors import InputError
from fedjax_ssp.inputs.paths import local_path

_NAMED_SOURCES = ("digits", "fashion_mnist", "shakespeare")
_PATH_KEYS = (
    "data.source",
    "data.test",
    "fleet.table",
    "fleet.availability",
    "model.start_from",
    "runtime.module_folder",
)
SYNTHETIC_FLEET = (
    *("fleet.distribution", "fleet.spread", "fleet.slowest_step_seconds", "fleet.slow_share"),
    *("fleet.download_mbps", "fleet.upload_mbps", "fleet.latency_seconds"),
)
# A key that is given later, as a flag is after a file, takes the place of these.
_REPLACES = {"local.steps": ("local.epochs",), "local.epochs": ("local.steps",), "fleet.table": SYNTHETIC_FLEET}
_MAX_NESTING = 20


class Config(Section):
    """All the keys of one run. `docs/reference/keys.md` lists them.

    Args:
        sections: `seed`, and each section by its name, as a dict of its keys.

    Example:
        >>> ssp = fs.Config(method={"name": "ssp"}, stop={"time": 60})
        >>> ssp.replace(method={"threshold": 3}).method.name
        'ssp'
    """

    seed: Natural = 0
    """Decides everything that is random."""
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

    @property
    def is_served(self) -> bool:
        return self.runtime.engine == "sites"

    def replace(self, **sections: Any) -> "Config":
        """A copy with some keys changed and the others kept: `config.replace(seed=1, local={"steps": 10})`."""
        dumped = {
            name: keys.model_dump(exclude_unset=True) for name, keys in sections.items() if isinstance(keys, Section)
        }
        return with_keys(self, sections | dumped)

    def __init__(self, *unnamed: Any, **sections: Any) -> None:
        if unnamed:
            raise InputError("Config: takes its sections by name, as Config(stop={...}). load_config reads a file.")
        try:
            super().__init__(**sections)
        except ValidationError as error:
            tables = {
                name: getattr(field.annotation, "model_fields", {}) for name, field in Config.model_fields.items()
            }
            known = [*tables, *(f"{name}.{key}" for name, keys in tables.items() for key in keys)]
            raise InputError("\n".join(describe(problem, known) for problem in error.errors())) from None


def flatten(config: Config | Mapping[str, Any]) -> dict[str, Any]:
    """Return `{"method.threshold": 2, ...}`. Tables inside a section stay whole."""
    flat: dict[str, Any] = {}
    for name, value in (config.model_dump() if isinstance(config, Section) else config).items():
        if isinstance(value, Mapping) and "." not in name:
            flat |= {f"{name}.{key}": item for key, item in value.items()}
        else:
            flat[name] = value
    return flat


def given_keys(config: Config) -> dict[str, Any]:
    """As `flatten`, without the keys that were left out."""
    return flatten(config.model_dump(exclude_unset=True))


def code_references(config: Config) -> list[tuple[str, str]]:
    """Each `package.module:name` in the config, with its key."""
    keys = flatten(config)
    named = [(key, keys[key]) for key in ("model.name", "model.loss", "method.name")]
    named += [(key, name) for key in ("model.metrics", "data.augment") for name in keys[key]]
    return [(key, name) for key, name in named if name and ":" in name]


def with_keys(config: Config, overrides: Mapping[str, Any]) -> Config:
    """Return `config` with some keys changed."""
    return validate(merge(anchor_paths(given_keys(config), Path()), overrides))


def with_absolute_paths(config: Config) -> Config:
    """Return `config` with its relative paths resolved from the working folder."""
    return with_keys(config, {})


def merge(keys: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    changes = anchor_paths(flatten(overrides), Path())
    replaced = {other for key, value in changes.items() if value is not None for other in _REPLACES.get(key, ())}
    merged = {key: value for key, value in keys.items() if key not in replaced}
    for key, value in changes.items():
        both_tables = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = merged[key] | value if both_tables else value
    return merged


def anchor_paths(keys: dict[str, Any], folder: Path) -> dict[str, Any]:
    def is_path(key: str, value: Any) -> bool:
        if key in ("model.pretrained", "data.tokenizer") and isinstance(value, str):
            return value.startswith((".", "~", "/")) or local_path(value, key, folder).exists()
        if key not in _PATH_KEYS or not isinstance(value, str):
            return False
        return key != "data.source" or not (value in _NAMED_SOURCES or value.startswith("tfds:"))

    return {key: str(local_path(value, key, folder)) if is_path(key, value) else value for key, value in keys.items()}


def _refuse_monsters(key: str, value: Any, depth: int = 0) -> None:
    if depth > _MAX_NESTING:
        raise InputError(f"{key}: nested more than {_MAX_NESTING} deep")
    if isinstance(value, int) and abs(value) >= 2**63:
        raise InputError(f"{key}: a whole number must be below 2^63")
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _refuse_monsters(key, item, depth + 1)


def validate(keys: Mapping[str, Any]) -> Config:
    known = flatten(Config())
    nested: dict[str, Any] = {}
    for key, value in keys.items():
        if key not in known:
            raise InputError(unknown_key(key[:200], known))
        _refuse_monsters(key, value)
        section, _, name = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[name] = value
    return Config(**nested)
