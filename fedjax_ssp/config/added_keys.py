"""The keys that were added after sites began to store hashes of configs.

A site's approvals, refusals and privacy account go by such hashes, and must still match after an upgrade.
So a key in this list counts in a hash only when it is set. Every new key belongs here.
"""

from fedjax_ssp.config.whole import Config, flatten

_ADDED_KEYS = ("data.levels", "model.family")


def unset_added_keys(config: Config) -> list[str]:
    """Return the added keys that `config` leaves at their defaults."""
    keys = flatten(config)
    defaults = flatten(Config())
    return [key for key in _ADDED_KEYS if keys[key] == defaults[key]]
