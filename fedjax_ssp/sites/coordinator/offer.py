"""What of a config goes to the sites."""

from pathlib import Path

from fedjax_ssp.config import Config, flatten

ABSTAINS = "this site takes part in no study of this kind"
# The keys that can hold a path or an address, or that concern the coordinator alone.
NOT_SENT = (
    "data.source",
    "data.test",
    "fleet.table",
    "fleet.availability",
    "model.start_from",
    "runtime.address",
    "runtime.sites",
    "runtime.module_folder",
    "compare.settings",
    "compare.search",
)
HUB_KEYS = ("model.pretrained", "data.tokenizer")


def for_sites(config: Config) -> Config:
    """A folder with a pretrained model or a tokenizer goes by its name."""
    keys, defaults = flatten(config), flatten(Config())
    changed = {key: defaults[key] for key in NOT_SENT}
    changed |= {key: Path(keys[key]).name for key in HUB_KEYS if Path(keys[key] or "").is_absolute()}
    sections = config.model_dump()
    for key, value in changed.items():
        section, _, name = key.partition(".")
        sections[section][name] = value
    return Config(**sections)
