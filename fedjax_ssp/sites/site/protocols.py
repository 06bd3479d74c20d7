"""A protocol at a site: one review and one approval for all its analyses, and the check of each against that."""

import datetime
import hashlib
import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from fedjax_ssp.config import Config
from fedjax_ssp.config.hashed import approved_values
from fedjax_ssp.config.protocol import SETTLED_BY_MODEL, Offer, OfferedAnalysis
from fedjax_ssp.disclosure.differencing import differences
from fedjax_ssp.disclosure.gate import reason_for_coordinator
from fedjax_ssp.disclosure.protocols import must_all_round
from fedjax_ssp.disclosure.review import Review
from fedjax_ssp.disclosure.study_names import PROTOCOL
from fedjax_ssp.disclosure.wording import output_hashes, protocol_text
from fedjax_ssp.errors import Declined, InputError
from fedjax_ssp.net.trust.certificates import write_private
from fedjax_ssp.sites.messages import FinalRefusal, OpenStudy
from fedjax_ssp.sites.site import decisions
from fedjax_ssp.sites.site.approvals import Study
from fedjax_ssp.sites.site.participation import require_current
from fedjax_ssp.sites.site.policy import Policy
from fedjax_ssp.sites.site.review import (
    UNSEEN_EXPRESSIONS,
    Findings,
    Proposal,
    as_shown,
    columns_used,
    concerns_about,
    review_study,
)
from fedjax_ssp.sites.site.state import SiteState
from fedjax_ssp.sites.stored_keys import consent_text, protocol_hash
from fedjax_ssp.storage.folder import writing

_NOT_IN_PLAN = "the coordinator has opened a study that is not in the approved protocol"
_log = logging.getLogger(__name__)


class Accepted(NamedTuple):
    """A protocol that the site's policy allows."""

    offer: Offer
    configs: dict[str, Config]  # by the analyses' names
    hash: str = ""

    @property
    def expires(self) -> datetime.date:
        return self.offer.heading.expires

    @property
    def outputs(self) -> list[str]:
        """The hashes of all that may leave."""
        of_each = (output_hashes(each.kind, self.configs[each.name], each.name) for each in self.offer.analyses)
        return [*output_hashes(PROTOCOL, Config()), *(output for outputs in of_each for output in outputs)]

    def is_automatic(self, state: SiteState) -> bool:
        return all(decisions.is_automatic(state, analysis.kind) for analysis in self.offer.analyses)


class ProtocolReview(NamedTuple):
    """What a site has found in its own table for all the analyses of a protocol."""

    study: Study  # as it is put to the officer
    errors: dict[str, InputError]  # by analysis: why the table cannot be read for it


def accepted_by(policy: Policy, text: str) -> Accepted:
    """Return the protocol with each config as the policy accepts it, or raise `Declined`."""
    try:
        offer = Offer.model_validate_json(text)
    except ValueError as error:
        raise Declined("the coordinator's protocol cannot be read") from error
    require_current(offer.heading.expires)
    configs = {}
    for analysis in offer.analyses:
        with _naming(analysis.name):
            configs[analysis.name] = policy.accept(analysis.config, analysis.kind)
    return Accepted(offer, configs)


def accept(state: SiteState, text: str, data_version: str) -> Accepted:
    """Return the protocol with the hash that covers it, this table and the site's rules. A refusal is logged too."""
    name = hashlib.sha256(text.encode()).hexdigest()[:40]
    try:
        state.reread_policy()
        offer, configs, _ = accepted_by(state.policy, text)
        name = protocol_hash(offer, configs, consent_text(state.policy.consent()), state.secret.hex(), data_version)
    finally:
        state.note_request(name, PROTOCOL)
    return Accepted(offer, configs, name)


def review_protocol(state: SiteState, protocol: Accepted, places: Mapping[str, int]) -> ProtocolReview:
    """Read the table for each analysis, and compare its rows with those of earlier studies and analyses."""
    footprints = state.history.footprints()
    earlier = "earlier analyses or studies" if footprints else "those before it"
    covered = state.history.names()
    shown, columns, errors, reviews = {}, {}, {}, []
    analyses_by_concern = defaultdict(list)
    for analysis in protocol.offer.analyses:
        config = protocol.configs[analysis.name]
        proposal = Proposal(analysis.kind, config, places.get(analysis.name, 0))
        findings = review_study(state, proposal)
        if footprint := findings.review.footprint:
            found = differences(footprint, footprints, config.privacy.smallest_cell, f"This analysis and {earlier}")
            findings = findings._replace(review=findings.review._replace(differences=tuple(found)))
            footprints.append(footprint)
            covered.append(_rows_of(analysis.name, findings.review))
        reviews.append(findings.review)
        if findings.error:
            errors[analysis.name] = findings.error
        for concern in concerns_about(state, proposal, findings):
            analyses_by_concern[concern].append(analysis.name)
        shown[analysis.name] = as_shown(state, proposal, findings)._replace(model_of=analysis.of)
        columns[analysis.name] = columns_used(findings.columns, config)
    concerns = [
        concern if concern == UNSEEN_EXPRESSIONS else f"In {', '.join(names)}: {concern}"
        for concern, names in analyses_by_concern.items()
    ]
    rounds = must_all_round(
        [review.row_counts for review in reviews],
        (bool(review.differences) or review.rounds_counts() for review in reviews),
        max(config.privacy.smallest_cell for config in protocol.configs.values()),
    )
    study = Study(
        hash=protocol.hash,
        kind=PROTOCOL,
        words=protocol_text(protocol.offer.heading.model_dump(mode="json"), shown, state.coordinator, rounds),
        outputs=protocol.outputs,
        concerns=concerns,
        covered=covered,
        columns=columns,
        rounds_counts=rounds,
    )
    return ProtocolReview(study, errors)


