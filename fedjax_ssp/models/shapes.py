"""Computes how a table model's output changes along each column that has a linear spline."""

from typing import Any

import numpy as np

from fedjax_ssp.models.trained import TrainedModel


def fitted_shapes(model: TrainedModel) -> dict[str, Any]:
    """Return the effect at each knot, relative to the column's mean.

    The other columns stay at their means and their first categories.
    """
    encoding = model._encoding
    binned = {index: column for index, column in enumerate(encoding.tabular.columns or ()) if column.knots}
    if not binned or len(encoding.classes or ()) > 2 or model._variables.has_personal_weights:
        return {}
    usual = np.array([mean for mean, _ in encoding.scaling_of_columns], float)
    rows = [usual]
    for index, column in binned.items():
        rows += [np.where(np.arange(len(usual)) == index, knot, usual) for knot in column.knots or ()]
    outputs = np.asarray(model._forward(encoding.store(np.array(rows))))
    logits = encoding.logits(outputs)
    effects = outputs.ravel() if logits is None else logits[:, 1] - logits[:, 0]
    parts = np.split(effects[1:] - effects[0], np.cumsum([len(column.knots or ()) for column in binned.values()]))
    columns = {column.name: [column.knots, part.tolist()] for column, part in zip(binned.values(), parts, strict=False)}
    return {"shapes": {"unit": model._family.predictor, "columns": columns}}
