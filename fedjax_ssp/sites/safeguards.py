"""The safeguards, a folder each. Sites and their coordinator ask them all, and name none."""

from pathlib import Path

from fedjax_ssp.config import Config
from fedjax_ssp.sites.differential_privacy.safeguard import Accounting, PrivacyTerms
from fedjax_ssp.sites.safeguard import Parties, Safeguard, ServerPlugin
from fedjax_ssp.sites.secure_aggregation.safeguard import SecureSums, SumTerms

# In the order of their run parts. A sum gets its noise when it is unmasked, and must be saved after that.
SAFEGUARDS: tuple[Safeguard, ...] = (SecureSums(), Accounting())


class Terms(SumTerms, PrivacyTerms):
    """Their entries in a site's policy. Each is a flag of `join` too."""


def overseers_of(config: Config, keys: Path, parties: Parties) -> list[ServerPlugin]:
    return [overseer for one in SAFEGUARDS if (overseer := one.at_coordinator(config, keys, parties))]
