"""Linear regression, by least squares."""

from typing import Any

import numpy as np

from fedjax_ssp.models.families.family import Family, Likelihood, squared_errors


class LinearLikelihood(Likelihood):
    """The loss is half the sum of the squared errors."""

    def __init__(self, x: Any, y: np.ndarray, coefficients: np.ndarray) -> None:
        super().__init__(x)
        self.residuals = x @ coefficients - y
        self.loss = self.residuals @ self.residuals / 2
        self.weights = np.ones(len(y))


LINEAR = Family(
    name="linear",
    title="linear",
    likelihood=LinearLikelihood,
    task="regression",
    outcome="a number",
    predictor="Prediction",
    is_least_squares=True,
    loss_factor=2,
    row_scores={"loss": squared_errors},
)
