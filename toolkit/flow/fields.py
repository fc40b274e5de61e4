"""The interface of a conditional velocity field, and an MLP implementation."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import override

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree, ScalarLike

from toolkit.errors import require
from toolkit.nn import MLP, Activation, LayerNorm, Linear, fourier_features


class AbstractField(eqx.Module):
    """A velocity field v(x, τ | condition) that transports noise at τ = 0 to data at τ = 1.

    An integrator evaluates many velocities under one condition, so the work that depends on the
    condition alone is done once, in `encode`. A subclass declares `size` as a static field, and
    implements `encode` and `velocity`. Its parts may be any Equinox modules.

    Attributes:
        size: Length of x, the generated vector.
    """

    size: eqx.AbstractVar[int]

    @abstractmethod
    def encode(self, condition: Float[Array, " condition_size"]) -> PyTree:
        """Precompute everything that depends only on the condition.

        Args:
            condition: The conditioning vector.

        Returns:
            A PyTree of arrays, to pass to `velocity`. It may be `condition` itself.
        """

    @abstractmethod
    def velocity(
        self, x: Float[Array, " size"], time: ScalarLike, encoded: PyTree
    ) -> Float[Array, " size"]:
        """Compute the velocity under an encoded condition.

        Args:
            x: Position of the flow.
            time: Flow time τ, from 0 to 1.
            encoded: Result of `encode`.

        Returns:
            dx/dτ, in the shape of `x`.
        """

    def error_scale(self, time: ScalarLike) -> ScalarLike:
        """Get the factor by which losses multiply the velocity error, before squaring it.

        Args:
            time: Flow time τ, from 0 to 1.

        Returns:
            A scalar, 1 by default.
        """
        return 1.0

    def __call__(
        self, x: Float[Array, " size"], time: ScalarLike, condition: Float[Array, " condition_size"]
    ) -> Float[Array, " size"]:
        """Encode the condition and compute the velocity.

        Args:
            x: Position of the flow.
            time: Flow time τ, from 0 to 1.
            condition: The conditioning vector.

        Returns:
            v(x, τ | condition).
        """
        return self.velocity(x, time, self.encode(condition))


class MLPField(AbstractField):
    """A velocity field that is an MLP on [x, τ, condition].

    >>> field = MLPField(2, 3, hidden=[32, 32], key=jax.random.key(0))
    >>> field(jnp.zeros(2), 0.5, jnp.ones(3)).shape
    (2,)

    Args:
        size: Length of x, the generated vector.
        condition_size: Length of the condition.
        hidden: Widths of the hidden layers. At least one is required.
        encoder: Widths of hidden layers that only the condition passes through. They run once per
            sample, not once per ODE step, so they add capacity cheaply.
        frequencies: Frequencies of the Fourier features of x and τ, in radians per unit.
        condition_frequencies: Frequencies of the Fourier features of the condition.
        activation: Applied after each hidden layer.
        layer_norm: Whether to normalise after each activation of `hidden`.
        denoise: Whether the network predicts the sample x₁. Then v = (x̂₁ − x)/(1 − τ), and the
            loss is that prediction's error. A narrow network then need not reproduce the noise in a
            high-dimensional x.
        key: Random key for the initial weights.
    """

    encoder: Callable[[Array], Array]
    layers: tuple[Linear, ...]
    norms: tuple[LayerNorm, ...]
    size: int = eqx.field(static=True)
    frequencies: tuple[float, ...] = eqx.field(static=True)
    condition_frequencies: tuple[float, ...] = eqx.field(static=True)
    denoise: bool = eqx.field(static=True)
    activation: Activation = eqx.field(static=True)

    def __init__(
        self,
        size: int,
        condition_size: int,
        hidden: Sequence[int] = (128, 128, 128),
        *,
        encoder: Sequence[int] = (),
        frequencies: Sequence[float] = (),
        condition_frequencies: Sequence[float] = (),
        activation: Activation = jax.nn.silu,
        layer_norm: bool = False,
        denoise: bool = False,
        key: PRNGKeyArray,
    ) -> None:
        require(hidden, f"hidden must list at least one hidden layer width; got {hidden=}")
        encoder_key, key = jax.random.split(key)
        input_size = (size + 1) * (1 + 2 * len(frequencies))
        condition_feature_size = condition_size * (1 + 2 * len(condition_frequencies))
        self.encoder = MLP(
            [condition_feature_size, *encoder, hidden[0]], activation, key=encoder_key
        )
        self.layers = MLP([input_size, *hidden, size], key=key).layers
        self.norms = tuple(LayerNorm(width) for width in hidden if layer_norm)
        self.size = size
        self.frequencies = tuple(frequencies)
        self.condition_frequencies = tuple(condition_frequencies)
        self.denoise = denoise
        self.activation = activation

    @override
    def encode(self, condition: Float[Array, " condition_size"]) -> Float[Array, " width"]:
        return self.encoder(fourier_features(condition, self.condition_frequencies))

    @override
    def velocity(
        self, x: Float[Array, " size"], time: ScalarLike, encoded: Float[Array, " width"]
    ) -> Float[Array, " size"]:
        h = self.layers[0](fourier_features(jnp.append(x, time), self.frequencies)) + encoded
        for index, layer in enumerate(self.layers[1:]):
            h = self.activation(h)
            h = layer(self.norms[index](h) if self.norms else h)
        return (h - x) / self.error_scale(time) if self.denoise else h

    @override
    def error_scale(self, time: ScalarLike) -> ScalarLike:
        return jnp.maximum(1 - time, 1e-6) if self.denoise else 1.0
