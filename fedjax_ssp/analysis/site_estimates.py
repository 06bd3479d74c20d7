"""Each site's own estimate of some terms (`model.site_estimates`), and how far the sites agree."""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import Field, FiniteFloat, TypeAdapter

from fedjax_ssp.analysis import newton
from fedjax_ssp.analysis.ask import Ask, SampleQuestion
from fedjax_ssp.analysis.design import Design, Sample
from fedjax_ssp.analysis.estimates import Row, chi_squared_row, in_own_units, with_interval
from fedjax_ssp.analysis.meta_analysis import dersimonian_laird
from fedjax_ssp.analysis.sums import (
    DERIVATIVES,
    LEVERAGE,
    DerivativesRequest,
    LeverageRequest,
    Totals,
    Weighting,
    protected_if,
    weighted,
)
from fedjax_ssp.config import Config
from fedjax_ssp.disclosure.regression import first_few, has_small_outcome_cell, may_publish_own_fit
from fedjax_ssp.disclosure.studies import regression as rules
from fedjax_ssp.errors import Declined, InputError, RunError, suggest
from fedjax_ssp.inputs.text import column_name, printable
from fedjax_ssp.models.families.family import dense

_DEPENDENT = 1e-9  # the share of a term's variation that the earlier terms leave unexplained
_OF_THE_MEAN = ("q", "i2", "tau2")


class EstimatesRequest(Weighting):
    """Asks for a site's own estimates."""

    terms: list[int]  # their places in the design


class OwnEstimates(NamedTuple):
    """A site's estimates and their standard errors, by the terms' names. A term that it cannot estimate is absent."""

    estimates: dict[str, FiniteFloat]
    errors: dict[str, Annotated[FiniteFloat, Field(gt=1e-100, lt=1e100)]]


def compared_terms(design: Design, config: Config) -> list[int]:
    """Return the places of the terms that each site estimates by itself. By default, those are the treatment's."""
    if not rules.compares_sites(config):
        return []
    if not config.model.site_estimates:
        columns = [[part.column for part in term.parts] or [term.group] for term in design.terms]
        return [place for place, of_term in enumerate(columns) if of_term == [design.treatment]]
    places: set[int] = set()
    for name in config.model.site_estimates:
        if not (found := _named(design, name)):
            known = [term.name for term in design.terms]
            raise Declined(f"model.site_estimates: the model has no term {printable(name[:80])}.{suggest(name, known)}")
        places.update(found)
    return sorted(places)


def require_sites(sites: Sequence[str], config: Config) -> None:
    if config.model.site_estimates and len(sites) < 2:
        raise InputError("model.site_estimates: needs two sites or more. See data.device_column.")


def rows_and_tests(
    ask: Ask[Any], weighting: Weighting, places: list[int], notes: list[str]
) -> tuple[list[Row], list[Row]]:
    """Return the rows of `site_estimates.csv`, and each term's test of heterogeneity for `tests.csv`."""
    question = protected_if(ask.checks_disclosure, SITE_ESTIMATES)
    answers = ask.each_sample(question, EstimatesRequest(terms=places, **dict(weighting)))
    rows, tests = [], []
    lacking: dict[str, list[str]] = {}  # the terms, by the sites that lack them
    for name in (ask.subject.design.terms[place].name for place in places):
        given = {site: own for site, own in answers.items() if own and name in own.estimates}
        if absent := [site for site in answers if site not in given]:
            lacking.setdefault(first_few(absent), []).append(name)
        estimates, errors = (
            [own.estimates[name] for own in given.values()],
            [own.errors[name] for own in given.values()],
        )
        mean = dersimonian_laird(estimates, errors) if len(given) > 1 else None
        for place, site in enumerate(given):
            figures = with_interval(estimates[place], errors[place]) | {"weight": mean and mean.weights[place]}
            rows.append({"term": name, "site": site} | figures | dict.fromkeys(_OF_THE_MEAN))
        if mean:
            figures = with_interval(mean.estimate, mean.error) | {"weight": 1.0}
            rows.append({"term": name, "site": "all"} | figures | {key: getattr(mean, key) for key in _OF_THE_MEAN})
            tests.append(chi_squared_row(f"heterogeneity: {name}", mean.q, len(given) - 1))
    for sites, names in lacking.items():
        notes.append(
            f"No estimate of {first_few(names)} from {sites}. A site sends none if its own fit would rest on a few "
            "people or does not exist, or if the term does not vary there. The pooled coefficients include every site."
        )
    return rows, tests


