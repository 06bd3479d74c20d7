"""The sites of a served run: who has come, whose table fits, and who is awaited."""

import contextlib
import logging
import time
from collections.abc import Callable
from typing import Any, TypeVar

from fedjax_ssp.config import Config
from fedjax_ssp.data.dataset import natural_order
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.data.tables.summaries import Summary, misfit_with, misfits, odd_kinds, odd_values, read_summary
from fedjax_ssp.deploy.calls import Call
from fedjax_ssp.deploy.device_state import Acknowledgement
from fedjax_ssp.deploy.pool import ATTEMPTS, START_SECONDS, WorkerPool, as_json
from fedjax_ssp.errors import InputError, suggest
from fedjax_ssp.net.https_server import HttpsTransport
from fedjax_ssp.net.trust.authority import Authority
from fedjax_ssp.net.trust.invitation import checked_name
from fedjax_ssp.setup.experiment import Experiment
from fedjax_ssp.sites.coordinator.offer import ABSTAINS, for_sites
from fedjax_ssp.sites.coordinator.roster import Roster
from fedjax_ssp.storage.folder import RunFolder

T = TypeVar("T")
_LISTEN_SECONDS, _REMINDER_SECONDS, _LONGEST_BAN_SECONDS = 0.05, 60, 600
_LONGEST_WAIT_SECONDS = 15  # between two questions to a site that has yet to approve
_WHY_IT_WAITS = (
    " It is not approved automatically, since it could expose a few people: by a rare level, or together with an "
    "earlier study. The site's officer is shown why."
)
_log = logging.getLogger(__name__)


class RosterChanged(Exception):
    """The run must be set up again, from its checkpoint, for other sites."""


def invited(authority: Authority, config: Config) -> list[str]:
    """Those that can come, and are wanted."""
    expected, wanted = authority.expected(), [*map(checked_name, config.runtime.sites)]
    for name in (name for name in wanted if name not in authority.members()):
        raise InputError(f"runtime.sites: {name!r} was never invited.{suggest(name, expected)}")
    return natural_order(name for name in expected if name in (wanted or expected))


def require_enough(names: list[str], config: Config) -> None:
    if len(names) < (config.runtime.min_sites or 1):
        wanted = f"runtime.min_sites: is {config.runtime.min_sites}, but" if config.runtime.min_sites else "--keys:"
        raise InputError(f"{wanted} {len(names)} sites are invited and neither revoked nor expired")


