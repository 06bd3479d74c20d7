"""What a regression discloses."""

from fedjax_ssp.config import Config
from fedjax_ssp.disclosure import limits
from fedjax_ssp.disclosure.regression import MAX_LEVERAGE, MIN_ROWS_PER_TERM
from fedjax_ssp.disclosure.studies.common import SUMMARY, WITHOUT_DP_SGD, outcome_of
from fedjax_ssp.disclosure.studies.declarations import Output, QuestionRule, StudyKind, fields_of
from fedjax_ssp.disclosure.studies.evaluate import OF_SCORING

FITTING_SUMS = Output(
    "Sums that fit the model",
    # `totals` is one array of numbers. Secure aggregation sends it as `masked`, and the mask's seed for the helper as
    # `seal`, which the coordinator cannot open.
    fields_of("derivatives", "totals masked seal"),
    "Sums over your people that are needed to fit the model, at most {iterations} times. No row is sent. {sums_risk} "
    "The sums include the exact numbers of rows, of people, and of rows with the outcome, such as the illness. The "
    "coordinator's files keep only rounded numbers if yours are rounded, but the exact ones could be worked out from "
    "the sums or from the fitted model.",
    f"This site refuses a model for which it has fewer than {MIN_ROWS_PER_TERM} rows for each term. A term is a "
    "number that the model estimates, such as the effect of age.",
    (WITHOUT_DP_SGD,),
)
MODEL_CHECKS = Output(
    "Checks on the model",
    (*fields_of("terms", "totals masked seal"), *fields_of("leverage", "totals masked seal")),
    "The exact number of rows that are left out for a missing value, even if it is 1. Whether one person has too much "
    "influence on the fit. Some counts of people, which are exact up to {K_less_1} and are otherwise sent as {K}: "
    "those with and without the outcome; for each term, those who differ from its usual value; and for a model of one "
    "column, those with each category and outcome. If fewer than {K} differ from a usual value, that value is sent.",
    "The coordinator's program stops the fit if a term or an outcome rests on fewer than {K} people over all the "
    "sites, or if the fit for one person would mostly repeat that person's own outcome "
    f"(a leverage over {MAX_LEVERAGE}).",
    (WITHOUT_DP_SGD,),
)

DERIVATIVES = QuestionRule("derivatives", (FITTING_SUMS,), limits.iterations, is_sum=True)
TERMS = QuestionRule("terms", (MODEL_CHECKS,), lambda config: limits.CHECKS, is_sum=True)
LEVERAGE = QuestionRule("leverage", (MODEL_CHECKS,), lambda config: limits.CHECKS, is_sum=True)


def _purpose_of_regression(config: Config) -> str:
    regression = f"{config.model.family} regression" if config.model.family else "regression"
    return f"to fit a {regression} of {outcome_of(config)}"


REGRESSION = StudyKind("newton", _purpose_of_regression, SUMMARY, (DERIVATIVES, TERMS, LEVERAGE, *OF_SCORING))
