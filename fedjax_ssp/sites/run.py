"""A served run in progress: sites that come late, what each is doing, and a report that stays fresh."""

import copy
import logging
import threading
import time
from typing import Any

from fedjax_ssp.config import Config
from fedjax_ssp.errors import InputError, RunError
from fedjax_ssp.realtime.dispatcher import Dispatcher
from fedjax_ssp.realtime.run import RealRun
from fedjax_ssp.report.writing import write_live_report
from fedjax_ssp.run import Result
from fedjax_ssp.scoring.tally import Row
from fedjax_ssp.setup.experiment import Experiment
from fedjax_ssp.sites.pool import RosterChanged, SitePool
from fedjax_ssp.sites.roster import Roster
from fedjax_ssp.storage.writer import RunWriter
from fedjax_ssp.timing.events import NANOSECONDS
from fedjax_ssp.timing.workload import job_steps

_STATES = ("training", "held", "waiting", "gone")
_STATUS_SECONDS, _FIRST_REPORT_SECONDS, _REPORT_SECONDS = 5, 3, 10
_MAX_SHARE_FOR_REPORTS = 0.1  # of the time
_MAX_NAMES = 12
_log = logging.getLogger(__name__)


class ServedRun(RealRun):
    clock: Dispatcher

    def __init__(self, experiment: Experiment, pool: SitePool, as_given: Config, roster: Roster) -> None:
        super().__init__(experiment, pool, as_given)
        self._pool, self._roster, pool.on_arrival = pool, roster, self._admit
        for device in pool.present():
            self._make_room(device)
        self._status_due, self._report_due = 0.0, time.monotonic() + _FIRST_REPORT_SECONDS
        self._reporter: threading.Thread | None = None

    def _admit(self, device: int, prepared: dict[str, Any]) -> None:
        self._speeds.expect(device, prepared["step_time"])
        self._make_room(device)

    def _make_room(self, device: int) -> None:
        work, data = self.experiment.workload, self.experiment.federation.data
        if not work.sizes[device]:
            work.sizes[device] = data.sizes[device] = self._roster.sizes()[device]
            work.steps[device] = job_steps(self.config.local, work.sizes[device])
            self.population_shares[:] = data.shares()

    def settle(self, writer: RunWriter | None) -> None:
        assert writer
        self._roster.save(writer.folder)
        if len(self._roster.names) > len(self.experiment.federation.names):
            self._save(writer)
            self.end_report()
            raise RosterChanged
        if self.time >= 0 and time.monotonic() >= self._status_due:
            self._status_due = time.monotonic() + _STATUS_SECONDS
            self._show_states()
        if self.journal.rows and time.monotonic() >= self._report_due:
            self._start_report(writer)

    def _save(self, writer: RunWriter) -> None:
        if not writer.save(wait=True):
            raise RunError(f"The run cannot go on without a checkpoint in {writer.folder.path}.")

    def states(self) -> dict[str, str]:
        def state(device: int) -> str:
            if device not in self._pool.away:
                return self.clock.doing(device)
            has_come = self.experiment.workload.sizes[device] or self._pool.is_revoked(device)
            return "gone" if has_come and device not in self._pool.starting else "waiting"

        return {str(name): state(device) for device, name in enumerate(self.experiment.federation.names)}

    def _show_states(self) -> None:
        states, parts = self.states(), []
        for state in _STATES:
            if names := [name for name in states if states[name] == state]:
                parts.append(f"{state}: {', '.join(names) if len(names) <= _MAX_NAMES else f'{len(names)} sites'}")
        _log.info("%.0f s, %s updates; %s", self.time / NANOSECONDS, f"{self.ledger.updates:,}", "; ".join(parts))

    def _start_report(self, writer: RunWriter) -> None:
        """It is drawn in a thread, so that no site waits for it."""
        self.write_events()
        self.journal.flush()
        rows, states, started = list(self.journal.rows), self.states(), time.monotonic()
        summary = copy.deepcopy(self.summary("running", writer.wall_seconds(), rows[-1]))
        logs = {"summary": summary, "metrics": rows, "by_device": self.by_device(), "curves": self.curves()}

        def write() -> None:
            try:
                write_live_report(writer.folder, logs, states)
            except (InputError, RunError, OSError, ValueError) as error:
                _log.warning("The report could not be refreshed: %s", error)
            self._report_due = started + max(_REPORT_SECONDS, (time.monotonic() - started) / _MAX_SHARE_FOR_REPORTS)

        self._report_due, self._reporter = float("inf"), threading.Thread(target=write)
        self._reporter.start()

    def end_report(self) -> None:
        if self._reporter:
            self._reporter.join()

    def finish(self, stopped_by: str, wall_seconds: float) -> Result:
        self.end_report()
        return super().finish(stopped_by, wall_seconds)

    def summary(self, stopped_by: str, wall_seconds: float, last: Row) -> dict[str, Any]:
        told = self._roster.summaries.values()
        counts = {
            "examples": sum(one.examples for one in told),
            "test_examples": sum(one.evaluated_examples for one in told),
        }
        return super().summary(stopped_by, wall_seconds, last) | counts
