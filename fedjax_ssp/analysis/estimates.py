"""A fit's estimates in the columns' own units: the coefficients, their covariance, and joint tests."""

import math
from typing import Any

import numpy as np
from scipy import special

from fedjax_ssp.analysis.design import Design
from fedjax_ssp.analysis.newton import Fit

Row = dict[str, Any]
Tables = dict[str, list[Row]]
_SINGULAR = 1e-10  # an eigenvalue of the estimates' correlations


def in_own_units(design: Design, fitted: Fit) -> tuple[np.ndarray, np.ndarray]:
    """Return the estimates and their covariance."""
    matrix, shift = design.to_own_units()
    return matrix @ fitted.coefficients + shift, matrix @ fitted.covariance @ matrix.T


def with_interval(estimate: float, error: float, freedom: float = math.inf) -> Row:
    """Return an estimate with its 95% interval and its test against 0. At infinite `freedom`, Student's t is normal."""
    margin = float(special.stdtrit(freedom, 0.975)) * error
    return {
        "estimate": estimate,
        "std_error": error,
        "ci_low": estimate - margin,
        "ci_high": estimate + margin,
        "p_value": float(2 * special.stdtr(freedom, -abs(estimate / error))) if error else None,
    }


def coefficient_rows(design: Design, fitted: Fit, ridge: float = 0.0) -> list[Row]:
    """Return the rows of `coefficients.csv`."""
    estimates, covariance = in_own_units(design, fitted)
    errors = np.sqrt(np.diag(covariance).clip(min=0))
    freedom = _freedom(design, fitted)
    rows = [
        {"term": design.terms[place].name} | with_interval(float(estimates[place]), float(errors[place]), freedom)
        for place in np.flatnonzero(fitted.is_estimated)
    ]
    # A ridge shrinks the estimates, so a test against zero would not hold its level.
    return [row | {"p_value": None} for row in rows] if ridge else rows


def covariance_rows(design: Design, fitted: Fit) -> list[Row]:
    """Return the rows of `covariance.csv`, which has a row and a column for each coefficient."""
    places = np.flatnonzero(fitted.is_estimated)
    names = [design.terms[place].name for place in places]
    covariance = in_own_units(design, fitted)[1][np.ix_(places, places)]
    first = "(term)" if "term" in names else "term"
    return [
        {first: name} | dict(zip(names, values, strict=True))
        for name, values in zip(names, covariance.tolist(), strict=True)
    ]


def joint_tests(design: Design, fitted: Fit) -> list[Row]:
    """Return a Wald test for each factor, spline and interaction, and for each spline's departure from a line."""
    estimates, covariance = in_own_units(design, fitted)
    groups: dict[str, list[int]] = {}
    for place in np.flatnonzero(fitted.is_estimated).tolist():
        term = design.terms[place]
        if term.kind not in ("intercept", "number", "gap"):
            groups.setdefault(f"joint: {term.group}", []).append(place)
        if any(part.knots for part in term.parts):  # a spline's first piece is the variable itself, and has none
            groups.setdefault(f"non-linearity: {term.group}", []).append(place)
    freedom = _freedom(design, fitted)
    return [
        chi_squared_row(name, wald(estimates[places], covariance[np.ix_(places, places)]), len(places), freedom)
        for name, places in groups.items()
    ]


def wald(values: np.ndarray, covariance: np.ndarray) -> float | None:
    """Return the chi-squared statistic of values against 0, or None if their covariance is singular."""
    variances = np.diag(covariance)
    if not (variances > 0).all():
        return None
    errors = np.sqrt(variances)
    eigenvalues, directions = np.linalg.eigh(covariance / np.outer(errors, errors))
    if eigenvalues[0] < _SINGULAR:  # as for robust errors from fewer people than terms
        return None
    return float(np.sum((values / errors @ directions) ** 2 / eigenvalues))


def chi_squared_row(name: str, statistic: float | None, df: int, freedom: float = math.inf) -> Row:
    """Return a row of `tests.csv` for a chi-squared statistic. With finite `freedom`, its p is that of the F test."""
    if statistic is None:
        p_value = None
    elif math.isinf(freedom):
        p_value = float(special.chdtrc(df, statistic))
    else:
        p_value = float(special.fdtrc(df, freedom, statistic / df))
    return {"test": name, "statistic": statistic, "df": df, "p_value": p_value}


def _freedom(design: Design, fitted: Fit) -> float:
    """Return the degrees of freedom of the residuals' variance, if the errors rest on that, and otherwise infinity."""
    return fitted.degrees_of_freedom if design.family.is_least_squares and not fitted.is_robust else math.inf
