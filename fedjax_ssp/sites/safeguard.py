"""What a feature adds between parties that do not trust each other. The methods that it leaves out do nothing."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from fedjax_ssp.config import Config
from fedjax_ssp.core.messages import Upload
from fedjax_ssp.data.tables.consent import Consent
from fedjax_ssp.data.tables.summaries import Summary
from fedjax_ssp.deploy.dispatcher import Dispatcher
from fedjax_ssp.deploy.intake import Intake
from fedjax_ssp.deploy.worker import Answer, Worker
from fedjax_ssp.disclosure.site_file import SiteFile
from fedjax_ssp.features.run_part import RunPart
from fedjax_ssp.net.trust.invitation import Invitation
from fedjax_ssp.setup.experiment import Experiment
from fedjax_ssp.sites.coordinator.pool import SitePool
from fedjax_ssp.sites.site.policy_file import Kind

Parties = Mapping[str, Path]  # the invitations of any beside the coordinator, by their role
NO_PARTIES: Parties = MappingProxyType({})
Adder = Callable[[dict[str, Any], int], np.ndarray]  # of the sites' arrays as they were sent, given their length
MOST_BYTES_A_NUMBER = 24  # of those


class SiteContext(NamedTuple):
    """Of a site that is starting."""

    keys: Path
    coordinator: Invitation
    parties: Parties
    log_sent: Callable[..., None]


class Guard:
    """Stands between a site's worker and the coordinator, for one study."""

    orders: Mapping[str, Callable[..., Answer]] = {}  # that it answers, once the worker is ready
    keeps_answers = False  # to questions, such as that for the scores

    def told(self, people: int, table: Callable[[], str]) -> int:
        """The number that may leave. `table` gives a text that changes with the rows, and with the site's consent."""
        return people

    def opened(self, summary: Summary) -> None:
        """Raise `Declined` to stay out of the run."""

    def prepared(self, worker: Worker) -> Answer:
        """More to tell."""
        return {}

    def spend(self, steps: int) -> None:
        """Called before they are taken."""

    def holds_back(self, upload: Upload) -> bool:
        return False

    def summand(self, totals: np.ndarray) -> Answer | None:
        """What leaves in place of a part of a sum. A guard that needs more must refuse an exact fit."""
        return None

    def settled(self) -> Answer:
        """Called before any answer of a training run leaves, which it joins."""
        return {}


Guarding = Callable[[Config, str], Guard | None]  # given a study's config, and its run's id


class ServerPlugin:
    """The coordinator's side, for one study."""

    noted: Mapping[str, Any] = {}  # in the summary of an exact fit

    def watch(self, pool: SitePool) -> None:
        """Called before the run is set up, and again whenever the roster has changed."""

    def intake(self, experiment: Experiment, run: str) -> Intake | None:
        return None

    def run_parts(self, clock: Dispatcher) -> list[RunPart]:
        return []

    def adder(self, sites: int) -> Adder | None:
        return None


class Safeguard:
    """`terms` is a site's policy, of which a safeguard reads its own entries."""

    def objection(self, terms: Any, config: Config, kind: Kind) -> str | None:
        """If the study offers less."""
        return None

    def own_file(
        self, config: Config, path: str, secret: bytes, consent: Consent, told: Callable[[int], int]
    ) -> SiteFile | None:
        """If the site's table must be read in another way."""
        return None

    def at_site(self, terms: Any, site: SiteContext) -> AbstractContextManager[Guarding]:
        """It is entered once the site has the lock of its keys, and left when the site stops."""
        raise NotImplementedError

    def at_coordinator(self, config: Config, keys: Path, parties: Parties) -> ServerPlugin | None:
        raise NotImplementedError
