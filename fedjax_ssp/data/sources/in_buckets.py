"""Gives the readers local copies of data that is in a bucket."""

from fedjax_ssp.buckets.downloads import cached
from fedjax_ssp.config import Config, with_keys
from fedjax_ssp.inputs.paths import as_url


def with_local_files(config: Config) -> Config:
    """Return the config with a cached copy in place of each URL of data."""
    given = {"data.source": config.data.source, "data.test": config.data.test}
    copies = {key: str(cached(url, key)) for key, value in given.items() if (url := as_url(value, key))}
    return with_keys(config, copies) if copies else config
