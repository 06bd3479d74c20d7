"""A site: it stands before its worker, and lets nothing through that its policy does not allow."""

import hashlib
import json
import logging
import threading
from collections.abc import Callable
from typing import Annotated, Any

import psutil
from pydantic import Field, validate_call

from fedjax_ssp.config import Config
from fedjax_ssp.core.messages import Upload
from fedjax_ssp.core.trees import nbytes
from fedjax_ssp.core.variables import Variables
from fedjax_ssp.data.encoding import read_encoding
from fedjax_ssp.deploy.pool import LAST_TICKET
from fedjax_ssp.deploy.worker import QUESTIONS, Answer, Parts, Whole, Worker, whole_upload
from fedjax_ssp.disclosure.cells import People
from fedjax_ssp.disclosure.gate import Gate, parting_words
from fedjax_ssp.disclosure.scores import ScoredRows, released_loss_sum, released_tally
from fedjax_ssp.disclosure.site_file import SiteFile
from fedjax_ssp.errors import Declined, InputError, RunError
from fedjax_ssp.inputs.paths import file_digest
from fedjax_ssp.net import wire
from fedjax_ssp.question import Holder, Question
from fedjax_ssp.report.columns import log_columns
from fedjax_ssp.scoring.question import SCORES
from fedjax_ssp.scoring.tally import figures, tally_of
from fedjax_ssp.setup.user_code import UserCode
from fedjax_ssp.setup.validation import with_validation
from fedjax_ssp.sites.safeguard import Guard
from fedjax_ssp.sites.site.analyst import Analyst, Describer, Fitter, Validator
from fedjax_ssp.sites.site.participation import Participation
from fedjax_ssp.sites.site.policy_file import Kind
from fedjax_ssp.sites.site.state import SiteState, columns_used
from fedjax_ssp.sites.stored_keys import count_hash, study_hash

# No `offer`: only a judging server asks for one, and no guard would see it.
_ONCE_READY = ("work", "hold", "finish", *QUESTIONS)
_OWN = ("open", "prepare", "work", "finish")
Digest = Annotated[str, Field(max_length=64)]
_log = logging.getLogger(__name__)


