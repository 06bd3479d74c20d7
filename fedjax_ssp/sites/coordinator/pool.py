"""The sites of a served study: who has come, whose table fits, and who is awaited."""

import logging
import time
from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from fedjax_ssp.config import Config
from fedjax_ssp.data.checks.mismatches import kind_mismatches, layout_mismatches, value_mismatches
from fedjax_ssp.data.dataset import natural_order
from fedjax_ssp.data.tables.schema.file_summary import Summary, read_summary
from fedjax_ssp.data.tables.schema.shared_labels import require_matching_levels
from fedjax_ssp.deploy.messages import Answer, Prepared
from fedjax_ssp.deploy.pool import ATTEMPTS, Pool, Stage, WorkerRecord
from fedjax_ssp.disclosure.studies import STUDIES
from fedjax_ssp.disclosure.study_names import StudyName
from fedjax_ssp.errors import InputError, suggest
from fedjax_ssp.net.https_server import HttpsTransport
from fedjax_ssp.net.transport import Failure
from fedjax_ssp.net.trust.authority import Authority
from fedjax_ssp.net.trust.invitation import checked_name
from fedjax_ssp.sites.coordinator.offer import for_sites
from fedjax_ssp.sites.coordinator.roster import Roster
from fedjax_ssp.sites.messages import BRINGS_TRAINER, TRAINER_IS_BUSY, OpenStudy, StudyOpened, is_final

T = TypeVar("T")
_LISTEN_SECONDS = 0.05
_REMINDER_SECONDS = 60
SECONDS_TO_HEAR = 0.5  # for the sites to learn why they are sent away
_LONGEST_BAN_SECONDS = 600
_SECONDS_FOR_TRAINER = 1
_LONGEST_WAIT_SECONDS = 15  # between two questions to a site that has yet to approve
_WHY_IT_WAITS = (
    " It is not approved automatically, since it could expose a few people: by an expression, by a rare level, or "
    "together with an earlier study. The site's officer is shown why."
)
_log = logging.getLogger(__name__)


class RosterChanged(Exception):
    """The study must be set up again for other sites. A training run goes on from its checkpoint."""


class Absence(NamedTuple):
    """Why a site takes no part. It is still asked again, since its officer may change the policy or the table."""

    reason: str
    is_final: bool  # if so, the study starts without the site; if not, the study cannot start


@dataclass
class SiteRecord(WorkerRecord):
    """What the coordinator knows of one site."""

    name: str
    absence: Absence | None = None
    waiting_since: float | None = None  # when it first neither approved nor took part
    retry_at: float = 0.0  # while it is absent
    prepared: Prepared | None = None  # its last answer to `prepare`
    epsilon: float = 0.0  # the most that it has said that its privacy account has spent

    @property
    def is_left_out(self) -> bool:
        return bool(self.absence and self.absence.is_final)


def invited(authority: Authority, config: Config) -> list[str]:
    """Return the sites that can come, and that `runtime.sites` does not leave out."""
    expected = authority.expected()
    wanted = [checked_name(name) for name in config.runtime.sites]
    for name in wanted:
        if name not in authority.members():
            raise InputError(f"runtime.sites: {name!r} was never invited.{suggest(name, expected)}")
    return natural_order(name for name in expected if name in (wanted or expected))


def require_enough(names: list[str], config: Config) -> None:
    if len(names) < (config.runtime.min_sites or 1):
        wanted = f"runtime.min_sites: is {config.runtime.min_sites}, but" if config.runtime.min_sites else "--keys:"
        raise InputError(f"{wanted} {len(names)} sites are invited and neither revoked nor expired")


