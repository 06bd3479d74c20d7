"""The configuration: its keys, and its TOML form."""

from fedjax_ssp.config.files import load_config, read_toml, to_toml
from fedjax_ssp.config.schema import (
    MAX_DEVICES,
    CompareConfig,
    DataConfig,
    FleetConfig,
    Goal,
    LocalConfig,
    MethodConfig,
    ModelConfig,
    PrivacyConfig,
    Range,
    RuntimeConfig,
    StopConfig,
)
from fedjax_ssp.config.whole import (
    SYNTHETIC_FLEET,
    Config,
    code_references,
    flatten,
    given_keys,
    with_absolute_paths,
    with_keys,
)

__all__ = [
    "MAX_DEVICES",
    "SYNTHETIC_FLEET",
    "CompareConfig",
    "Config",
    "DataConfig",
    "FleetConfig",
    "Goal",
    "LocalConfig",
    "MethodConfig",
    "ModelConfig",
    "PrivacyConfig",
    "Range",
    "RuntimeConfig",
    "StopConfig",
    "code_references",
    "flatten",
    "given_keys",
    "load_config",
    "read_toml",
    "to_toml",
    "with_absolute_paths",
    "with_keys",
]
