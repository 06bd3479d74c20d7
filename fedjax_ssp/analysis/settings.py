"""The config of each kind of analysis: its defaults, and the keys that it refuses."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedjax_ssp.config import Config, flatten, given_keys, load_config, with_keys
from fedjax_ssp.data.dataset import TOKEN_FORMS, Dataset
from fedjax_ssp.errors import Declined, InputError
from fedjax_ssp.features import EXACT_KEYS, refuse_use
from fedjax_ssp.models.trained import TrainedModel
from fedjax_ssp.setup.idle_data_keys import because, idle_data_keys, unread_keys
from fedjax_ssp.setup.idle_keys import all_keys_but, refuse, refuse_keys

# newton and evaluate list the keys that they take, so they refuse a new key of the schema until it is listed here.
_TABLE = (
    *("data.source", "data.input_feature", "data.columns", "data.device_column", "data.group_column"),
    *("data.label_column", "data.time_column", "data.task", "data.positive", "data.accept_differences"),
    *("data.features", "data.ignore_columns", "data.categories", "data.levels", "data.missing"),
)
_SITES = ("privacy.smallest_cell", "privacy.public", "runtime.sites", "runtime.min_sites", "runtime.timeout")
_FITTING = (
    *("seed", "data.test", "data.test_share", "data.standardise", "data.bins"),
    *("data.devices", "data.partition", "data.alpha", "data.labels_per_device"),
    *("method.name", "model.name", "model.ridge", "model.reference", "model.missing_values", *EXACT_KEYS),
)
# One config serves several commands, so these keys are passed over. docs/reference/idle-keys.md gives the reasons.
_PASSED_OVER_BY_NEWTON = ("fleet.", "stop.time", "stop.updates", "eval.every", "checkpoint.", "runtime.", "compare.")
_TEXTS_AND_IMAGES = (
    *("data.text_column", "data.max_tokens", "data.max_test_windows", "data.tokenizer", "data.token_type"),
    *("data.image_size", "data.pixels", "data.pool", "data.augment"),
)
READING = (
    "label_column",
    "group_column",
    "missing",
    "levels",
    "columns",
    "text_column",
    "max_tokens",
    "image_size",
    "positive",
    "time_column",
)


def for_newton(config: Config) -> Config:
    """Return the config of an exact fit, with its defaults filled in."""
    refuse_use(config, "newton")
    taken = [*_TABLE, *_SITES, *_FITTING, *_PASSED_OVER_BY_NEWTON]
    if config.data.validation_share == 0:
        taken.append("data.validation_share")
    if config.eval.keep == "auto":
        taken.append("eval.keep")
    refuse_keys(config, all_keys_but(taken, "newton is an exact fit of a linear model"))
    given = given_keys(config)
    if given.get("model.name", "linear") != "linear":
        raise Declined(f"model.name: newton fits a linear model, and no {config.model.name}")
    if config.runtime.engine not in ("simulator", "sites"):
        raise Declined("runtime.engine: newton runs on local files, or with serve")
    has_bins = bool(config.data.bins)
    wanted = {"model.name": "linear", "data.test_share": 0.0, "data.standardise": True, "data.validation_share": 0.0}
    wanted |= {"model.ridge": float(has_bins), "model.missing_values": "mark" if has_bins else "drop"}
    return with_keys(
        config, {key: value for key, value in wanted.items() if given.get(key) is None} | {"eval.keep": "last"}
    )


def refuse_unread(config: Config, data: Dataset) -> None:
    """Refuse the keys that this table would not obey. Only an exact fit deals it out, or holds rows out."""
    is_fit = config.method.name == "newton"
    refuse_keys(config, idle_data_keys(config, data) if is_fit else unread_keys(config, data))


def for_description(config: Config) -> Config:
    """Return a config without the keys of models and training, so that a site approves no more than is read."""
    refuse_use(config, "describe")
    read = ("data.", "privacy.smallest_cell", "privacy.public", "runtime.", "fleet.", "seed")
    keys = {key: value for key, value in given_keys(config).items() if key.startswith(read)}
    if config.data.task == "next_token":
        raise InputError("data.task: describe is for the columns of a table, and not for texts")
    refuse_keys(config, because("describe is for the columns of a table", *_TEXTS_AND_IMAGES))
    return load_config(None, keys | {"data.test": None, "data.bins": 0})


def for_validation(model: TrainedModel, overrides: Mapping[str, Any], source: Path | None = None) -> Config:
    """Return the config that reads new rows with the model's own columns. `source` is a local file with the rows."""
    model._require_whole()
    encoding, trained = model._encoding, model._config
    if encoding.form in TOKEN_FORMS:
        raise InputError("evaluate: this is a language model. A text is scored as the data.test of a run.")
    if (encoding.classes and encoding.label_shape) or encoding.y_layout:
        raise InputError("evaluate: is for a model that gives each example one class, a quantity or a hazard")
    task = "survival" if encoding.time_column else "classification" if encoding.classes else "regression"
    keys = {f"data.{key}": getattr(trained.data, key) for key in READING} | {"data.task": task}
    keys["data.features"] = [column.name for column in encoding.table or ()]
    keys["data.categories"] = [column.name for column in encoding.table or () if column.categories]
    keys |= {key: value for key, value in flatten(trained).items() if key.startswith("model.")}
    keys |= {"privacy.public": trained.privacy.public, "privacy.smallest_cell": trained.privacy.smallest_cell}
    keys |= {"model.start_from": None, "model.loss": None, "model.metrics": [], "model.reference": {}}
    as_trained = flatten(load_config(None, keys))
    config = load_config(None, keys | dict(overrides))
    refuse_use(config, "evaluate")
    idle = all_keys_but(_taken_by_evaluate(model), "evaluate scores the model as it was saved, on the rows it is given")
    changed = [key for key, value in flatten(config).items() if value != as_trained[key]]
    refuse({key: idle[key] for key in changed if key in idle})
    return with_keys(config, {"data.source": str(source)}) if source else config


def _taken_by_evaluate(model: TrainedModel) -> list[str]:
    """Return the keys that may say how the new rows differ from the training data."""
    encoding, taken = model._encoding, [*_SITES, "data.group_column"]
    if encoding.table or encoding.text_column:
        taken += ["data.label_column", "data.device_column", "data.columns", "data.ignore_columns", "data.missing"]
    if encoding.table:
        taken += ["data.levels", "data.accept_differences"]
    if encoding.text_column:
        taken.append("data.text_column")
    if encoding.time_column:
        taken += ["data.time_column", "data.positive"]
    return taken
