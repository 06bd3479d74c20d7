"""The config: its keys (`sections/`), the properties that each key declares (`key.py`), and its TOML form."""

from fedjax_ssp.config.files import load_config, read_toml, to_toml
from fedjax_ssp.config.sections.compare import CompareConfig, Range
from fedjax_ssp.config.sections.data import DataConfig
from fedjax_ssp.config.sections.fleet import FleetConfig
from fedjax_ssp.config.sections.model import ModelConfig
from fedjax_ssp.config.sections.privacy import PrivacyConfig
from fedjax_ssp.config.sections.running import Goal, RuntimeConfig, StopConfig
from fedjax_ssp.config.sections.training import EXACT_FIT, LocalConfig, MethodConfig
from fedjax_ssp.config.values import MAX_DEVICES
from fedjax_ssp.config.whole import (
    KEYS,
    Config,
    changed_keys,
    checked_config,
    code_references,
    flatten,
    given_keys,
    keys_where,
    nested,
    with_absolute_paths,
    with_keys,
)

# The keys that describe a made-up fleet, in place of a table of measured devices.
SYNTHETIC_FLEET = keys_where(lambda key: key.replaced_by == "fleet.table")

__all__ = [
    "EXACT_FIT",
    "KEYS",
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
    "changed_keys",
    "checked_config",
    "code_references",
    "flatten",
    "given_keys",
    "keys_where",
    "load_config",
    "nested",
    "read_toml",
    "to_toml",
    "with_absolute_paths",
    "with_keys",
]
