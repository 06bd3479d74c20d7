"""The config of each kind of analysis: its defaults, and the keys that it refuses."""

from collections.abc import Mapping
from typing import Any

from fedjax_ssp.config import Config, flatten, given_keys, load_config, with_keys
from fedjax_ssp.data.dataset import TOKEN_FORMS
from fedjax_ssp.errors import Declined, InputError
from fedjax_ssp.features import INEXACT_KEYS, refuse_use
from fedjax_ssp.models.trained import TrainedModel

# With any other value, these would promise what an exact fit does not do.
_NOT_UNDER_NEWTON = (
    *("data.class_weights", "data.text_column", "data.augment", "data.validation_share"),
    *("model.pretrained", "model.loss", "model.metrics", "model.frozen", "model.trainable", "model.start_from"),
    *("local.weight_decay", "eval.split", *INEXACT_KEYS),
)
READING = (
    "label_column",
    "group_column",
    "missing",
    "columns",
    "text_column",
    "max_tokens",
    "image_size",
    "positive",
    "time_column",
)


def for_newton(config: Config) -> Config:
    refuse_use(config, "newton")
    given, defaults = given_keys(config), flatten(Config())
    for key in (key for key in _NOT_UNDER_NEWTON if given.get(key) and given[key] != defaults[key]):
        raise Declined(f"{key}: newton is an exact fit of a linear model, and does not take it")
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


def for_description(config: Config) -> Config:
    """Only the keys that it reads, so that a site approves no more."""
    refuse_use(config, "describe")
    read = ("data.", "privacy.smallest_cell", "privacy.public", "runtime.", "fleet.", "seed")
    keys = {key: value for key, value in given_keys(config).items() if key.startswith(read)}
    if config.data.text_column or config.data.task == "next_token":
        raise InputError("describe: is for the columns of a table, and not for texts")
    return load_config(None, keys | {"data.test": None, "data.bins": 0})


def for_validation(model: TrainedModel, overrides: Mapping[str, Any]) -> Config:
    """New rows are read with the model's own columns, of the same kinds."""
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
    config = load_config(None, keys | dict(overrides))
    refuse_use(config, "evaluate")
    return config
