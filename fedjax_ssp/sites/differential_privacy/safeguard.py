"""What a site demands of differential privacy, and the parts that it and the coordinator take for it."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field

from fedjax_ssp.config import Config
from fedjax_ssp.data.tables.consent import Consent
from fedjax_ssp.disclosure.private_file import PrivateSiteFile
from fedjax_ssp.disclosure.site_file import SiteFile
from fedjax_ssp.sites.differential_privacy.account import Account
from fedjax_ssp.sites.differential_privacy.accountant import PrivacyAccountant
from fedjax_ssp.sites.differential_privacy.spending import NoisySums, SitesAccounts
from fedjax_ssp.sites.safeguard import Guarding, Parties, Safeguard, ServerPlugin, SiteContext
from fedjax_ssp.sites.site.policy_file import Kind
from fedjax_ssp.storage.folder import locked
from fedjax_ssp.transforms.privacy.accounting import require_library


class PrivacyTerms(BaseModel):
    max_epsilon: Annotated[float, Field(gt=0)] | None = None
    max_delta: Annotated[float, Field(gt=0)] = 1e-5
    account: str | None = None  # its file, if that is not among the keys


class Accounting(Safeguard):
    def objection(self, terms: PrivacyTerms, config: Config, kind: Kind) -> str | None:
        offered = config.privacy
        if terms.max_epsilon is None:
            return None
        if offered.level != "example":
            return "--max-epsilon: needs privacy.level = example, since any other trusts the coordinator"
        if kind != "train":
            return f"--max-epsilon: covers only training, and no study of the kind {kind}"
        if (offered.epsilon or 0) > terms.max_epsilon:
            return f"--max-epsilon: is {terms.max_epsilon:g}, but privacy.epsilon is {offered.epsilon:g}"
        if offered.delta > terms.max_delta:
            return f"--max-delta: is {terms.max_delta:g}, but privacy.delta is {offered.delta:g}"
        return None

    def own_file(
        self, config: Config, path: str, secret: bytes, consent: Consent, told: Callable[[int], int]
    ) -> SiteFile | None:
        return PrivateSiteFile(config, path, secret, consent, told) if config.privacy.level == "example" else None

    @contextmanager
    def at_site(self, terms: PrivacyTerms, site: SiteContext) -> Iterator[Guarding]:
        path = site.keys / (terms.account or "privacy.json")
        with locked(path.parent, f".{path.name}.lock"):
            yield functools.partial(PrivacyAccountant.if_needed, Account(path))

    def at_coordinator(self, config: Config, keys: Path, parties: Parties) -> ServerPlugin | None:
        if not config.privacy.level:
            return None
        require_library()
        return SitesAccounts() if config.privacy.level == "example" else NoisySums()
