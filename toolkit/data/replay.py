"""Steps of multi-episode trials, and a ring buffer that stores whole trials."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from toolkit.errors import require


class TimeStep(eqx.Module):
    """What an agent receives on one step of a trial.

    Attributes:
        action: The action just taken.
        reward: The reward for that action.
        final_observation: The observation that it led to, before any reset.
        observation: What the next action starts from: `final_observation`, unless a new episode has
            begun.
        reset: Whether a new episode has begun.
        terminated: Whether the previous episode terminated, as opposed to being truncated.
        extras: What a task distribution's `get_extras` reads from the state of `observation`.
    """

    action: Float[Array, "*batch action_size"]
    reward: Float[Array, "*batch"]
    final_observation: Float[Array, "*batch observation_size"]
    observation: Float[Array, "*batch observation_size"]
    reset: Bool[Array, "*batch"]
    terminated: Bool[Array, "*batch"]
    extras: PyTree = None

    @staticmethod
    def first(observation: Float[Array, " observation_size"], action_size: int) -> "TimeStep":
        """Build the first step of a trial.

        Args:
            observation: The initial observation.
            action_size: Length of an action.

        Returns:
            A step with a zero action and reward, and `reset` set.
        """
        action, reward = jnp.zeros(action_size), jnp.zeros(())
        return TimeStep(action, reward, observation, observation, jnp.array(True), jnp.array(False))


class Replay(eqx.Module):
    """A ring buffer of PyTrees of arrays. If it is donated, `add` does not copy it.

    >>> replay = Replay.empty(jnp.zeros(()), capacity=2).add(jnp.array([1.0, 2.0]))
    >>> replay.add(jnp.array([3.0])).items.tolist()
    [3.0, 2.0]

    Attributes:
        items: The storage. Each leaf's first axis is the capacity.
        size: Number of valid items.
        cursor: Index of the next write.
    """

    items: PyTree
    size: Int[Array, ""]
    cursor: Int[Array, ""]

    @staticmethod
    def empty(item: PyTree, capacity: int) -> "Replay":
        """Allocate an empty buffer.

        Args:
            item: An example item, which sets the shapes and dtypes.
            capacity: Maximum number of items.

        Returns:
            The buffer.
        """
        items = jax.tree.map(lambda leaf: jnp.zeros((capacity, *leaf.shape), leaf.dtype), item)
        return Replay(items, jnp.zeros((), int), jnp.zeros((), int))

    def add(self, batch: PyTree) -> "Replay":
        """Add items, overwriting the oldest once the buffer is full.

        Args:
            batch: Items stacked on the first axis, at most as many as the capacity.

        Returns:
            The updated buffer.
        """
        count, capacity = _get_length(batch), _get_length(self.items)
        require(count <= capacity, f"{count} items at once do not fit a replay of {capacity}")
        indices = (self.cursor + jnp.arange(count)) % capacity
        items = jax.tree.map(lambda old, new: old.at[indices].set(new), self.items, batch)
        return Replay(items, jnp.minimum(self.size + count, capacity), (indices[-1] + 1) % capacity)

    def sample(self, count: int, *, key: PRNGKeyArray) -> PyTree:
        """Draw items uniformly, with replacement.

        Args:
            count: Number of items.
            key: Random key.

        Returns:
            The items, stacked on the first axis.
        """
        indices = jax.random.randint(key, (count,), 0, self.size)
        return jax.tree.map(lambda leaf: leaf[indices], self.items)


def _get_length(tree: PyTree) -> int:
    return len(jax.tree.leaves(tree)[0])
