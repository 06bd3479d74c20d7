"""Splits a linear model's prediction for each row into the contributions of its columns, or of its formula's terms."""

from typing import Any, NamedTuple

import numpy as np

from fedjax_ssp.data.encoding import by_parts
from fedjax_ssp.data.tables.schema.feature_rows import features_of
from fedjax_ssp.errors import InputError
from fedjax_ssp.models.formula import LAYER, Products, factor_name, terms_with_offset, with_numpy
from fedjax_ssp.models.references import average_row
from fedjax_ssp.models.trained import TrainedModel


class Contributions(NamedTuple):
    """A row's contributions add up to its linear predictor less that of the average row."""

    names: list[str]
    values: np.ndarray  # (rows, names)


def require_explainable(model: TrainedModel) -> None:
    config, encoding = model._config, model._encoding
    if config.model.name != "linear" or config.model.pretrained or not encoding.tabular.columns:
        kind = config.model.pretrained or config.model.name
        raise InputError(
            f"--explain: is for a linear model, a formula or a scorecard of a table, and this model is {kind}"
            f"{'' if encoding.tabular.columns else ', of no table'}"
        )
    if encoding.outputs > (2 if encoding.classes else 1):
        raise InputError(f"--explain: is for one number or two classes, and this model has {encoding.outputs} outputs")


def contributions(model: TrainedModel, x: Any) -> Contributions:
    """Return the contributions for raw examples. For two classes, they are to the log-odds of the second."""
    require_explainable(model)
    config, encoding = model._config, model._encoding
    columns = encoding.tabular.columns or []
    products = Products.of(config, encoding) if config.model.formula else None
    if products:
        names = [":".join(factor_name(factor, config) for factor in term) for term in terms_with_offset(config)]
        widths = products.widths
    else:
        names, widths = [column.name for column in columns], [column.width for column in columns]
    kernel = np.asarray(model.params[LAYER if products else "Dense_0"]["kernel"], float)
    weights = kernel[:, 1] - kernel[:, 0] if encoding.classes else kernel[:, 0] * encoding.labels.deviation

    def by_term(raw: np.ndarray) -> np.ndarray:
        features = features_of(columns, encoding.store(raw)).astype(float)
        weighted = weights * (products.values(with_numpy, features, float) if products else features)
        return np.add.reduceat(weighted, np.cumsum([0, *widths])[:-1], axis=1)

    average = by_term(average_row(encoding, config.model.reference)[None])
    return Contributions(names, by_parts(by_term, model._raw(x)) - average)
