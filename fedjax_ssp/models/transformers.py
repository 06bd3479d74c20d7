"""The BERT and GPT-2 families as pure functions of their published weights, with low-rank adapters."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from fedjax_ssp.models import attention, blocks
from fedjax_ssp.models.blocks import Weights

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": lambda x: x / 2 * (1 + jax.lax.erf(x / 2**0.5)),  # JAX's own takes erfc, which is slower
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
}
# A block's query, key, value, attention output and its norm, then its two dense layers and their norm.
_BERT_BLOCK = (
    *("attention.self.query", "attention.self.key", "attention.self.value"),
    *("attention.output.dense", "attention.output.LayerNorm", "intermediate.dense", "output.dense", "output.LayerNorm"),
)
_DISTILBERT_BLOCK = (
    *("attention.q_lin", "attention.k_lin", "attention.v_lin"),
    *("attention.out_lin", "sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm"),
)


@dataclass(frozen=True)
class Transformer:
    family: str
    layers: int
    heads: int
    epsilon: float
    activation: Callable[[jax.Array], jax.Array]
    first_position: int
    max_tokens: int

    prefix = "transformer."  # these two are those of GPT-2 with its head
    embedding = "wte.weight"

    @staticmethod
    def from_config(config: Mapping[str, Any]) -> "Transformer":
        """Read a `config.json`. Raise ValueError for a variant that is not implemented."""

        def either(*spellings: str) -> Any:
            return config[next((name for name in spellings if name in config), spellings[0])]

        usual = {"position_embedding_type": "absolute", "scale_attn_by_inverse_layer_idx": False}
        for name, value in (usual | {"scale_attn_weights": True, "is_decoder": False}).items():
            if config.get(name, value) != value and (name, config["model_type"]) != ("is_decoder", "gpt2"):
                raise ValueError(f"{name} must be {value}")
        activation = either("hidden_act", "activation", "activation_function")
        if activation not in ACTIVATIONS:
            raise ValueError(f"its activation {activation} is not {', '.join(ACTIVATIONS)}")
        first_position = config["pad_token_id"] + 1 if "roberta" in config["model_type"] else 0
        return Transformer(
            config["model_type"],
            either("num_hidden_layers", "n_layers", "n_layer"),
            either("num_attention_heads", "n_heads", "n_head"),
            config.get("layer_norm_eps", config.get("layer_norm_epsilon", 1e-12)),
            ACTIVATIONS[activation],
            first_position,
            either("max_position_embeddings", "n_positions") - first_position,
        )

    @property
    def usual_targets(self) -> tuple[str, ...]:
        """The layers that PEFT adapts by default."""
        return {"gpt2": ("c_attn",), "distilbert": ("q_lin", "v_lin")}.get(self.family, ("query", "value"))

    def hidden_states(self, base: Weights, ids: jax.Array, fused: attention.KernelFinder | None = None) -> jax.Array:
        """Return the last layer's state of each token. Padding has the id -1."""
        dense = partial(blocks.dense, base)

        def norm(name: str, x: jax.Array) -> jax.Array:
            return standardise(x) * base[f"{name}.weight"] + base[f"{name}.bias"]

        # These are cheap to compute again for the gradient, and what they would keep for it is large.
        activation = jax.checkpoint(self.activation)
        standardise = jax.checkpoint(partial(standardised, epsilon=self.epsilon))

        is_real = ids >= 0
        # With a row for each token, the products of the gradient need no transposed copies.
        tokens = jnp.maximum(ids, 0).ravel()
        positions = jnp.maximum(is_real.cumsum(axis=1) - 1, 0).ravel() + self.first_position
        if self.family == "gpt2":
            x = jnp.take(base["wte.weight"], tokens, 0) + jnp.take(base["wpe.weight"], positions, 0)
            for block in (f"h.{number}" for number in range(self.layers)):
                qkv = jnp.split(dense(f"{block}.attn.c_attn", norm(f"{block}.ln_1", x)), 3, axis=-1)
                x += dense(f"{block}.attn.c_proj", self._attend(qkv, is_real, causal=True, fused=fused))
                x += dense(f"{block}.mlp.c_proj", activation(dense(f"{block}.mlp.c_fc", norm(f"{block}.ln_2", x))))
            return norm("ln_f", x).reshape(*ids.shape, -1)

        x = jnp.take(base["embeddings.word_embeddings.weight"], tokens, 0)
        x += jnp.take(base["embeddings.position_embeddings.weight"], positions, 0)
        if self.family != "distilbert":
            x += base["embeddings.token_type_embeddings.weight"][0]
        x = norm("embeddings.LayerNorm", x)
        for *projections, mix, first_norm, widen, narrow, second_norm in map(self._block, range(self.layers)):
            attended = self._attend([dense(name, x) for name in projections], is_real, causal=False)
            x = norm(first_norm, x + dense(mix, attended))
            x = norm(second_norm, x + dense(narrow, activation(dense(widen, x))))
        return x.reshape(*ids.shape, -1)

    def _block(self, number: int) -> list[str]:
        if self.family == "distilbert":
            return [f"transformer.layer.{number}.{name}" for name in _DISTILBERT_BLOCK]
        return [f"encoder.layer.{number}.{name}" for name in _BERT_BLOCK]

    def _attend(
        self, qkv: list[jax.Array], is_real: jax.Array, causal: bool, fused: attention.KernelFinder | None = None
    ) -> jax.Array:
        size = qkv[0].shape[-1] // self.heads
        query, key, value = (blocks.in_heads(part, len(is_real), size, self.heads) for part in qkv)
        return attention.attend(query, key, value, attention.Mask(is_real, causal), fused)


def standardised(x: jax.Array, epsilon: float) -> jax.Array:
    """Return `x` with mean 0 and variance 1 along its last axis, as LayerNorm does before its gain."""
    centred = x - x.mean(axis=-1, keepdims=True)
    deviation = jnp.sqrt(jnp.mean(centred * centred, axis=-1, keepdims=True) + epsilon)
    # XLA keeps the result of a full-sized division. Otherwise each layer's gradient would compute all later ones again.
    return centred / (deviation + 0 * jax.lax.stop_gradient(centred))


def mean_of_tokens(states: jax.Array, ids: jax.Array) -> jax.Array:
    is_real = ids[..., None] >= 0
    return states.sum(axis=1, where=is_real) / jnp.maximum(is_real.sum(axis=1), 1)
