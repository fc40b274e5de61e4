"""The TD-Aug paper's autoencoder, for 64 × 64 colour frames."""

from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, Real

from toolkit.nn.layers import LayerNorm, Linear

FRAME_SHAPE = (64, 64, 3)
"""The shape of an image."""
_FEATURE_MAP_SIZE = 29  # side length after two unpadded 3 × 3 convolutions of strides 2 and 1


class _Convolution(eqx.Module):
    """A 3 × 3 convolution, channels last. `weight` maps a flattened patch to one output pixel."""

    weight: Float[Array, "patch out_size"]
    bias: Float[Array, " out_size"]

    def __init__(self, in_size: int, out_size: int, *, key: PRNGKeyArray) -> None:
        self.weight = jax.nn.initializers.glorot_uniform()(key, (9 * in_size, out_size))
        self.bias = jnp.zeros(out_size)

    def __call__(self, x: Array, stride: int = 1, padding: int = 0) -> Array:
        kernel = self.weight.reshape(3, 3, x.shape[-1], -1)
        return _convolve(x, kernel, stride, padding) + self.bias[None, None]

    def upsample(self, x: Array) -> Array:
        """Return the transposed convolution of stride 2, from a side length of n to 2n + 2.

        It is one 2 × 2 convolution with four output pixels per position. Dilating `x` with zeros
        gives the same result, but makes a whole update two to three times slower on a CPU.
        """
        size, side = x.shape[-1], len(x) + 1
        kernel = jnp.pad(self.weight.reshape(3, 3, size, -1), [(1, 0)] * 2 + [(0, 0)] * 2)
        kernel = kernel.reshape(2, 2, 2, 2, size, -1)[:, ::-1, :, ::-1].transpose(0, 2, 4, 1, 3, 5)
        blocks = _convolve(x, kernel.reshape(2, 2, size, -1), 1, 1).reshape(side, side, 2, 2, -1)
        return blocks.swapaxes(1, 2).reshape(2 * side, 2 * side, -1) + self.bias[None, None]


def _convolve_native(x: Array, kernel: Array, stride: int, padding: int) -> Array:
    layout = "NHWC", "HWIO", "NHWC"
    return jax.lax.conv_general_dilated(
        x[None], kernel, (stride,) * 2, [(padding, padding)] * 2, dimension_numbers=layout
    )[0]


_convolve: Any = jax.custom_jvp(_convolve_native, nondiff_argnums=(2, 3))


@_convolve.defjvp
def _convolve_jvp(stride: int, padding: int, inputs: tuple, tangents: tuple) -> tuple:
    """Return the JVP. On a CPU it uses a matrix product, whose gradient is several times faster."""

    def convolve_patches(x: Array, kernel: Array) -> Array:
        x, size = jnp.pad(x, [(padding, padding)] * 2 + [(0, 0)]), len(kernel)
        spans = [slice(start, len(x) - size + start + 1, stride) for start in range(size)]
        patches = jnp.concatenate([x[rows, columns] for rows in spans for columns in spans], -1)
        return patches @ kernel.reshape(-1, kernel.shape[-1])

    native = partial(_convolve_native, stride=stride, padding=padding)
    return jax.jvp(convolve_patches if jax.default_backend() == "cpu" else native, inputs, tangents)


class Encoder(eqx.Module):
    """An image encoder: two convolutions, a linear layer, layer normalisation and tanh.

    >>> Encoder(size=5, channels=2, key=jax.random.key(0))(jnp.zeros(FRAME_SHAPE, jnp.uint8)).shape
    (5,)

    Args:
        size: Length of the latent code.
        channels: Number of channels in the hidden feature maps.
        key: Random key for the initial weights.
    """

    first: _Convolution
    second: _Convolution
    linear: Linear
    norm: LayerNorm

    def __init__(self, size: int = 50, channels: int = 32, *, key: PRNGKeyArray) -> None:
        keys = jax.random.split(key, 3)
        self.first = _Convolution(3, channels, key=keys[0])
        self.second = _Convolution(channels, channels, key=keys[1])
        self.linear = Linear(_FEATURE_MAP_SIZE**2 * channels, size, key=keys[2])
        self.norm = LayerNorm(size)

    def __call__(self, frame: Real[Array, "64 64 3"]) -> Float[Array, " size"]:
        """Encode one frame.

        Args:
            frame: One RGB image of shape `FRAME_SHAPE`, with values from 0 to 255.

        Returns:
            The latent code, with entries in (−1, 1).
        """
        h = jax.nn.relu(self.first(frame / 255, stride=2))
        h = jax.nn.relu(self.second(h))
        return jnp.tanh(self.norm(self.linear(h.ravel())))


class Decoder(eqx.Module):
    """An image decoder that mirrors `Encoder`: a linear layer and two transposed convolutions.

    Args:
        size: Length of the latent code.
        channels: Number of channels in the hidden feature maps.
        key: Random key for the initial weights.
    """

    linear: Linear
    first: _Convolution
    second: _Convolution

    def __init__(self, size: int = 50, channels: int = 32, *, key: PRNGKeyArray) -> None:
        keys = jax.random.split(key, 3)
        self.linear = Linear(size, _FEATURE_MAP_SIZE**2 * channels, key=keys[0])
        self.first = _Convolution(channels, channels, key=keys[1])
        self.second = _Convolution(channels, 3, key=keys[2])

    def __call__(self, code: Float[Array, " size"]) -> Float[Array, "64 64 3"]:
        """Decode one latent code.

        Args:
            code: Output of an `Encoder`.

        Returns:
            A frame on the scale of 0 to 255, not clipped to that range.
        """
        h = jax.nn.relu(self.linear(code)).reshape(_FEATURE_MAP_SIZE, _FEATURE_MAP_SIZE, -1)
        return 255 * self.second.upsample(jax.nn.relu(self.first(h, padding=2)))


class Autoencoder(eqx.Module):
    """An `Encoder` and a `Decoder`, available as the fields `encoder` and `decoder`.

    Args:
        size: Length of the latent code.
        channels: Number of channels in the hidden feature maps.
        key: Random key for the initial weights.
    """

    encoder: Encoder
    decoder: Decoder

    def __init__(self, size: int = 50, channels: int = 32, *, key: PRNGKeyArray) -> None:
        encoder_key, decoder_key = jax.random.split(key)
        self.encoder = Encoder(size, channels, key=encoder_key)
        self.decoder = Decoder(size, channels, key=decoder_key)

    def loss(self, frame: Real[Array, "64 64 3"]) -> Float[Array, ""]:
        """Compute the reconstruction loss of one frame.

        Args:
            frame: One RGB image of shape `FRAME_SHAPE`, with values from 0 to 255.

        Returns:
            The mean squared error, with pixel values scaled to [0, 1].
        """
        return jnp.square((self.decoder(self.encoder(frame)) - frame) / 255).mean()
