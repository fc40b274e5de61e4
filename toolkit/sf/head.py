"""The network that predicts successor features."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from toolkit.nn import MLP, LayerNorm, Linear


class _Tower(eqx.Module):
    first: Linear
    norm: LayerNorm
    second: Linear

    def __init__(self, in_size: int, width: int, *, key: PRNGKeyArray) -> None:
        self.first, self.second = MLP([in_size, width, width // 2], key=key).layers
        self.norm = LayerNorm(width)

    def __call__(self, *inputs: Array) -> Array:
        return jax.nn.relu(self.second(jnp.tanh(self.norm(self.first(jnp.concatenate(inputs))))))


class SuccessorHead(eqx.Module):
    """An ensemble that predicts successor features, Σₜ γᵗ·features(sₜ₊₁), for a task's policy.

    Each member has a tower on (state, task), one on (state, action), and a trunk on both, as in
    TD-JEPA (Bagatella et al., 2025).

    >>> head = SuccessorHead(state_size=4, action_size=2, task_size=16, key=jax.random.key(0))
    >>> head(jnp.ones(4), jnp.ones(2), jnp.ones(16)).shape
    (2, 16)

    Args:
        state_size: Length of a state, or of its encoding.
        action_size: Length of an action.
        task_size: Length of a task vector z.
        output_size: Length of the prediction, or None for `task_size`.
        width: Width of the hidden layers. Each tower outputs half as many values.
        ensemble: Number of independent members.
        key: Random key for the initial weights.
    """

    members: tuple[tuple[_Tower, _Tower, MLP], ...]

    def __init__(
        self,
        state_size: int,
        action_size: int,
        task_size: int,
        *,
        output_size: int | None = None,
        width: int = 256,
        ensemble: int = 2,
        key: PRNGKeyArray,
    ) -> None:
        self.members = tuple(
            (
                _Tower(state_size + task_size, width, key=task_key),
                _Tower(state_size + action_size, width, key=action_key),
                MLP([width // 2 * 2, width, output_size or task_size], jax.nn.relu, key=trunk_key),
            )
            for task_key, action_key, trunk_key in jax.random.split(key, (ensemble, 3))
        )

    def __call__(
        self,
        state: Float[Array, " state_size"],
        action: Float[Array, " action_size"],
        task: Float[Array, " task_size"],
    ) -> Float[Array, "ensemble output_size"]:
        """Predict the successor features of one example.

        Args:
            state: The current state, or its encoding.
            action: The first action.
            task: The task z, whose policy takes the later actions.

        Returns:
            One prediction per ensemble member.
        """
        return jnp.stack(
            [
                _apply_trunk(trunk, task_tower(state, task), action_tower(state, action))
                for task_tower, action_tower, trunk in self.members
            ]
        )


def _apply_trunk(trunk: Callable[[Array], Array], task_code: Array, action_code: Array) -> Array:
    if not isinstance(trunk, MLP) or len(trunk.layers) != 2:  # a user's replacement
        return trunk(jnp.concatenate([task_code, action_code]))
    # An actor's loss evaluates other actions, and so shares the product with `task_code`.
    first, last = trunk.layers
    return last(trunk.activation(first.apply_to_halves(task_code, action_code)))
