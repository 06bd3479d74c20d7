"""What the configs of all the analyses share."""

from typing import TYPE_CHECKING

from fedjax_ssp.config import Config, keys_where
from fedjax_ssp.data.dataset import Dataset
from fedjax_ssp.errors import Declined
from fedjax_ssp.setup.idle_data_keys import idle_data_keys, unread_keys
from fedjax_ssp.setup.refusals import changed_among, refuse

if TYPE_CHECKING:  # `describe` needs neither JAX nor SciPy
    from fedjax_ssp.models.families import Family


def refuse_analysis(config: Config, analysis: str) -> None:
    """Refuse to describe, fit exactly or evaluate under differential privacy, which covers training alone."""
    if config.privacy.level:
        raise Declined(f"privacy.level: {analysis} has no noise and no account, so it is refused under a level")


def accepted_by(analysis: str) -> list[str]:
    """Return the keys that an analysis obeys, or passes over so that one config can serve several commands."""
    return list(keys_where(lambda key: analysis in key.accepted_by))


def family_named(name: str) -> "Family":
    from fedjax_ssp.models.families import family_named as named

    return named(name)


def refuse_unread(config: Config, data: Dataset) -> None:
    """Refuse the keys that would have no effect on this table. Only a regression partitions it or has a test split."""
    reasons = idle_data_keys(config, data) if config.is_exact_fit else unread_keys(config, data)
    refuse(changed_among(config, reasons))
