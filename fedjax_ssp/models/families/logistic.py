"""Logistic regression, for two classes."""

import numpy as np
from scipy.special import expit

from fedjax_ssp.models.families.family import Family, IndependentRows, RowParts


class LogisticLikelihood(IndependentRows):
    """The loss is the negative log-likelihood of labels that are 0 or 1."""

    def _of_rows(self, y: np.ndarray, predictors: np.ndarray) -> RowParts:
        against = (1 - 2 * y) * predictors  # the log-odds of the class that a row does not have
        wrong = expit(against)
        return RowParts(np.logaddexp(0, against), (1 - 2 * y) * wrong, wrong * expit(-against))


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
