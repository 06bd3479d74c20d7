"""The configuration: its keys, and its TOML form."""

from fedjax_ssp.config.files import code_references, flatten, given_keys, load_config, read_toml, to_toml, with_keys
from fedjax_ssp.config.schema import (
    MAX_DEVICES,
    CompareConfig,
    CompressionConfig,
    Config,
    DataConfig,
    FaultsConfig,
    FleetConfig,
    Goal,
    LocalConfig,
    MethodConfig,
    ModelConfig,
    PrivacyConfig,
    Range,
    StopConfig,
)

__all__ = [
    "MAX_DEVICES",
    "CompareConfig",
    "CompressionConfig",
    "Config",
    "DataConfig",
    "FaultsConfig",
    "FleetConfig",
    "Goal",
    "LocalConfig",
    "MethodConfig",
    "ModelConfig",
    "PrivacyConfig",
    "Range",
    "StopConfig",
    "code_references",
    "flatten",
    "given_keys",
    "load_config",
    "read_toml",
    "to_toml",
    "with_keys",
]
