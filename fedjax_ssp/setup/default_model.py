"""Chooses the model if the user does not. That depends on the data, which perhaps only a site has seen."""

from collections.abc import Mapping
from typing import Any

from fedjax_ssp.config import Config, given_keys, with_keys
from fedjax_ssp.methods import nowait_plus
from fedjax_ssp.models.zoo import TableModel
from fedjax_ssp.setup.user_code import UserCode
from fedjax_ssp.storage.in_buckets import model_folder

_NAME, _ALLOWANCE = "model.name", "method.allowance"


def with_default_model(config: Config, user_code: UserCode, earlier: dict[str, Any] | None) -> Config:
    """Return the config with a `model.name` of table or auto, where that replaces the default of mlp."""
    given = {key for key, value in given_keys(config).items() if key.startswith("model.") and value is not None}
    if user_code.model is not None or _NAME in given:
        return config
    if _continues_table_model(config, user_code, earlier):
        return with_keys(config, {_NAME: "table"})
    # Other keys of `[model]`, and given weights, are written for the mlp's layers.
    is_open = not (earlier or given - {"model.metrics"} or user_code.params is not None or user_code.loss)
    # The other methods, and DP-SGD, take steps too short for the table model's hidden layers.
    is_suited = config.method.name == "nowait_plus" and not (user_code.method or config.privacy.level)
    return with_keys(config, {_NAME: "auto"}) if is_open and is_suited else config


def _continues_table_model(config: Config, user_code: UserCode, earlier: dict[str, Any] | None) -> bool:
    """Return whether the run that is resumed, or the weights to start from, are a table model's."""
    if earlier:
        return earlier["keys"].get(_NAME) == "table"
    if isinstance(given := user_code.params, Mapping):
        params = given.get("params", given)
        return isinstance(params, Mapping) and TableModel.LINEAR in params
    if not config.model.start_from:
        return False
    with model_folder(config.model.start_from, with_weights=False) as folder:
        return folder.read_manifest()["keys"].get(_NAME) == "table"


def with_default_allowance(config: Config, as_given: Config, earlier: dict[str, Any] | None) -> Config:
    """Leave a method's default allowance to the model, if that may be a table's. A resumed run keeps its own."""
    keys = config.method
    is_default = keys.allowance and keys.offer_every and not (earlier or _ALLOWANCE in given_keys(as_given))
    return with_keys(config, {_ALLOWANCE: "auto"}) if is_default and config.model.name in ("auto", "table") else config


def with_model_for_data(config: Config, is_table: bool | None) -> Config:
    """Settle a `model.name` of auto, and the allowance with it. They stay open while `is_table` is unknown."""
    name = config.model.name
    if name == "auto":
        if is_table is None:
            return config
        name = "table" if is_table else "mlp"
    keys: dict[str, Any] = {_NAME: name} if name != config.model.name else {}
    if config.method.allowance == "auto":
        # A table is short of rows, and not of steps. So a fast device's rows must not count for more than others.
        keys[_ALLOWANCE] = 1.0 if name == "table" else nowait_plus.DEFAULTS[_ALLOWANCE]
    return with_keys(config, keys) if keys else config
