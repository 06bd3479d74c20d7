"""The config of `evaluate`."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedjax_ssp.analysis.settings.common import accepted_by, refuse_analysis
from fedjax_ssp.config import Config, flatten, keys_where, load_config, with_keys
from fedjax_ssp.disclosure.studies import EVALUATE
from fedjax_ssp.errors import InputError
from fedjax_ssp.setup.refusals import all_keys_but, refuse

if TYPE_CHECKING:  # `describe` needs neither JAX nor SciPy
    from fedjax_ssp.models.trained import TrainedModel


def for_validation(model: "TrainedModel", overrides: Mapping[str, Any], source: Path | None = None) -> Config:
    """Return the config that reads new rows with the model's own columns. `source` is a local file with the rows."""
    model._require_whole()
    encoding, trained = model._encoding, model._config
    if model._is_language_model:
        raise InputError(
            "evaluate: a language model is scored on a file of this machine, and not at sites or on arrays"
        )
    if (encoding.classes and encoding.label_shape) or encoding.labels.layout:
        raise InputError("evaluate: is for a model that gives each example one class, a quantity or a hazard")
    trained_with = flatten(trained)
    keys = {key: trained_with[key] for key in keys_where(lambda key: key.kept_for_new_rows)}
    keys["data.task"] = model._family.task
    keys["data.features"] = [column.name for column in encoding.tabular.columns or ()]
    keys["data.categories"] = [column.name for column in encoding.tabular.columns or () if column.categories]
    keys |= {key: value for key, value in trained_with.items() if key.startswith("model.")}
    keys |= {"privacy.public": trained.privacy.public, "privacy.smallest_cell": trained.privacy.smallest_cell}
    keys |= {"model.start_from": None, "model.loss": None, "model.metrics": [], "model.reference": {}}
    as_trained = flatten(load_config(None, keys))
    config = load_config(None, keys | dict(overrides))
    refuse_analysis(config, EVALUATE.name)
    idle = all_keys_but(_taken_by_evaluate(model), "evaluate scores the model as it was saved, on the rows it is given")
    changed = [key for key, value in flatten(config).items() if value != as_trained[key]]
    refuse({key: idle[key] for key in changed if key in idle})
    return with_keys(config, {"data.source": str(source)}) if source else config


def _taken_by_evaluate(model: "TrainedModel") -> list[str]:
    """Return the keys that may say how the new rows differ from the training data."""
    encoding = model._encoding
    taken = [*accepted_by(EVALUATE.name), "data.group_column"]
    if encoding.tabular.columns or encoding.text.column:
        taken += ["data.label_column", "data.device_column", "data.columns", "data.ignore_columns", "data.missing"]
    if encoding.tabular.columns:
        taken += ["data.levels", "data.accept_differences"]
    if encoding.text.column:
        taken.append("data.text_column")
    if encoding.labels.time_column:
        taken += ["data.time_column", "data.positive"]
    return taken