def _named(design: Design, name: str) -> list[int]:
    """Return the places of the term with this name, or of all the terms of a column or of a formula's term."""

    def plain(text: str) -> str:
        return column_name(text.replace(" ", "").strip("`")) if "(" in text else column_name(text)

    return [place for place, term in enumerate(design.terms) if plain(name) in (plain(term.name), plain(term.group))]


def _own_estimates(sample: Sample, design: Design, request: EstimatesRequest) -> OwnEstimates | None:
    """Fit the model to one site's rows, under the pooled model's weights. Return None if the fit may not leave."""
    sample = weighted(sample, request)

    def derivatives(coefficients: np.ndarray, by_person: bool) -> np.ndarray:
        return DERIVATIVES.answer(sample, DerivativesRequest(coefficients=coefficients, by_person=by_person))

    terms = len(design.terms)
    information = Totals.of(derivatives(np.zeros(terms), False), terms).matrix
    is_kept = _independent(information)
    kept = [term for term, keep in zip(design.terms, is_kept, strict=True) if keep and term.kind != "intercept"]
    is_crosstab = len({term.group for term in kept}) == 1 and kept[0].kind in ("number", "level")
    rows = (sample.x[:, np.flatnonzero(is_kept)], sample.y, sample.in_reference, sample.people)
    if not is_kept.any() or not may_publish_own_fit(sample.family, *rows, is_crosstab):
        return None
    try:
        fitted = newton.fit(design, derivatives, ~is_kept, sample.weights is not None)
    except RunError:
        return None
    leverage = LeverageRequest(coefficients=fitted.coefficients, inverse=fitted.inverse_for_sites)
    if sample.people.min_cell_size > 1 and LEVERAGE.answer(sample, leverage)[0]:
        return None
    estimates, covariance = in_own_units(design, fitted)
    is_estimable = _estimable(design.to_own_units()[0], information, is_kept) & (np.diag(covariance) > 0)
    names = {
        place: design.terms[place].name
        for place in request.terms
        if is_estimable[place]
        and not has_small_outcome_cell(sample.family, dense(sample.x[:, [place]]).ravel(), sample.y, sample.people)
    }
    return OwnEstimates(
        {name: float(estimates[place]) for place, name in names.items()},
        {name: float(np.sqrt(covariance[place, place])) for place, name in names.items()},
    )


def _independent(information: np.ndarray) -> np.ndarray:
    """Return which terms vary, and do not follow from the terms before them. This is a Cholesky factorisation."""
    variances = np.diag(information)
    factor = np.zeros_like(information)
    for place in np.flatnonzero(variances > 1e-20 * variances.max()):
        rest = information[place:, place] - factor[place:, :place] @ factor[place, :place]
        if rest[0] > _DEPENDENT * variances[place]:
            factor[place:, place] = rest / np.sqrt(rest[0])
    return np.diag(factor) > 0


def _estimable(to_own_units: np.ndarray, information: np.ndarray, is_kept: np.ndarray) -> np.ndarray:
    """Return which coefficients mean the same without the dropped terms.

    Where a site lacks a reference level, for example, its other levels would be compared with one another.
    """
    # Along each of these directions, the coefficients can move without a change in any prediction.
    directions = np.eye(len(is_kept))[:, ~is_kept]
    directions[is_kept] = -np.linalg.solve(information[is_kept][:, is_kept], information[is_kept][:, ~is_kept])
    sizes = np.outer(np.linalg.norm(to_own_units, axis=1), np.linalg.norm(directions, axis=0))
    return (np.abs(to_own_units @ directions) <= 1e-7 * sizes).all(axis=1)


def _read(sent: Any, table: Any) -> OwnEstimates:
    own = TypeAdapter(OwnEstimates).validate_python([sent["estimates"], sent["errors"]])
    if own.estimates.keys() != own.errors.keys():
        raise ValueError("an estimate lacks its error")
    return own


SITE_ESTIMATES = SampleQuestion(rules.SITE_ESTIMATES, EstimatesRequest, _own_estimates, _read)
