"""The mixture of current, future and random goals that goal-conditioned values train on."""

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from toolkit.data import Trajectories
from toolkit.errors import require
from toolkit.goals.sources import Indices
from toolkit.samplers import GeometricFuture, UniformFuture


def sample_goal_indices(
    data: Trajectories,
    indices: Indices,
    discount: float | None,
    *,
    current_fraction: float = 0.2,
    random_fraction: float = 0.3,
    key: PRNGKeyArray,
) -> Indices:
    """Sample a dataset row as each transition's goal, as OGBench does (Park et al., 2025).

    Args:
        data: The dataset.
        indices: The transitions' rows.
        discount: γ of the geometric offsets of future goals, which stop at the episode's last
            state. With None, they are uniform over the rest of the episode.
        current_fraction: Probability that a goal is the transition's first state.
        random_fraction: Probability that it is a random state of the dataset. The other goals are
            future states.
        key: Random key.

    Returns:
        The goals' rows. A goal is reached where its row equals the transition's.
    """
    require(
        min(current_fraction, random_fraction) >= 0 and current_fraction + random_fraction <= 1,
        "the fractions must be non-negative, with a sum of at most 1; "
        f"got {current_fraction=}, {random_fraction=}",
    )
    future_key, random_key, choice_key = jax.random.split(key, 3)
    sample_future = UniformFuture() if discount is None else GeometricFuture(discount)
    future = sample_future(indices, data.last[indices], key=future_key)
    choice = jax.random.uniform(choice_key, indices.shape)
    others = jnp.where(
        choice < random_fraction, data.sample_rows(len(indices), key=random_key), future
    )
    return jnp.where(choice >= 1 - current_fraction, indices, others)
