"""What a value-based baseline receives, and what it implements."""

from abc import abstractmethod
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from recipes.configs.td_aug_baselines import BaselineConfig

States = Float[Array, "batch state_size"]
Goals = Float[Array, "batch goal_size"]


class GoalBatch(NamedTuple):
    """Transitions with goals, as the networks' normalised inputs.

    Attributes:
        state: The states s.
        action: The actions taken in them.
        next_state: The states s′ that followed.
        goal: The goals g.
        is_reached: Whether s is g.
        achieved_goal: s, as a goal.
        subgoal_state: The state `subgoal_steps` later, or the episode's last, or g if it is nearer.
        subgoal: That state, as a goal.
    """

    state: States
    action: Float[Array, "batch action_size"]
    next_state: States
    goal: Goals
    is_reached: Bool[Array, " batch"]
    achieved_goal: Goals
    subgoal_state: States
    subgoal: Goals


class AbstractGoalLearner(eqx.Module):
    """The networks and the losses of a baseline.

    Its constructor takes `(settings, state_size, goal_size, action_size, *, key)`.

    Attributes:
        goal_fractions: The fractions of current and of random goals in the value's batches.
    """

    goal_fractions: ClassVar[tuple[float, float]] = (0.2, 0.3)

    @abstractmethod
    def __call__(
        self, state: Float[Array, " state_size"], goal: Float[Array, " goal_size"], *, key: Any
    ) -> Float[Array, " action_size"]:
        """Compute the action in [−1, 1] for `state` and `goal`. `key` is unused."""

    @abstractmethod
    def compute_losses(
        self, target: Any, batch: GoalBatch, actor_batch: GoalBatch, settings: BaselineConfig
    ) -> dict[str, Array]:
        """Compute the losses. Each trains only its own networks.

        Args:
            target: The moving average of this learner.
            batch: Transitions for the value function.
            actor_batch: Transitions for the actor, whose goals are future or random states.
            settings: The stage's settings.

        Returns:
            Scalars by name.
        """


def apply_ensemble(members: tuple[Any, ...], *inputs: Array) -> Float[Array, "batch ensemble"]:
    """Evaluate networks with one output each on a batch.

    Args:
        members: The networks.
        inputs: Batches whose rows are concatenated.

    Returns:
        One column for each network.
    """
    return jnp.hstack([jax.vmap(member)(jnp.hstack(inputs)) for member in members])
