"""How a table model's output moves with each column that has ramps."""

from typing import Any

import numpy as np

from fedjax_ssp.models.trained import TrainedModel


def fitted_shapes(model: TrainedModel) -> dict[str, Any]:
    """At each knot, against the column's mean. The other columns stay at their means and their first categories."""
    encoding = model._encoding
    binned = {at: column for at, column in enumerate(encoding.tabular.columns or ()) if column.knots}
    if not binned or len(encoding.classes or ()) > 2 or model._variables.differs_by_device:
        return {}
    usual = np.array([mean for mean, _ in encoding.scaling_of_columns], float)
    rows = [
        usual,
        *(
            np.where(np.arange(len(usual)) == at, knot, usual)
            for at, column in binned.items()
            for knot in column.knots or ()
        ),
    ]
    outputs = np.asarray(model._forward(encoding.store(np.array(rows))))
    logits = encoding.logits(outputs)
    effects = outputs.ravel() if logits is None else logits[:, 1] - logits[:, 0]
    parts = np.split(effects[1:] - effects[0], np.cumsum([len(column.knots or ()) for column in binned.values()]))
    unit = "Log-odds" if encoding.classes else "Log hazard" if encoding.labels.time_column else "Prediction"
    columns = {column.name: [column.knots, part.tolist()] for column, part in zip(binned.values(), parts, strict=False)}
    return {"shapes": {"unit": unit, "columns": columns}}
