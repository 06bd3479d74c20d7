"""Computes how a table model's output changes along each column that has a spline."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fedjax_ssp.models.references import average_row
from fedjax_ssp.models.trained import TrainedModel

_CURVE_POINTS = 41


def fitted_shapes(model: TrainedModel, std_errors: Callable[[np.ndarray], np.ndarray] | None = None) -> dict[str, Any]:
    """Return the effect at each knot of a linear spline, and along a cubic one, relative to the column's mean.

    The other columns stay at their means and their reference levels. `std_errors` takes raw rows, and returns the
    standard error of each later row's difference from the first.
    """
    encoding, formula = model._encoding, model._config.expressions.formula
    points = {column.name: column.knots for column in encoding.tabular.columns or () if column.knots}
    for factor in formula.factors if formula else ():
        if factor.knots:
            points[factor.column] = np.linspace(factor.knots[0], factor.knots[-1], _CURVE_POINTS).tolist()
    if not points or len(encoding.classes or ()) > 2 or model._variables.has_personal_weights:
        return {}
    usual, names = average_row(encoding, model._config.model.reference), np.array(encoding.tabular.names)
    rows = [usual, *(np.where(names == name, value, usual) for name, values in points.items() for value in values)]
    outputs = np.asarray(model._forward(encoding.store(np.array(rows))))
    logits = encoding.logits(outputs)
    effects = outputs.ravel() if logits is None else logits[:, 1] - logits[:, 0]
    series = [effects[1:] - effects[0], *([std_errors(np.array(rows, float))] if std_errors else [])]
    parts = np.split(np.array(series), np.cumsum([len(values) for values in points.values()]), axis=1)
    written = model._config.expressions.written
    columns = {
        written.get(name, name): [values, *part.tolist()]
        for (name, values), part in zip(points.items(), parts, strict=False)
    }
    return {"shapes": {"unit": model._family.predictor, "columns": columns}}