class Site:
    def __init__(self, home: SiteState) -> None:
        self.home, self._starting = home, threading.Lock()
        self.longest_order, self.has_finished = wire.MAX_JSON_BYTES, False
        self.worker = Worker(Config(), UserCode(), Parts(), 0)  # until `open`, it is only ever interrupted
        self._guards: list[Guard] = []
        self._guards_orders: dict[str, Callable[..., Answer]] = {}
        self._analyst: Analyst | None = None
        self._participation: Participation | None = None
        self._gate = Gate()
        self._next: tuple[str, ...] = ("open",)

    def answer(self, message: bytes) -> tuple[str, bytes]:
        try:
            order = wire.decode(message)
            with self._starting:
                if (kind := order["kind"]) not in (*self._next, "interrupt"):
                    raise ValueError("it comes out of turn")
                self._next = () if kind in ("open", "prepare") else self._next
            self.require_allowed()
            answer = self._gate.let_out(kind, order["arguments"], lambda: self._follow(order) | self._settled())
            self.require_allowed()  # again, since an order can take hours
            if kind == "finish":
                self._end("finished")
                self.home.finish()
                self.has_finished = True
            return kind, wire.encode({"call": order["call"], "answer": answer})
        except InputError as error:
            self.home.log.record("refused", study=self.home.study, reason=parting_words(error))
            self._end("aborted", reason=parting_words(error))
            if not (self.home.stays and kind == "open"):
                raise
            _log.warning("A study is refused: %s", error)
            refusal = {"refuses": parting_words(error)[:1000]}
            return kind, wire.encode({"call": order["call"], "answer": self._gate.let_out(kind, {}, lambda: refusal)})
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
            detail = str(error).partition("\n")[0][:200]
            self.home.log.record("refused", study=self.home.study, reason="an order cannot be followed")
            raise RunError(f"An order of the coordinator cannot be followed: {detail}") from error

    def _follow(self, order: dict[str, Any]) -> Answer:
        kind, arguments = order["kind"], order["arguments"]
        if self._analyst and kind != "interrupt":
            return getattr(self._analyst, kind)(**arguments)
        if kind in self._guards_orders:
            return self._guards_orders[kind](**arguments)
        return getattr(self, kind)(**arguments) if kind in _OWN else self.worker.follow(order)

    def require_allowed(self) -> None:
        """Raise `Declined` if the site has withdrawn from the running study."""
        if self._participation:
            try:
                self._participation.require_allowed()
            except InputError as error:
                self._end("aborted", reason=parting_words(error))
                raise

    def close(self) -> None:
        self.worker.interrupt(LAST_TICKET)
        self._end("aborted", reason="the session with the coordinator ended before the study did")

    def _end(self, event: str, **facts: str) -> None:
        if self._participation:
            self._participation.end(event, **facts)

    @validate_call
    def open(
        self,
        config: str,
        place: Whole,
        run: Digest,
        earlier: str | None,
        study: Kind = "train",
        model: Digest | None = None,
    ) -> Answer:
        """`model` is the digest of one to evaluate."""
        home, accepted = self.home, None
        try:
            home.reread_policy()
            accepted = home.policy.accept(config, study)
        finally:  # one that the policy refuses is in the log too
            name = (
                home.hash_of(accepted, study, model) if accepted else hashlib.sha256(config.encode()).hexdigest()[:40]
            )
            home.note_request(name, study)
        decision = home.decision(accepted, study, place)
        if decision.state == "waiting":
            return {"waits": True} | ({"needs_officer": True} if home.is_automatic(study) else {})
        if study in ("train", "newton") and accepted.data.test_share:
            home.note_place(place)
        self.longest_order = psutil.virtual_memory().total // 4
        if study == "train":
            answer, self._next = (
                self._open_for_training(with_validation(accepted, None), place, run, earlier),
                ("prepare",),
            )
            assert self.worker.file
            columns = self.worker.file.own_rows().data.columns
        else:
            if study == "newton":
                analyst: Analyst = Fitter(home, accepted, place, run)
            else:
                analyst = Describer(home, accepted) if study == "describe" else Validator(home, accepted, model)
            answer, columns, self._analyst, self._next = analyst.opened(), analyst.columns, analyst, analyst.orders
        home.note_answers(decision)
        self._gate.open_for(study, accepted, home.studies.folder / name)
        used = columns_used(columns, accepted)
        self._participation = Participation(home.folder, home.log, name, study, config, home.policy, used)
        _log.info("Read %s. Waiting for the study to start.", home.data)
        return answer

    def _open_for_training(self, accepted: Config, place: int, run: str, earlier: str | None) -> Answer:
        home, guards = self.home, self.home.guards(accepted, run)

        def table() -> str:
            return count_hash(accepted, home.policy.consent(), map(file_digest, home.files()))

        def told(people: int) -> int:
            for guard in guards:
                people = guard.told(people, table)
            return people

        saved = read_encoding(json.loads(earlier)) if earlier else None
        file = home.policy.own_file(accepted, home.data, place, home.secret, told, saved)
        self._opened = with_validation(accepted, file.is_table)
        summary = file.summary()
        for guard in guards:
            guard.opened(summary)
        self._guards = guards
        parts = Parts(
            home.folder / "state", self._accept, self._spend, self._outgoing, self._disclose, home.accelerators
        )
        self.worker = Worker(accepted, UserCode(), parts, place, file)
        return {"summary": json.dumps(summary)}

    def _accept(self, config: str) -> Config:
        resolved = self.home.policy.accept(config)
        if resolved.data != self._opened.data or study_hash(resolved) != study_hash(self._opened):
            raise Declined("the coordinator has changed its config since this site read its table")
        plain = UserCode()
        plain.pace(resolved)
        plain.refuse_conflicts(resolved)
        return resolved

    def prepare(self, **order: Any) -> Answer:
        answer, task, shapes = self.worker.prepare(**order), self.worker.task, self.worker.shapes
        log_columns(task.objective.encoding)
        self.longest_order = wire.MAX_JSON_BYTES + nbytes(
            (shapes.download, shapes.stores.memory, task.start.changing())
        )
        for guard in self._guards:
            answer |= guard.prepared(self.worker)
            self._guards_orders |= guard.orders
        self._next = (*_ONCE_READY, *self._guards_orders)
        return answer

    def work(self, **order: Any) -> Answer:
        answer = self.worker.work(**order)
        self.home.jobs += 1
        self.home.show_progress("Training")
        return answer

    def _spend(self, steps: int) -> None:
        for guard in self._guards:
            guard.spend(steps)

    def _outgoing(self, upload: Upload) -> Any:
        return None if any(guard.holds_back(upload) for guard in self._guards) else whole_upload(upload)

    def _settled(self) -> Answer:
        return {key: value for guard in self._guards for key, value in guard.settled().items()}

    def _disclose(self, question: Question, holder: Holder, model: Variables) -> Any:
        """Return as much of a model's scores, or of its validation loss, as may leave."""
        held_out = holder.held_out if question is SCORES else holder.validation
        if held_out is None:
            return None
        file, objective, measured = self.worker.file, self.worker.task.objective, held_out.evaluate(model)
        assert isinstance(file, SiteFile)
        if question is SCORES:
            self.home.scores = figures(objective, tally_of(objective, measured, held_out.labels))
            self.home.show_progress("Training" if self.home.jobs else "Started")
        if any(guard.keeps_answers for guard in self._guards):
            return None
        rows = ScoredRows(held_out.labels, People(held_out.ids, file.smallest_cell), objective.encoding)
        if question is SCORES:
            return released_tally(objective, measured, rows, file.rounding)
        return released_loss_sum(measured, rows, file.rounding)

    def finish(self, **order: Any) -> Answer:
        self.worker.interrupt(LAST_TICKET)
        model = self.worker.own_model(**order)
        self.home.scores = model.scores | self._settled()
        self.home.keep(model._replace(scores=self.home.scores))
        return {}
