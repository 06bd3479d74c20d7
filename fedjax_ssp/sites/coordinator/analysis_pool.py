"""The sites of an analysis. Each question goes to all of them, and waits for a site that has dropped out."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from fedjax_ssp.config import Config
from fedjax_ssp.data.tables.schema.file_summary import Summary
from fedjax_ssp.deploy.calls import Call
from fedjax_ssp.deploy.messages import A, Order
from fedjax_ssp.deploy.pool import START_SECONDS, Stage
from fedjax_ssp.disclosure.studies import STUDIES
from fedjax_ssp.disclosure.study_names import StudyName
from fedjax_ssp.errors import InputError, RunError
from fedjax_ssp.net import wire
from fedjax_ssp.net.https_server import HttpsTransport
from fedjax_ssp.net.trust.authority import Authority
from fedjax_ssp.net.trust.listener import Listener
from fedjax_ssp.sites.coordinator.pool import RosterChanged, SitePool, invited, require_enough
from fedjax_ssp.sites.coordinator.roster import Roster
from fedjax_ssp.sites.coordinator.session import ServerAddress, offer_config
from fedjax_ssp.sites.messages import AnalysisQuestion, EndAnalysis
from fedjax_ssp.sites.secure_aggregation import wide
from fedjax_ssp.sites.secure_aggregation.helper_client import HelperClient

T = TypeVar("T")
_TIMEOUTS_TO_RETURN = 10
_log = logging.getLogger(__name__)


class AnalysisPool(SitePool):
    """A site that is at `Stage.OPENED` is ready for questions. With a `helper`, sums are masked."""

    def __init__(
        self,
        transport: HttpsTransport,
        authority: Authority,
        config: Config,
        kind: StudyName,
        model: str | None,
        helper: HelperClient | None,
    ) -> None:
        super().__init__(transport, authority, Roster(invited(authority, config)), config, kind, model=model)
        self._helper = helper

    def members(self) -> list[str]:
        """Return the sites that take part."""
        return self._roster.founders

    def absent(self) -> list[str]:
        """Return the invited sites that take no part."""
        return [name for name in self._roster.names if name not in self.members()]

    def gather(self, question: str, sites: Sequence[str] | None = None, /, **arguments: Any) -> dict[str, Any]:
        """Return each site's answer to a question, as it was sent. By default, all the members are asked."""
        sites = self.members() if sites is None else sites
        seconds = _TIMEOUTS_TO_RETURN * self._config.runtime.timeout
        answers = self._until_answered(AnalysisQuestion(question, arguments), sites, seconds)
        if missing := [name for name in sites if name not in answers]:
            raise RunError(f"These sites have not answered: {', '.join(missing)}. The same command begins again.")
        return {name: answers[name].answer for name in sites}

    def add_up(self, answers: dict[str, Any], length: int) -> np.ndarray:
        """Return the sum of the arrays that the sites have sent, masked or not."""
        if self._helper:
            return wide.unmasked_sum(answers, length, self._helper, self._config.runtime.timeout)
        return sum((_plain_part(name, sent, length) for name, sent in answers.items()), np.zeros(length))

    def finish(self, **arguments: Any) -> None:
        """Tell the sites that the study is over. The result stands, whether or not each hears of it."""
        try:
            done = self._until_answered(EndAnalysis(arguments), self.members(), self._config.runtime.timeout)
        except RunError as error:
            _log.warning("%s", error)
            return
        if missing := [name for name in self.members() if name not in done]:
            _log.warning("These sites have not heard that the study is over: %s.", ", ".join(missing))
        for name in self.absent():
            self._transport.turn_away(name, "the study is over")

    def _until_answered(self, order: Order[A], sites: Sequence[str], seconds: float) -> dict[str, A]:
        """Give the order to each of the sites, and again to one that comes back within `seconds`."""
        unanswered = {self._place_of(name) for name in sites}
        answers: dict[str, A] = {}
        calls: dict[int, Call[A]] = {}
        patience = time.monotonic() + seconds
        while unanswered and (calls or time.monotonic() < patience):
            present = set(self.at(Stage.OPENED))
            if time.monotonic() < patience:
                for device in (unanswered & present) - calls.keys():
                    calls[device] = self.calls.ask(device, order, START_SECONDS)
            self._wait_a_little("Waiting for", unanswered - present)
            for device, call in list(calls.items()):
                if call.answer:
                    del calls[device]
                    answers[self.records[device].name] = call.answer
                    unanswered.remove(device)
                elif call.failure:
                    del calls[device]
                    if call.failure.has_left or self.is_revoked(device):
                        raise RunError(f"{self.describe(device)} is gone: {call.failure.cause}")
                    if self.records[device].stage is Stage.OPENED:
                        self.fail(device, call.failure)
        return answers

    def _objection(self, name: str, summary: Summary) -> str | None:
        if name in self.members() and summary.digest != self._roster.summaries[name].digest:
            return "its table or its keys have changed since it joined this study"
        return None


def _plain_part(site: str, sent: Any, length: int) -> np.ndarray:
    malformed = RunError(f"Site {site!r} has sent an answer that is malformed or not finite.")
    try:
        part = wire.tree_like(np.zeros(length), {"0": sent["totals"]})
    except (ValueError, TypeError, LookupError):
        raise malformed from None
    if not np.isfinite(part).all():
        raise malformed
    return part


@contextmanager
def convene(
    config: Config,
    server: ServerAddress,
    kind: StudyName,
    set_up: Callable[[dict[str, Summary]], T],
    model: str | None = None,
    longest_sum: int = 0,
) -> Iterator[tuple[AnalysisPool, T]]:
    """Wait for the sites, and yield them with what `set_up` makes of their summaries.

    `model` is the digest of a model to evaluate. `longest_sum` is the most numbers that a site's part of a sum has.
    """
    helper = HelperClient.of_coordinator(config, server.keys, server.helper) if STUDIES[kind].has_sums else None
    authority = Authority(server.keys)
    listener = Listener(authority, server.address)
    transport = HttpsTransport(listener, config.runtime.timeout)
    transport.accept_arrays_of(wide.BYTES_A_NUMBER * longest_sum)
    offer_config(listener, config, kind)
    require_enough(invited(authority, config), config)
    with listener.running():
        pool = AnalysisPool(transport, authority, config, kind, model, helper)
        try:
            while True:
                try:
                    made = pool.found(set_up)
                    break
                except RosterChanged:
                    pool = AnalysisPool(transport, authority, config, kind, model, helper)
            if helper:
                wide.require_sites(config, len(pool.members()))
            yield pool, made
        except (InputError, RunError) as error:
            pool.send_away(f"the study has ended without a result. {error}")
            raise
