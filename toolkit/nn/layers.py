"""Dense layers."""

import math
from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from itertools import pairwise
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from toolkit.nn.products import has_fast_bfloat16, multiply

MIN_SAMPLE_COUNT = 2**14
Activation = Callable[[Array], Array]
"""An activation function, applied after a hidden layer. It must have no trainable parameters."""


def mish(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Apply the Mish activation, x·tanh(softplus(x)), elementwise.

    It evaluates one exponential instead of three transcendental functions.

    Args:
        x: Array of any shape.

    Returns:
        The activations, in the shape of `x`.
    """
    exponential = jnp.exp(jnp.minimum(x, 20.0))  # past 20 the ratio below is 1 in float32
    n = exponential * (exponential + 2)
    return x * (n / (n + 2))


def normalize(x: Float[Array, " size"]) -> Float[Array, " size"]:
    """Apply layer normalisation without a learned scale or shift.

    Args:
        x: Input vector.

    Returns:
        (x − mean(x)) / √(var(x) + 1e-6).
    """
    centered = x - x.mean()
    return centered * jax.lax.rsqrt(jnp.square(centered).mean() + 1e-6)


def _sample_glorot_uniform(shape: tuple[int, int], key: PRNGKeyArray) -> Float[Array, "_ _"]:
    """Glorot-uniform weights. Sizes are rounded up, since each costs a slow compilation."""
    sample_count = 1 << max(math.prod(shape) - 1, MIN_SAMPLE_COUNT - 1).bit_length()
    return _scale_weights(jax.random.uniform(key, (sample_count,), minval=-1), shape)


@partial(jax.jit, static_argnums=1)
def _scale_weights(samples: Array, shape: tuple[int, int]) -> Array:
    return samples[: math.prod(shape)].reshape(shape) * math.sqrt(6 / sum(shape))


class Linear(eqx.Module):
    """An affine layer, x·W + b, with Glorot-uniform weights and zero biases.

    `weight` has shape `(in_size, out_size)`, the transpose of `eqx.nn.Linear`'s. `with_precision`
    switches the product to bfloat16.

    Args:
        in_size: Length of the input.
        out_size: Length of the output.
        bias: Whether to add a learned bias.
        key: Random key for the initial weights, or None for zero weights.
    """

    weight: Float[Array, "in_size out_size"]
    bias: Float[Array, " out_size"] | None
    bfloat16: bool = eqx.field(static=True, default=False)

    def __init__(
        self, in_size: int, out_size: int, *, bias: bool = True, key: PRNGKeyArray | None
    ) -> None:
        shape = (in_size, out_size)
        self.weight = jnp.zeros(shape) if key is None else _sample_glorot_uniform(shape, key)
        self.bias = jnp.zeros(out_size) if bias else None

    @property
    def in_size(self) -> int:
        """The length of the input."""
        return self.weight.shape[-2]

    def __call__(self, x: Float[Array, " in_size"]) -> Float[Array, " out_size"]:
        """Apply the layer to one example.

        Args:
            x: Input vector.

        Returns:
            x·W + b.
        """
        product = multiply(x, self.weight, bfloat16=self.bfloat16)
        return product if self.bias is None else product + self.bias

    def apply_to_halves(
        self, first: Float[Array, " half"], second: Float[Array, " half"]
    ) -> Float[Array, " out_size"]:
        """Apply the layer to two concatenated vectors, with one product for each.

        Compiled calls that share one of the vectors then share its product, and a vector that
        needs no gradient costs nothing in the backward pass.

        Args:
            first: The first half of the input.
            second: The second half of the input.

        Returns:
            The same as a call on their concatenation, up to rounding.
        """
        first_product, second_product = (
            multiply(x, weight, bfloat16=self.bfloat16)
            for x, weight in zip((first, second), jnp.split(self.weight, 2), strict=True)
        )
        product = first_product + second_product
        return product if self.bias is None else product + self.bias


def with_precision(
    model: PyTree, precision: Literal["auto", "float32", "bfloat16"], *, wide: int = 256
) -> PyTree:
    """Set the precision of the matrix products in a model's `Linear` layers.

    Weights, sums and gradients stay float32. Under "bfloat16", so do layers with fewer than 64
    inputs or outputs, which read or write raw values. Other modules, `eqx.nn.Linear` included, are
    unchanged.

    Args:
        model: Any PyTree.
        precision: "float32", "bfloat16" or "auto". "auto" selects bfloat16 for wide layers on a
            processor that supports it, and float32 otherwise.
        wide: The minimum number of both inputs and outputs for which "auto" selects bfloat16.
            Narrower layers are faster only on batches of hundreds of examples.

    Returns:
        A copy of `model` with the same weights.
    """
    min_width = {
        "float32": math.inf,
        "bfloat16": 64,
        "auto": wide if has_fast_bfloat16() else math.inf,
    }

    def set_layer_precision(node: Any) -> Any:
        if isinstance(node, Linear):
            node = copy(node)
            object.__setattr__(node, "bfloat16", min(node.weight.shape) >= min_width[precision])
        return node

    return jax.tree.map(set_layer_precision, model, is_leaf=lambda node: isinstance(node, Linear))


class LayerNorm(eqx.Module):
    """Layer normalisation: `normalize`, then a learned scale and shift, initially 1 and 0.

    Args:
        size: Length of the input.
    """

    scale: Float[Array, " size"]
    shift: Float[Array, " size"]

    def __init__(self, size: int) -> None:
        self.scale = jnp.ones(size)
        self.shift = jnp.zeros(size)

    def __call__(self, x: Float[Array, " size"]) -> Float[Array, " size"]:
        """Normalise one example.

        Args:
            x: Input vector.

        Returns:
            normalize(x)·scale + shift.
        """
        return normalize(x) * self.scale + self.shift


class MLP(eqx.Module):
    """A multilayer perceptron, with no activation after the last layer.

    >>> MLP([3, 16, 2], key=jax.random.key(0))(jnp.ones(3)).shape
    (2,)

    Args:
        sizes: The input length, each hidden width, then the output length.
        activation: Applied after each hidden layer.
        key: Random key for the initial weights.
    """

    layers: tuple[Linear, ...]
    activation: Activation = eqx.field(static=True)

    def __init__(
        self, sizes: Sequence[int], activation: Activation = jax.nn.silu, *, key: PRNGKeyArray
    ) -> None:
        keys = jax.random.split(key, len(sizes) - 1)
        self.layers = tuple(
            Linear(m, n, key=k) for (m, n), k in zip(pairwise(sizes), keys, strict=True)
        )
        self.activation = activation

    @property
    def in_size(self) -> int:
        """The length of the input, under the same name as in `eqx.nn.MLP`."""
        return self.layers[0].in_size

    def __call__(self, x: Float[Array, " in_size"]) -> Float[Array, " out_size"]:
        """Apply the network to one example.

        Args:
            x: Input vector of length `sizes[0]`.

        Returns:
            The output vector, of length `sizes[-1]`.
        """
        for layer in self.layers[:-1]:
            x = self.activation(layer(x))
        return self.layers[-1](x)


class NormalizedMLP(eqx.Module):
    """An MLP with GELU and then layer normalisation after each hidden layer, as in OGBench.

    Args:
        sizes: The input length, each hidden width, then the output length.
        key: Random key for the initial weights.
    """

    network: MLP
    norms: tuple[LayerNorm, ...]

    def __init__(self, sizes: Sequence[int], *, key: PRNGKeyArray) -> None:
        self.network = MLP(sizes, jax.nn.gelu, key=key)
        self.norms = tuple(LayerNorm(width) for width in sizes[1:-1])

    def __call__(self, x: Float[Array, " in_size"]) -> Float[Array, " out_size"]:
        """Apply the network to one example.

        Args:
            x: Input vector of length `sizes[0]`.

        Returns:
            The output vector, of length `sizes[-1]`.
        """
        for layer, norm in zip(self.network.layers, self.norms, strict=False):
            x = norm(self.network.activation(layer(x)))
        return self.network.layers[-1](x)
