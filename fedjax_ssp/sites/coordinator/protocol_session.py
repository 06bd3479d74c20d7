"""The coordinator's side of a protocol. One listener serves all its analyses, so the sites stay connected."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TypeVar

from fedjax_ssp.config import Config, with_keys
from fedjax_ssp.config.protocol import Offer
from fedjax_ssp.data.dataset import natural_order
from fedjax_ssp.data.tables.schema.file_summary import Summary
from fedjax_ssp.deploy.messages import Order
from fedjax_ssp.deploy.pool import Stage
from fedjax_ssp.disclosure.studies import DESCRIBE, STUDIES
from fedjax_ssp.disclosure.study_names import PROTOCOL, StudyName
from fedjax_ssp.errors import InputError, RunError
from fedjax_ssp.net.https_server import HttpsTransport
from fedjax_ssp.net.trust.authority import Authority
from fedjax_ssp.net.trust.listener import Listener
from fedjax_ssp.sites.coordinator.analysis_pool import AnalysisPool
from fedjax_ssp.sites.coordinator.offer import for_sites
from fedjax_ssp.sites.coordinator.pool import SECONDS_TO_HEAR, Absence, RosterChanged, invited
from fedjax_ssp.sites.coordinator.session import ServerAddress, offer_text
from fedjax_ssp.sites.messages import CloseProtocol, OfferProtocol, OpenStudy, StudyOpened
from fedjax_ssp.sites.secure_aggregation import wide
from fedjax_ssp.sites.secure_aggregation.helper_client import HelperClient

T = TypeVar("T")
# (a site's name, its place, the run's id) -> the order with which its session begins
_FirstOrder = Callable[[str, int, str], Order[StudyOpened]]
_SECONDS_TO_CLOSE = 10
_log = logging.getLogger(__name__)


class ProtocolSession:
    """`configs` are by the analyses' names, and each names its sites in `runtime.sites`."""

    def __init__(self, offer: Offer, configs: Mapping[str, Config], server: ServerAddress) -> None:
        self._offer = offer.model_dump_json()
        self._configs = configs
        self._server = server
        self._authority = Authority(server.keys)
        self.invited = natural_order({site for config in configs.values() for site in config.runtime.sites})
        self._members: list[str] = []  # the sites that have approved
        fewest = [config.runtime.min_sites for config in configs.values()]
        timeout = max(config.runtime.timeout for config in configs.values())
        runtime = {"sites": self.invited, "timeout": timeout, "min_sites": max(filter(None, fewest), default=None)}
        self._of_all = Config(runtime=runtime)
        self._listener = Listener(self._authority, server.address)
        self._transport = HttpsTransport(self._listener, timeout)
        offer_text(self._listener, self._offer, PROTOCOL)

    @contextmanager
    def running(self, members: list[str]) -> Iterator[None]:
        """Listen for the sites. `members` are those with which a protocol that is continued began."""
        self._members = members
        with self._listener.running():
            try:
                yield
            except (InputError, RunError) as error:
                for name in self.invited:
                    self._transport.turn_away(name, f"the protocol has stopped. {error}")
                time.sleep(SECONDS_TO_HEAR)
                raise

    def await_approval(self) -> dict[str, str]:
        """Offer the protocol, and wait until enough sites have approved it. Return their hashes of their tables."""
        pool, _ = self._found(lambda: self._pool(self._of_all, self._offering), list)
        self._members = pool.members()
        for name in pool.absent():
            self._transport.turn_away(name, "the protocol has begun without this site")
        return {name: pool.fingerprints[name] for name in self._members}

    @contextmanager
    def convene(
        self,
        analysis: str,
        config: Config,
        server: ServerAddress,
        kind: StudyName,
        set_up: Callable[[dict[str, Summary]], T],
        model: str | None = None,
        longest_sum: int = 0,
    ) -> Iterator[tuple[AnalysisPool, T]]:
        """Open one analysis at its sites. After `analysis`, the arguments are those of `analysis_pool.convene`."""
        is_masked = STUDIES[kind].has_sums and config.privacy.secure_sum
        helper = HelperClient.of_coordinator(config, server.keys, server.helper) if is_masked else None
        self._transport.accept_arrays_of(wide.BYTES_A_NUMBER * longest_sum)
        text = for_sites(config).model_dump_json()

        def opening(site: str, place: int, run: str) -> OpenStudy:
            return OpenStudy(text, place, run, None, kind, model, self._offer, analysis)

        config = with_keys(config, {"runtime.sites": self._configs[analysis].runtime.sites})
        pool, made = self._found(lambda: self._pool(config, opening, kind, helper), set_up)
        if helper:
            wide.require_sites(config, len(pool.members()))
        yield pool, made

    def close(self) -> None:
        """Tell the sites that the protocol is over. The results stand, whether or not each hears of it."""
        pool = self._pool(self._of_all, lambda *_: CloseProtocol())
        if missing := pool.await_all(min(self._of_all.runtime.timeout, _SECONDS_TO_CLOSE)):
            _log.warning("These sites have not heard that the protocol is over: %s.", ", ".join(missing))

    def _offering(self, site: str, place: int, run: str) -> OfferProtocol:
        sites_of = {analysis: invited(self._authority, config) for analysis, config in self._configs.items()}
        places = {analysis: sites.index(site) for analysis, sites in sites_of.items() if site in sites}
        return OfferProtocol(self._offer, places)

    def _pool(
        self, config: Config, order: _FirstOrder, kind: StudyName = DESCRIBE.name, helper: HelperClient | None = None
    ) -> "_ProtocolPool":
        return _ProtocolPool(self._transport, self._authority, config, kind, helper, order, self._members)

    def _found(
        self, new_pool: Callable[[], "_ProtocolPool"], set_up: Callable[[dict[str, Summary]], T]
    ) -> tuple["_ProtocolPool", T]:
        while True:
            pool = new_pool()
            pool.require_members()
            with suppress(RosterChanged):
                return pool, pool.found(set_up)