class SitePool(Pool[SiteRecord]):
    """Brings sites as far as `Stage.OPENED`. Unlike a pool of trusted devices, it never fails for one site's sake.

    `earlier` and `model` are the fields of `OpenStudy`.
    """

    _transport: HttpsTransport

    def __init__(
        self,
        transport: HttpsTransport,
        authority: Authority,
        roster: Roster,
        config: Config,
        kind: StudyName,
        earlier: str | None = None,
        model: str | None = None,
    ) -> None:
        transport.begin_again(roster.names)
        super().__init__(transport, [SiteRecord(name) for name in roster.names], self._note_epsilon)
        self._authority = authority
        self._roster = roster
        self._config = config
        self._kind = kind
        self._earlier = earlier
        self._model = model
        self._next_look = 0.0
        self._reminder = ""
        self._reminded_at = 0.0
        self._patience = 1  # seconds before a new reminder

    @abstractmethod
    def _objection(self, name: str, summary: Summary) -> str | None:
        """Return why a site with this table cannot join a study that has started."""

    def describe(self, device: int) -> str:
        return f"Site {self.records[device].name!r}"

    def is_revoked(self, device: int) -> bool:
        member = self._authority.members().get(self.records[device].name)
        return member is None or member.is_revoked

    def _place_of(self, name: str) -> int:
        return [record.name for record in self.records].index(name)

    def _note_epsilon(self, device: int, answer: Answer) -> None:
        record = self.records[device]
        record.epsilon = max(record.epsilon, answer.epsilon)

    # The start.

    def found(self, set_up: Callable[[dict[str, Summary]], T]) -> T:
        """Wait for enough sites whose tables fit each other, and return what `set_up` makes of their summaries."""
        fewest = self._config.runtime.min_sites or 1
        while True:
            possible = [device for device, record in enumerate(self.records) if not record.is_left_out]
            wanted = min(len(possible), fewest) if self._config.runtime.min_sites else len(possible)
            self._require_possible(possible, wanted)
            opened = self.at(Stage.OPENED)
            self._wait_a_little(f"Waiting for {wanted - len(opened)} of", set(possible) - set(opened))
            if set(invited(self._authority, self._config)) != set(self._roster.names):
                raise RosterChanged
            tables = self._tables()
            if len(tables) < wanted or self.starting() or self._turn_away_misfits(tables):
                continue
            try:
                made = set_up(tables)
            except InputError as error:
                if self._turn_away_the_cause(error, tables, set_up):
                    continue
                if len(tables) >= len(possible):
                    raise
                _log.warning("The run cannot start with %s alone: %s", ", ".join(tables), error)
                fewest = len(tables) + 1
                continue
            self._roster.found(tables)
            return made

    def _require_possible(self, possible: list[int], wanted: int) -> None:
        """Raise if so many sites are left out, or refuse, that the study cannot start."""
        absences = {
            self.describe(device): record.absence for device, record in enumerate(self.records) if record.absence
        }
        if len(possible) < (self._config.runtime.min_sites or 1):
            raise InputError("\n".join(f"{site}: {why.reason}" for site, why in absences.items() if why.is_final))
        refusals = [f"{site} refuses: {why.reason}" for site, why in absences.items() if not why.is_final]
        if len(possible) - len(refusals) < wanted:
            raise InputError("\n".join([*refusals, "To go on with the others, name them in runtime.sites."]))

    def _tables(self) -> dict[str, Any]:
        """Return the summary of each site that has opened the study, or None if its kind of study has none."""
        return {record.name: record.summary for record in self.records if record.stage is Stage.OPENED}

    def _turn_away_misfits(self, tables: dict[str, Summary]) -> bool:
        """Return whether any site's table does not fit the others."""
        if not STUDIES[self._kind].sends_summary:
            return False
        # No one site is to blame for levels that do not match, so that ends the study.
        require_matching_levels({f"site {name!r}": summary for name, summary in tables.items()}, self._config.data)
        problems = layout_mismatches(tables) or kind_mismatches(tables) or value_mismatches(tables, self._config.data)
        for name, problem in problems.items():
            self._turn_away(self._place_of(name), f"its table does not fit the others: {problem}")
        return bool(problems)

    def _turn_away_the_cause(
        self, error: InputError, tables: dict[str, Summary], set_up: Callable[[dict[str, Summary]], Any]
    ) -> bool:
        """Return whether there is a site without which the study can be set up. If not, the config is to blame."""
        if len(tables) < 2:
            return False
        for name in reversed(tables):
            try:
                set_up({other: summary for other, summary in tables.items() if other != name})
            except InputError:
                continue
            device = self._place_of(name)
            self._turn_away(device, f"the run cannot be set up with its table: {error}")
            remaining = sum(not record.is_left_out for record in self.records) - 1
            if 2 * remaining > len(self.records):
                self.records[device].absence = Absence(str(error), is_final=True)
            return True
        return False

    def _wait_a_little(self, words: str, awaited: Iterable[int]) -> None:
        """Listen for a moment, and now and then say which sites are awaited."""
        missing = [self.records[device].name for device in sorted(awaited) if not self.is_revoked(device)]
        reminder = f"{words}: {', '.join(missing)}."
        pause = _REMINDER_SECONDS if reminder == self._reminder else self._patience
        if missing and not self.starting() and time.monotonic() - self._reminded_at > pause:
            self._reminder = reminder
            self._reminded_at = time.monotonic()
            _log.info("%s", reminder)
        self.calls.listen(_LISTEN_SECONDS)
        for device, failure in sorted(self.calls.lost.items()):  # no dispatcher is running to do so
            self.fail(device, failure)
        self.recover()

    # Comings and goings.

    def recover(self) -> bool:
        for device, failure in sorted(self.calls.lost.items()):
            if not self.is_ready(device):  # the dispatcher must hear of the others first
                self.fail(device, failure)
        return super().recover()

    def fail(self, device: int, failure: Failure) -> None:
        """A site that fails again and again waits ever longer, so that it cannot keep the others at the gate."""
        record = self.records[device]
        if record.stage is Stage.READY:
            record.failures += 1
        if is_final(failure.code):
            record.absence = Absence(failure.cause, is_final=True)
        self.dismiss(device, Stage.ABSENT)
        message = f"{self.describe(device)} is gone: {failure.cause.rstrip('.')}."
        pause = 0.5
        if record.failures > ATTEMPTS:
            pause = min(5 * 2 ** (record.failures - ATTEMPTS), _LONGEST_BAN_SECONDS)
            message += f" It may rejoin in {pause} s."
        record.retry_at = time.monotonic() + pause
        _log.warning("%s", message)

    def send_away(self, reason: str) -> None:
        """Tell every site that is polling why the study is over."""
        for name in self._callers():
            self._transport.turn_away(name, reason)
        time.sleep(SECONDS_TO_HEAR)

    def _callers(self) -> list[str]:
        wanted = [checked_name(name) for name in self._config.runtime.sites]
        return [name for name in self._transport.callers() if name in wanted or not wanted]

    def _turn_away(self, device: int, reason: str) -> None:
        _log.warning("%s is turned away: %s", self.describe(device), reason)
        self._transport.turn_away(self.records[device].name, reason)
        self.dismiss(device, Stage.ABSENT)

    def _due_for_a_try(self) -> list[int]:
        now = time.monotonic()
        if now < self._next_look:
            return []
        self._next_look = now + _LISTEN_SECONDS
        self._look_for_newcomers()
        due = [device for device in self.at(Stage.ABSENT) if now >= self.records[device].retry_at]
        return [device for device in due if not self.is_revoked(device)]

    def _look_for_newcomers(self) -> None:
        """Add a record for each site that was invited after the start, if the study can take it in."""

    def _connected(self, device: int) -> None:
        config = for_sites(self._config).model_dump_json()
        order = OpenStudy(config, device, self._roster.run_id, self._earlier, self._kind, self._model)
        self._begin(device, Stage.OPENING, order)

    def _answered(self, device: int, answer: StudyOpened) -> None:
        record = self.records[device]
        if not record.is_left_out:
            record.absence = None
        if answer.waits or answer.refuses:
            self._put_off(device, answer)
        elif STUDIES[self._kind].sends_summary:
            self._check_table(device, answer)
        else:
            self._take_in(device, None)

    def _put_off(self, device: int, answer: StudyOpened) -> None:
        """Ask a standing site again later, since its officer may yet decide, or change its policy."""
        record = self.records[device]
        self.dismiss(device, Stage.ABSENT)
        now = time.monotonic()
        if answer.refusal_code in (BRINGS_TRAINER, TRAINER_IS_BUSY):
            record.retry_at = now + _SECONDS_FOR_TRAINER
            return
        if record.waiting_since is None:
            record.waiting_since = now
            if not answer.refuses:
                why = _WHY_IT_WAITS if answer.needs_officer else ""
                _log.info("%s has yet to approve the study.%s", self.describe(device), why)
        if not answer.refuses:
            record.retry_at = now + min(0.5 + (now - record.waiting_since) / 10, _LONGEST_WAIT_SECONDS)
            return
        record.retry_at = now + _REMINDER_SECONDS
        if not record.is_left_out:
            _log.warning("%s refuses: %s", self.describe(device), answer.refuses)
            record.absence = Absence(answer.refuses, is_final(answer.refusal_code))

    def _check_table(self, device: int, answer: StudyOpened) -> None:
        try:
            summary = read_summary(answer.summary)
        except ValueError:
            self._turn_away(device, "the summary of its table cannot be read")
            return
        if problem := self._objection(self.records[device].name, summary):
            self._turn_away(device, problem)
        else:
            self._take_in(device, summary)

    def _take_in(self, device: int, summary: Summary | None) -> None:
        record = self.records[device]
        record.stage = Stage.OPENED
        record.summary = summary
        record.absence = None
        self._opened(device, summary)

    def _opened(self, device: int, summary: Summary | None) -> None:
        """Go on with a site that has just reached `Stage.OPENED`."""
        if summary is None:
            _log.info("%s is ready.", self.describe(device))
            return
        _log.info("%s is ready, with %s.", self.describe(device), self._size_of(summary))

    def _size_of(self, summary: Summary) -> str:
        return f"about {summary.examples:,} examples" if summary.rounding > 1 else f"{summary.examples:,} examples"
