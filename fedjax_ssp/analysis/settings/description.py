"""The config of `describe`."""

from fedjax_ssp.analysis.settings.common import accepted_by, family_named, refuse_analysis
from fedjax_ssp.config import Config, flatten, given_keys, load_config
from fedjax_ssp.disclosure.studies import DESCRIBE
from fedjax_ssp.errors import InputError
from fedjax_ssp.setup.idle_data_keys import because
from fedjax_ssp.setup.refusals import changed_among, refuse


def for_description(config: Config) -> Config:
    """Return a config without the keys of models and training, so that a site approves no more than is read."""
    refuse_analysis(config, DESCRIBE.name)
    accepted = accepted_by(DESCRIBE.name)
    keys = {key: value for key, value in given_keys(config).items() if key in accepted}
    if config.data.task == "next_token":
        raise InputError("data.task: describe is for the columns of a table, and not for texts")
    for_texts_and_images = [key for key in flatten(config) if key.startswith("data.") and key not in accepted]
    refuse(changed_among(config, because("describe is for the columns of a table", *for_texts_and_images)))
    if config.model.family and family_named(config.model.family).task == "regression":
        keys.setdefault("data.task", "regression")  # a few whole numbers are then counts, and have a mean
    keys.pop("data.test_where", None)  # a description covers the test rows too
    config_of_description = load_config(None, _outcome_keys(config) | keys | {"data.test": None, "data.bins": 0})
    if config.privacy.secure_sum and config.data.by and config_of_description.data.time_column:
        raise InputError(
            "privacy.secure_sum: describe cannot mask the sums of the log-rank test, which data.by and "
            "data.time_column ask for. Set privacy.secure_sum to 0 for this description, or leave out one of the two."
        )
    return config_of_description


def _outcome_keys(config: Config) -> dict[str, str]:
    """Return the columns to take for the outcome where no key names them. No expression of a formula is passed on."""
    if formula := config.expressions.formula:
        outcome, time = formula.outcome, formula.time
        if time and outcome.type == time.type == "column":
            return {"data.label_column": outcome.name, "data.time_column": time.name}
        if outcome.columns and not config.data.time_column:
            return {"data.label_column": outcome.columns[0]}
        return {"data.label_column": outcome.name} if outcome.type == "column" else {}
    if config.data.by and not (config.data.time_column or config.data.positive):  # Table 1 needs no outcome
        return {"data.label_column": config.data.by}
    return {}
