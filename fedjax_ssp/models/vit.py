"""The vision transformer (Dosovitskiy et al., ICLR 2021), and its DINOv2 form."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_ssp.models.attention import attend
from fedjax_ssp.models.blocks import Shapes, Weights, dense, in_heads, over_blocks
from fedjax_ssp.models.transformers import ACTIVATIONS, standardised

_PATCHES, _POSITIONS = "embeddings.patch_embeddings.projection", "embeddings.position_embeddings"
# A block's two norms and its MLP's two layers.
_NAMES = {
    "vit": ("layernorm_before", "layernorm_after", "intermediate.dense", "output.dense"),
    "dinov2": ("norm1", "norm2", "mlp.fc1", "mlp.fc2"),
}
_PROJECTIONS = tuple(f"attention.attention.{name}" for name in ("query", "key", "value"))


@dataclass(frozen=True)
class VisionTransformer:
    config: Mapping[str, Any] = field(hash=False)  # as in a config.json
    rematerialise: bool = False

    usual_targets = ("query", "value")

    def __post_init__(self) -> None:
        if self.config.get("use_swiglu_ffn") or self.config.get("hidden_act", "gelu") not in ACTIVATIONS:
            raise ValueError(f"its MLP must be a plain one, with {', '.join(ACTIVATIONS)}")

    @property
    def prefix(self) -> str:
        """The prefix of its weights' names, in a model with a head."""
        return f"{self.config['model_type']}."

    @property
    def _is_dino(self) -> bool:
        return self.config["model_type"] == "dinov2"

    @property
    def _grid(self) -> int:
        return self.config["image_size"] // self.config["patch_size"]

    @property
    def channels(self) -> int:
        return self.config.get("num_channels", 3)

    def shapes(self) -> Shapes:
        """Return the shape of each weight, except the head's."""
        config, width, patch = self.config, self.config["hidden_size"], self.config["patch_size"]
        hidden = int(width * config.get("mlp_ratio", 4)) if self._is_dino else config["intermediate_size"]
        first_norm, second_norm, widen, narrow = _NAMES[config["model_type"]]
        layers: Shapes = dict.fromkeys((*_PROJECTIONS, "attention.output.dense"), (width, width))
        layers |= {widen: (width, hidden), narrow: (hidden, width), first_norm: (width,), second_norm: (width,)}
        unbiased = () if config.get("qkv_bias", True) else _PROJECTIONS
        block = {f"{name}.weight": shape for name, shape in layers.items()}
        block |= {f"{name}.bias": shape[-1:] for name, shape in layers.items() if name not in unbiased}
        block |= {f"layer_scale{number}.lambda1": (width,) for number in (1, 2) if self._is_dino}
        return {
            "embeddings.cls_token": (1, 1, width),
            _POSITIONS: (1, self._grid**2 + 1, width),
            f"{_PATCHES}.weight": (patch, patch, self.channels, width),
            f"{_PATCHES}.bias": (width,),
            **{f"encoder.layer.*.{name}": (config["num_hidden_layers"], *shape) for name, shape in block.items()},
            "layernorm.weight": (width,),
            "layernorm.bias": (width,),
        }

    def features(self, weights: Weights, images: jax.Array) -> jax.Array:
        """Return a classifier's inputs: the class token's last state and, in DINOv2, the patches' mean state."""
        config, examples = self.config, len(images)
        first_norm, second_norm, widen, narrow = _NAMES[config["model_type"]]
        heads, width = config["num_attention_heads"], config["hidden_size"]
        activation = ACTIVATIONS[config.get("hidden_act", "gelu")]

        def norm(layer: Weights, name: str, x: jax.Array) -> jax.Array:
            x = standardised(x, config.get("layer_norm_eps", 1e-12))
            return x * layer[f"{name}.weight"] + layer[f"{name}.bias"]

        def block(x: jax.Array, layer: Weights, _: None) -> tuple[jax.Array, None]:
            normed = norm(layer, first_norm, x)
            query, key, value = (
                in_heads(dense(layer, name, normed), examples, width // heads, heads) for name in _PROJECTIONS
            )
            x += dense(layer, "attention.output.dense", attend(query, key, value)) * layer.get(
                "layer_scale1.lambda1", 1
            )
            hidden = activation(dense(layer, widen, norm(layer, second_norm, x)))
            return x + dense(layer, narrow, hidden) * layer.get("layer_scale2.lambda1", 1), None

        x = self._embedded(weights, images)
        x, _ = over_blocks(block, x.reshape(-1, width), weights, x.shape[1], self.rematerialise)
        states = norm(weights, "layernorm", x).reshape(examples, -1, width)
        return jnp.concatenate([states[:, 0], states[:, 1:].mean(axis=1)], axis=1) if self._is_dino else states[:, 0]

    def _embedded(self, weights: Weights, images: jax.Array) -> jax.Array:
        patch, width = self.config["patch_size"], self.config["hidden_size"]
        rows, columns = (side // patch for side in images.shape[1:3])
        patches = images[:, : rows * patch, : columns * patch].reshape(len(images), rows, patch, columns, patch, -1)
        patches = patches.swapaxes(2, 3).reshape(len(images), rows * columns, -1)
        x = patches @ weights[f"{_PATCHES}.weight"].reshape(-1, width).astype(jnp.float32) + weights[f"{_PATCHES}.bias"]

        positions = weights[_POSITIONS][0].astype(jnp.float32)
        grid = positions[1:].reshape(self._grid, self._grid, width)
        if (rows, columns) != grid.shape[:2]:
            grid = jnp.einsum("ri,ijw,cj->rcw", _bicubic(self._grid, rows), grid, _bicubic(self._grid, columns))
        first = jnp.broadcast_to(weights["embeddings.cls_token"] + positions[0], (len(images), 1, width))
        return jnp.concatenate([first, x + grid.reshape(-1, width)], axis=1)


def _bicubic(old: int, new: int) -> np.ndarray:
    """Return the matrix that resizes an axis as PyTorch does. JAX's cubic has another constant, and other edges."""
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int)[:, None] + np.arange(-1, 3)
    far = np.abs(taps - centres[:, None])
    factors = np.where(far <= 1, (1.25 * far - 2.25) * far**2 + 1, -0.75 * (far - 1) * (far - 2) ** 2)
    matrix = np.zeros((new, old), np.float32)
    np.add.at(matrix, (np.arange(new)[:, None], taps.clip(0, old - 1)), factors)
    return matrix