class _ProtocolPool(AnalysisPool):
    """Once a protocol has `members`, it asks no other site, and waits for all of those that `config` names."""

    def __init__(
        self,
        transport: HttpsTransport,
        authority: Authority,
        config: Config,
        kind: StudyName,
        helper: HelperClient | None,
        first_order: _FirstOrder,
        members: list[str],
    ) -> None:
        self._awaited = [site for site in config.runtime.sites if site in members]
        self._has_begun = bool(members)
        if self._awaited:
            config = with_keys(config, {"runtime.min_sites": len(self._awaited)})
        super().__init__(transport, authority, config, kind, None, helper)
        self._first_order = first_order
        self._reminded_at = time.monotonic()
        if members:  # they are here, and need a moment to read their tables for the next analysis
            self._patience = 30
        self.fingerprints: dict[str, str] = {}
        for record in self.records:
            if members and record.name not in members:
                record.absence = Absence("it takes no part in the protocol", is_final=True)
                record.stage = Stage.DISMISSED

    def require_members(self) -> None:
        if self._has_begun and not self._awaited:
            raise InputError("runtime.sites: none of these sites has approved the protocol")
        if gone := [site for site in self._awaited if site not in self._roster.names]:
            raise RunError(f"Site {gone[0]!r} has been revoked, and the protocol's results would rest on other sites.")

    def await_all(self, seconds: float) -> list[str]:
        """Give each site its first order. Return those that have not answered within `seconds`."""
        deadline = time.monotonic() + seconds
        while (missing := self.at(Stage.ABSENT, Stage.OPENING)) and time.monotonic() < deadline:
            self._wait_a_little("Waiting for", [])
        return [self.records[device].name for device in missing]

    def _connected(self, device: int) -> None:
        self._begin(device, Stage.OPENING, self._first_order(self.records[device].name, device, self._roster.run_id))

    def _answered(self, device: int, answer: StudyOpened) -> None:
        self.fingerprints[self.records[device].name] = answer.fingerprint
        super()._answered(device, answer)

    def _opened(self, device: int, summary: Summary | None) -> None:
        if not self._has_begun:
            _log.info("%s has approved the protocol.", self.describe(device))
