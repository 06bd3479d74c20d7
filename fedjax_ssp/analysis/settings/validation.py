"""The config of `evaluate`, and the keys of a regression's own validation."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedjax_ssp.analysis.settings.common import accepted_by, refuse_analysis
from fedjax_ssp.config import Config, flatten, keys_where, load_config, with_keys
from fedjax_ssp.config.formula import SITE, model_columns
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.disclosure.studies import EVALUATE
from fedjax_ssp.errors import Declined, InputError
from fedjax_ssp.inputs.text import column_name, column_names, printable
from fedjax_ssp.setup.refusals import all_keys_but, refuse

if TYPE_CHECKING:  # `describe` needs neither JAX nor SciPy
    from fedjax_ssp.models.trained import TrainedModel

_MIN_FOLDS = 3
# These shape a fit or its report, and have no part in a prediction.
_ONLY_FOR_FITTING = ("start_from", "loss", "metrics", "reference", "weights", "propensity", "site_estimates", "risk_at")
# The keys that may say how the new rows differ from the training data.
_OF_ANY_TABLE = ["data.label_column", "data.device_column", "data.columns", "data.ignore_columns", "data.missing"]
_OF_FEATURES = ["data.levels", "data.accept_differences", "data.derive", "data.where", "data.by"]
_OF_SURVIVAL = ["data.time_column", "data.positive"]


def for_validation(model: "TrainedModel", overrides: Mapping[str, Any], source: Path | None = None) -> Config:
    """Return the config that reads new rows with the model's own columns. `source` is a local file with the rows."""
    model._require_whole()
    encoding = model._encoding
    if model._is_language_model:
        raise InputError(
            "evaluate: a language model is scored on a file of this machine, and not at sites or on arrays"
        )
    if (encoding.classes and encoding.label_shape) or encoding.labels.layout:
        raise InputError("evaluate: is for a model that gives each example one class, a quantity or a hazard")
    columns = encoding.tabular.columns or []
    of_model = {
        "data.task": model._family.task,
        "data.features": [column.name for column in columns],
        "data.categories": [column.name for column in columns if column.categories],
    }
    taken = [*_OF_ANY_TABLE, *_OF_FEATURES] if columns else []
    if encoding.text.column:
        taken += [*_OF_ANY_TABLE, "data.text_column"]
    if encoding.labels.time_column:
        taken += _OF_SURVIVAL
    config = _for_new_rows(model._config, of_model, taken, overrides)
    refuse_threshold(config, encoding)
    return with_keys(config, {"data.source": str(source)}) if source else config


def for_planned_validation(trained: Config, overrides: Mapping[str, Any]) -> Config:
    """Return what `for_validation` will return for a table's model, but for its task, features and categories."""
    taken = [*_OF_ANY_TABLE, *_OF_FEATURES, *(_OF_SURVIVAL if trained.data.time_column else ())]
    config = _for_new_rows(trained, {}, taken, overrides)
    if config.eval.threshold is not None and (trained.data.time_column or trained.data.task == "regression"):
        refuse(_NO_THRESHOLD)
    return config


def _for_new_rows(trained: Config, of_model: dict[str, Any], taken: list[str], overrides: Mapping[str, Any]) -> Config:
    """Return the trained model's keys with the overrides, and refuse those that are not `taken`."""
    trained_with, defaults = flatten(trained), flatten(Config())
    keys = {key: trained_with[key] for key in keys_where(lambda key: key.kept_for_new_rows)} | of_model
    keys |= {key: value for key, value in trained_with.items() if key.startswith("model.")}
    keys |= {"privacy.public": trained.privacy.public, "privacy.smallest_cell": trained.privacy.smallest_cell}
    keys |= {key: defaults[key] for key in ("method.name", *(f"model.{name}" for name in _ONLY_FOR_FITTING))}
    as_trained = flatten(load_config(None, keys))
    if "data.derive" in overrides:
        overrides = {**overrides, "data.derive": _with_more_variables(trained, overrides["data.derive"])}
    config = load_config(None, keys | dict(overrides))
    refuse_analysis(config, EVALUATE.name)
    taken = [*accepted_by(EVALUATE.name), "data.group_column", *taken]
    idle = all_keys_but(taken, "evaluate scores the model as it was saved, on the rows it is given")
    changed = [key for key, value in flatten(config).items() if value != as_trained[key]]
    refuse({key: idle[key] for key in changed if key in idle})
    return config


def _with_more_variables(trained: Config, given: Any) -> dict[str, str]:
    """Return the model's derived variables and further ones. Another definition would make it another model."""
    own = {column_name(name): text for name, text in trained.data.derive.items()}
    more = {}
    for name, text in load_config(None, {"data.derive": given}).data.derive.items():
        if column_name(name) not in own:
            more[name] = text
        elif text.split() != own[column_name(name)].split():
            raise Declined(f"data.derive.{printable(name[:200])}: the model defines it otherwise. Choose another name.")
    return trained.data.derive | more


_NO_THRESHOLD = {"eval.threshold": "only a model of two classes predicts a risk"}


def refuse_threshold(config: Config, encoding: Encoding) -> None:
    if config.eval.threshold is not None and len(encoding.classes or ()) != 2:
        refuse(_NO_THRESHOLD)


def with_folds(config: Config, sites: int) -> Config:
    """Return the config of a served regression, with the number of folds that its approval must cover."""
    require_folds(config, sites)
    is_open = config.eval.leave_site_out and config.eval.max_folds is None
    return with_keys(config, {"eval.max_folds": sites}) if is_open else config


def require_folds(config: Config, sites: int) -> None:
    """Refuse `eval.leave_site_out` where no site can be left out."""
    keys = config.eval
    if not keys.leave_site_out:
        refuse({} if keys.max_folds is None else {"eval.max_folds": "eval.leave_site_out is off"})
        return
    refuse_masked_folds(config)
    terms = config.expressions.variables.raw_columns([*model_columns(config), *column_names(config.data.features)])
    for name in {SITE, column_name(config.data.device_column or "device")} & {*terms}:
        raise site_as_term(name)
    if sites < _MIN_FOLDS:
        raise Declined(f"eval.leave_site_out: needs {_MIN_FOLDS} sites or more, not {sites}")
    if sites > (keys.max_folds or sites):
        raise Declined(f"eval.max_folds: is {keys.max_folds}, but there are {sites} sites to leave out")


def refuse_masked_folds(config: Config) -> None:
    if config.eval.leave_site_out and config.privacy.secure_sum:
        raise Declined(
            "eval.leave_site_out: cannot go with privacy.secure_sum, since the sums with and without a site would "
            "give that site's own"
        )


def site_as_term(column: str) -> Declined:
    return Declined(
        f"eval.leave_site_out: the model uses the column {column}, so it cannot predict for a site that it has not "
        "seen. Leave that term out."
    )
