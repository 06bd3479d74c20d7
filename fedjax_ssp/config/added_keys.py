"""Kept until its last users call `config.hashed`."""

from fedjax_ssp.config.whole import Config, changed_keys, keys_where


def unset_added_keys(config: Config) -> list[str]:
    return [key for key in keys_where(lambda key: key.added_later) if key not in changed_keys(config)]
