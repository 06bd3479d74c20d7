"""A site's side of one session. Every order comes in here, and every answer leaves through the disclosure gate."""

import datetime
import hashlib
import hmac
import json
import logging
import threading
from collections.abc import Collection
from typing import Any

import psutil

from fedjax_ssp.config import Config
from fedjax_ssp.data.encoding import read_encoding
from fedjax_ssp.data.sources.load import is_a_table
from fedjax_ssp.deploy.messages import Interrupt, Prepare, read_order
from fedjax_ssp.disclosure.gate import DisclosureGate, reason_for_coordinator
from fedjax_ssp.disclosure.studies import EVALUATE, STUDIES, TRAIN
from fedjax_ssp.disclosure.study_names import PROTOCOL
from fedjax_ssp.errors import InputError, RunError
from fedjax_ssp.net import wire
from fedjax_ssp.net.https_client import Farewell
from fedjax_ssp.setup.validation import for_kind_of_data
from fedjax_ssp.sites.messages import (
    MAX_REASON_LENGTH,
    CloseProtocol,
    FinalRefusal,
    KeepModel,
    OfferProtocol,
    OpenStudy,
    RefusalCode,
    StudyOpened,
)
from fedjax_ssp.sites.site import protocols
from fedjax_ssp.sites.site.analysts import Analyst, open_analyst
from fedjax_ssp.sites.site.approvals import Study
from fedjax_ssp.sites.site.decisions import decide, is_automatic
from fedjax_ssp.sites.site.own_trainer import WithOwnTrainer, why_not_yet
from fedjax_ssp.sites.site.participation import Participation
from fedjax_ssp.sites.site.review import Findings, Proposal, columns_used
from fedjax_ssp.sites.site.sent import keep_answer
from fedjax_ssp.sites.site.state import SiteState
from fedjax_ssp.sites.site.study import ApprovedStudy
from fedjax_ssp.sites.site.trainer import Trainer
from fedjax_ssp.sites.stored_keys import consent_text, study_hash

_PROPOSALS = (OpenStudy.kind, OfferProtocol.kind)
_FIRST_ORDERS = (*_PROPOSALS, CloseProtocol.kind)
_log = logging.getLogger(__name__)


