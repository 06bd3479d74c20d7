"""Linear regression, by least squares."""

import numpy as np

from fedjax_ssp.models.families.family import Family, IndependentRows, RowParts, squared_errors


class LinearLikelihood(IndependentRows):
    """The loss is half the sum of the squared errors."""

    def _of_rows(self, y: np.ndarray, predictors: np.ndarray) -> RowParts:
        residuals = predictors - y
        return RowParts(residuals**2 / 2, residuals, np.ones(len(y)))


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
