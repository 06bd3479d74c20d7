"""The sites of a training run. They may come late, leave and return, and each gets the final model."""

import logging
import time
from collections.abc import Callable
from typing import Any

from fedjax_ssp.config import Config
from fedjax_ssp.data.checks.mismatches import layout_mismatches, mismatch_with, value_mismatches
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.data.tables.schema.file_summary import Summary
from fedjax_ssp.deploy.calls import Call
from fedjax_ssp.deploy.messages import Acknowledgement, Prepared
from fedjax_ssp.deploy.pool import START_SECONDS, Stage, TrainingPool, as_json
from fedjax_ssp.net.https_server import HttpsTransport
from fedjax_ssp.net.trust.authority import Authority
from fedjax_ssp.setup.experiment import Experiment
from fedjax_ssp.sites.coordinator.offer import for_sites
from fedjax_ssp.sites.coordinator.pool import RosterChanged, SitePool, SiteRecord
from fedjax_ssp.sites.coordinator.roster import Roster
from fedjax_ssp.sites.messages import BRINGS_TRAINER, KeepModel, StudyOpened
from fedjax_ssp.storage.folder import RunFolder

_log = logging.getLogger(__name__)


class SitesBringTrainers(RosterChanged):
    """The config has no `model.trainer`, but the run must be set up again as if it had."""


