"""Logistic regression, for two classes."""

from typing import Any

import numpy as np
from scipy.special import expit

from fedjax_ssp.models.families.family import Family, Likelihood


class LogisticLikelihood(Likelihood):
    """The loss is the negative log-likelihood of labels that are 0 or 1."""

    def __init__(self, x: Any, y: np.ndarray, coefficients: np.ndarray) -> None:
        super().__init__(x)
        against = (1 - 2 * y) * (x @ coefficients)  # the log-odds of the class that a row does not have
        self.residuals = (1 - 2 * y) * expit(against)
        self.loss = np.logaddexp(0, against).sum()
        self.weights = expit(against) * expit(-against)


LOGISTIC = Family(
    name="logistic",
    title="logistic",
    likelihood=LogisticLikelihood,
    task="classification",
    outcome="classes",
    predictor="Log-odds",
    inverse_link=expit,
    onnx_inverse_link="Softmax",  # the model has a logit for each class
    ratio="Odds ratio",
    outcome_cells=lambda y: y,
    reveals_crosstab=True,
)
