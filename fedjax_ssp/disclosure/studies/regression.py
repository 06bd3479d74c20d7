"""What a regression discloses."""

from fedjax_ssp.config import Config
from fedjax_ssp.disclosure import limits
from fedjax_ssp.disclosure.regression import MAX_LEVERAGE, MIN_ROWS_PER_TERM
from fedjax_ssp.disclosure.studies.common import SUMMARY, WITHOUT_DP_SGD, outcome_of
from fedjax_ssp.disclosure.studies.declarations import Condition, Output, QuestionRule, StudyKind, fields_of
from fedjax_ssp.disclosure.studies.evaluate import OF_SCORING
from fedjax_ssp.disclosure.weights import MAX_SHARE_OF_FEW, MAX_SHARE_OF_ONE


def compares_sites(config: Config) -> bool:
    """Return whether the sites send estimates of their own. With a propensity model they do by default."""
    keys = config.model
    return bool(keys.site_estimates or keys.propensity) and not (config.privacy.secure_sum or keys.ridge)


def is_survival(config: Config) -> bool:
    formula = config.expressions.formula
    return bool(config.data.time_column or (formula and formula.time))


_WITH_PROPENSITY = Condition("only with `model.propensity`", lambda config: config.model.propensity is not None)
_WITH_SITE_ESTIMATES = Condition("only with `model.site_estimates` or `model.propensity`", compares_sites)
_OF_SURVIVAL = Condition("only for Cox's model", lambda config: is_survival(config) and not config.model.ridge)
_WITH_RISK = Condition("only with `model.risk_at`", lambda config: bool(config.model.risk_at))
_UNMASKED = Condition("not under secure aggregation", lambda config: not config.privacy.secure_sum)
_SUM = "totals masked seal"