class SiteTrainingPool(SitePool, TrainingPool[SiteRecord]):
    """`earlier` is the encoding of an older run, which is continued by the rules with which it began."""

    imitates = False
    have_own_files = True

    def __init__(
        self, transport: HttpsTransport, authority: Authority, roster: Roster, config: Config, earlier: Encoding | None
    ) -> None:
        super().__init__(transport, authority, roster, config, "train", as_json(earlier) if earlier else None)
        self._experiment: Experiment | None = None  # once the first sites have fixed the columns and classes
        self._watchers: list[Callable[[int, Prepared], None]] = []
        self._is_over = False
        self._with_trainers: set[int] = set()

    def admit_to(self, experiment: Experiment) -> None:
        """From now on, have each site whose table fits this experiment prepare for it."""
        self._experiment = experiment
        for device in self.at(Stage.OPENED):
            self._prepare(device)

    def prepare(self, experiment: Experiment) -> list[int]:
        """Wait for the sites that have taken part. After `runtime.timeout`, go on with those that are there."""
        self.admit_to(experiment)
        places = len(experiment.federation.data.sizes)
        patience = time.monotonic() + self._config.runtime.timeout
        while True:
            missing = self._awaited() - set(self.ready())
            if self.ready() and not self.starting() and not (missing and time.monotonic() < patience):
                break
            self._wait_a_little("Waiting for", missing)
            if len(self._roster.names) > places:
                raise RosterChanged
        step_times = {device: prepared.step_time for device, prepared in self.prepared().items()}
        return [step_times.get(device, min(step_times.values())) for device in range(places)]

    def prepared(self) -> dict[int, Prepared]:
        """Return each ready site's answer to `prepare`."""
        return {device: answer for device in self.ready() if (answer := self.records[device].prepared)}

    def watch_arrivals(self, watcher: Callable[[int, Prepared], None]) -> None:
        """Give `watcher` each site that is ready, now or later, with its answer to `prepare`."""
        self._watchers.append(watcher)
        for device, prepared in self.prepared().items():
            watcher(device, prepared)

    def may_return(self) -> set[int]:
        # Under differential privacy, a run whose budgets are spent must not wait for a site that has never come.
        candidates = self._awaited() if self._config.privacy.level else range(len(self._roster.names))
        return {device for device in candidates if not self.is_ready(device) and not self.is_revoked(device)}

    def _awaited(self) -> set[int]:
        """Return the sites that have taken part and still may."""
        return {device for device, size in enumerate(self._roster.sizes()) if size and not self.is_revoked(device)}

    def _look_for_newcomers(self) -> None:
        if self._experiment:
            for name in sorted(set(self._callers()) - {record.name for record in self.records}):
                self._transport.add_site(name)
                self.records.append(SiteRecord(name))

    def _objection(self, name: str, summary: Summary) -> str | None:
        roster = self._roster
        if self._experiment is None:
            return None
        if name in roster.summaries:
            # Under example-level privacy, a site sends no digest of its table.
            if self._config.privacy.level != "example" and summary.digest != roster.summaries[name].digest:
                return "its table or its keys have changed since it joined this run"
            return None
        if too_late := self._why_too_late(name):
            return too_late
        problem = self._misfit(name, summary, self._experiment.federation.data.encoding)
        return problem and f"its table does not fit the run, whose columns and classes are fixed: {problem}"

    def _why_too_late(self, name: str) -> str | None:
        if self._is_over and name not in self._roster.names:
            return "the run is over"
        if self._experiment and self._experiment.task.method.has_memory:
            return f"{self._config.method.name} weighs each site by its share of all examples, so none can join late"
        return None

    def _misfit(self, name: str, summary: Summary, encoding: Encoding) -> str | None:
        founders = {founder: self._roster.summaries[founder] for founder in self._roster.founders}
        first = next(iter(founders.values()))
        if problem := layout_mismatches({"": first, name: summary}).get(name) or mismatch_with(encoding, summary):
            return problem
        odd = value_mismatches(founders | {name: summary}, self._config.data)
        if name not in odd and len(founders) == 1:  # of two sites, either may be called odd
            return next(iter(odd.values()), None)
        return odd.get(name)

    def _opened(self, device: int, summary: Summary | None) -> None:
        name = self.records[device].name
        if name not in self._roster.names:
            self._roster.add_site(name)
            _log.info("%s is new. The run starts again from where it is, with a place for it.", self.describe(device))
        elif self._experiment and summary:
            self._roster.add_summary(name, summary)
            self._prepare(device)
        else:
            super()._opened(device, summary)

    def _prepare(self, device: int) -> None:
        assert self._experiment
        order = self._prepare_order(device, self._experiment, for_sites(self._experiment.config))
        self._begin(device, Stage.PREPARING, order)

    def _answered(self, device: int, answer: StudyOpened | Prepared) -> None:
        if isinstance(answer, StudyOpened):
            super()._answered(device, answer)
            if answer.refusal_code == BRINGS_TRAINER:
                self._note_trainer(device)
            return
        record = self.records[device]
        record.stage = Stage.READY
        record.prepared = answer
        for watcher in self._watchers:
            watcher(device, answer)
        _log.info("%s is ready.", self.describe(device))

    def _note_trainer(self, device: int) -> None:
        """Raise `SitesBringTrainers` once all the awaited sites have said so. One site alone cannot change a study."""
        if self._experiment or self._config.model.trainer or self.at(Stage.OPENED):
            self._turn_away(
                device, "it brings its own trainer, but the other sites train the run's model on their data"
            )
            return
        self._with_trainers.add(device)
        if len(self._with_trainers) >= (self._config.runtime.min_sites or len(self.records)):
            raise SitesBringTrainers

    def hand_out(self, model: Any, acknowledgement: Callable[[int], Acknowledgement], folder: RunFolder) -> list[str]:
        """Stay until each site has the model, or has been away for `runtime.timeout`. Return those that have not."""
        self._is_over = True
        calls: dict[int, Call] = {}
        served = {self._place_of(name) for name in self._roster.with_model}
        patience = time.monotonic() + self._config.runtime.timeout
        while calls or self._may_still_come(self._awaited() - served, patience):
            for device in set(self.ready()) - calls.keys():
                calls[device] = self.calls.ask(device, KeepModel(model, acknowledgement(device)), START_SECONDS)
            missing = self._awaited() - served - calls.keys()
            self._wait_a_little("The run is over. Waiting to hand its model to", missing)
            for device in [device for device, call in calls.items() if call.is_over]:
                if calls.pop(device).answer:
                    served.add(device)
                    self._roster.note_model([self.records[site].name for site in sorted(served)])
                    self._roster.save(folder)
                    self.dismiss(device)
        return [self.records[device].name for device in sorted(self._awaited() - served)]

    def _may_still_come(self, missing: set[int], patience: float) -> bool:
        if self.ready() or self.starting():  # a site that is there may need long to compile
            return time.monotonic() < patience + START_SECONDS
        return bool(missing) and time.monotonic() < patience
