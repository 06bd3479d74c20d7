"""What a site demands of secure aggregation, and the parts that it and the coordinator take for it."""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field

from fedjax_ssp.config import Config
from fedjax_ssp.deploy.dispatcher import Dispatcher
from fedjax_ssp.deploy.intake import Intake
from fedjax_ssp.errors import InputError
from fedjax_ssp.features.run_part import RunPart
from fedjax_ssp.setup.experiment import Experiment
from fedjax_ssp.sites.safeguard import Adder, Guarding, Parties, Safeguard, ServerPlugin, SiteContext
from fedjax_ssp.sites.secure_aggregation import wide
from fedjax_ssp.sites.secure_aggregation.helper_client import HelperClient
from fedjax_ssp.sites.secure_aggregation.site_side import Masking
from fedjax_ssp.sites.secure_aggregation.sums import MaskedIntake, Unmasking
from fedjax_ssp.sites.site.policy_file import Kind

# A kind of study that is in neither list is refused under --secure-sum.
_MASKED = ("train", "newton")
_WITHOUT_UPDATES = ("describe", "evaluate")


class SumTerms(BaseModel):
    secure_sum: Annotated[int, Field(ge=0)] = 0


class SecureSums(Safeguard):
    def objection(self, terms: SumTerms, config: Config, kind: Kind) -> str | None:
        if not terms.secure_sum or kind in _WITHOUT_UPDATES:
            return None
        if kind not in _MASKED:
            return f"--secure-sum: does not cover a study of the kind {kind}"
        if (offered := config.privacy.secure_sum) < terms.secure_sum:
            return f"--secure-sum: is {terms.secure_sum}, but privacy.secure_sum is {offered}"
        return None

    def at_site(self, terms: SumTerms, site: SiteContext) -> AbstractContextManager[Guarding]:
        helper = HelperClient.find(site.keys, site.parties.get("helper"), site.log_sent)
        if terms.secure_sum and not helper:
            raise InputError("--secure-sum: needs an invitation from the helper, as --helper FILE")
        if helper and helper.invitation.is_from_issuer_of(site.coordinator):
            raise InputError("--helper: is an invitation of the coordinator itself. The helper must be another party.")
        return _introduced(helper)

    def at_coordinator(self, config: Config, keys: Path, parties: Parties) -> ServerPlugin | None:
        helper = HelperClient.of_coordinator(config, keys, parties.get("helper"))
        return _Opening(config, helper) if helper else None


@contextmanager
def _introduced(helper: HelperClient | None) -> Iterator[Guarding]:
    yield functools.partial(Masking.if_needed, helper.introduce() if helper else None)


class _Opening(ServerPlugin):
    def __init__(self, config: Config, helper: HelperClient) -> None:
        self._config, self._helper = config, helper
        self.noted = {"secure_sum": config.privacy.secure_sum}

    def intake(self, experiment: Experiment, run: str) -> Intake:
        self._group = MaskedIntake(experiment, run)
        return self._group

    def run_parts(self, clock: Dispatcher) -> list[RunPart]:
        clock.pauses_after_commits = True
        return [Unmasking(self._group, clock.executor, self._helper, self._config.runtime.timeout)]

    def adder(self, sites: int) -> Adder:
        wide.require_sites(self._config, sites)
        return functools.partial(wide.opened, helper=self._helper, seconds=self._config.runtime.timeout)
