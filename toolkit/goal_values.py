"""Losses of offline goal-conditioned RL: those of GCIQL, HIQL and QRL.

A step costs 1 until the goal is reached. So a value is minus a discounted number of steps, and a
distance is a number of steps.
"""

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, Bool, Float, ScalarLike

MAX_ADVANTAGE_WEIGHT = 100.0
SEPARATION_SCALE, SEPARATION_OFFSET = 100.0, 5.0  # QRL's shaping fades at their product, in steps


def compute_goal_target(
    next_value: Float[Array, "*batch"], is_reached: Bool[Array, "*#batch"], discount: float
) -> Float[Array, "*batch"]:
    """Compute the TD target of a goal-conditioned value. It passes no gradient.

    Args:
        next_value: V(s′, g).
        is_reached: Whether the current state s is the goal g.
        discount: γ.

    Returns:
        0 where the goal is reached, and otherwise γ·V(s′, g) − 1.
    """
    return stop_gradient(jnp.where(is_reached, 0, discount * next_value - 1))


def expectile_loss(
    error: Float[Array, "*batch"],
    expectile: float,
    advantage: Float[Array, "*#batch"] | None = None,
) -> Float[Array, ""]:
    """Compute the loss of expectile regression, as in IQL (Kostrikov et al., 2022).

    >>> expectile_loss(jnp.array([2.0, -2.0]), 0.75).item()
    2.0

    Args:
        error: The targets minus the predictions.
        expectile: τ. At 0.5 the minimiser is the targets' mean, and towards 1 their maximum.
        advantage: What selects each weight by its sign, or None for `error`. HIQL computes it from
            target networks, so that a prediction does not select its own weight.

    Returns:
        The mean of error², weighted by τ where the advantage is positive and by 1 − τ elsewhere.
    """
    is_positive = (error if advantage is None else advantage) > 0
    return (jnp.where(is_positive, expectile, 1 - expectile) * jnp.square(error)).mean()


def advantage_weighted_loss(
    means: Float[Array, "batch size"],
    actions: Float[Array, "batch size"],
    advantages: Float[Array, " batch"],
    inverse_temperature: float,
) -> Float[Array, ""]:
    """Compute the loss of advantage-weighted regression (Peng et al., 2019), for a unit Gaussian.

    Args:
        means: The policy's mean actions. Only they receive a gradient.
        actions: The dataset's actions.
        advantages: The advantage of each of those.
        inverse_temperature: β.

    Returns:
        The mean of min(exp(β·advantage), 100)·‖mean − action‖² / 2.
    """
    weights = jnp.minimum(jnp.exp(inverse_temperature * advantages), MAX_ADVANTAGE_WEIGHT)
    squared_errors = jnp.square(means - stop_gradient(actions)).sum(axis=1)
    return (stop_gradient(weights) * squared_errors).mean() / 2


def compute_interval_distance(
    source: Float[Array, "components size"],
    destination: Float[Array, "components size"],
    max_weight: ScalarLike,
) -> Float[Array, ""]:
    """Compute the quasimetric of interval quasimetric embeddings (Wang and Isola, 2022).

    It obeys the triangle inequality for any embeddings, and need not be symmetric.

    >>> source, destination = jnp.array([[0.0, 1.0]]), jnp.array([[2.0, 3.0]])
    >>> compute_interval_distance(source, destination, 0.5).item()
    3.0
    >>> compute_interval_distance(destination, source, 0.5).item()
    0.0

    Args:
        source: The embedding of the start.
        destination: The embedding of the end.
        max_weight: From 0 to 1, the weight of the components' maximum against their mean.

    Returns:
        A mix of the components. Each is the length of the union of its intervals, which run from
        an entry of `source` to that of `destination` if it is larger.
    """

    def measure_union(starts: Array, ends: Array) -> Array:
        """Count what each interval adds to those that start before it. Sorting is slower."""
        is_before = jnp.where(
            jnp.tri(len(starts), k=-1, dtype=bool),
            starts[None] <= starts[:, None],
            starts[None] < starts[:, None],
        )
        covered_until = jnp.where(is_before, ends[None], -jnp.inf).max(axis=1)
        return jax.nn.relu(ends - jnp.maximum(starts, covered_until)).sum()

    lengths = jax.vmap(measure_union)(source, destination)
    return lengths.max() * max_weight + lengths.mean() * (1 - max_weight)


def quasimetric_loss(
    goal_distances: Float[Array, " batch"],
    excess_distances: Float[Array, " transitions"],
    multiplier: Float[Array, ""],
    tolerance: float,
) -> Float[Array, ""]:
    """Compute QRL's Lagrangian (Wang et al., 2023), as a loss for both of its players.

    It separates states from goals as far as the observed transitions allow. For a quasimetric,
    that gives the lengths of shortest paths.

    Args:
        goal_distances: d(s, g) for random goals.
        excess_distances: d(s, s′) minus the cost of each observed transition.
        multiplier: λ, a positive function of a trained parameter.
        tolerance: The constraint's bound on the mean of relu(excess)².

    Returns:
        A scalar whose gradient descends for the distances and ascends for λ.
    """
    separation = jax.nn.softplus(SEPARATION_OFFSET - goal_distances / SEPARATION_SCALE).mean()
    violation = jnp.square(jax.nn.relu(excess_distances)).mean() - tolerance
    constraint = stop_gradient(multiplier) * violation - multiplier * stop_gradient(violation)
    return SEPARATION_SCALE * separation + constraint
