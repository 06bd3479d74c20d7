"""The config of a regression."""

from fedjax_ssp.analysis.settings.common import accepted_by, family_named, refuse_analysis
from fedjax_ssp.analysis.settings.inference import refuse_for_inference
from fedjax_ssp.config import Config, given_keys, with_keys
from fedjax_ssp.config.formula import SITE, factors_in, model_columns, with_formula
from fedjax_ssp.disclosure.studies import REGRESSION
from fedjax_ssp.errors import Declined
from fedjax_ssp.inputs.text import column_names
from fedjax_ssp.setup.refusals import all_keys_but, changed_among, refuse


def for_newton(config: Config) -> Config:
    """Return the config of an exact fit, with its defaults filled in."""
    refuse_analysis(config, REGRESSION.name)
    taken = accepted_by(REGRESSION.name)
    if config.data.validation_share == 0:
        taken.append("data.validation_share")
    if config.eval.keep == "auto":
        taken.append("eval.keep")
    refuse(changed_among(config, all_keys_but(taken, "newton is an exact fit of a linear model")))
    config = with_formula(config)
    given = given_keys(config)
    if given.get("model.name", "linear") != "linear":
        raise Declined(f"model.name: newton fits a linear model, and no {config.model.name}")
    if config.runtime.engine not in ("simulator", "sites"):
        raise Declined("runtime.engine: newton runs on local files, or with serve")
    has_bins = bool(config.data.bins)  # a scorecard's many terms need a ridge, and it must score every row
    wanted = {"model.name": "linear", "data.test_share": 0.0, "data.standardise": True, "data.validation_share": 0.0}
    wanted |= {"model.ridge": float(has_bins), "model.missing_values": "mark" if has_bins else "drop"}
    defaults = {key: value for key, value in wanted.items() if given.get(key) is None}
    config = with_keys(config, defaults | _task_for_family(config) | {"eval.keep": "last"})
    _require_readable_columns(config)
    _require_fitting_formulas(config)
    refuse_for_inference(config)
    return config


def _require_readable_columns(config: Config) -> None:
    """Refuse a column of the model that another key, or another term, reads otherwise."""
    keys = config.data
    taken = dict.fromkeys(column_names(keys.ignore_columns), "data.ignore_columns leaves it out")
    taken |= dict.fromkeys(column_names([keys.label_column, keys.time_column]), "that is the outcome")
    for name, key in model_columns(config).items():
        if name in taken:
            raise Declined(f"{key}: has the column {name}, but {taken[name]}")
    as_categories = {factor.column for factor in factors_in(config) if factor.is_categorical} - {SITE}
    for factor in factors_in(config):
        if factor.column in as_categories and not factor.is_categorical:
            problem = f"{factor.column} is in C() elsewhere, and a column is read in one way."
            raise factor.expression.source.mistake(factor.expression.root.start, problem)


def _require_fitting_formulas(config: Config) -> None:
    """Refuse the keys that cannot go with a formula, and the terms that the model cannot have."""
    formula, propensity = config.expressions.formula, config.expressions.propensity
    key = "model.formula" if formula else "model.propensity"
    if (formula or propensity) and config.data.bins:
        raise Declined(f"data.bins: cannot go with {key}. For a curve, write a term such as spline(age, 40, 60, 80).")
    if (formula or propensity) and config.model.missing_values == "mark":
        raise Declined(
            f"model.missing_values: mark cannot go with {key}. To keep the rows that lack bmi, "
            "write the terms coalesce(bmi, 0) + missing(bmi)."
        )
    for term in [term for part in (formula, propensity) if part for term in part.terms]:
        if len({factor.column for factor in term}) < len(term):
            problem = "this multiplies a column by its own spline."
            raise term[-1].expression.source.mistake(term[-1].expression.root.start, problem)
    if propensity and propensity.time:
        raise Declined("model.propensity: its outcome is a treatment with two values, and no Surv()")
    has_site = formula and any([factor.column for factor in term] == [SITE] for term in formula.terms)
    if has_site and config.data.time_column:
        raise Declined(
            "model.formula: Cox's model gives each site its own baseline, so site cannot be a term by itself. For "
            "effects by site, write treated + treated:site. If the column means something else, give it another name "
            "in data.derive."
        )


def _task_for_family(config: Config) -> dict[str, str]:
    """Return the `data.task` that `model.family` implies, and refuse the keys that contradict the family."""
    if config.model.family is None:
        return {}
    family, keys = family_named(config.model.family), config.data
    needs = f"model.family: {family.name} needs {family.outcome}"
    if bool(keys.time_column) != (family.task == "survival"):
        raise Declined(f"{needs}, but data.time_column is {'set' if keys.time_column else 'not set'}")
    if keys.task not in ("auto", family.task):
        raise Declined(f"{needs}, but data.task is {keys.task}")
    if family.task != "regression":
        return {}  # `data.task` would switch off the checks for misspelt classes
    if keys.positive:
        raise Declined(f"{needs}, but data.positive makes classes of the label")
    return {"data.task": "regression"}  # or else a few whole numbers would be read as classes
