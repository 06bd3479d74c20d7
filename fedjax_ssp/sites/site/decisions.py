"""Whether a site takes part in a study: by its policy, by its officer's word, or not yet."""

import logging

from fedjax_ssp.disclosure.gate import NeedsOfficer
from fedjax_ssp.disclosure.study_names import StudyName
from fedjax_ssp.disclosure.wording import output_hashes
from fedjax_ssp.errors import Declined
from fedjax_ssp.sites.site.approvals import Study, is_approved_at_the_terminal
from fedjax_ssp.sites.site.review import Findings, Proposal, concerns_about, review_study, study_in_words
from fedjax_ssp.sites.site.state import SiteState

_MAX_WAITING = 100
_log = logging.getLogger(__name__)


def decide(state: SiteState, name: str, proposal: Proposal) -> tuple[Study, Findings] | None:
    """Return the approved study with its fresh review, or None while it waits. A refused study raises `Declined`."""
    study = stored_study(state, name)
    if study and study.state == "waiting" and _only_the_officer_can_help(state, study, proposal):
        return None

    findings = review_study(state, proposal)
    state.note_review(proposal.place)
    study = _with_findings(state, name, study, proposal, findings)
    only_small_cells = bool(findings.review.small_cells) and len(study.concerns) == 1
    approved = settled(state, study, is_automatic(state, proposal.kind), only_small_cells)
    return (approved, findings) if approved else None


def stored_study(state: SiteState, name: str) -> Study | None:
    """Return the study if the site has met it before. Raise `Declined` if it is refused, or there is no room for it."""
    state.require_one_study()
    study = state.studies.find(name)
    if study is None and state.stays and len(state.studies.waiting()) >= _MAX_WAITING:
        raise Declined(f"{_MAX_WAITING} studies are waiting at this site already")
    if study and study.state == "refused":
        raise _refusal(state, study)
    return study


def settled(state: SiteState, study: Study, is_automatic: bool, only_small_cells: bool = False) -> Study | None:
    """Decide on a waiting study, if the policy or a terminal can. Return it if it is approved."""
    if study.state == "waiting" and is_automatic and not study.concerns:
        decider = "the policy" if state.stays else "join, as the first that it met"
        study = state.studies.decide(study, "approved", decider, by_officer=False)
        _log.info("Study %s is %s automatically.", study.hash[:8], study.state)
    if study.state == "waiting" and not state.stays:
        study = _decided_at_the_terminal(state, study, only_small_cells)
    if study.state == "refused":
        raise _refusal(state, study)
    return study if study.state == "approved" else None


def is_automatic(state: SiteState, kind: StudyName) -> bool:
    """Return whether a study of this kind is approved without asking, if its review raises no concern."""
    return not state.stays or kind in state.policy.auto_approved


def _only_the_officer_can_help(state: SiteState, waiting: Study, proposal: Proposal) -> bool:
    """Return whether reading the table again is pointless. The coordinator asks every few seconds."""
    if not waiting.lists(output_hashes(proposal.kind, proposal.config)):
        return False
    if not is_automatic(state, proposal.kind):
        return True
    return bool(waiting.concerns) and state.has_reviewed(proposal.place)


def _with_findings(state: SiteState, name: str, stored: Study | None, proposal: Proposal, findings: Findings) -> Study:
    """Return the study with today's concerns. An approval lapses if it does not cover a concern or an output."""
    concerns = concerns_about(state, proposal, findings)
    outputs = output_hashes(proposal.kind, proposal.config)
    if stored and stored.state == "approved" and stored.lists(outputs):
        uncovered = set(findings.review.differences) - set(stored.concerns) if stored.by_officer else concerns
        if not uncovered:
            return stored
    words = study_in_words(state, proposal, findings)
    study = stored or Study(hash=name, kind=proposal.kind, words=words)
    study = study.model_copy(update={"words": words, "outputs": outputs})
    if study == stored and study.state == "waiting" and study.concerns == concerns:
        return study
    return put_to_officer(state, study, concerns, is_automatic(state, proposal.kind))


def put_to_officer(state: SiteState, study: Study, concerns: list[str], is_automatic: bool) -> Study:
    """Store a study as waiting, and show it."""
    study = state.studies.put_to_officer(study, concerns)
    command = state.studies.command_for(study)
    if is_automatic and not concerns:
        _log.info("%s\nTo withdraw from it: %s --refuse", study.shown(), command)
    else:
        _log.info("%s\nTo decide: %s [--refuse]", study.shown(), command)
    return study


def _decided_at_the_terminal(state: SiteState, study: Study, only_small_cells: bool) -> Study:
    if is_approved_at_the_terminal():
        return state.studies.decide(study, "approved", "join, at the terminal")
    remedy = f"run {state.studies.command_for(study)}, and then join again"
    if only_small_cells:
        remedy = f"add --allow-small-cells, or {remedy}"
    raise NeedsOfficer(f"{' '.join(study.concerns)} To take part all the same, {remedy}.")


def _refusal(state: SiteState, study: Study) -> Declined:
    _log.info("To approve the study after all: %s", state.studies.command_for(study))
    return Declined("this site has decided against the study")
