"""A policy over discrete actions.

Networks read a discrete action as its code: a vector that is 1 at its index and −1 elsewhere. That
is the one-hot vector scaled to [−1, 1], so a critic of continuous actions takes it unchanged.
"""

from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray, ScalarLike

from toolkit.nn import MLP


def list_action_codes(action_count: int) -> Float[Array, "{action_count} {action_count}"]:
    """Return the code of each of `action_count` actions, one per row."""
    return 2 * jnp.eye(action_count) - 1


def select_greedy_code(scores: Float[Array, " actions"]) -> Float[Array, " actions"]:
    """Return the code of the action with the highest of `scores`."""
    return 2 * jax.nn.one_hot(scores.argmax(), len(scores)) - 1


def randomize_code(
    code: Float[Array, " actions"], probability: ScalarLike, *, key: PRNGKeyArray
) -> Float[Array, " actions"]:
    """Explore ε-greedily.

    Args:
        code: The policy's action.
        probability: ε, the probability of a uniformly random action instead.
        key: Random key.

    Returns:
        The code of the action to take.
    """
    samples = jax.random.uniform(key, (len(code) + 1,))
    return jnp.where(samples[0] < probability, select_greedy_code(samples[1:]), code)


def greedy_action_loss(
    logits: Float[Array, "batch actions"], values: Float[Array, "batch actions"]
) -> Float[Array, ""]:
    """Compute the cross-entropy between a policy and the action of the highest value.

    This is policy iteration as classification (Lagoudakis and Parr, 2003). Unlike the expected
    value, it does not depend on the values' scale, and its gradient does not vanish where the
    policy is confidently wrong.

    Args:
        logits: The policy's unnormalised log-probabilities.
        values: Q of every action. They receive no gradient.

    Returns:
        The mean over the batch.
    """
    return optax.softmax_cross_entropy_with_integer_labels(logits, values.argmax(axis=1)).mean()


class CategoricalPolicy(eqx.Module):
    """A softmax over discrete actions, which it returns as codes.

    >>> key = jax.random.key(0)
    >>> sorted(CategoricalPolicy(4, action_count=3, key=key)(jnp.ones(4), key=key).tolist())
    [-1.0, -1.0, 1.0]

    Args:
        input_size: Length of the input x.
        action_count: Number of actions.
        hidden: Widths of the hidden layers.
        key: Random key for the initial weights.

    Attributes:
        network: From an input to each action's logit.
    """

    network: MLP

    def __init__(
        self,
        input_size: int,
        action_count: int,
        hidden: Sequence[int] = (256, 256),
        *,
        key: PRNGKeyArray,
    ) -> None:
        self.network = MLP([input_size, *hidden, action_count], key=key)

    def __call__(
        self, inputs: Float[Array, " input_size"], *, key: PRNGKeyArray
    ) -> Float[Array, " actions"]:
        """Sample an action.

        Args:
            inputs: The policy's input x.
            key: Random key.

        Returns:
            The action's code.
        """
        logits = self.network(inputs)
        return select_greedy_code(logits + jax.random.gumbel(key, logits.shape))
