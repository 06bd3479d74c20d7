"""The sites of an analysis. Each question goes to all of them, and waits for one that has dropped out."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import numpy as np

from fedjax_ssp.config import Config
from fedjax_ssp.data.tables.summaries import Summary
from fedjax_ssp.deploy.calls import Call
from fedjax_ssp.deploy.pool import START_SECONDS
from fedjax_ssp.errors import InputError, RunError
from fedjax_ssp.net import wire
from fedjax_ssp.net.https_server import HttpsTransport
from fedjax_ssp.net.trust.authority import Authority
from fedjax_ssp.net.trust.listener import Listener
from fedjax_ssp.net.trust.protocol import HAS_LEFT
from fedjax_ssp.question import Question
from fedjax_ssp.sites.coordinator.pool import RosterChanged, SitePool, invited, require_enough
from fedjax_ssp.sites.coordinator.roster import Roster
from fedjax_ssp.sites.coordinator.session import ServerAddress, offer_config, send_away
from fedjax_ssp.sites.secure_aggregation import wide
from fedjax_ssp.sites.secure_aggregation.helper_client import HelperClient
from fedjax_ssp.sites.site.policy_file import Kind

T = TypeVar("T")
_TIMEOUTS_TO_RETURN = 10
_log = logging.getLogger(__name__)


def plain_sum(answers: dict[str, Any], length: int) -> np.ndarray:
    """Add up the sites' arrays, which are not masked."""
    total = np.zeros(length)
    for name, sent in answers.items():
        try:
            part = wire.tree_like(total, {"0": sent["totals"]})
        except (ValueError, TypeError, LookupError):
            raise _malformed(name) from None
        if not np.isfinite(part).all():
            raise _malformed(name)
        total = total + part
    return total


def _malformed(site: str) -> RunError:
    return RunError(f"Site {site!r} has sent an answer that is malformed or not finite.")


class AnalysisPool(SitePool):
    """A site that is in `summaries` is ready for questions. Only a regression's sites tell one."""

    def __init__(
        self,
        transport: HttpsTransport,
        authority: Authority,
        roster: Roster,
        config: Config,
        kind: Kind,
        model: str | None,
        helper: HelperClient | None = None,
    ) -> None:
        self._helper = helper
        super().__init__(transport, authority, roster, config)
        self._kind, self._model = kind, model

    def absent(self) -> list[str]:
        return [name for name in self._roster.names if name not in self._roster.founders]

    def add_up(self, answers: dict[str, Any], length: int) -> np.ndarray:
        """Return the sum of the arrays that the sites have sent, masked or not."""
        if self._helper:
            return wide.opened(answers, length, self._helper, self._config.runtime.timeout)
        return plain_sum(answers, length)

    def put(self, question: Question, context: Any, **given: Any) -> Any:
        answers = {}
        for name, sent in self.gather(question.name, **given).items():
            try:
                answers[name] = None if sent is None else question.read(sent, context)
            except (ValueError, TypeError, LookupError):
                answers[name] = None
            if answers[name] is None and sent is not None:
                raise _malformed(name)
        return question.combine(answers, context)

    def gather(self, order: str, **given: Any) -> dict[str, Any]:
        answers = self._until_answered(order, given, _TIMEOUTS_TO_RETURN * self._config.runtime.timeout)
        if missing := [name for name in self._roster.founders if name not in answers]:
            raise RunError(f"These sites have not answered: {', '.join(missing)}. The same command begins again.")
        return {name: answers[name]["answer"] for name in self._roster.founders}

    def finish(self, **given: Any) -> None:
        """The result stands, whether or not each site hears of it."""
        try:
            done = self._until_answered("finish", given, self._config.runtime.timeout)
        except RunError as error:
            return _log.warning("%s", error)
        if missing := [name for name in self._roster.founders if name not in done]:
            _log.warning("These sites have not heard that the study is over: %s.", ", ".join(missing))
        for name in self.absent():
            self._transport.turn_away(name, "the study is over")

    def _until_answered(self, order: str, given: dict[str, Any], seconds: float) -> dict[str, Any]:
        members, answers, calls = [*map(self._names.index, self._roster.founders)], dict[int, Any](), dict[int, Call]()
        patience = time.monotonic() + seconds
        while len(answers) < len(members) and (calls or time.monotonic() < patience):
            for device in (
                ({*members} & self.summaries.keys()) - answers.keys() - calls.keys()
                if time.monotonic() < patience
                else ()
            ):
                calls[device] = self.calls.ask(device, order, START_SECONDS, **given)
            self._wait_a_little(
                "Waiting for", {*range(len(self._names))} - {*members} | self.summaries.keys() | answers.keys()
            )
            for device, call in [(device, call) for device, call in calls.items() if call.is_over]:
                del calls[device]
                if call.answer is not None:
                    answers[device] = call.answer
                elif str(call.failure).startswith(HAS_LEFT) or self.is_revoked(device):
                    raise RunError(f"{self.describe(device)} is gone: {call.failure}")
                elif device in self.summaries:
                    self.fail(device, str(call.failure))
        return {self._names[device]: answer for device, answer in answers.items()}

    def _open(self, device: int, **more: Any) -> Call:
        return super()._open(device, study=self._kind, model=self._model)

    def _problems_of(self, tables: dict[str, Summary]) -> dict[str, str]:
        return super()._problems_of(tables) if self._kind == "newton" else {}

    def _take_in(self, device: int, answer: dict[str, Any]) -> None:
        if self._kind == "newton":
            return super()._take_in(device, answer)
        self.summaries[device] = None  # type: ignore[assignment]
        self._left_out.pop(device, None)
        _log.info("%s is ready.", self.describe(device))

    def _objection(self, name: str, summary: Summary) -> str | None:
        has_changed = name in self._roster.founders and summary.digest != self._roster.summaries[name].digest
        return "its table or its keys have changed since it joined this study" if has_changed else None


@contextmanager
def convene(
    config: Config,
    server: ServerAddress,
    kind: Kind,
    set_up: Callable[[dict[str, Summary]], T],
    model: str | None = None,
    longest_sum: int = 0,
) -> Iterator[tuple[AnalysisPool, T]]:
    """Wait for the sites, and yield them with what `set_up` makes of their summaries."""
    helper = HelperClient.of_coordinator(config, server.keys, server.helper) if longest_sum else None
    listener = Listener(authority := Authority(server.keys), server.address)
    transport = HttpsTransport(listener, config.runtime.timeout)
    transport.longest_answer += 4 * wide.DIGITS * longest_sum
    offer_config(listener, config, kind)
    require_enough(invited(authority, config), config)
    with listener.running():
        pool, found = None, list[T]()
        try:
            while not (pool and found):
                roster = Roster(invited(authority, config))
                pool = AnalysisPool(transport, authority, roster, config, kind, model, helper)
                with suppress(RosterChanged):
                    found.append(pool.found(set_up))
            if helper:
                wide.require_sites(config, len(roster.founders))
            yield pool, found[0]
        except (InputError, RunError) as error:
            if pool:
                send_away(pool, f"the study has ended without a result. {error}")
            raise
