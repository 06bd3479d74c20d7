"""The record of a regression family, and the base class of its likelihood."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy import sparse

from fedjax_ssp.errors import Declined

_BLOCK_CELLS = 2**22
_log = logging.getLogger(__name__)


class RowParts(NamedTuple):
    """Each row's part in the attributes of a `Likelihood`."""

    losses: np.ndarray
    residuals: np.ndarray
    weights: np.ndarray
    pearson: np.ndarray | float = 0.0


class Likelihood:
    """A model's loss on one site's rows at given coefficients, and its derivatives.

    A subclass sets the attributes below. The rows `x` may be a sparse matrix. They are taken in blocks, so that many
    rows with many levels fit in memory.
    """

    loss: float  # the negative log-likelihood, up to a constant
    residuals: np.ndarray  # the first derivative of each row's loss by its linear predictor
    weights: np.ndarray  # the second derivative; both include any weight of the row
    pearson: float = 0.0  # the sum of the squared Pearson residuals, if the family reports its dispersion

    def __init__(self, x: Any) -> None:
        self._x = x

    def gradient(self) -> np.ndarray:
        return self._x.T @ self.residuals

    def hessian(self) -> np.ndarray:
        total = np.zeros((self._x.shape[1],) * 2)
        for rows in [slice(None)] if sparse.issparse(self._x) else row_blocks(*self._x.shape):
            weighted = self._x[rows] * np.sqrt(self.weights[rows])[:, None]
            total += dense(weighted.T @ weighted)
        return total

    def row_gradients(self) -> Any:
        """Return each row's part of the gradient, for robust errors."""
        return self._x * self.residuals[:, None]

    def weighted_rows(self, rows: Any) -> np.ndarray:
        """Return rows whose products with the inverse Hessian are their leverages."""
        return (dense(self._x[rows]) - self._centre()) * np.sqrt(self.weights[rows])[:, None]

    def leverages(self, inverse: np.ndarray) -> np.ndarray:
        """Return each row's leverage, given the inverse of the Hessian of all the sites."""
        x, centre = self._x, self._centre()
        squares = np.zeros(x.shape[0])
        for rows in row_blocks(*x.shape):
            squares[rows] = (x[rows] * (x[rows] @ inverse)).sum(axis=1)
        return self.weights * (squares - 2 * (x @ (inverse @ centre)) + centre @ inverse @ centre)

    def _centre(self) -> np.ndarray:
        return np.zeros(self._x.shape[1])


class IndependentRows(Likelihood, ABC):
    """A likelihood that is a sum over the rows. A row of weight 2 counts as two."""

    def __init__(
        self,
        x: Any,
        y: np.ndarray,
        coefficients: np.ndarray,
        offset: np.ndarray | None = None,
        row_weights: np.ndarray | None = None,
    ) -> None:
        super().__init__(x)
        parts = self._of_rows(y, linear_predictors(x, coefficients, offset))
        if row_weights is not None:
            parts = RowParts(*(part * row_weights for part in parts))
        self.loss = parts.losses.sum()
        self.residuals = parts.residuals
        self.weights = parts.weights
        self.pearson = float(np.sum(parts.pearson))

    @abstractmethod
    def _of_rows(self, y: np.ndarray, predictors: np.ndarray) -> RowParts:
        """Return each row's loss and its derivatives, before any weighting."""


def linear_predictors(x: Any, coefficients: np.ndarray, offset: np.ndarray | None) -> np.ndarray:
    return x @ coefficients if offset is None else x @ coefficients + offset


def squared_errors(y: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    return (predictions - y) ** 2


@dataclass(frozen=True, kw_only=True)
class Family:
    """All that differs between two kinds of regression. Every family has a linear predictor, `x @ coefficients`."""

    name: str  # for `model.family` and `summary.json`
    title: str  # for reports

    # The label.
    task: Literal["regression", "classification", "survival"]  # how it is read, as in `data.task`
    outcome: str  # what it must be, in words
    is_valid: Callable[[np.ndarray], np.ndarray] = np.isfinite  # which labels are in the family's domain

    # The fit.
    likelihood: Callable[..., Likelihood]  # (x, y, coefficients, any offset, any row weights) -> the derivatives
    has_log_link: bool = False  # so the fit starts at the intercept that makes the predictions add up to the labels
    # The label is standardised, one step finds the fit, and the residuals' variance scales the standard errors.
    is_least_squares: bool = False
    is_stratified: bool = False  # each site has its own baseline, in place of an intercept
    reports_dispersion: bool = False  # the likelihood gives `pearson`, to check the variance that the family assumes
    loss_factor: int = 1  # from the likelihood's loss to the loss that is reported

    # The predictions.
    predictor: str  # the name of the linear predictor
    inverse_link: Callable[[Any], Any] = lambda predictor: predictor  # from the linear predictor to the prediction
    onnx_inverse_link: str = "Identity"  # the same, as an ONNX operator
    ratio: str | None = None  # the name of exp(coefficient), if that is what people report
    # For a label that is a number, the scores that are means over rows: (labels, predictions) -> each row's value.
    # There must be a "loss". R² comes from "squared_error", or from the loss if that is not given.
    row_scores: Mapping[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = field(default_factory=dict)

    # Disclosure control.
    # Each row's cell of the outcome, which the minimum cell size protects: 1 for an event, 0 for none, -1 for no cell.
    outcome_cells: Callable[[np.ndarray], np.ndarray] | None = None
    events_title: str = "Events"  # what reports call the rows in cell 1
    reveals_crosstab: bool = False  # a fit on one column of categories gives away its table with those cells

    def require_valid(self, y: np.ndarray, extremes: Mapping[float, str]) -> None:
        """Refuse labels outside the family's domain. `extremes` is that of `LabelInfo`.

        A coordinator may see the refusal, so the row and its value go only to this machine's log.
        """
        if not self.is_valid(y).all():
            for value, place in extremes.items():
                if not self.is_valid(np.array(value)):
                    _log.warning("%s", place)
            raise Declined(
                f"model.family: {self.name} needs {self.outcome} as the label, but a row has another value. "
                "Correct it or, if it is a code for a missing value, list it in data.missing."
            )


def row_blocks(rows: int, width: int) -> list[slice]:
    """Return slices of rows, each small enough to be held as a dense matrix."""
    size = max(1, _BLOCK_CELLS // width)
    return [slice(start, min(start + size, rows)) for start in range(0, rows, size)]


def dense(matrix: Any) -> np.ndarray:
    return matrix.toarray() if sparse.issparse(matrix) else matrix