FITTING_SUMS = Output(
    "Sums that fit the model",
    # `totals` is one array of numbers. Secure aggregation sends it as `masked`, and the mask's seed for the helper as
    # `seal`, which the coordinator cannot open.
    fields_of("derivatives", "totals masked seal"),
    "Sums over your people that are needed to fit the model, at most {iterations} times. No row is sent. {sums_risk} "
    "The sums include the exact numbers of rows, of people, and of rows with the outcome, such as the illness, "
    "and the total of any weights and of their squares. The "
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
TREATMENT_SUMS = Output(
    "Sums that fit a model of the treatment",
    tuple(field for name in ("derivatives", "terms", "leverage") for field in fields_of(f"propensity_{name}", _SUM)),
    "The same sums and checks for a first model, of who gets the treatment, with the treatment in place of the "
    "outcome. Its sums are sent at most {iterations} times more. That model gives each of your people a weight in the "
    "model of the outcome. No person's weight is sent.",
    "This site works out the weights itself. It sends no weighted sum if, among all its people, the treated or the "
    f"untreated, one person has over {MAX_SHARE_OF_ONE:.0%} of the weight, or {{K_less_1}} people have over "
    f"{MAX_SHARE_OF_FEW:.0%}. Groups that are too small for such a comparison are judged as part of the whole.",
    (WITHOUT_DP_SGD, _WITH_PROPENSITY),
)
TREATMENT_BALANCE = Output(
    "How alike the treated and the untreated are",
    (*fields_of("overlap", _SUM), *fields_of("balance", _SUM)),
    f"At most {limits.CHECKS} times for each fit: whether a few people have nearly all the weight, and the number of "
    "rows whose treatment is almost certain, rounded to a multiple of {K}. For the treated and for the untreated, "
    "the sums of the treatment model's terms and of their products, and the terms' sums after weighting.",
    "These sums carry the same risk as those that fit the model.",
    (WITHOUT_DP_SGD, _WITH_PROPENSITY),
)
OWN_ESTIMATES = Output(
    "This site's own estimates",
    fields_of("site_estimates", "estimates errors"),
    f"At most {limits.CHECKS} times, the estimate and standard error of the treatment, or of the terms that "
    "model.site_estimates names, from the model fitted to your people alone. They carry this site's name.",
    "Nothing is sent if a term or an outcome rests on fewer than {K} of your people, if one person's leverage is over "
    f"{MAX_LEVERAGE}, or if this site has fewer than {MIN_ROWS_PER_TERM} rows for each term. A term with two values "
    "is left out if 1 to {K_less_1} people share one of its values and an outcome.",
    (WITHOUT_DP_SGD, _WITH_SITE_ESTIMATES),
)
HAZARD_TRENDS = Output(
    "Sums that test whether effects change with time",
    fields_of("proportional_hazards", _SUM),
    f"At most {limits.CHECKS} times, sums like those that fit the model, in which each event counts by its time, and "
    "the sums of the events' times and of their squares. No single time is sent.",
    "If 1 to {K_less_1} of your people have had the event, this site says only that.",
    (WITHOUT_DP_SGD, _OF_SURVIVAL),
)
BASELINE_SUMS = Output(
    "The baseline hazard",
    fields_of("pooled_baseline", _SUM),
    f"At most {limits.CHECKS} times, this site's part in the pooled risk of the event by each time in model.risk_at.",
    "It is worked out at round times between which {K} people or more have had the event, and read off straight lines "
    "between those times. So no event's time follows, even from two times that are close. It ends where fewer than "
    "{K} people are still followed. If fewer than {K} have had the event, only their rounded number is used.",
    (WITHOUT_DP_SGD, _WITH_RISK),
)
OWN_BASELINE = Output(
    "This site's own baseline hazard",
    fields_of("site_baseline", "hazards"),
    f"At most {limits.CHECKS} times, the same figures for this site alone. They are published under this site's name.",
    "Nothing is sent if fewer than {K} of your people have had the event.",
    (WITHOUT_DP_SGD, _WITH_RISK, _UNMASKED),
)


def _few(config: Config) -> int:
    """Return the limit on a question that only the whole fit asks, and no fit that leaves a site out."""
    return limits.CHECKS


DERIVATIVES = QuestionRule("derivatives", (FITTING_SUMS,), limits.iterations, is_sum=True)
TERMS = QuestionRule("terms", (MODEL_CHECKS,), limits.checks, is_sum=True)
LEVERAGE = QuestionRule("leverage", (MODEL_CHECKS,), limits.checks, is_sum=True)
OF_OUTCOME = (DERIVATIVES, TERMS, LEVERAGE)
OF_TREATMENT = tuple(rule._replace(name=f"propensity_{rule.name}", discloses=(TREATMENT_SUMS,)) for rule in OF_OUTCOME)
OVERLAP = QuestionRule("overlap", (TREATMENT_BALANCE,), limits.checks, is_sum=True)
BALANCE = QuestionRule("balance", (TREATMENT_BALANCE,), _few, is_sum=True)
SITE_ESTIMATES = QuestionRule("site_estimates", (OWN_ESTIMATES,), _few)
TRENDS = QuestionRule("proportional_hazards", (HAZARD_TRENDS,), _few, is_sum=True)
POOLED_BASELINE = QuestionRule("pooled_baseline", (BASELINE_SUMS,), _few, is_sum=True)
SITE_BASELINE = QuestionRule("site_baseline", (OWN_BASELINE,), _few)
_OF_FIT = (*OF_OUTCOME, *OF_TREATMENT, OVERLAP, BALANCE, SITE_ESTIMATES, TRENDS, POOLED_BASELINE, SITE_BASELINE)


def _purpose_of_regression(config: Config) -> str:
    regression = f"{config.model.family} regression" if config.model.family else "regression"
    return f"to fit a {regression} of {outcome_of(config)}"


REGRESSION = StudyKind("newton", _purpose_of_regression, SUMMARY, (*_OF_FIT, *OF_SCORING))
