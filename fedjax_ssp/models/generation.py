"""Generates tokens, one after another."""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_ssp.core.variables import Variables
from fedjax_ssp.models.blocks import Weights, stacked
from fedjax_ssp.models.decoder import Cache, Decoder
from fedjax_ssp.models.network import Network

# the tokens so far, which are one more at each call -> the logits of the next
Predict = Callable[[list[int]], jax.Array]
_MIN_LENGTH = 16


def continuation(
    predict: Predict, prompt: list[int], allowed: slice, ends: Collection[int], temperature: float, seed: int
) -> Iterator[int]:
    """Yield tokens from the `allowed` range, and stop before any token in `ends`."""
    tokens, rng = list(prompt), np.random.default_rng(seed)
    while True:
        logits = np.asarray(predict(tokens), float)[allowed]
        # The largest of the logits plus Gumbel noise is a draw from their softmax.
        token = allowed.start + int(np.argmax(logits + temperature * rng.gumbel(size=len(logits))))
        if token in ends:
            return
        tokens.append(token)
        yield token


class Predictor:
    """Predicts the next token. A decoder uses a KV cache; any other model rereads its last `context` tokens."""

    def __init__(self, network: Network, variables: Variables, context: int) -> None:
        self._context = context
        self._backbone = network.backbone
        self._variables = jax.device_put(variables)
        self._logits_at = jax.jit(lambda variables, ids, last: network.apply(variables, ids, None)[0][0, last])
        self._decoder: tuple[Decoder, Weights, jax.Array] | None = None
        if (backbone := network.backbone) and isinstance(backbone.model, Decoder) and backbone.head:
            self._decoder = backbone.model, stacked(backbone.weights(self._variables)), backbone.head(self._variables)

    def for_text(self, longest: int) -> Predict:
        """Return the predicting function for one text of at most `longest` tokens."""
        cache = self._decoder and self._decoder[0].empty_cache(self._padded_length(longest))
        known = 0

        def predict(tokens: list[int]) -> jax.Array:
            nonlocal cache, known
            if self._decoder is None or len(tokens) > self._context:
                window = tokens[-self._context :]
                # A module of the user's own may take only the length that it was trained on.
                length = self._padded_length(longest) if self._backbone else self._context
                return self._logits_at(self._variables, _padded(window, length), len(window) - 1)
            new = tokens[known:]
            ids = _padded(new, 1 if known else self._padded_length(len(new)))
            logits, cache = _continued(*self._decoder, ids, cache, known, len(new) - 1)
            known = len(tokens)
            return logits

        return predict

    def _padded_length(self, tokens: int) -> int:
        """Return the length to pad to. It is a power of two, so that few programs are compiled."""
        return min(self._context, max(_MIN_LENGTH, 1 << (tokens - 1).bit_length()))


def _padded(tokens: list[int], length: int) -> np.ndarray:
    return np.array([tokens + [0] * (length - len(tokens))], np.int32)


@partial(jax.jit, static_argnums=0, donate_argnums=4)
def _continued(
    model: Decoder, weights: Weights, head: jax.Array, ids: jax.Array, cache: Any, start: jax.Array, last: jax.Array
) -> tuple[jax.Array, Cache]:
    with jax.default_matmul_precision("highest"):  # a TPU would multiply in bfloat16
        states, cache = model.continued(weights, ids, cache, start)
        return jnp.dot(head, states[0, last]), cache
