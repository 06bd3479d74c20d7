"""The parts of a config that a site hashes. It stores the hashes, so these must not change from release to release."""

from typing import Any

from fedjax_ssp.config.whole import KEYS, Config, changed_keys, flatten, nested

_PRIVACY_ACCOUNT_SECTIONS = ("seed", "data", "privacy")


def approved_values(config: Config) -> dict[str, Any]:
    """Return the values that a site's approval of a study covers, by key."""
    changed = changed_keys(config)
    return {
        key: value
        for key, value in flatten(config).items()
        if KEYS[key].in_approval and (key in changed or not KEYS[key].added_later)
    }


def privacy_account_json(config: Config) -> str:
    """Return the keys that decide which count a site discloses, as JSON. Its privacy account pays once for each."""
    keys = [key for key in approved_values(config) if key.partition(".")[0] in _PRIVACY_ACCOUNT_SECTIONS]
    return config.model_dump_json(include=nested(dict.fromkeys(keys, True)))
