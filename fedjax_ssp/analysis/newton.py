"""Newton's method on the sites' summed derivatives. It gives the fit of the pooled rows, or says why there is none."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import linalg  # scipy.stats takes half a second to import

from fedjax_ssp.analysis.design import Design
from fedjax_ssp.analysis.sums import Totals
from fedjax_ssp.disclosure.regression import first_few
from fedjax_ssp.errors import RunError

MAX_ITERATIONS = 50  # of one fit
_FEW_CLUSTERS = 50  # below which robust errors get the small-sample factor
# Thresholds of the Newton decrement, which is twice the fall in the loss that the next step promises.
_CONVERGED = 1e-12  # the next step is a millionth of a standard error
_FLAT = 1e-7
_NEARLY_FLAT = 1e-3  # is enough where the fit goes on under a ridge anyway
# A step that moves the linear predictors by this sum of squares, while the loss is flat, leads to infinity.
_LONG_STEP = 1e-2
_COLLINEAR = 1e-11  # an eigenvalue of the terms' correlations
ADVICE = "Leave a term out of model.formula or a column out of data.features, or go on with model.ridge."


class Fit(NamedTuple):
    """A fit, in the units of the model's standardised features. A term without an estimate has the coefficient 0."""

    coefficients: np.ndarray
    covariance: np.ndarray
    inverse: np.ndarray  # of the Hessian, with any ridge
    is_estimated: np.ndarray
    totals: Totals  # at the optimum
    at_zero: Totals
    is_robust: bool  # whether the covariance is the sandwich over people
    notes: list[str]
    losses: list[float]  # the mean loss at each iteration

    @property
    def degrees_of_freedom(self) -> float:
        return max(self.totals.rows - int(self.is_estimated.sum()), 1)

    @property
    def inverse_for_sites(self) -> np.ndarray:
        """The inverse of the Hessian under the sites' own weights, whose mean need not be 1."""
        return self.inverse / self.totals.mean_weight

    @property
    def dispersion(self) -> float:
        """The Pearson dispersion, which is about 1 if the outcome varies as much as the family assumes."""
        return self.totals.pearson / self.degrees_of_freedom


class _Point(NamedTuple):
    """Where a minimisation stands."""

    coefficients: np.ndarray
    totals: Totals
    has_converged: bool = False
    separation: np.ndarray | None = None  # a direction in which the loss falls for ever


def fit(
    design: Design,
    derivatives: Callable[[np.ndarray, bool], np.ndarray],
    is_reference: np.ndarray,
    is_weighted: bool,
    ridge: float = 0.0,
    advice: str = ADVICE,
) -> Fit:
    """Fit the terms. Those marked in `is_reference` stand in for a reference level that no row has, and stay at 0.

    `derivatives(coefficients, by_person)` gives the summed answers to `DERIVATIVES`. `advice` ends an error message.
    A fit with a ridge comes after one without, which shows whether the data alone determine the estimates.
    """
    family = design.family
    losses: list[float] = []

    def totals_at(coefficients: np.ndarray, by_person: bool = False) -> Totals:
        totals = Totals.of(derivatives(coefficients, by_person), len(coefficients)).at_mean_weight_one(by_person)
        losses.append(totals.loss / max(totals.rows, 1))
        return totals

    at_zero = totals_at(np.zeros(len(design.terms)))
    _require_enough(design, at_zero, ridge)
    information = np.diag(at_zero.matrix)
    varies = information > 1e-20 * information.max()
    if not varies.any():
        raise RunError("No term varies within a site, so there is nothing to fit.")
    notes = []
    if not varies.all():
        where = "within a site, among those at risk" if family.is_stratified else "among the rows that are used"
        notes.append(f"No estimate for {_named(design, ~varies)}: no variation {where}.")
    varies &= ~is_reference

    def report(problem: str) -> None:
        if not ridge:
            raise RunError(f"{problem} {advice}")
        notes.append(f"{problem} The ridge alone settles that.")

    is_slope = np.array([term.kind != "intercept" for term in design.terms])
    scales = np.sqrt(information.clip(min=0)) * is_slope  # the intercept's part in a problem depends on the centring
    basis = np.eye(len(varies))[:, varies] / np.sqrt(information[varies])
    eigenvalues, directions = np.linalg.eigh(basis.T @ at_zero.matrix @ basis)
    is_null = eigenvalues < _COLLINEAR
    if is_null.any():
        involved = np.linalg.norm(basis @ directions[:, is_null], axis=1) * scales > 1e-4
        report(f"These terms are collinear, so that one follows from the others: {_named(design, involved)}.")

    start = _start(design, at_zero, totals_at)
    # It measures a step by how far the linear predictors move. An offset can scale the Hessian at zero by any factor.
    metric = at_zero.matrix * (at_zero.rows / information[0] if family.has_log_link else 1)
    flat = _NEARLY_FLAT if ridge else _FLAT
    end = _minimise(design, totals_at, start, metric, basis @ directions[:, ~is_null], np.zeros(len(varies)), flat)
    if end.separation is not None:
        parts = np.abs(end.separation) * scales
        report(
            "Separation: the outcome of some rows follows with certainty from "
            f"{_separating(design, end.separation, parts > 0.05 * parts.max())}, so that an estimate is infinite."
        )
    elif not end.has_converged:
        report(f"The fit did not converge in {MAX_ITERATIONS} iterations.")

    penalty = ridge * is_slope
    if ridge:
        end = _minimise(design, totals_at, start, metric, basis, penalty)
        if not end.has_converged:
            raise RunError(f"The fit did not converge in {MAX_ITERATIONS} iterations. Raise model.ridge.")

    totals = end.totals
    inverse = basis @ np.linalg.inv(basis.T @ (totals.matrix + np.diag(penalty)) @ basis) @ basis.T
    is_robust = is_weighted or totals.people < totals.rows
    if is_robust:
        covariance = inverse @ totals_at(end.coefficients, by_person=True).matrix @ inverse
        covariance *= _small_sample_factor(design, totals, varies.sum())
    elif family.is_least_squares:
        covariance = inverse * 2 * totals.loss / max(totals.rows - varies.sum(), 1)
    else:
        covariance = inverse
    return Fit(end.coefficients, covariance, inverse, varies, totals, at_zero, is_robust, notes, losses)