def decide_on_protocol(state: SiteState, protocol: Accepted, places: Mapping[str, int]) -> bool:
    """Return whether the protocol is approved. Raise `Declined` if it is refused, or the table does not suit it."""
    study = decisions.stored_study(state, protocol.hash)
    review = state.cached_review(places, lambda: review_protocol(state, protocol, places))
    if study is None or study.state == "waiting" or not study.lists(protocol.outputs):
        fresh = review.study.model_copy(update={"met": study.met, "state": study.state}) if study else review.study
        if fresh != study:
            study = decisions.put_to_officer(state, fresh, fresh.concerns, protocol.is_automatic(state))
    assert study
    if not decisions.settled(state, study, protocol.is_automatic(state)):
        return False
    for name, error in review.errors.items():  # so that no analysis runs if a later one is bound to fail
        if name in places:
            _log.warning("The table cannot be read for the analysis %s: %s", name, error)
            with _naming(name):
                raise Declined(reason_for_coordinator(error))
    return True


def decide_on_analysis(
    state: SiteState, protocol: Accepted, order: OpenStudy
) -> tuple[Proposal, Study, Findings] | None:
    """Return one analysis of an approved protocol with its fresh review, or None while the protocol waits."""
    study = state.studies.find(protocol.hash)
    if study is None or not study.lists(protocol.outputs):
        raise Declined(
            "this site has not approved the protocol, or its table or its policy has changed since, or its software"
        )
    study = decisions.settled(state, decisions.stored_study(state, protocol.hash) or study, is_automatic=False)
    if study is None:
        return None
    planned = next((analysis for analysis in protocol.offer.analyses if analysis.name == order.analysis), None)
    if planned is None or planned.kind != order.study or order.earlier:
        raise Declined(_NOT_IN_PLAN)
    proposal = Proposal(order.study, state.policy.accept(order.config, order.study), order.place)
    _require_as_planned(planned, protocol.configs[planned.name], proposal.config, study)
    _require_planned_model(state, planned, study, order.model)

    findings = review_study(state, proposal)
    concerns = uncovered_differences(state, study, planned.name, findings.review)
    if not study.by_officer:  # the policy may have become stricter since it approved
        concerns = concerns_about(state, proposal, findings)
    if concerns:
        waiting = ask_again(state, study, planned.name, findings.review, concerns)
        if not (study := decisions.settled(state, waiting, is_automatic=False)):
            return None
    return proposal, study, findings


def uncovered_differences(state: SiteState, study: Study, analysis: str, review: Review) -> list[str]:
    """Return an analysis's differences, unless the officer was told of these very rows and these earlier studies."""
    is_covered = study.by_officer and {*state.history.names(), _rows_of(analysis, review)} <= set(study.covered)
    return [] if is_covered else list(review.differences)


def ask_again(state: SiteState, study: Study, analysis: str, review: Review, concerns: list[str]) -> Study:
    """Let a protocol wait for the officer again, because of something that its approval does not cover."""
    covered = list(dict.fromkeys([*study.covered, *state.history.names(), _rows_of(analysis, review)]))
    concerns = [f"In {analysis}: {concern}" for concern in concerns]
    return decisions.put_to_officer(state, study.model_copy(update={"covered": covered}), concerns, is_automatic=False)


def _rows_of(analysis: str, review: Review) -> str:
    return f"{analysis}: {review.footprint.name_of_rows if review.footprint else ''}"


def _require_as_planned(planned: OfferedAnalysis, approved: Config, opened: Config, study: Study) -> None:
    was, now = approved_values(approved), approved_values(opened)
    changed = {key for key in was | now if was.get(key) != now.get(key)}
    if changed - set(SETTLED_BY_MODEL if planned.of else ()):
        raise Declined(_NOT_IN_PLAN)
    if planned.of and not set(columns_used(opened.data.features, opened)) <= set(study.columns[planned.name]):
        raise Declined(f"{_NOT_IN_PLAN}: its model has other columns")


def _require_planned_model(state: SiteState, planned: OfferedAnalysis, study: Study, model: str | None) -> None:
    """Refuse another model than the plan names. That of an earlier analysis is the first one that is opened."""
    expected = planned.model
    if planned.of and model:
        path = state.studies.folder_of(study.hash, planned.name) / "scored_model.txt"
        if not path.exists():
            with writing(path):
                write_private(path, model.encode())
        expected = path.read_text(encoding="utf-8")
    if model != expected:
        raise Declined(f"{_NOT_IN_PLAN}: it has another model")


@contextmanager
def _naming(analysis: str) -> Iterator[None]:
    try:
        yield
    except FinalRefusal as error:
        raise FinalRefusal(f"analysis {analysis}: {error}", error.code) from error
    except Declined as error:
        raise Declined(f"analysis {analysis}: {error}") from error
