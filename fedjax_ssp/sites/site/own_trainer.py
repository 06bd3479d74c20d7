"""A site's side of a training run in which it brings its own trainer."""

import json
import logging
import threading
from pathlib import Path
from typing import Any

from fedjax_ssp.config import Config, flatten, with_keys
from fedjax_ssp.config.sections.model import OWN_TRAINER
from fedjax_ssp.deploy.messages import LAST_TICKET, Answer, Evaluate, Order, Prepare, Probe, RunJob, TakeExtraSteps
from fedjax_ssp.deploy.own_model import keep_folder
from fedjax_ssp.deploy.trainer_worker import OwnTrainer, TrainerWorker
from fedjax_ssp.deploy.worker import WorkerOptions
from fedjax_ssp.disclosure.own_trainer import released_description, released_scores
from fedjax_ssp.errors import Declined, InputError
from fedjax_ssp.net import wire
from fedjax_ssp.setup.trainer_keys import needed_parts, refuse_keys_beside_trainers
from fedjax_ssp.setup.user_code import UserCode
from fedjax_ssp.sites.messages import BRINGS_TRAINER, TRAINER_IS_BUSY, FirstWeights, KeepModel, SendWeights, StudyOpened
from fedjax_ssp.sites.site.trainer import Trainer
from fedjax_ssp.storage.folder import FORMAT_VERSION, RunFolder, write_json
from fedjax_ssp.storage.saved_model import model_only_manifest
from fedjax_ssp.storage.weights import write_weights
from fedjax_ssp.trainers.description import Scores
from fedjax_ssp.trainers.thread import Abandoned

_log = logging.getLogger(__name__)


def why_not_yet(own: OwnTrainer | None, config: Config) -> StudyOpened | None:
    """Return why a site cannot open a training run now. Raise `Declined` if it never can."""
    if not config.model.trainer:
        return StudyOpened(refuses="this site brings its own trainer", refusal_code=BRINGS_TRAINER) if own else None
    if own is None or config.model.trainer != OWN_TRAINER:
        raise Declined("model.trainer: each site must bring its own, by join --trainer. No coordinator can name it.")
    refuse_keys_beside_trainers(config)
    try:
        UserCode().refuse_conflicts(config)
    except InputError as error:
        raise Declined(str(error)) from error
    if own.thread.is_stuck:
        return StudyOpened(refuses="its trainer has not returned from an earlier call", refusal_code=TRAINER_IS_BUSY)
    return None


class WithOwnTrainer(Trainer):
    """The coordinator learns the model from the sites, and may then switch off what some trainer cannot do."""

    _first_orders = (SendWeights, Prepare)
    _later_orders = (Probe, RunJob, TakeExtraSteps, Evaluate, KeepModel)
    _worker: TrainerWorker

    def _open_data(self) -> bool:
        assert self._state.trainer
        self._own = self._state.trainer
        self._lost_before = self._own.driver.lost_jobs  # in earlier studies
        self._smallest_cell = self._study.config.privacy.smallest_cell
        return False

    def _make_worker(self, config: Config, options: WorkerOptions) -> TrainerWorker:
        return TrainerWorker(config, options, self._study.place, self._own, self._release)

    def opened(self) -> dict[str, Any]:
        return {"trainer": json.dumps(released_description(self._own.description, self._smallest_cell))}

    def stop(self) -> None:
        super().stop()
        self._worker.close()

    def _follow(self, order: Order) -> Answer:
        if isinstance(order, SendWeights):
            return FirstWeights(weights=wire.arrays(self._own.first.first))
        return super()._follow(order)

    def _work(self, order: RunJob) -> Answer:
        lost = self._own.driver.lost_jobs
        answer = self._worker.work(order)
        self._state.display.note_job(is_lost=self._own.driver.lost_jobs > lost)
        self._state.display.show_progress()
        return answer

    def _accept(self, text: str) -> Config:
        """Allow the keys that make the site do and send less, and its trainer's own length of a job."""
        asked = flatten(self._state.policy.accept(text))
        approved = self._opened_config
        allowed = {
            "method.steer": (False, "sizes") if approved.method.steer else (),
            "method.judge": ("none",),
            "method.server_momentum": (0.0,),  # which only the server uses
            "method.whiten": (1.0,),  # likewise
            "local.steps": () if approved.local.epochs else [*filter(None, [self._own.description.steps_per_job])],
        }
        self._opened_config = with_keys(approved, {key: asked[key] for key in allowed if asked[key] in allowed[key]})
        config = super()._accept(text)
        if lacking := [part for part in needed_parts(config, UserCode()) if part not in self._own.description.parts]:
            raise Declined(f"this site's trainer has no {lacking[0]}, which the run needs")
        if approved.method.judge != config.method.judge:
            _log.warning("Some site's trainer has no loss, so extra work is kept without the loss comparison.")
        if approved.method.steer and not config.method.steer:
            _log.warning("Some site's trainer has no scale_learning_rate, so the learning rate is not steered.")
        return config

    def _release(self, scores: Scores | None) -> Scores | None:
        if scores and self._state.display.jobs:  # even a resumed run first has its starting model scored
            self._study.show_scores(dict(scores.metrics))
            self._state.display.show_progress()
        return released_scores(scores, self._own.description, self._smallest_cell)

    def _keep_model(self, order: KeepModel) -> Answer:
        worker = self._worker
        worker.interrupt(LAST_TICKET)
        if lost := self._own.driver.lost_jobs - self._lost_before:
            _log.warning("Jobs of this site that were lost, and added nothing to the model: %d.", lost)
        variables = worker.final_model(order.model, order.acknowledgement)
        patience = threading.Timer(worker.config.runtime.timeout, worker.close)  # the weights must be kept even so
        patience.start()
        try:
            found = worker.final_scores(variables, order.acknowledgement)
        except Abandoned:
            _log.warning("The trainer has not scored the final model within runtime.timeout.")
            found = None
        finally:
            patience.cancel()
        scores = dict(found.metrics) if found else {}

        def save(folder: RunFolder) -> None:
            write_weights(folder.weights, worker.model.arrays(variables))
            write_json(folder.path / "scores.json", {"format_version": FORMAT_VERSION, **scores})
            encoding, keys = worker.task.objective.encoding, {"model.trainer": OWN_TRAINER}
            write_json(folder.manifest, model_only_manifest(encoding, [self._state.name], keys=keys))

        def keep(path: Path) -> None:
            keep_folder(path, save)

        self._study.show_scores(scores)
        self._study.keep_with(keep)
        return Answer()
