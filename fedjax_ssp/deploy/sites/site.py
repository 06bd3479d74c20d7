"""A site: it stands before its worker, and lets nothing through that its policy does not allow."""

import hashlib
import json
import logging
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import psutil
from pydantic import Field, validate_call

from fedjax_ssp.config import Config
from fedjax_ssp.core.trees import nbytes
from fedjax_ssp.data.encoding import read_encoding
from fedjax_ssp.data.validation import with_validation
from fedjax_ssp.deploy.masking.masks import Masker
from fedjax_ssp.deploy.masking.site_side import Masking
from fedjax_ssp.deploy.pool import LAST_TICKET
from fedjax_ssp.deploy.sites.account import Account
from fedjax_ssp.deploy.sites.policy import Policy, study_of
from fedjax_ssp.deploy.sites.privacy import Spender
from fedjax_ssp.deploy.worker import QUESTIONS, Answer, Parts, Whole, Worker
from fedjax_ssp.errors import Declined, InputError, RunError
from fedjax_ssp.net import wire
from fedjax_ssp.paths import file_digest
from fedjax_ssp.question import Question
from fedjax_ssp.report.columns import log_columns
from fedjax_ssp.report.formatting import score_name, shown
from fedjax_ssp.scoring.question import SCORES
from fedjax_ssp.scoring.tally import Row
from fedjax_ssp.setup.user_code import UserCode

# No `offer`: only a judging server asks for one, and it would not be masked.
_ONCE_READY = ("work", "mask", "hold", "finish", *QUESTIONS)
_PROGRESS_SECONDS = 10
_log = logging.getLogger(__name__)


@dataclass
class Home:
    """What a site keeps from one session to the next."""

    name: str
    folder: Path
    data: Path
    policy: Policy
    secret: bytes
    account: Account
    masker: Masker | None = None
    accelerators: int | None = None  # to shard over, whatever the coordinator says
    study: str | None = None  # the first that this process has met
    jobs: int = 0
    scores: Row = field(default_factory=dict)  # on its own held-out rows
    shown_at: float = 0.0

    def take_part_in(self, config: Config) -> str:
        """Only in one study, or the coordinator could ask about the table in ever new ways."""
        if self.study not in (None, study := study_of(config)):
            raise Declined("the coordinator has changed the study. To take part in the new one, run join again.")
        self.study = study
        return study

    def show_progress(self, doing: str) -> None:
        if time.monotonic() - self.shown_at > _PROGRESS_SECONDS:
            self.shown_at = time.monotonic()
            scores = [f"{score_name(name)} {shown(name)(value)}" for name, value in self.scores.items()]
            _log.info(
                "%s. Jobs done: %d.%s", doing, self.jobs, f" On its held-out rows: {', '.join(scores)}." * bool(scores)
            )


class Site:
    def __init__(self, home: Home) -> None:
        self.home, self._starting = home, threading.Lock()
        self.longest_order, self.has_finished = wire.MAX_JSON_BYTES, False
        self.worker = Worker(Config(), UserCode(), Parts(), 0)  # until `open`, it is only ever interrupted
        self._spender: Spender | None = None
        self._next: tuple[str, ...] = ("open",)

    def answer(self, message: bytes) -> tuple[str, bytes]:
        try:
            order = wire.decode(message)
            with self._starting:
                if (kind := order["kind"]) not in (*self._next, "interrupt"):
                    raise ValueError("it comes out of turn")
                self._next = () if kind in ("open", "prepare") else self._next
            own: Any = {
                "open": self.open,
                "prepare": self.prepare,
                "work": self.work,
                "mask": self.mask,
                "finish": self.finish,
            }
            answer = own[kind](**order["arguments"]) if kind in own else self.worker.follow(order)
            answer = answer | (self._spender.settled() if self._spender else {})
            return kind, wire.encode({"call": order["call"], "answer": answer})
        except InputError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
            detail = str(error).partition("\n")[0][:200]
            raise RunError(f"An order of the coordinator cannot be followed: {detail}") from error

    def close(self) -> None:
        self.worker.interrupt(LAST_TICKET)

    @validate_call
    def open(self, config: str, place: Whole, run: Annotated[str, Field(max_length=64)], earlier: str | None) -> Answer:
        home = self.home
        accepted = with_validation(home.policy.accept(config), is_table=None)
        self._masking = Masking(accepted, home.masker, run)

        def noised(people: int) -> int:
            files = sorted(path for path in (home.data, *home.data.glob("**/*")) if path.is_file())
            subject = "".join([home.take_part_in(accepted), str(home.policy.consent()), *map(file_digest, files)])
            return home.account.noised_count(hashlib.sha256(subject.encode()).hexdigest(), accepted.privacy, people)

        saved = read_encoding(json.loads(earlier)) if earlier else None
        file = home.policy.own_file(accepted, home.data, place, home.secret, noised, saved)
        self._opened = with_validation(accepted, file.is_table)
        home.take_part_in(self._opened)
        summary = file.summary()
        self._spender = Spender.if_needed(home.account, accepted, run, summary.training_examples)
        spend = self._spender.spend if self._spender else None
        parts = Parts(home.folder / "state", self._accept, spend, self._masking.outgoing, self._tell, home.accelerators)
        self.worker = self._masking.worker = Worker(accepted, UserCode(), parts, place, file)

        _log.info("Read %s. Waiting for the run to start.", home.data)
        self.longest_order, self._next = psutil.virtual_memory().total // 4, ("prepare",)
        return {"summary": json.dumps(summary)}

    def _accept(self, config: str) -> Config:
        resolved = self.home.policy.accept(config)
        if any(getattr(resolved, part) != getattr(self._opened, part) for part in ("data", "seed", "privacy")):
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
        answer |= self._spender.start(self.worker.budgets.mechanisms[0]) if self._spender else {}
        self._next = _ONCE_READY
        return answer

    def work(self, **order: Any) -> Answer:
        answer = self.worker.work(**order)
        self.home.jobs += 1
        self.home.show_progress("Training")
        return answer

    def mask(self, **order: Any) -> Answer:
        return self._masking.mask(**order)

    def _tell(self, question: Question, answer: Any) -> Any:
        if question is SCORES:
            self.home.scores = SCORES.combine({self.home.name: answer}, self.worker.task.objective)
            self.home.show_progress("Training" if self.home.jobs else "Started")
        return None if self._spender else question.for_sites(answer)

    def finish(self, **order: Any) -> Answer:
        self.close()
        model = self.worker.own_model(**order)
        self.home.scores = model.scores | (self._spender.settled() if self._spender else {})
        model._replace(scores=self.home.scores).keep(self.home.folder / "model", self.home.name)
        self.has_finished = True
        return {}
