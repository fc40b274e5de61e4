"""Conditional flow matching on straight paths (Lipman et al., 2023)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, ScalarLike

from toolkit.flow.fields import AbstractField


def interpolate_straight_path(
    noise: Float[Array, " size"], sample: Float[Array, " size"], time: ScalarLike
) -> tuple[Float[Array, " size"], Float[Array, " size"]]:
    """Interpolate linearly from noise to a data point.

    Args:
        noise: The starting point x₀.
        sample: The data point x₁.
        time: Flow time τ, from 0 to 1.

    Returns:
        The position x_τ = (1 − τ)·x₀ + τ·x₁, and the velocity x₁ − x₀.
    """
    return noise + time * (sample - noise), sample - noise


def flow_matching_loss(
    field: AbstractField,
    sample: Float[Array, " size"],
    condition: Float[Array, " condition_size"],
    *,
    key: PRNGKeyArray,
) -> Float[Array, ""]:
    """Compute the conditional flow matching loss of one example (Lipman et al., 2023).

    It is ‖v(x_τ, τ | condition) − (x₁ − x₀)‖², with x₀ standard normal and τ uniform. The error is
    multiplied by `field.error_scale` before it is squared.

    >>> from toolkit.flow import MLPField
    >>> key = jax.random.key(0)
    >>> flow_matching_loss(MLPField(2, 1, key=key), jnp.ones(2), jnp.ones(1), key=key).shape
    ()

    Args:
        field: The velocity field v.
        sample: The data point x₁.
        condition: The conditioning vector for `sample`.
        key: Random key for x₀ and τ.

    Returns:
        The scalar loss, summed over dimensions.
    """
    noise_key, time_key = jax.random.split(key)
    time = jax.random.uniform(time_key)
    x, velocity = interpolate_straight_path(
        jax.random.normal(noise_key, (field.size,)), sample, time
    )
    return jnp.square(field.error_scale(time) * (field(x, time, condition) - velocity)).sum()
