"""A served run in progress: sites that come late, what each is doing, and a report that stays fresh."""

import copy
import logging
import threading
import time
from typing import Any

import numpy as np

from fedjax_ssp.config import Config
from fedjax_ssp.deploy.coordinator import RealRun
from fedjax_ssp.deploy.dispatcher import Dispatcher
from fedjax_ssp.deploy.masking.helper_client import HelperClient
from fedjax_ssp.deploy.masking.sums import MaskedDispatcher, MaskedExecutor, PrivateDispatcher
from fedjax_ssp.deploy.pool import WorkerPool
from fedjax_ssp.deploy.sites.pool import RosterChanged, SitePool
from fedjax_ssp.deploy.sites.roster import Roster
from fedjax_ssp.errors import InputError, RunError
from fedjax_ssp.net.trust.client import Unreachable
from fedjax_ssp.net.trust.protocol import Refusal
from fedjax_ssp.report.writing import write_live_report
from fedjax_ssp.run import Result
from fedjax_ssp.schedule.events import NANOSECONDS
from fedjax_ssp.schedule.workload import job_steps
from fedjax_ssp.scoring.tally import Row
from fedjax_ssp.setup.experiment import Experiment
from fedjax_ssp.storage.writer import RunWriter

_STATES = ("training", "held", "waiting", "out of budget", "gone")
_HELPER_TIMEOUTS, _HELPER_PAUSE_SECONDS = 10, 0.5
_STATUS_SECONDS, _FIRST_REPORT_SECONDS, _REPORT_SECONDS = 5, 3, 10
_MAX_SHARE_FOR_REPORTS = 0.1  # of the time
_MAX_NAMES, _MAX_DROPPED = 12, 10
_log = logging.getLogger(__name__)


class ServedRun(RealRun):
    clock: Dispatcher

    def __init__(
        self, experiment: Experiment, pool: SitePool, as_given: Config, roster: Roster, helper: HelperClient | None
    ) -> None:
        super().__init__(experiment, pool, as_given)
        self._pool, self._roster, self._helper, pool.on_arrival = pool, roster, helper, self._admit
        self._saved_version = 0
        if isinstance(self.executor, MaskedExecutor):
            self.executor.run_id = roster.run_id
        self._admit_those_present()
        self._status_due, self._report_due = 0.0, time.monotonic() + _FIRST_REPORT_SECONDS
        self._reporter: threading.Thread | None = None

    def _make_clock(self, experiment: Experiment, pool: WorkerPool) -> Dispatcher:
        clock = MaskedDispatcher if experiment.config.privacy.secure_sum else PrivateDispatcher
        return clock(experiment, pool, self._speeds)

    def _admit_those_present(self) -> None:
        for device in self._pool.present():
            self._admit(device, self._pool.prepared[device])

    def _admit(self, device: int, prepared: dict[str, Any]) -> None:
        self._speeds.expect(device, prepared["step_time"])
        if self.config.privacy.level == "example":
            self.clock.budget.caps[device] = self.clock.budget.spent[device] + prepared.get("steps_left", 0)
        work, data = self.experiment.workload, self.experiment.federation.data
        if not work.sizes[device]:
            work.sizes[device] = data.sizes[device] = self._roster.sizes()[device]
            work.steps[device] = job_steps(self.config.local, work.sizes[device])
            self.population_shares[:] = data.shares()

    def settle(self, writer: RunWriter | None) -> None:
        assert writer
        self._roster.note_model([])
        self._roster.save(writer.folder)
        if isinstance(self.executor, MaskedExecutor) and self.executor.closed_at is not None:
            self._save(writer)  # so that a restart asks for this very set, which the helper answers again
            self.executor.unmask(self._masks(self.executor, writer))
            if self.executor.dropped_in_a_row >= _MAX_DROPPED:
                self._save(writer)
                raise RunError(f"The helper has refused {_MAX_DROPPED} groups in a row. Revoke the site that it names.")
        if self.config.privacy.level == "device" and self.clock.coordinator.version != self._saved_version:
            self._save(writer)  # or a restart would release these updates again, with other noise
            self._saved_version = self.clock.coordinator.version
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
        if not writer.save(wait=True, again=True):
            raise RunError(f"The run cannot go on without a checkpoint in {writer.folder.path}.")

    def _masks(self, group: MaskedExecutor, writer: RunWriter) -> np.ndarray | None:
        assert self._helper
        patience = time.monotonic() + _HELPER_TIMEOUTS * self.config.runtime.timeout
        while True:
            try:
                return self._helper.sum_of_masks(group.seals, group.length)
            except Refusal as refusal:
                if refusal.status != 422:
                    raise RunError(f"No sum can be opened: {refusal}") from refusal
                _log.warning("A group of %d updates is dropped, since %s", len(group.seals), refusal)
                return None
            except Unreachable as trouble:
                if time.monotonic() > patience:
                    raise RunError(
                        f"The helper cannot be reached: {trouble}. The same command continues the run."
                    ) from trouble
                self._helper.complain(trouble)
            writer.save_if_due()  # which also heeds Ctrl-C
            time.sleep(_HELPER_PAUSE_SECONDS)

    def epsilons(self) -> list[float]:
        if self.config.privacy.level != "example":
            return super().epsilons()
        return [self._pool.calls.epsilons.get(device, 0.0) for device in range(len(self.experiment.federation.names))]

    def state(self) -> tuple[dict[str, Any], dict[str, Any]]:
        arrays, document = super().state()
        return arrays, document | {"epsilons": list(self._pool.calls.epsilons.items())}

    def restore(self, arrays: dict[str, Any], document: dict[str, Any]) -> None:
        super().restore(arrays, document)
        self._pool.calls.epsilons = dict(document["epsilons"]) | self._pool.calls.epsilons
        self._admit_those_present()

    def states(self) -> dict[str, str]:
        def state(device: int) -> str:
            if self.clock.budget.is_spent(device) and device not in self._pool.away:
                return "out of budget"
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
        counts: dict[str, Any] = {
            "absent_sites": [name for name in self._roster.names if name not in self._roster.summaries],
            "examples": sum(one.examples for one in told),
            "test_examples": sum(one.evaluated_examples for one in told),
        }
        counts |= {"dropped_groups": self.executor.dropped_groups} if isinstance(self.executor, MaskedExecutor) else {}
        return super().summary(stopped_by, wall_seconds, last) | counts
