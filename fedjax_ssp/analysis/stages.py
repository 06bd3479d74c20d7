"""Fits a regression in stages: any model of the treatment, then that of the outcome. Each stage is checked alike."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedjax_ssp.analysis import newton
from fedjax_ssp.analysis.ask import Ask, Request
from fedjax_ssp.analysis.design import Design
from fedjax_ssp.analysis.propensity import OVERLAP_ADVICE, checked_weighting
from fedjax_ssp.analysis.sums import (
    OF_OUTCOME,
    OF_TREATMENT,
    DerivativesRequest,
    LeverageRequest,
    Questions,
    Weighting,
    crosstab_length,
)
from fedjax_ssp.config import Config
from fedjax_ssp.data.federated import FederatedData
from fedjax_ssp.disclosure.regression import LEVERAGE_REFUSAL, read_term_counts, terms_refusal
from fedjax_ssp.disclosure.rehearsal import min_cell_size_at_sites
from fedjax_ssp.errors import InputError, RunError
from fedjax_ssp.inputs.text import column_names

_OF_TREATMENT = "model.propensity, whose outcome is the treatment: "


class AgreedTable(NamedTuple):
    """What is settled before a regression's first question."""

    data: FederatedData  # for its counts of rows and its life tables
    design: Design
    sites: list[str]
    digest: str  # of the sites' data
    differences: Sequence[str] = ()  # between the sites' columns, in words


def most_terms(design: Design) -> int:
    """Return the number of terms in a regression's larger stage, for which each site needs enough rows."""
    return max(len(design.terms), len(design.propensity.terms) if design.propensity else 0)


class Terms(NamedTuple):
    """What the sites' counts of people say about a model's terms."""

    incomplete: int  # the rows that are left out for a missing value
    references: dict[str, str]  # each column's reference level
    is_reference: np.ndarray  # the terms that stand in for a reference level that no row has


class Fitted(NamedTuple):
    """A regression that has passed its checks."""

    outcome: newton.Fit
    terms: Terms
    notes: list[str]  # what a reader of the coefficients must know
    treatment: newton.Fit | None  # under `model.propensity`
    weighting: Weighting  # of the outcome's rows

    @property
    def coefficients(self) -> np.ndarray:
        return self.outcome.coefficients


class _Stage(NamedTuple):
    """One model of a regression."""

    design: Design
    questions: Questions
    prefix: str = ""  # of its messages
    advice: str = newton.ADVICE


def fit_stages(ask: Ask[AgreedTable], config: Config) -> Fitted:
    """Fit every stage, and check that it may be published. No derivative is asked for before all terms are checked."""
    design = ask.subject.design
    stage = _Stage(design, OF_OUTCOME)
    terms = _checked_terms(ask, stage, config)
    treatment, weighting, notes = None, Weighting(), []
    if design.propensity:
        first = _Stage(design.propensity, OF_TREATMENT, _OF_TREATMENT, OVERLAP_ADVICE)
        its_terms = _checked_terms(ask, first, config)
        treatment = _fit(ask, first, its_terms, weighting, config.model.weights is not None, ridge=0.0)
        notes = _notes(first, treatment, its_terms)
        weighting = checked_weighting(ask, treatment)
    is_weighted = bool(design.propensity) or config.model.weights is not None
    outcome = _fit(ask, stage, terms, weighting, is_weighted, config.model.ridge or 0.0)
    return Fitted(outcome, terms, notes + _notes(stage, outcome, terms), treatment, weighting)


def _fit(
    ask: Ask[AgreedTable], stage: _Stage, terms: Terms, weighting: Weighting, is_weighted: bool, ridge: float
) -> newton.Fit:
    """Fit one model, and check that it does not rest on one person."""

    def derivatives(coefficients: np.ndarray, by_person: bool) -> np.ndarray:
        request = DerivativesRequest(coefficients=coefficients, by_person=by_person, **dict(weighting))
        return ask.total(stage.questions.derivatives, request)

    try:
        fitted = newton.fit(stage.design, derivatives, terms.is_reference, is_weighted, ridge, stage.advice)
    except RunError as error:
        error.args = (f"{stage.prefix}{error}",)
        raise
    if ask.checks_disclosure:
        request = LeverageRequest(coefficients=fitted.coefficients, inverse=fitted.inverse_for_sites, **dict(weighting))
        if ask.total(stage.questions.leverage, request)[0] > 0.5:  # the number of sites that have such a person
            weights = " Weights count: a heavy row has more leverage." if is_weighted else ""
            ask.refuse(RunError(stage.prefix + LEVERAGE_REFUSAL + weights))
    return fitted


def _checked_terms(ask: Ask[AgreedTable], stage: _Stage, config: Config) -> Terms:
    """Ask how many people stand behind each term, and settle the reference levels.

    A term, reference level or outcome that rests on a few people stops a served fit.
    """
    design = stage.design
    min_cell_size = min_cell_size_at_sites(config)
    totals = ask.total(stage.questions.terms, Request())
    incomplete, outcomes, counts, crosstab = np.split(totals, [1, 3, len(totals) - crosstab_length(design)])
    differing, occurs, in_cells = read_term_counts(counts, len(design.terms), len(ask.subject.sites), min_cell_size)

    references = dict(design.references)
    is_reference = np.zeros(len(design.terms), bool)
    for column, people in zip(design.references, in_cells, strict=False):
        if people:
            continue
        if column in column_names(config.model.reference):
            raise InputError(f"model.reference: no row that is used has {column}={references[column]}")
        others = [term for term, used in zip(design.terms, occurs, strict=True) if used and term.column == column]
        if others:
            references[column] = dict(others[0].levels)[column]
            is_reference |= [(column, references[column]) in term.levels for term in design.terms]

    names = [term.name for term in design.terms] + design.reference_cells
    table = (design.columns[0].name, crosstab) if design.is_crosstab else None
    if refusal := terms_refusal(names, np.append(differing, in_cells), outcomes, table, min_cell_size):
        ask.refuse(InputError(stage.prefix + refusal))
    return Terms(round(incomplete[0]), references, is_reference)


def _notes(stage: _Stage, fitted: newton.Fit, terms: Terms) -> list[str]:
    design = stage.design
    notes = list(fitted.notes)
    for column, level in terms.references.items():
        if level != (usual := design.references[column]):
            notes.append(f"No row that is used has {column}={usual}, so the reference is {column}={level}.")
    return [stage.prefix + note for note in notes]
