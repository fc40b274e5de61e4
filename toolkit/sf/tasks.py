"""Task vectors z: drawing them for training, and fitting one to rewards."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from toolkit.nn import to_sphere


def sample_tasks(
    goal_features: Float[Array, "batch size"], goal_fraction: float = 0.5, *, key: PRNGKeyArray
) -> Float[Array, "batch size"]:
    """Sample training tasks: a mixture of random directions and goal-reaching tasks.

    Args:
        goal_features: Features of a batch of states. They receive no gradient.
        goal_fraction: Probability that a task is a random row of `goal_features`.
        key: Random key.

    Returns:
        As many tasks as `goal_features` has rows, each of norm √size.
    """
    index_key, noise_key, choice_key = jax.random.split(key, 3)
    count = len(goal_features)
    goals = jax.lax.stop_gradient(goal_features[jax.random.randint(index_key, (count,), 0, count)])
    is_goal = jax.random.bernoulli(choice_key, goal_fraction, (count, 1))
    return jax.vmap(to_sphere)(jnp.where(is_goal, goals, jax.random.normal(noise_key, goals.shape)))


def compute_second_moment(features: Float[Array, "rows size"]) -> Float[Array, "size size"]:
    """Compute the uncentred covariance at the highest precision, since callers invert it.

    Args:
        features: One sample x per row.

    Returns:
        The mean of xxᵀ.
    """
    return jnp.dot(features.T, features, precision="highest") / len(features)


def infer_task(
    reward_features: Float[Array, "rows size"], rewards: Float[Array, " rows"]
) -> Float[Array, " size"]:
    """Infer the task of a reward function: the least-squares z in reward ≈ features·z.

    >>> infer_task(jnp.eye(2), jnp.array([3.0, -3.0])).round(4).tolist()
    [1.0, -1.0]

    Args:
        reward_features: `AbstractBFM.reward_features` of each state, one per row.
        rewards: The reward for entering each of those states.

    Returns:
        z, scaled to norm √size.
    """
    # The default cut-off grows with the number of rows, and would discard real directions.
    return to_sphere(jnp.linalg.lstsq(reward_features, rewards, rcond=1e-6)[0])
