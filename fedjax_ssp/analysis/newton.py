"""Newton's method on the devices' summed derivatives, which gives the pooled fit or says why there is none."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, stats

from fedjax_ssp.analysis.design import Design
from fedjax_ssp.analysis.sums import DERIVATIVES, Add, Totals
from fedjax_ssp.errors import RunError

MAX_EXCHANGES = 50  # of one fit
_FEW_CLUSTERS = 50  # below which robust errors get the small-sample factor
# Of twice the fall in the loss that the next step promises. Below the second, that step is a millionth of an error.
_FLAT, _CONVERGED = 1e-7, 1e-12
_NEARLY_FLAT = 1e-3  # where the fit goes on under a ridge anyway
# A step that moves the rows' log-odds by this much in all, and gains nothing, leads to infinity.
_LONG_STEP = 1e-2
_COLLINEAR, _MAX_NAMED = 1e-11, 8
_ADVICE = "Leave a column out with data.features or data.ignore_columns, or go on with model.ridge."


class Fit(NamedTuple):
    """In the units of the model's features. A term that has no estimate has the coefficient 0."""

    coefficients: np.ndarray
    covariance: np.ndarray
    inverse: np.ndarray  # of the Hessian, with any ridge
    is_estimated: np.ndarray
    totals: Totals  # at the optimum
    is_robust: bool
    notes: list[str]
    losses: list[float]  # at each exchange, for a row


class _Outcome(NamedTuple):
    coefficients: np.ndarray
    totals: Totals
    runaway: np.ndarray | None = None  # the direction in which the loss falls for ever
    has_converged: bool = True


def fit(design: Design, ridge: float, add: Add, is_reference: np.ndarray) -> Fit:
    """Fit the terms, but for those that stand in for a reference level that no row has.

    A fit with a ridge comes after one without, which shows whether the data alone settle it.
    """
    losses: list[float] = []

    def at(coefficients: np.ndarray, by_person: bool = False) -> Totals:
        totals = Totals.of(add(DERIVATIVES, coefficients=coefficients, by_person=by_person), len(coefficients))
        losses.append(totals.loss / max(totals.rows, 1))
        return totals

    start = at(np.zeros(len(design.terms)))
    _require_enough(design, start, ridge)
    information = np.diag(start.matrix)
    varies = information > 1e-20 * information.max()
    if not varies.any():
        raise RunError("No term varies within a site, so there is nothing to fit.")
    where = "within a site, among those at risk" if design.family == "cox" else "among the rows that are used"
    notes = [f"No estimate for {_named(design, ~varies)}: no variation {where}."] * (not varies.all())
    varies &= ~is_reference

    def report(problem: str, advice: str = _ADVICE) -> None:
        if not ridge:
            raise RunError(f"{problem} {advice}")
        notes.append(f"{problem} The ridge alone settles that.")

    every = np.eye(len(varies))[:, varies] / np.sqrt(information[varies])
    sizes, directions = np.linalg.eigh(every.T @ start.matrix @ every)
    if (is_null := sizes < _COLLINEAR).any():
        involved = np.linalg.norm((every @ directions[:, is_null]) * np.sqrt(information.clip(min=0))[:, None], axis=1)
        involved *= [term.kind != "intercept" for term in design.terms]  # whose part depends on the centring
        report(f"These terms are collinear, so that one follows from the others: {_named(design, involved > 1e-4)}.")
    outcome = _minimise(
        design, at, start, every @ directions[:, ~is_null], 0 * information, _NEARLY_FLAT if ridge else _FLAT
    )
    if outcome.runaway is not None:
        reach = (
            np.abs(outcome.runaway)
            * np.sqrt(information.clip(min=0))
            * [one.kind != "intercept" for one in design.terms]
        )
        report(
            "Separation: the outcome of some rows follows with certainty from "
            f"{_named(design, reach > 0.05 * reach.max())}, so that an estimate is infinite."
        )
    elif not outcome.has_converged:
        report(f"The fit did not converge in {MAX_EXCHANGES} exchanges.")

    penalty = ridge * np.array([term.kind != "intercept" for term in design.terms])
    if ridge and not (outcome := _minimise(design, at, start, every, penalty)).has_converged:
        raise RunError(f"The fit did not converge in {MAX_EXCHANGES} exchanges. Raise model.ridge.")
    totals = outcome.totals
    inverse = every @ np.linalg.inv(every.T @ (totals.matrix + np.diag(penalty)) @ every) @ every.T
    covariance = inverse
    if is_robust := totals.people < totals.rows:
        covariance = inverse @ at(outcome.coefficients, by_person=True).matrix @ inverse
        covariance *= _small_sample_factor(design, totals, varies.sum())
    elif design.family == "linear":
        covariance = inverse * 2 * totals.loss / max(totals.rows - varies.sum(), 1)
    return Fit(outcome.coefficients, covariance, inverse, varies, totals, is_robust, notes, losses)


