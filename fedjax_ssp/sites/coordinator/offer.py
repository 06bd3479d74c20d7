"""What of a config goes to the sites."""

from pathlib import Path

from fedjax_ssp.config import Config, flatten, keys_where, nested

NOT_SENT = keys_where(lambda key: not key.sent)
HUB_KEYS = keys_where(lambda key: key.holds == "hub model")


def for_sites(config: Config) -> Config:
    """Return the config without paths and addresses. A folder with a pretrained model goes by its name."""
    keys = flatten(config)
    defaults = flatten(Config())
    changed = {key: defaults[key] for key in NOT_SENT}
    changed |= {key: Path(keys[key]).name for key in HUB_KEYS if Path(keys[key] or "").is_absolute()}
    return Config(**nested(keys | changed))
