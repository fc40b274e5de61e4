"""A deterministic policy, and its exploration noise."""

from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, ScalarLike

from toolkit.nn import MLP, LayerNorm, Linear


class DeterministicPolicy(eqx.Module):
    """The policy a = tanh(μ(x)), as in DrQ-v2 (Yarats et al., 2022) and the BFMs.

    Its initial action is zero for every input.

    >>> DeterministicPolicy(input_size=3, action_size=2, key=jax.random.key(0))(jnp.ones(3))
    Array([0., 0.], dtype=float32)

    Args:
        input_size: Length of the input x.
        action_size: Length of an action.
        hidden: Widths of the hidden layers, at least two. The first is followed by layer
            normalisation and tanh, and the others by ReLU.
        key: Random key for the initial weights.
    """

    first: Linear
    norm: LayerNorm
    trunk: MLP
    last: Linear

    def __init__(
        self,
        input_size: int,
        action_size: int,
        hidden: Sequence[int] = (256, 256),
        *,
        key: PRNGKeyArray,
    ) -> None:
        first_key, key = jax.random.split(key)
        self.first = Linear(input_size, hidden[0], key=first_key)
        self.norm = LayerNorm(hidden[0])
        self.trunk = MLP(hidden, jax.nn.relu, key=key)
        self.last = Linear(hidden[-1], action_size, key=None)

    def compute_pre_tanh(self, inputs: Float[Array, " input_size"]) -> Float[Array, " action_size"]:
        """Compute the action before tanh. Penalise it, or tanh saturates and gradients vanish.

        Args:
            inputs: The policy's input, such as a state concatenated with a task.

        Returns:
            μ(x).
        """
        return self.last(jax.nn.relu(self.trunk(jnp.tanh(self.norm(self.first(inputs))))))

    def __call__(self, inputs: Float[Array, " input_size"]) -> Float[Array, " action_size"]:
        """Compute the action for one input.

        Args:
            inputs: The policy's input, such as a state concatenated with a task.

        Returns:
            tanh(μ(x)), in [−1, 1].
        """
        return jnp.tanh(self.compute_pre_tanh(inputs))


def add_clipped_noise(
    actions: Float[Array, "*shape"], noise: ScalarLike, limit: float = 1.5, *, key: PRNGKeyArray
) -> Float[Array, "*shape"]:
    """Add clipped Gaussian noise to actions, with a straight-through gradient of 1.

    Args:
        actions: Actions of any shape.
        noise: Standard deviation of the noise, before clipping.
        limit: Maximum magnitude of the noise, in standard deviations.
        key: Random key.

    Returns:
        The noisy actions, clipped to [−1, 1].
    """
    noisy = actions + noise * jnp.clip(jax.random.normal(key, actions.shape), -limit, limit)
    return actions + jax.lax.stop_gradient(jnp.clip(noisy, -1, 1) - actions)