def _small_sample_factor(design: Design, totals: Totals, terms: int) -> float:
    """With few clusters the sandwich is too small. For Cox's model, the usual factor counts only the clusters."""
    if totals.people >= _FEW_CLUSTERS:
        return 1.0
    factor = totals.people / max(totals.people - 1, 1)
    return factor if design.family == "cox" else factor * (totals.rows - 1) / max(totals.rows - terms, 1)


def coefficient_rows(design: Design, fitted: Fit, ridge: float) -> list[dict[str, Any]]:
    """Intervals are at 95%. A ridge shrinks the estimates, so a test against zero would not hold its level."""
    matrix, shift = design.to_own_units()
    estimates = matrix @ fitted.coefficients + shift
    errors = np.sqrt(((matrix @ fitted.covariance) * matrix).sum(axis=1).clip(min=0))
    has_dispersion = design.family == "linear" and not fitted.is_robust
    law = stats.t(max(fitted.totals.rows - fitted.is_estimated.sum(), 1)) if has_dispersion else stats.norm()
    reach = float(law.ppf(0.975))
    rows = []
    for term, estimate, error, is_estimated in zip(
        design.terms, estimates.tolist(), errors.tolist(), fitted.is_estimated, strict=True
    ):
        row = {
            "estimate": estimate,
            "std_error": error,
            "ci_low": estimate - reach * error,
            "ci_high": estimate + reach * error,
        }
        p_value = None if ridge or not error else float(2 * law.sf(abs(estimate / error)))
        rows += [{"term": term.name, **row, "p_value": p_value}] * bool(is_estimated)
    return rows


def _require_enough(design: Design, start: Totals, ridge: float) -> None:
    fewer = "Rows that lack a value are left out: see data.features and model.missing_values."
    if start.rows <= (0 if ridge else len(design.terms)):
        raise RunError(f"{start.rows:,.0f} rows cannot settle {len(design.terms)} terms. {fewer}")
    if design.family != "linear" and (not start.events or (design.family == "logistic" and start.events == start.rows)):
        raise RunError(f"All {start.rows:,.0f} rows have the same outcome. See data.positive. {fewer}")


def _minimise(
    design: Design,
    at: Callable[[np.ndarray], Totals],
    totals: Totals,
    basis: np.ndarray,
    penalty: np.ndarray,
    flat: float = 0,
) -> _Outcome:
    """From zero, along the columns of `basis`. A step that raises the loss is halved."""
    coefficients, first, step = np.zeros(len(penalty)), totals.matrix, None
    for exchange in range(MAX_EXCHANGES):
        if step is None:
            gradient, hessian = totals.gradient + penalty * coefficients, totals.matrix + np.diag(penalty)
            try:
                step = -basis @ linalg.cho_solve(linalg.cho_factor(basis.T @ hessian @ basis), basis.T @ gradient)
            except linalg.LinAlgError:  # no row is left that is in doubt
                return _Outcome(coefficients, totals, coefficients, False)
            promise, is_long = -gradient @ step, step @ first @ step > _LONG_STEP
            if exchange if design.family == "linear" else promise < _CONVERGED and not is_long:
                return _Outcome(coefficients + step, totals)
            if design.family != "linear" and promise < flat and is_long:
                return _Outcome(coefficients, totals, step, False)
        trial = at(moved := coefficients + step)
        before, after = totals.loss + penalty @ coefficients**2 / 2, trial.loss + penalty @ moved**2 / 2
        if math.isfinite(after) and after <= before + 1e-11 * abs(before):
            coefficients, totals, step = moved, trial, None
        else:
            step = step / 2
    return _Outcome(coefficients, totals, None, False)


def _named(design: Design, among: np.ndarray) -> str:
    names = [term.name for term, is_among in zip(design.terms, among, strict=True) if is_among]
    return ", ".join(names[:_MAX_NAMED]) + (f" and {len(names) - _MAX_NAMED:,} more" if len(names) > _MAX_NAMED else "")
