"""What a finished run returns."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_ssp.config import Config
from fedjax_ssp.inputs.paths import Url
from fedjax_ssp.models.trained import TrainedModel


@dataclass(frozen=True, repr=False)
class Result:
    """A finished run, as `train` returns it. Printing it shows its main figures and its folder.

    Args:
        model: The global model that is saved. It is the last one, unless `eval.keep` chooses the best.
        metrics: The rows of `metrics.csv`.
        summary: The content of `summary.json`.
        config: The run's config, with every default filled in.
        by_device: The rows of `by_device.csv`.
        coefficients: Under `newton`, the rows of `coefficients.csv`.
        tables: The rows of the run's further tables, by name. A regression's `tables["tests"]` is its `tests.csv`.

    Example:
        >>> result = fs.train(config=config)
        >>> result.metrics[-1]["loss"] == result.summary["loss"] < result.metrics[0]["loss"]
        True
    """

    model: TrainedModel
    metrics: list[dict[str, Any]]
    summary: dict[str, Any]
    config: Config
    by_device: list[dict[str, Any]] = field(default_factory=list)
    coefficients: list[dict[str, Any]] = field(default_factory=list)
    tables: dict[str, list[dict[str, Any]]] = field(default_factory=dict, kw_only=True)
    _curves: dict[str, Any] = field(default_factory=dict)  # for `figures`, as is the folder
    _folder: Path | Url | None = None

    @property
    def params(self) -> dict[str, Any]:
        """The saved model's parameters, as a nested dict of arrays."""
        return self.model.params

    @property
    def weights(self) -> dict[str, np.ndarray]:
        """The saved model's arrays by name. With your own trainers, this is what their `set_weights` takes."""
        return self.model.weights

    def __repr__(self) -> str:
        about = ("family", "devices", "examples") if self.config.is_exact_fit else ("stopped_by", "updates", "time")
        names = ("method", *about, "accuracy", *self.summary.get("scores", ()), "loss", "epsilon")
        figures = {name: self.summary.get(name) for name in names}
        figures["coefficients"] = len(self.coefficients) or None
        figures["folder"] = self._folder and str(self._folder)
        shown = [
            f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value!r}"
            for name, value in figures.items()
            if value is not None
        ]
        return f"Result({', '.join(shown)})"
