"""A trained model, as users ask it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np

from fedjax_ssp.data.dataset import checked_inputs, in_column_order
from fedjax_ssp.data.encoding import Encoding, encode_text
from fedjax_ssp.errors import InputError
from fedjax_ssp.models.network import Network, Variables

_PREDICTION_BATCH = 256


@dataclass(frozen=True)
class TrainedModel:
    """The global model, with the way from raw features to the user's own labels."""

    _network: Network
    _variables: Variables
    _encoding: Encoding

    @property
    def variables(self) -> dict[str, Any]:
        """Every collection: `params`, and for example `batch_stats`."""
        return self._variables.collections()

    @property
    def params(self) -> dict[str, Any]:
        return self.variables["params"]

    @cached_property
    def module(self) -> Any:
        """The Flax module with these values: an NNX one in evaluation mode, or a bound Linen one."""
        return self._network.bind(jax.tree.map(jax.numpy.asarray, self._variables))

    @property
    def classes(self) -> list[Any] | None:
        """The label of each output, or None for a regression."""
        return self._encoding.classes

    @property
    def columns(self) -> list[str] | None:
        """The features' names in order, if it was trained on a table."""
        return self._encoding.columns

    def outputs(self, x: Any) -> Any:
        """The model's own outputs, such as logits, for raw examples. A model with several gives them all."""
        x = self._encoding.store(self._checked(x))
        parts = [
            self._forward(self._variables, x[at : at + _PREDICTION_BATCH]) for at in range(0, len(x), _PREDICTION_BATCH)
        ]
        return jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)

    def predict(self, x: Any) -> Any:
        """Labels as the user wrote them, or regression values, for raw examples."""
        return self._encoding.decode(self.outputs(x))

    @cached_property
    def _forward(self) -> Any:
        apply, encoding = self._network.apply, self._encoding
        return jax.jit(lambda variables, x: encoding.in_label_units(apply(variables, encoding.finish(x), None)[0]))

    def _checked(self, x: Any) -> np.ndarray:
        encoding, shape = self._encoding, self._encoding.input_shape
        if encoding.alphabet and np.asarray(x).dtype.kind == "U":
            return encode_text(np.ravel(x).tolist(), encoding.alphabet, shape[0])
        given = x = in_column_order("predict", x, encoding.columns)
        x = checked_inputs("predict", "x", x)
        if x[0].size != np.prod(shape) or (x.ndim > 2 and len(shape) > 1 and x.shape[1:3] != shape[:2]):
            raise InputError(
                f"predict: the model takes rows of examples of shape {shape}, but x has shape {np.shape(given)}"
            )
        if encoding.pixels and x.dtype.kind == "f" and x.max() <= 1:
            raise InputError("predict: the model was trained on uint8 pixels from 0 to 255; give it those, unscaled")
        if x.dtype == np.uint8 and not encoding.pixels and encoding.tokens is None and len(shape) > 1:
            x = x / 255
        return x.reshape(len(x), *shape)
