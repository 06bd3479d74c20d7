"""What a regression's formulas, offset and weights mean for the keys that say how its table is read."""

from typing import Any

from fedjax_ssp.config.whole import Config, changed_keys, with_keys
from fedjax_ssp.errors import Declined
from fedjax_ssp.expressions.formula import Factor
from fedjax_ssp.inputs.text import column_name, column_names

# The column that, if a table lacks it, holds the name of each row's site.
SITE = "site"


def with_formula(config: Config) -> Config:
    """Return the config with the label, time and features of its formula. Refuse the keys that contradict it."""
    if not (formula := config.expressions.formula):
        return config
    outcomes = {"data.label_column": formula.outcome, "data.time_column": formula.time}
    keys: dict[str, Any] = {key: outcome.name for key, outcome in outcomes.items() if outcome}
    changed = changed_keys(config)
    for key, name in keys.items():
        if column_name(changed.get(key) or name) != name:
            raise Declined(f"{key}: is {changed[key][:200]}, but model.formula has {name}. Leave the key out.")
    if config.data.features and set(column_names(config.data.features)) != set(formula.columns):
        raise Declined("data.features: differs from model.formula, which chooses the terms. Leave the key out.")
    return with_keys(config, keys | {"data.features": formula.columns})


def model_columns(config: Config) -> dict[str, str]:
    """Return the columns that a fit reads beside its outcome, even if they are no features, each with its key."""
    found = config.expressions
    by_key = {
        "model.formula": found.formula.columns if found.formula else [],
        "model.propensity": [found.propensity.outcome.name, *found.propensity.columns] if found.propensity else [],
        "model.offset": [found.offset.name] if found.offset else [],
        "model.weights": [found.weights.name] if found.weights else [],
    }
    return {name: key for key, names in by_key.items() for name in names}


def model_categories(config: Config) -> list[str]:
    """Return the columns that the formulas make categories: those in `C(…)`, and the site."""
    return [factor.column for factor in factors_in(config) if factor.is_categorical or factor.column == SITE]


def factors_in(config: Config) -> list[Factor]:
    """Return the factors of `model.formula` and of `model.propensity`."""
    found = config.expressions
    return [factor for formula in (found.formula, found.propensity) if formula for factor in formula.factors]
