"""Reads each file of a folder alone, as its site would. A rehearsal has lent it the other files' value labels."""

from collections.abc import Callable
from typing import Any, TypeVar

from fedjax_ssp.config import Config, with_keys
from fedjax_ssp.data.dataset import Dataset
from fedjax_ssp.data.sources.load import device_tables
from fedjax_ssp.data.tables.consent import Consent
from fedjax_ssp.data.tables.schema.agreement import agree
from fedjax_ssp.disclosure.site_file import SiteFile
from fedjax_ssp.errors import InputError
from fedjax_ssp.logs import only_errors

T = TypeVar("T")
_READER = "fedjax_ssp.data"  # whose notes on the columns the first reading has given


def refusals_to_fit(data: Dataset, config: Config) -> list[str]:
    """Return why real sites would not reach the encoding that the files have together."""
    files, refusals = read_alone(data, config, _site_file)
    if refusals or not files:
        return refusals
    with only_errors(_READER):
        try:
            summaries = {f"site {site!r}": file.summary() for site, file in files.items()}
            _, agreed = agree(summaries, config.data, needs_means=not config.is_exact_fit)
        except InputError as error:
            return [f"The study would stop. {error}"]
    for site, file in files.items():
        try:
            file.require_fit(agreed.encoding)
        except InputError as error:
            refusals.append(f"Site {site!r} would refuse: {error}")
    return refusals


def _site_file(config: Config, consent: Consent) -> SiteFile:
    file = SiteFile(config, config.data.source, 0, b"", consent)
    file.summary()
    return file


def read_alone(data: Dataset, config: Config, read: Callable[[Config, Consent], T]) -> tuple[dict[str, T], list[str]]:
    """Return what `read` makes of each site's file, and the sites' refusals. Do nothing if no labels were lent."""
    found, refusals = {}, []
    if not data.tabular.lends_labels or config.privacy.level == "example":
        return {}, []
    for site, path in device_tables(config).items():
        keys: dict[str, Any] = {"data.source": str(path), "data.test": None, "runtime.sites": []}
        try:
            with only_errors(_READER):
                found[site] = read(with_keys(config, keys), Consent(site=site))
        except InputError as error:
            refusals.append(f"Site {site!r} would refuse: {error}")
    return found, refusals
