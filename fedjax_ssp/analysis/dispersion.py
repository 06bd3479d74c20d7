"""Checks whether counts vary more than a model's standard errors assume."""

import numpy as np
from scipy import special

from fedjax_ssp.analysis.ask import Ask
from fedjax_ssp.analysis.estimates import in_own_units
from fedjax_ssp.analysis.stages import AgreedTable, Fitted
from fedjax_ssp.analysis.sums import DERIVATIVES, DerivativesRequest, Totals

_HIGH, _SIGNIFICANT = 1.1, 0.01  # for a ratio of variances, and for the chi-squared test's p


def overdispersion_notes(ask: Ask[AgreedTable], stages: Fitted) -> list[str]:
    """Return a warning if the Pearson dispersion is high, and robust standard errors confirm it.

    The dispersion alone misleads where expected counts are tiny: one early death makes it huge under a person-time
    offset, though the standard errors are right.
    """
    design, fitted = ask.subject.design, stages.outcome
    if not design.family.reports_dispersion or fitted.is_robust or fitted.dispersion <= _HIGH:
        return []
    if special.chdtrc(fitted.degrees_of_freedom, fitted.totals.pearson) >= _SIGNIFICANT:
        return []
    request = DerivativesRequest(coefficients=fitted.coefficients, by_person=True)
    middle = Totals.of(ask.total(DERIVATIVES, request), len(design.terms)).matrix
    robust = fitted._replace(covariance=fitted.inverse @ middle @ fitted.inverse)
    sandwich, usual = (np.diag(in_own_units(design, fit)[1])[fitted.is_estimated] for fit in (robust, fitted))
    if np.median(ratios := sandwich / usual) <= _HIGH:
        return []
    factors = " to ".join(dict.fromkeys(f"{ratio**0.5:.2f}" for ratio in (ratios.min(), ratios.max())))
    return [
        f"Overdispersion: the Pearson dispersion is {fitted.dispersion:.3g}, and the model assumes 1. So the standard "
        f"errors, intervals and p-values are too small. Robust standard errors are {factors} times as large. To get "
        'them, set model.weights = "1".'
    ]