class SitePool(WorkerPool):
    """Unlike other pools, it never fails for one device's sake."""

    _transport: HttpsTransport

    def __init__(self, transport: HttpsTransport, authority: Authority, roster: Roster, config: Config) -> None:
        transport.close()
        # Newcomers are added, to have their tables looked at.
        transport.names = self._names = list(roster.names)
        super().__init__(transport, self._names, None)
        self.imitates, self.have_own_files = False, True
        self.away, self.without_machine = set(range(len(self.names))), set(range(len(self.names)))
        self._watchers: list[Callable[[int, dict[str, Any]], None]] = []
        self._authority, self._roster, self._config = authority, roster, config
        self._encoding: Encoding | None = None
        self.prepared: dict[int, dict[str, Any]] = {}
        self._left_out: dict[int, str] = {}  # the sites that the start does not wait for, and why
        self._refusals: dict[int, str] = {}
        self.final_refusals = [ABSTAINS]  # words after which the start does not wait for a site
        self.awaits_all_invited = True  # when nobody else can work; if not, only those that have come before
        self.compares_digests = True  # of a site's table, when it comes back
        self._waiting_since: dict[int, float] = {}
        self._too_few = 0  # so many sites have not been enough to start with
        self.calls.is_moving = transport.is_moving
        self._not_before: dict[int, float] = {}
        self._said, self._said_at, self._is_over = "", 0.0, False

    def describe(self, device: int) -> str:
        return f"Site {self.names[device]!r}"

    # Before the run.

    def found(self, set_up: Callable[[dict[str, Summary]], T]) -> T:
        """Wait for enough sites whose tables fit each other, and return what `set_up` makes of them."""
        fewest = self._config.runtime.min_sites or 1
        while True:
            possible = len(self.names) - len(self._left_out)
            if possible < fewest:
                raise InputError("\n".join(f"{self.describe(at)}: {why}" for at, why in self._left_out.items()))
            wanted = min(possible, max(fewest, self._too_few + 1)) if self._config.runtime.min_sites else possible
            if possible - len(self._refusals) < wanted:
                refusals = [f"{self.describe(at)} refuses: {why}" for at, why in self._refusals.items()]
                raise InputError("\n".join([*refusals, "To go on with the others, name them in runtime.sites."]))
            self._wait_a_little(f"Waiting for {wanted - len(self.summaries)} of", {*self.summaries, *self._left_out})
            if set(invited(self._authority, self._config)) != set(self._roster.names):
                raise RosterChanged
            if len(self.summaries) < wanted or self.starting:
                continue
            tables = {self._names[device]: self.summaries[device] for device in sorted(self.summaries)}
            problems = self._problems_of(tables)
            for name, problem in problems.items():
                self._turn_away(self._names.index(name), f"its table does not fit the others: {problem}")
            if problems:
                continue
            try:
                made = set_up(tables)
            except InputError as error:
                self._find_the_cause(error, tables, set_up, more_may_come=len(tables) < possible)
                continue
            self._roster.summaries, self._roster.founders = tables, list(tables)
            return made

    def _problems_of(self, tables: dict[str, Summary]) -> dict[str, str]:
        return misfits(tables) or odd_kinds(tables) or odd_values(tables, self._config.data)

    def _find_the_cause(
        self,
        error: InputError,
        tables: dict[str, Summary],
        set_up: Callable[[dict[str, Summary]], Any],
        more_may_come: bool,
    ) -> None:
        """If the run can be set up without some site, that one goes. Only then is the config to blame."""
        for name in reversed(tables) if len(tables) > 1 else ():
            with contextlib.suppress(InputError):
                set_up({other: tables[other] for other in tables if other != name})
                self._turn_away(device := self._names.index(name), f"the run cannot be set up with its table: {error}")
                if 2 * (len(self.names) - len(self._left_out) - 1) > len(self.names):  # most are still there
                    self._left_out[device] = str(error)
                return
        if not more_may_come:
            raise error
        _log.warning("The run cannot start with %s alone: %s", ", ".join(tables), error)
        self._too_few = len(tables)

    def prepare(self, experiment: Experiment) -> list[int]:
        """Wait for the sites that have taken part. After `runtime.timeout`, go on with those that are there."""
        self.set_experiment(experiment)
        data = experiment.federation.data
        for device in self.summaries:
            self.starting[device] = self._prepare(device), self._back
        patience = time.monotonic() + self._config.runtime.timeout
        while (
            not self.present() or self.starting or (self.awaited() - {*self.present()} and time.monotonic() < patience)
        ):
            self._wait_a_little("Waiting for", self.prepared.keys() | self.starting.keys() | self._never_came())
            if len(self._roster.names) > len(data.sizes):
                raise RosterChanged
        step_times = {device: prepared["step_time"] for device, prepared in self.prepared.items()}
        return [step_times.get(device, min(step_times.values())) for device in range(len(data.sizes))]

    def set_experiment(self, experiment: Experiment) -> None:
        self._experiment, self._encoding = experiment, experiment.federation.data.encoding

    def round_trip(self, device: int) -> int:
        times: list[int] = []
        while device not in self.away and len(times) < 2:
            started = time.monotonic_ns()
            self.calls.wait_for([call := self.calls.ask(device, "interrupt", self._config.runtime.timeout, ticket=-1)])
            if call.answer is None:
                break
            times.append(time.monotonic_ns() - started)
        return min(times, default=0)

    def _wait_a_little(self, words: str, there: Any) -> None:
        missing = [
            name
            for device, name in enumerate(self._roster.names)
            if device not in there and not self.is_revoked(device)
        ]
        text, now = f"{words}: {', '.join(missing)}.", time.monotonic()
        if missing and not self.starting and now - self._said_at > (1 if text != self._said else _REMINDER_SECONDS):
            self._said, self._said_at = text, now
            _log.info("%s", text)
        self.listen()

    def listen(self) -> None:
        """For when no clock does so."""
        self.calls.listen(_LISTEN_SECONDS)
        for device in sorted(self.calls.lost.keys() - self.away):
            self.fail(device, self.calls.lost[device])
        self.recover()

    # Comings and goings.

    def watch_arrivals(self, watcher: Callable[[int, dict[str, Any]], None]) -> None:
        """It is given each site that is ready, now or later, with its answer to `prepare`."""
        self._watchers.append(watcher)
        for device in self.present():
            watcher(device, self.prepared[device])

    def is_revoked(self, device: int) -> bool:
        member = self._authority.members().get(self._names[device])
        return member is None or member.is_revoked

    def awaited(self) -> set[int]:
        """The sites that have taken part and still may."""
        known = set(range(len(self._roster.names))) - self._never_came()
        return {device for device in known if not self.is_revoked(device)}

    def may_return(self) -> set[int]:
        invited = {device for device in range(len(self._roster.names)) if not self.is_revoked(device)}
        return self.away & (invited if self.awaits_all_invited else self.awaited())

    def _never_came(self) -> set[int]:
        return {device for device, size in enumerate(self._roster.sizes()) if not size}

    def recover(self) -> bool:
        for device in sorted(self.calls.lost.keys() & self.away):
            self.fail(device, self.calls.lost[device])
        return super().recover()

    def _due_for_a_try(self) -> list[int]:
        if (now := time.monotonic()) < self._next_look:
            return []
        self._next_look, callers = now + _LISTEN_SECONDS, self._callers()
        for name in sorted(set(callers) - set(self._names)) if self._encoding else ():
            self.away.add(len(self._names))
            self.without_machine.add(len(self._names))
            self._names.append(name)
        return [
            at for at in sorted(self.without_machine) if now >= self._not_before.get(at, 0) and not self.is_revoked(at)
        ]

    def fail(self, device: int, cause: str) -> None:
        """A site that fails again and again waits ever longer, so that it cannot keep the others at the gate."""
        self.dismiss(device)
        if self._is_final(cause):
            self._left_out[device] = cause
        self.failures[device] += device in self.prepared
        self.prepared.pop(device, None)
        pause = (
            min(5 * 2 ** (self.failures[device] - ATTEMPTS), _LONGEST_BAN_SECONDS)
            if self.failures[device] > ATTEMPTS
            else 0
        )
        self._not_before[device] = time.monotonic() + max(pause, 0.5)
        _log.warning(
            "%s is gone: %s.%s", self.describe(device), cause.rstrip("."), f" It may rejoin in {pause} s." * bool(pause)
        )
        self.without_machine.add(device)

    def _is_final(self, refusal: str) -> bool:
        return any(words in refusal for words in self.final_refusals)

    def dismiss(self, device: int) -> None:
        super().dismiss(device)
        self.summaries.pop(device, None)

    def _turn_away(self, device: int, reason: str) -> None:
        _log.warning("%s is turned away: %s", self.describe(device), reason)
        self._transport.turn_away(self._names[device], reason)
        self.dismiss(device)
        self.without_machine.add(device)

    def _open(self, device: int, **more: Any) -> Call:
        config = for_sites(self._config).model_dump_json()
        run, earlier = self._roster.run_id, as_json(self.earlier)
        return self.calls.ask(
            device, "open", START_SECONDS, config=config, place=device, run=run, earlier=earlier, **more
        )

    def _config_to_send(self) -> Config:
        return for_sites(self._experiment.config)

    def _opened(self, device: int, answer: dict[str, Any]) -> None:
        del self.starting[device]
        self._refusals.pop(device, None)
        if answer.get("waits") or answer.get("refuses"):
            self._put_off(device, answer.get("refuses", ""), answer.get("needs_officer", False))
        else:
            self._take_in(device, answer)

    def _put_off(self, device: int, refusal: str, needs_officer: bool) -> None:
        """A standing site is asked again later, since its officer may yet decide, or change its policy."""
        self.dismiss(device)
        self.without_machine.add(device)
        if not refusal and device not in self._waiting_since:
            _log.info(
                "%s has yet to approve the study.%s", self.describe(device), _WHY_IT_WAITS if needs_officer else ""
            )
        waited = time.monotonic() - self._waiting_since.setdefault(device, time.monotonic())
        pause = _REMINDER_SECONDS if refusal else min(0.5 + waited / 10, _LONGEST_WAIT_SECONDS)
        self._not_before[device] = time.monotonic() + pause
        if refusal and device not in self._left_out:
            _log.warning("%s refuses: %s", self.describe(device), refusal)
            (self._left_out if self._is_final(refusal) else self._refusals)[device] = refusal

    def _take_in(self, device: int, answer: dict[str, Any]) -> None:
        roster, name = self._roster, self._names[device]
        try:
            summary = read_summary(answer.get("summary", ""))
        except ValueError:
            return self._turn_away(device, "the summary of its table cannot be read")
        if problem := self._objection(name, summary):
            return self._turn_away(device, problem)
        self.summaries[device] = summary
        self._left_out.pop(device, None)
        if name not in roster.names:
            roster.names.append(name)
            roster.is_saved = False
            _log.info("%s is new. The run starts again from where it is, with a place for it.", self.describe(device))
        elif self._encoding:
            roster.is_saved &= name in roster.summaries
            roster.summaries.setdefault(name, summary)
            self.starting[device] = self._prepare(device), self._back
        else:
            examples = f"about {summary.examples:,}" if summary.rounding > 1 else f"{summary.examples:,}"
            _log.info("%s is waiting, with %s examples.", self.describe(device), examples)

    def _objection(self, name: str, summary: Summary) -> str | None:
        roster = self._roster
        if self._encoding is None:
            return None
        if name in roster.summaries:
            has_changed = self.compares_digests and summary.digest != roster.summaries[name].digest
            return "its table or its keys have changed since it joined this run" if has_changed else None
        if self._is_over and name not in roster.names:
            return "the run is over"
        if self._experiment.task.method.has_memory:
            return f"{self._config.method.name} weighs each site by its share of all examples, so none can join late"
        tables = {founder: roster.summaries[founder] for founder in roster.founders} | {name: summary}
        problem = misfits({"": roster.summaries[roster.founders[0]], name: summary}).get(name)
        problem = problem or misfit_with(self._encoding, summary)
        if not problem and (odd := odd_values(tables, self._config.data)):  # of two, either may be called odd
            problem = odd.get(name) or (next(iter(odd.values())) if len(tables) == 2 else None)
        return problem and f"its table does not fit the run, whose columns and classes are fixed: {problem}"

    def _back(self, device: int, prepared: dict[str, Any]) -> None:
        del self.starting[device]
        self.away.remove(device)
        self.prepared[device] = prepared
        for watcher in self._watchers:
            watcher(device, prepared)
        _log.info("%s is ready.", self.describe(device))

    # After the run.

    def hand_out(self, model: Any, standing: Callable[[int], Acknowledgement], folder: RunFolder) -> list[str]:
        """Stay until each site has the model, or has been away for `runtime.timeout`. Return those that have not."""
        calls: dict[int, Call] = {}
        served, patience = (
            {*map(self._names.index, self._roster.with_model)},
            time.monotonic() + self._config.runtime.timeout,
        )
        self._is_over = True
        while calls or (self.awaited() - served and time.monotonic() < patience) or self._is_coming(patience):
            for device in set(self.present()) - calls.keys():
                calls[device] = self.calls.ask(device, "finish", START_SECONDS, model=model, standing=standing(device))
            self._wait_a_little(
                "The run is over. Waiting to hand its model to", served | calls.keys() | self._never_came()
            )
            for device in [device for device, call in calls.items() if call.is_over]:
                if calls.pop(device).answer is not None:
                    served.add(device)
                    self._roster.note_model([self._names[one] for one in sorted(served)])
                    self._roster.save(folder)
                    self.dismiss(device)
        return [self._names[device] for device in sorted(self.awaited() - served)]

    def _is_coming(self, patience: float) -> bool:
        return bool(self.present() or self.starting) and time.monotonic() < patience + START_SECONDS

    def send_away(self, reason: str) -> None:
        for name in self._callers():
            self._transport.turn_away(name, reason)

    def _callers(self) -> list[str]:
        wanted = [*map(checked_name, self._config.runtime.sites)]
        return [name for name in self._transport.callers() if name in wanted or not wanted]
