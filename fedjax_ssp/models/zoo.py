"""The built-in models."""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp

from fedjax_ssp.core.fusion import computed_once
from fedjax_ssp.models.attention import Mask, attend

# Uniform in +-1/sqrt(fan_in), as in PyTorch, on which most published federated results rest.
_UNIFORM = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


def _flat(x: Any) -> jax.Array:
    """Return each example as one row. The arrays of a pytree go side by side."""
    return jnp.concatenate([leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(x)], axis=1)


def as_images(x: jax.Array) -> jax.Array:
    """Return (examples, height, width, channels). A flat row is taken for a square, as in LEAF's FEMNIST."""
    side = round(x.shape[-1] ** 0.5)
    if x.ndim == 2 and side * side == x.shape[1]:
        x = x.reshape(len(x), side, side)
    if x.ndim not in (3, 4):
        raise ValueError("it needs images")
    return x[..., None] if x.ndim == 3 else x


class Linear(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return nn.Dense(self.outputs, kernel_init=nn.initializers.zeros)(_flat(x))


class MLP(nn.Module):
    outputs: int
    hidden: Sequence[int] = (200, 200)

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = _flat(x)
        for width in self.hidden:
            x = nn.relu(nn.Dense(width, kernel_init=_UNIFORM)(x))
        return nn.Dense(self.outputs, kernel_init=_UNIFORM)(x)


class TableModel(nn.Module):
    """A linear model plus a small MLP. Both start at zero, and the linear model learns first.

    A part that is multiplied by `c` learns `c**2` times as fast. The bias is fast, so that it reaches the log-odds of a
    rare outcome before the weights have fitted noise.
    """

    outputs: int
    LINEAR: ClassVar[str] = "linear"
    SCALE: ClassVar[int] = 2  # saved weights depend on it

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = hidden = _flat(x)
        for width in (64, 64):
            hidden = nn.relu(nn.Dense(width, kernel_init=_UNIFORM)(hidden))
        from_zero = partial(nn.Dense, self.outputs, use_bias=False, kernel_init=nn.initializers.zeros)
        weighted = from_zero(name=self.LINEAR)(x) + from_zero()(hidden)
        return weighted / self.SCALE + self.SCALE * self.param("bias", nn.initializers.zeros, (self.outputs,))


class LeNet(nn.Module):
    """44,426 weights on Fashion-MNIST. Images under 16 pixels a side are padded."""

    outputs: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = as_images(x)
        padding = "VALID" if min(x.shape[1:3]) >= 16 else "SAME"
        for channels in (6, 16):
            x = nn.Conv(channels, (5, 5), padding=padding, kernel_init=_UNIFORM)(x)
            x = nn.relu(nn.max_pool(x, (2, 2), strides=(2, 2)))
        return MLP(self.outputs, (120, 84))(x)


class GroupNorm(nn.Module):
    """Flax's layer of the same name, for images. It sums over the pixels first, which is several times faster."""

    groups: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        examples, channels = len(x), x.shape[-1]

        def group_mean(x: jax.Array) -> jax.Array:
            means = x.mean(axis=(1, 2)).reshape(examples, self.groups, -1).mean(axis=2)
            return jnp.repeat(means, channels // self.groups, axis=1)[:, None, None]

        mean = group_mean(x)
        variance = jnp.maximum(group_mean(x * x) - mean * mean, 0)
        gain = jax.lax.rsqrt(variance + 1e-6) * self.param("scale", nn.initializers.ones, (channels,))
        bias = self.param("bias", nn.initializers.zeros, (channels,))
        return x * computed_once(gain) + computed_once(bias - mean * gain)


class ResNet(nn.Module):
    """The CIFAR network of He et al. (2016), with projections where the shape changes."""

    outputs: int
    depth: int = 20
    width: int = 16
    norm: str = "group"
    stages: int = 3

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        def convolve(x: jax.Array, channels: int, side: int, stride: int = 1) -> jax.Array:
            x = nn.Conv(channels, (side, side), stride, use_bias=False, kernel_init=nn.initializers.he_normal())(x)
            if self.norm == "batch":
                return nn.BatchNorm(use_running_average=not train, momentum=0.9)(x)
            return GroupNorm(2 - channels % 2)(x)

        x = nn.relu(convolve(as_images(x), self.width, 3))
        for stage in range(self.stages):
            channels = self.width * 2**stage
            for block in range((self.depth - 2) // (2 * self.stages)):
                stride = 2 if stage and not block else 1
                residual = convolve(nn.relu(convolve(x, channels, 3, stride)), channels, 3)
                x = nn.relu(residual + (convolve(x, channels, 1, stride) if stride == 2 else x))
        return nn.Dense(self.outputs)(x.mean(axis=(1, 2)))


def _causal_attention(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
    """Return `attend` for arrays as Flax lays them out: (examples, tokens, heads, head size)."""
    return attend(query.swapaxes(1, 2), key.swapaxes(1, 2), value.swapaxes(1, 2), Mask(causal=True)).reshape(
        query.shape
    )


class CharTransformer(nn.Module):
    """A causal transformer that gives a label for every position, or for the last one."""

    outputs: int
    tokens: int
    every_position: bool
    depth: int = 2
    width: int = 64

    @nn.compact
    def __call__(self, codes: jax.Array) -> jax.Array:
        positions = jnp.arange(codes.shape[1])
        x = nn.Embed(self.tokens, self.width)(codes) + nn.Embed(len(positions), self.width)(positions)
        heads = self.width // 32 if self.width % 32 == 0 else 1
        for _ in range(self.depth):
            x += nn.MultiHeadAttention(heads, attention_fn=_causal_attention)(nn.LayerNorm()(x))
            x += nn.Dense(self.width)(nn.relu(nn.Dense(4 * self.width)(nn.LayerNorm()(x))))
        return nn.Dense(self.outputs)(nn.LayerNorm()(x if self.every_position else x[:, -1]))
