"""A served run in progress: sites that come late, what each is doing, and a report that stays fresh."""

import copy
import logging
import threading
import time
from typing import Any

from fedjax_ssp.deploy.dispatcher import Dispatcher
from fedjax_ssp.deploy.messages import Prepared
from fedjax_ssp.deploy.pool import Stage
from fedjax_ssp.deploy.scorer import DeviceScorer
from fedjax_ssp.errors import InputError, RunError
from fedjax_ssp.report.writing import write_live_report
from fedjax_ssp.run.part import RunPart
from fedjax_ssp.run.state import Run
from fedjax_ssp.schedule.events import NANOSECONDS
from fedjax_ssp.sites.coordinator.pool import RosterChanged
from fedjax_ssp.sites.coordinator.roster import Roster
from fedjax_ssp.sites.coordinator.training_pool import SiteTrainingPool
from fedjax_ssp.storage.writer import RunWriter

_STATES = ("training", "held", "waiting", "failing", "out of budget", "gone")
_STATUS_SECONDS = 5
_FIRST_REPORT_SECONDS = 3
_REPORT_SECONDS = 10
_MAX_SHARE_FOR_REPORTS = 0.1  # of the time
_MAX_NAMES = 12
_log = logging.getLogger(__name__)


class Progress(RunPart):
    def __init__(self, run: Run[Dispatcher], pool: SiteTrainingPool, roster: Roster) -> None:
        self._run = run
        self._pool = pool
        self._roster = roster
        self._status_due = 0.0
        self._report_due = time.monotonic() + _FIRST_REPORT_SECONDS
        self._reporter: threading.Thread | None = None
        pool.watch_arrivals(self._admit)

    def _admit(self, device: int, prepared: Prepared) -> None:
        """Note a site's speed and, if it has come late, its size."""
        run = self._run
        run.clock.speeds.expect(device, prepared.step_time)
        if not run.experiment.workload.sizes[device]:
            run.admit_late(device, self._roster.sizes()[device], prepared.step_time)

    def settle(self, writer: RunWriter | None) -> None:
        assert writer
        self._roster.note_model([])
        self._roster.save(writer.folder)
        if len(self._roster.names) > len(self._run.experiment.federation.names):
            writer.save_or_stop()
            self.finish()
            raise RosterChanged
        if self._run.time >= 0 and time.monotonic() >= self._status_due:
            self._status_due = time.monotonic() + _STATUS_SECONDS
            self._show_states()
        if self._run.event_log.rows and time.monotonic() >= self._report_due:
            self._start_report(writer)

    def states(self) -> dict[str, str]:
        """Return what each site is doing, as one of `_STATES`."""

        def state(device: int) -> str:
            clock = self._run.clock
            stage = self._pool.records[device].stage
            if stage is Stage.READY and (lost := self._run.event_log.lost) and lost.is_failing(device):
                return "failing"
            if stage is Stage.READY:
                return "out of budget" if clock.budget.is_spent(device) else clock.doing(device)
            has_come = self._run.experiment.workload.sizes[device] or self._pool.is_revoked(device)
            return "gone" if has_come and stage not in (Stage.OPENING, Stage.PREPARING) else "waiting"

        return {str(name): state(device) for device, name in enumerate(self._run.experiment.federation.names)}

    def _show_states(self) -> None:
        states = self.states()
        parts = []
        for state in _STATES:
            if names := [name for name in states if states[name] == state]:
                parts.append(f"{state}: {', '.join(names) if len(names) <= _MAX_NAMES else f'{len(names)} sites'}")
        _log.info(
            "%.0f s, %s updates; %s", self._run.time / NANOSECONDS, f"{self._run.traffic.updates:,}", "; ".join(parts)
        )

    def _start_report(self, writer: RunWriter) -> None:
        """Refresh the report in a thread, so that no site waits for it."""
        self._run.write_events()
        self._run.event_log.flush()
        rows = list(self._run.event_log.rows)
        states = self.states()
        started = time.monotonic()
        summary = copy.deepcopy(self._run.summary("running", writer.wall_seconds(), rows[-1]))
        logs = {"summary": summary, "metrics": rows, "by_device": self._run.by_device(), "curves": self._run.curves()}

        def write() -> None:
            try:
                write_live_report(writer.folder, logs, states)
            except (InputError, RunError, OSError, ValueError) as error:
                _log.warning("The report could not be refreshed: %s", error)
            self._report_due = started + max(_REPORT_SECONDS, (time.monotonic() - started) / _MAX_SHARE_FOR_REPORTS)

        self._report_due = float("inf")
        self._reporter = threading.Thread(target=write)
        self._reporter.start()

    def finish(self) -> None:
        if self._reporter:
            self._reporter.join()

    def summary(self, time: int) -> dict[str, Any]:
        scorer = self._run.scorer
        assert isinstance(scorer, DeviceScorer)
        summaries = self._roster.summaries.values()
        return {
            "absent_sites": [name for name in self._roster.names if name not in self._roster.summaries],
            "examples": sum(site.examples for site in summaries),
            "test_examples": sum(site.evaluated_examples for site in summaries),
            "unlabelled_rows": sum(site.unlabelled for site in summaries),
            "counts_rounded": any(site.rounding > 1 for site in summaries),
            "sites_without_scores": scorer.without_scores(),
        }