def _require_enough(design: Design, totals: Totals, ridge: float) -> None:
    """Refuse too few rows for the terms, and rows that all have the same outcome."""
    family = design.family
    advice = "Rows that lack a value are left out: see data.features and model.missing_values."
    if totals.rows <= (0 if ridge else len(design.terms)):
        raise RunError(f"{totals.rows:,.0f} rows cannot settle {len(design.terms)} terms. {advice}")
    has_no_event = family.outcome_cells and not totals.events
    has_one_class = design.encoding.classes and totals.events == totals.rows
    if has_no_event or has_one_class:
        key = "data.label_column" if family.task == "regression" else "data.positive"
        raise RunError(f"All {totals.rows:,.0f} rows have the same outcome. See {key}. {advice}")


def _start(design: Design, at_zero: Totals, totals_at: Callable[[np.ndarray], Totals]) -> _Point:
    """Return the point at which the minimisation starts: zero, but for any intercept that the family gives."""
    coefficients = np.zeros(len(design.terms))
    if not design.family.has_log_link:
        return _Point(coefficients, at_zero)
    # For the intercept, the Hessian is the sum of the predictions, and the gradient is that less the sum of the labels.
    coefficients[0] = np.log(max(1 - at_zero.gradient[0] / at_zero.matrix[0, 0], 1e-16))
    return _Point(coefficients, totals_at(coefficients))


def _minimise(
    design: Design,
    totals_at: Callable[[np.ndarray], Totals],
    start: _Point,
    metric: np.ndarray,
    basis: np.ndarray,
    penalty: np.ndarray,
    flat: float = 0,
) -> _Point:
    """Take Newton steps along the columns of `basis`. A step that raises the loss is halved."""
    coefficients, totals = start.coefficients, start.totals
    step = None
    for iteration in range(MAX_ITERATIONS):
        if step is None:
            gradient = totals.gradient + penalty * coefficients
            hessian = totals.matrix + np.diag(penalty)
            try:
                step = -basis @ linalg.cho_solve(linalg.cho_factor(basis.T @ hessian @ basis), basis.T @ gradient)
            except linalg.LinAlgError:  # every row is predicted with certainty
                return _Point(coefficients, totals, separation=coefficients)
            decrement = -gradient @ step
            is_long = step @ metric @ step > _LONG_STEP
            if design.family.is_least_squares:
                if iteration:  # the first step is exact, and the second removes its rounding error
                    return _Point(coefficients + step, totals, has_converged=True)
            elif decrement < _CONVERGED and not is_long:
                return _Point(coefficients + step, totals, has_converged=True)
            elif decrement < flat and is_long:
                return _Point(coefficients, totals, separation=step)
        moved = coefficients + step
        trial = totals_at(moved)
        before = totals.loss + penalty @ coefficients**2 / 2
        after = trial.loss + penalty @ moved**2 / 2
        if math.isfinite(after) and after <= before + 1e-11 * abs(before):
            coefficients, totals, step = moved, trial, None
        else:
            step = step / 2
    return _Point(coefficients, totals)


def _small_sample_factor(design: Design, totals: Totals, terms: int) -> float:
    """Return the correction of a sandwich from few clusters. For Cox's model, the usual one counts only clusters."""
    if totals.people >= _FEW_CLUSTERS:
        return 1.0
    factor = totals.people / max(totals.people - 1, 1)
    return factor if design.family.is_stratified else factor * (totals.rows - 1) / max(totals.rows - terms, 1)


def _separating(design: Design, direction: np.ndarray, among: np.ndarray) -> str:
    """Name the terms that cause a separation. Where a column's levels all move together, its reference level does."""
    names = {place: design.terms[place].name for place in np.flatnonzero(among).tolist()}
    for column, reference in design.references.items():
        places = [place for place, term in enumerate(design.terms) if term.column == column]
        # The intercept moves the other way, so that only the reference level's rows change.
        moves = direction[places] if design.family.is_stratified else np.append(direction[places], -direction[0])
        if len(moves) > 1 and among[places].all() and np.allclose(moves, moves[0], rtol=0.05, atol=0):
            names = {place: name for place, name in names.items() if place not in places}
            names[places[0]] = f"{column}={reference} (the reference level)"
    return first_few(list(names.values()))


def _named(design: Design, among: np.ndarray) -> str:
    return first_few([design.terms[place].name for place in np.flatnonzero(among)])
