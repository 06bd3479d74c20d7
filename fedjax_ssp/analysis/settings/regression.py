"""The config of a regression."""

from fedjax_ssp.analysis.settings.common import accepted_by, family_named, refuse_analysis
from fedjax_ssp.config import Config, given_keys, with_keys
from fedjax_ssp.disclosure.studies import REGRESSION
from fedjax_ssp.errors import Declined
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
    given = given_keys(config)
    if given.get("model.name", "linear") != "linear":
        raise Declined(f"model.name: newton fits a linear model, and no {config.model.name}")
    if config.runtime.engine not in ("simulator", "sites"):
        raise Declined("runtime.engine: newton runs on local files, or with serve")
    has_bins = bool(config.data.bins)  # a scorecard's many terms need a ridge, and it must score every row
    wanted = {"model.name": "linear", "data.test_share": 0.0, "data.standardise": True, "data.validation_share": 0.0}
    wanted |= {"model.ridge": float(has_bins), "model.missing_values": "mark" if has_bins else "drop"}
    defaults = {key: value for key, value in wanted.items() if given.get(key) is None}
    return with_keys(config, defaults | _task_for_family(config) | {"eval.keep": "last"})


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
