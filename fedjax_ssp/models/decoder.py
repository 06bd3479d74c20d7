"""The decoder of Llama and Qwen: RMSNorm, rotary positions, grouped queries and a gated MLP."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_ssp.core.fusion import computed_once, recomputed
from fedjax_ssp.models.attention import KernelFinder, Mask, attend
from fedjax_ssp.models.blocks import Shapes, Weights, dense, in_heads, over_blocks

# The keys and the values of the tokens so far, each (layers, examples, heads, tokens, head size).
Cache = tuple[jax.Array, jax.Array]


@dataclass(frozen=True)
class Decoder:
    config: Mapping[str, Any] = field(hash=False)  # as in a config.json
    rematerialise: bool = False

    usual_targets = ("q_proj", "v_proj")
    prefix = "model."  # of its weights, in a model with a head
    embedding = "embed_tokens.weight"

    def __post_init__(self) -> None:
        usual = {"hidden_act": "silu", "use_sliding_window": False, "partial_rotary_factor": 1}
        for name, value in usual.items():
            if self.config.get(name, value) != value:
                raise ValueError(f"{name} must be {value}")
        if self.heads % self.key_heads or self.head_size % 2:
            raise ValueError("its heads must be a multiple of its key heads, and their size even")
        self.frequencies()

    @property
    def heads(self) -> int:
        return self.config["num_attention_heads"]

    @property
    def key_heads(self) -> int:
        return self.config.get("num_key_value_heads") or self.heads

    @property
    def head_size(self) -> int:
        return self.config.get("head_dim") or self.width // self.heads

    @property
    def width(self) -> int:
        return self.config["hidden_size"]

    @property
    def max_tokens(self) -> int:
        return self.config["max_position_embeddings"]

    def shapes(self) -> Shapes:
        """Return the shape of each weight, except the head's."""
        config, width, hidden = self.config, self.width, self.config["intermediate_size"]
        queries = self.heads * self.head_size
        keys = self.key_heads * self.head_size
        attention = {"q": (width, queries), "k": (width, keys), "v": (width, keys), "o": (queries, width)}
        mlp = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
        layers = {f"self_attn.{name}_proj": shape for name, shape in attention.items()}
        layers |= {f"mlp.{name}_proj": shape for name, shape in mlp.items()}
        biased = list(attention)[:3] if config["model_type"] == "qwen2" else []
        if config.get("attention_bias"):
            biased += attention
        if config.get("mlp_bias"):
            biased += mlp

        block: Shapes = {f"{name}.weight": shape for name, shape in layers.items()}
        block |= {f"{name}.bias": shape[1:] for name, shape in layers.items() if name.split(".")[1][:-5] in biased}
        block |= {f"{name}_layernorm.weight": (width,) for name in ("input", "post_attention")}
        if config["model_type"] == "qwen3":
            block |= {f"self_attn.{name}_norm.weight": (self.head_size,) for name in "qk"}
        blocks = {f"layers.*.{name}": (config["num_hidden_layers"], *shape) for name, shape in block.items()}
        return {self.embedding: (config["vocab_size"], width), **blocks, "norm.weight": (width,)}

    def frequencies(self) -> np.ndarray:
        """Return the frequencies of the rotary positions (RoPE), in radians for each token."""
        # As in Transformers, rope_scaling replaces rope_parameters as a whole.
        rope = self.config.get("rope_scaling") or self.config.get("rope_parameters") or {}
        if rope.get("partial_rotary_factor", 1) != 1:
            raise ValueError("partial_rotary_factor must be 1")
        base = rope.get("rope_theta") or self.config.get("rope_theta", 10_000)
        plain = float(base) ** -(np.arange(0, self.head_size, 2) / self.head_size)
        match rope.get("rope_type", rope.get("type", "default")):
            case "default":
                return plain
            case "linear":
                return plain / rope["factor"]
            case "llama3":  # slow waves are stretched, fast ones are not, and those between are blended
                turns = rope["original_max_position_embeddings"] * plain / (2 * math.pi)
                kept = np.interp(turns, (rope["low_freq_factor"], rope["high_freq_factor"]), (0, 1))
                return plain * (kept + (1 - kept) / rope["factor"])
            case other:
                raise ValueError(f"its rotary positions are {other}, not default, linear or llama3")

    def hidden_states(self, weights: Weights, ids: jax.Array, fused: KernelFinder | None = None) -> jax.Array:
        """Return the last layer's state of each token. Padding has the id -1."""
        is_real = ids >= 0
        positions = jnp.maximum(is_real.cumsum(axis=1) - 1, 0)
        return self._through_blocks(weights, ids, positions, Mask(is_real, causal=True), None, fused)[0]

    def empty_cache(self, tokens: int) -> Cache:
        shape = (self.config["num_hidden_layers"], 1, self.key_heads, tokens, self.head_size)
        return jnp.zeros(shape), jnp.zeros(shape)

    def continued(self, weights: Weights, ids: jax.Array, cache: Cache, start: jax.Array) -> tuple[jax.Array, Cache]:
        """Return the states of tokens that follow the first `start` tokens in the cache, and the new cache."""
        positions = start + jnp.arange(ids.shape[1])[None]
        return self._through_blocks(weights, ids, positions, Mask(causal=True, start=start), cache, None)

    def _through_blocks(
        self, weights: Weights, ids: jax.Array, positions: jax.Array, mask: Mask, cache: Any, fused: KernelFinder | None
    ) -> tuple[jax.Array, Any]:
        angles = positions[:, None, :, None] * self.frequencies().astype(np.float32)
        cosine, sine = (jnp.tile(computed_once(wave(angles)), 2) for wave in (jnp.cos, jnp.sin))

        @recomputed
        def norm(weight: jax.Array, x: jax.Array) -> jax.Array:
            squares = jnp.mean(x * x, axis=-1, keepdims=True)
            return x * jax.lax.rsqrt(squares + self.config.get("rms_norm_eps", 1e-6)) * weight

        def project(layer: Weights, name: str, x: jax.Array, heads: int) -> jax.Array:
            x = in_heads(dense(layer, f"self_attn.{name}_proj", x), len(ids), self.head_size, heads)
            return norm(layer[gain], x) if (gain := f"self_attn.{name}_norm.weight") in layer else x

        def rotated(x: jax.Array) -> jax.Array:
            first, second = jnp.split(x, 2, axis=-1)
            return x * cosine + jnp.concatenate([-second, first], axis=-1) * sine

        def block(x: jax.Array, layer: Weights, earlier: Cache | None) -> tuple[jax.Array, Cache | None]:
            normed = norm(layer["input_layernorm.weight"], x)
            query = rotated(project(layer, "q", normed, self.heads))
            key = rotated(project(layer, "k", normed, self.key_heads))
            value = project(layer, "v", normed, self.key_heads)
            if earlier:
                key = jax.lax.dynamic_update_slice_in_dim(earlier[0], key, mask.start, 2)
                value = jax.lax.dynamic_update_slice_in_dim(earlier[1], value, mask.start, 2)
            x += dense(layer, "self_attn.o_proj", attend(query, key, value, mask, fused))
            normed = norm(layer["post_attention_layernorm.weight"], x)
            gated = _gated(dense(layer, "mlp.gate_proj", normed), dense(layer, "mlp.up_proj", normed))
            return x + dense(layer, "mlp.down_proj", gated), earlier and (key, value)

        x = jnp.take(weights[self.embedding], ids.ravel(), 0, mode="clip").astype(jnp.float32)
        x, cache = over_blocks(block, x, weights, ids.shape[1], self.rematerialise, cache)
        return norm(weights["norm.weight"], x).reshape(*ids.shape, -1), cache


@recomputed
def _gated(gate: jax.Array, x: jax.Array) -> jax.Array:
    return jax.nn.silu(gate) * x
