"""A site's side of a training run: its worker, with differential privacy and secure aggregation around it."""

import json
import logging
from typing import Any

from fedjax_ssp.config import Config
from fedjax_ssp.core.trees import nbytes
from fedjax_ssp.core.variables import Variables
from fedjax_ssp.deploy.messages import (
    LAST_TICKET,
    Answer,
    Evaluate,
    Interrupt,
    Order,
    Prepare,
    Prepared,
    Probe,
    RunJob,
    TakeExtraSteps,
    Validate,
    read_order,
)
from fedjax_ssp.deploy.worker import Worker, WorkerOptions, whole_upload
from fedjax_ssp.disclosure.cells import People
from fedjax_ssp.disclosure.scores import ScoredRows, released_loss_sum, released_tally
from fedjax_ssp.net import wire
from fedjax_ssp.question import Holder, Question
from fedjax_ssp.report.columns import log_columns
from fedjax_ssp.scoring.question import SCORES
from fedjax_ssp.scoring.tally import figures, tally_of
from fedjax_ssp.setup.user_code import UserCode
from fedjax_ssp.setup.validation import for_kind_of_data
from fedjax_ssp.sites.differential_privacy.accountant import PrivacyAccountant
from fedjax_ssp.sites.messages import KeepModel, Mask
from fedjax_ssp.sites.site.link_keys import keys_set_for_links
from fedjax_ssp.sites.site.state import SiteState
from fedjax_ssp.sites.site.study import ApprovedStudy

_log = logging.getLogger(__name__)


class Trainer:
    """The two privacy mechanisms act in this order.

    1. Under DP-SGD, steps are charged to the account before they are taken, so that none goes over the budget.
    2. Under secure aggregation, the finished update is held back, and leaves only masked. Its noise is in it by then.
    3. The account is written to the disk before any answer leaves, so that a crash wins no budget back.
    """

    _first_orders: tuple[type[Order], ...] = (Prepare,)
    # No `SendOffer`: only a judging server asks for one, and it would be neither masked nor charged to the account.
    _later_orders: tuple[type[Order], ...] = (Probe, RunJob, TakeExtraSteps, Evaluate, Validate, KeepModel)

    def __init__(self, study: ApprovedStudy, state: SiteState) -> None:
        self._study = study
        self._state = state
        self.columns: list[str] | None = None
        is_table = self._open_data()
        self.longest_order: int | None = None  # known once the task is built
        self._order_types = self._first_orders

        config = for_kind_of_data(study.config, None)
        self._opened_config = for_kind_of_data(config, is_table)
        self._masking = study.masking
        self._accountant = None
        if config.privacy.level == "example":
            assert state.account
            self._accountant = PrivacyAccountant(state.account, config, study.run)
        options = WorkerOptions(
            folder=state.folder / "state",
            accept=self._accept,
            spend=self._accountant.spend if self._accountant else None,
            outgoing=self._masking.hold_back if self._masking else whole_upload,
            disclose=self._disclose,
            accelerators=state.accelerators,
        )
        self._worker = self._make_worker(config, options)

    def _open_data(self) -> bool:
        """Read the site's data, and return whether it is a table."""
        self._file = self._study.own_file()
        self.columns = self._file.own_rows().data.tabular.names
        return self._file.is_table

    def _make_worker(self, config: Config, options: WorkerOptions) -> Worker:
        return Worker(config, UserCode(), options, self._study.place, self._file)

    @property
    def orders(self) -> list[str]:
        """The kinds of order that may come next."""
        return [order_type.kind for order_type in self._order_types]

    def opened(self) -> dict[str, Any]:
        """Return the answer to `open`."""
        summary = self._file.summary()
        if self._accountant:
            self._accountant.join_run(summary.training_examples)
        return {"summary": json.dumps(summary)} | self._settle_account()

    def answer(self, kind: str, arguments: dict[str, Any]) -> dict[str, Any]:
        order = read_order(kind, arguments, (Interrupt, *self._order_types))
        return self._follow(order).sent_fields() | self._settle_account()

    def stop(self) -> None:
        self._worker.interrupt(LAST_TICKET)

    def _follow(self, order: Order) -> Answer:
        match order:
            case Prepare():
                return self._prepare(order)
            case RunJob():
                return self._work(order)
            case Mask() if self._masking:
                return self._masking.mask(order, self._worker)
            case KeepModel():
                return self._keep_model(order)
        return self._worker.follow(order)

    def _prepare(self, order: Prepare) -> Prepared:
        worker = self._worker
        answer = worker.prepare(order)
        log_columns(worker.task.objective.encoding)
        largest = (worker.shapes.download, worker.shapes.stores.memory, worker.task.start.shared_part())
        self.longest_order = wire.MAX_JSON_BYTES + nbytes(largest)
        if self._accountant:
            answer = Prepared(step_time=answer.step_time, steps_left=self._accountant.begin(worker))
        self._order_types = (*self._later_orders, Mask) if self._masking else self._later_orders
        return answer

    def _work(self, order: RunJob) -> Answer:
        answer = self._worker.work(order)
        self._state.display.note_job()
        self._state.display.show_progress()
        return answer

    def _keep_model(self, order: KeepModel) -> Answer:
        self.stop()
        model = self._worker.own_model(order.model, order.acknowledgement)
        scores = model.scores | self._settle_account()
        self._study.show_scores(scores)
        self._study.keep(model._replace(scores=scores))
        return Answer()

    def _settle_account(self) -> dict[str, Any]:
        """Save the privacy account, and return the field that every answer then carries."""
        return {"epsilon": self._accountant.settle()} if self._accountant else {}

    def _accept(self, text: str) -> Config:
        """Return the resolved config that comes with `prepare`, if it is still the approved study's."""
        resolved = self._state.policy.accept(text)
        changed = keys_set_for_links(self._opened_config, resolved, self._study.words)
        no_code = UserCode()
        no_code.pace(resolved)
        no_code.refuse_conflicts(resolved)
        if changed:
            keys = ", ".join(f"{key} = {value}" for key, value in changed.items())
            self._state.log.record("adapted", study=self._state.study, reason=f"slow links: {keys}")
            _log.info("The links are slow, so this study has %s, as its approval allows.", keys)
        return resolved

    def _disclose(self, question: Question, holder: Holder, model: Variables) -> Any:
        """Return as much of a model's scores, or of its validation loss, as may leave."""
        split = holder.held_out if question is SCORES else holder.validation
        if split is None:
            return None
        objective = self._worker.task.objective
        measured = split.evaluate(model)
        exact = None
        if question is SCORES:
            exact = tally_of(objective, measured, split.labels, curves=True)
            self._study.show_scores(figures(objective, exact))
            self._state.display.show_progress()
        if self._accountant:  # scores have no noise
            return None
        rows = ScoredRows(split.labels, People(split.ids, self._file.min_cell_size), objective.encoding)
        if question is SCORES:
            return released_tally(objective, measured, rows, self._file.rounding, exact)
        return released_loss_sum(measured, rows, self._file.rounding)