class SiteEndpoint:
    """Opens one study, and then hands each order to that study's `Trainer` or `Analyst`."""

    def __init__(self, state: SiteState) -> None:
        self.has_finished = False
        self._state = state
        self._gate = DisclosureGate()
        self._running: Trainer | Analyst | None = None
        self._participation: Participation | None = None
        self._expected: Collection[str] = _FIRST_ORDERS  # the kinds of order that may come next
        self._analysis: str | None = None  # the running study's name in its protocol
        self._keeps_answers = False
        self._taking_turn = threading.Lock()

    @property
    def longest_order(self) -> int:
        """The bytes that the site will read. Only an approved study may send arrays."""
        if self._running is None:
            return wire.MAX_JSON_BYTES
        if isinstance(self._running, Trainer) and self._running.longest_order:
            return self._running.longest_order
        return psutil.virtual_memory().total // 4

    def answer(self, message: wire.Bytes) -> tuple[str, wire.Bytes]:
        """Return an order's kind and its answer. A refusal raises, except that a standing site answers `open` so."""
        try:
            order = wire.decode(message)
            kind = order["kind"]
            answer = self._allowed_answer(kind, order["arguments"])
            return kind, wire.encode({"call": order["call"], "answer": answer})
        except InputError as error:
            reason, code = farewell(error)
            self._state.log.record("refused", study=self._state.study, reason=reason)
            self._end("aborted", reason=reason)
            if not (self._state.stays and kind in _PROPOSALS):
                raise
            _log.warning("A study is refused: %s", error)
            refusal = StudyOpened(refuses=reason[:MAX_REASON_LENGTH], refusal_code=code)
            answer = self._gate.release(kind, {}, lambda: refusal.model_dump(exclude_defaults=True))
            return kind, wire.encode({"call": order["call"], "answer": answer})
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError) as error:
            detail = str(error).partition("\n")[0][:200]
            self._state.log.record("refused", study=self._state.study, reason="an order cannot be followed")
            raise RunError(f"An order of the coordinator cannot be followed: {detail}") from error

    def require_allowed(self) -> None:
        """Raise `Declined` if the site has withdrawn from the running study."""
        if self._participation:
            try:
                self._participation.require_allowed()
            except InputError as error:
                self._end("aborted", reason=reason_for_coordinator(error))
                raise

    def close(self) -> None:
        if isinstance(self._running, Trainer):
            self._running.stop()
        self._end("aborted", reason="the session with the coordinator ended before the study did")

    def _allowed_answer(self, kind: str, arguments: dict[str, Any]) -> dict[str, Any]:
        changes_stage = kind in (*_FIRST_ORDERS, Prepare.kind)
        with self._taking_turn:
            if kind != Interrupt.kind and kind not in list(self._expected):
                raise ValueError("it comes out of turn")
            if changes_stage:
                self._expected = ()
        self.require_allowed()
        answer = self._gate.release(kind, arguments, lambda: self._follow(kind, arguments))
        self.require_allowed()  # again, since an order can take hours
        if changes_stage and self._running:
            self._expected = self._running.orders
        if self._keeps_answers and (outputs := self._gate.by_output(kind, answer)):
            state = self._state
            running = self._running
            names = running.names_in(kind) if running and not isinstance(running, Trainer) else {}
            keep_answer(state.studies.folder_of(str(state.study)), state.log, self._analysis, kind, outputs, names)
        if kind == KeepModel.kind and self._analysis:  # the site stays for the protocol's next analysis
            self._end("finished")
            self._expected = ()
            self._state.display.show(f"The analysis {self._analysis} is finished")
            self._state.display.note_scores({})
        elif kind in (KeepModel.kind, CloseProtocol.kind):
            self._finish()
        return answer

    def _follow(self, kind: str, arguments: dict[str, Any]) -> dict[str, Any]:
        running = self._running
        if isinstance(running, Trainer) or (running and kind != Interrupt.kind):
            return running.answer(kind, arguments)
        order = read_order(kind, arguments, (OpenStudy, OfferProtocol, CloseProtocol, Interrupt))
        is_training = isinstance(order, OpenStudy) and order.study == TRAIN.name and not order.protocol
        if self._state.trainer and order.kind in _PROPOSALS and not is_training:
            raise FinalRefusal("this site has joined with its own trainer, which only trains", RefusalCode.STUDY_KIND)
        if isinstance(order, OpenStudy):
            return self._open_in_protocol(order, order.protocol) if order.protocol else self._open(order)
        if isinstance(order, OfferProtocol):
            return self._consider(order)
        return {}  # only training can be interrupted

    def _open(self, order: OpenStudy) -> dict[str, Any]:
        state = self._state
        kind = order.study
        if order.analysis:
            raise ValueError("it names an analysis, but no protocol")
        # An evaluation reads the table again when its model comes, and must then find it unchanged.
        data_version = state.data.version() if state.stays or kind == EVALUATE.name else None
        config, name = self._accept(order, data_version)
        if not_yet := why_not_yet(state.trainer, config):
            return not_yet.model_dump(exclude_defaults=True)
        earlier = read_encoding(json.loads(order.earlier)) if order.earlier else None
        proposal = Proposal(kind, config, order.place, earlier)
        approved = decide(state, name, proposal)
        if approved is None:
            return _waiting(needs_officer=is_automatic(state, kind))
        return self._start(order, proposal, *approved, data_version)

    def _consider(self, order: OfferProtocol) -> dict[str, Any]:
        state = self._state
        data_version = state.data.version()
        protocol = protocols.accept(state, order.protocol, data_version)
        if not protocols.decide_on_protocol(state, protocol, order.places):
            return _waiting(needs_officer=protocol.is_automatic(state))
        self._gate.open_for(PROTOCOL, Config(), state.studies.folder_of(protocol.hash))
        self._keeps_answers = True
        return {"fingerprint": hmac.digest(state.secret, f"version {data_version}".encode(), "sha256").hex()}

    def _open_in_protocol(self, order: OpenStudy, offer: str) -> dict[str, Any]:
        data_version = self._state.data.version()
        protocol = protocols.accept(self._state, offer, data_version)
        approved = protocols.decide_on_analysis(self._state, protocol, order)
        if approved is None:
            return _waiting(needs_officer=True)
        return self._start(order, *approved, data_version, protocol.expires)

    def _start(
        self,
        order: OpenStudy,
        proposal: Proposal,
        decision: Study,
        findings: Findings,
        data_version: str | None,
        expires: datetime.date | None = None,
    ) -> dict[str, Any]:
        """Begin an approved study, and return what the site discloses on joining it."""
        state = self._state
        kind, config = proposal.kind, proposal.config
        if STUDIES[kind].sends_summary and config.data.holds_out:
            state.note_place(order.place, order.analysis)
        study = ApprovedStudy(state, decision, proposal, findings, order.run, data_version, order.model, order.analysis)
        training = WithOwnTrainer if state.trainer else Trainer
        running = training(study, state) if kind == TRAIN.name else open_analyst(study)
        answer = running.opened()
        study.remember_rows()
        self._gate.open_for(kind, config, study.folder)
        columns = columns_used(running.columns, config)
        self._participation = Participation(
            state.folder, state.log, decision.hash, kind, order.config, state.policy, columns, order.analysis, expires
        )
        self._running = running
        self._analysis = order.analysis
        self._keeps_answers = kind != TRAIN.name  # whose updates would fill the disk
        waits_for = f"the analysis {order.analysis}" if order.analysis else "the study"
        read = "The trainer is ready" if state.trainer else f"Read {state.data.path}"
        _log.info("%s. Waiting for %s to start.", read, waits_for)
        return answer

    def _accept(self, order: OpenStudy, data_version: str | None) -> tuple[Config, str]:
        """Return the config as the policy accepts it, and the study's hash. A request is logged even if refused."""
        state = self._state
        name = hashlib.sha256(order.config.encode()).hexdigest()[:40]
        try:
            state.reread_policy()
            config = state.policy.accept(order.config, order.study)
            # A standing site approves a study of one table, or the same answer for a later one would show who is new.
            table = f"{state.secret.hex()}{data_version}" if state.stays else None
            settled = for_kind_of_data(config, is_a_table(state.data.path, config))
            consent = consent_text(state.policy.consent())
            name = study_hash(settled, order.study, order.model, consent, table, *self._about_trainer())
        finally:
            state.note_request(name, order.study)
        return config, name

    def _about_trainer(self) -> list[str]:
        """Return what an approval covers of the site's own trainer. Its data counts as a table does."""
        if (own := self._state.trainer) is None:
            return []
        return [own.origin, own.data_version, str(own.description.examples)] if self._state.stays else [own.origin]

    def _finish(self) -> None:
        state = self._state
        self._end("finished")
        if state.stays and state.study:
            state.display.show(f"Study {state.study[:8]} is finished, and this site stays for the next")
        self.has_finished = True

    def _end(self, event: str, **facts: str) -> None:
        if self._participation:
            self._participation.end(event, **facts)


def _waiting(needs_officer: bool) -> dict[str, Any]:
    return StudyOpened(waits=True, needs_officer=needs_officer).model_dump(exclude_defaults=True)


def farewell(error: Exception) -> Farewell:
    """Return what the coordinator is told about an error."""
    return Farewell(reason_for_coordinator(error), error.code.value if isinstance(error, FinalRefusal) else "")
