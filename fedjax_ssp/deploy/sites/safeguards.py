"""The safeguards, a folder each. Sites and their coordinator ask them all, and name none."""

from pathlib import Path

from fedjax_ssp.config import Config
from fedjax_ssp.deploy.sites.masking.safeguard import SecureSums, SumTerms
from fedjax_ssp.deploy.sites.privacy.safeguard import Accounting, PrivacyTerms
from fedjax_ssp.deploy.sites.safeguard import Overseer, Parties, Safeguard

# In the order of their run parts. A sum gets its noise when it is unmasked, and must be saved after that.
SAFEGUARDS: tuple[Safeguard, ...] = (SecureSums(), Accounting())


class Terms(SumTerms, PrivacyTerms):
    """Their entries in a site's policy. Each is a flag of `join` too."""


def overseers_of(config: Config, keys: Path, parties: Parties) -> list[Overseer]:
    return [overseer for one in SAFEGUARDS if (overseer := one.at_coordinator(config, keys, parties))]
