"""A Gaussian policy, squashed by tanh."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from toolkit.nn import MLP

LOG_STD_RANGE = (-5.0, 2.0)


class TanhGaussianPolicy(eqx.Module):
    """The policy a = tanh(μ(x) + σ(x)·ε), with log σ squashed into [−5, 2].

    Samples are reparameterised, so gradients pass through them.

    >>> key = jax.random.key(0)
    >>> TanhGaussianPolicy(input_size=3, action_size=2, key=key)(jnp.ones(3), key=key).shape
    (2,)

    Args:
        input_size: Length of the input x.
        action_size: Length of an action.
        hidden: Widths of the hidden layers.
        key: Random key for the initial weights.
    """

    network: MLP

    def __init__(
        self,
        input_size: int,
        action_size: int,
        hidden: Sequence[int] = (256, 256),
        *,
        key: PRNGKeyArray,
    ) -> None:
        self.network = MLP([input_size, *hidden, 2 * action_size], key=key)

    def distribution(self, inputs: Float[Array, " input_size"]) -> Any:
        """Build the distribution over actions for one input.

        Args:
            inputs: The policy's input x.

        Returns:
            A distrax distribution whose event is a whole action.
        """
        import distrax  # imported lazily: it takes seconds, and other policies do not need it

        mean, raw_log_std = jnp.split(self.network(inputs), 2)
        low, high = LOG_STD_RANGE
        normal = distrax.Normal(mean, jnp.exp(low + (high - low) * jax.nn.sigmoid(raw_log_std)))
        return distrax.Independent(distrax.Transformed(normal, distrax.Tanh()), 1)

    def __call__(
        self, inputs: Float[Array, " input_size"], *, key: PRNGKeyArray
    ) -> Float[Array, " action_size"]:
        """Sample an action.

        Args:
            inputs: The policy's input x.
            key: Random key.

        Returns:
            An action in [−1, 1].
        """
        return self.sample(inputs, key=key)[0]

    def sample(
        self, inputs: Float[Array, " input_size"], *, key: PRNGKeyArray
    ) -> tuple[Float[Array, " action_size"], Float[Array, ""]]:
        """Sample an action with its log-probability.

        Args:
            inputs: The policy's input x.
            key: Random key.

        Returns:
            The action, and its log-density, which stays finite where tanh saturates.
        """
        distribution = self.distribution(inputs)
        with jax.numpy_rank_promotion("allow"):  # distrax broadcasts over its own sample axis
            return distribution.sample_and_log_prob(seed=key)

    def log_prob(
        self, inputs: Float[Array, " input_size"], action: Float[Array, " action_size"]
    ) -> Float[Array, ""]:
        """Compute the log-probability of a recorded action.

        Args:
            inputs: The policy's input x.
            action: The action. It is clipped to ±0.99, since the density at ±1 is undefined.

        Returns:
            The log-density, summed over action dimensions.
        """
        return self.distribution(inputs).log_prob(jnp.clip(action, -0.99, 0.99))
