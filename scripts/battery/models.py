"""The battery's models that the library does not have built in. All are tiny, since each is trained dozens of times."""

import flax.linen as nn
import jax
import jax.numpy as jnp


class LSTM(nn.Module):
    """Predicts the next character at every position."""

    characters: int
    width: int = 32

    @nn.compact
    def __call__(self, codes: jax.Array) -> jax.Array:
        states = nn.RNN(nn.OptimizedLSTMCell(self.width))(nn.Embed(self.characters, 16)(codes.astype(jnp.int32)))
        return nn.Dense(self.characters)(states)


class Recommender(nn.Module):
    """Predicts a rating from a pair (user, item), by the product of their embeddings and a bias for each."""

    users: int
    items: int
    width: int = 8

    @nn.compact
    def __call__(self, pairs: jax.Array) -> jax.Array:
        users, items = pairs.astype(jnp.int32).T
        small = nn.initializers.normal(0.1)
        user = nn.Embed(self.users, self.width + 1, embedding_init=small)(users)
        item = nn.Embed(self.items, self.width + 1, embedding_init=small)(items)
        match = (user[:, 1:] * item[:, 1:]).sum(axis=1, keepdims=True)
        return match + user[:, :1] + item[:, :1] + self.param("mean", nn.initializers.zeros, (1,))


class UNet(nn.Module):
    """Labels each pixel. It has two levels, and no normalisation."""

    classes: int
    width: int = 4

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        def convolve(x: jax.Array, channels: int, stride: int = 1) -> jax.Array:
            return nn.relu(nn.Conv(channels, (3, 3), stride)(x))

        fine = convolve(images, self.width)
        coarse = convolve(convolve(fine, 2 * self.width, stride=2), 2 * self.width)
        joined = jnp.concatenate([fine, coarse.repeat(2, axis=1).repeat(2, axis=2)], axis=-1)
        return nn.Dense(self.classes)(convolve(joined, self.width))


class Autoencoder(nn.Module):
    """Rebuilds a row of pixels from a code of eight numbers."""

    @nn.compact
    def __call__(self, pixels: jax.Array) -> jax.Array:
        code = nn.Dense(8)(nn.relu(nn.Dense(32)(pixels)))
        return nn.Dense(pixels.shape[1])(nn.relu(nn.Dense(32)(code)))
