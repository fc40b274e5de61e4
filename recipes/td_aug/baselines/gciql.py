"""Goal-conditioned implicit Q-learning (Kostrikov et al., 2022), with OGBench's DDPG+BC actor."""

from typing import Any, override

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from recipes.configs.td_aug_baselines import BaselineConfig
from recipes.td_aug.baselines.learner import AbstractGoalLearner, GoalBatch, apply_ensemble
from toolkit.contrastive import ContrastiveActor
from toolkit.goal_values import compute_goal_target, expectile_loss
from toolkit.nn import NormalizedMLP, stop_gradient

EXPECTILE, CLONING = 0.9, 0.003


class GCIQL(AbstractGoalLearner):
    """V(s, g) learns an upper expectile of Q(s, a, g), and two critics Q bootstrap from V.

    Args:
        settings: The stage's settings.
        state_size: Length of a state.
        goal_size: Length of a goal.
        action_size: Length of an action.
        key: Random key.
    """

    value: NormalizedMLP
    critics: tuple[NormalizedMLP, ...]
    actor: ContrastiveActor

    def __init__(
        self,
        settings: BaselineConfig,
        state_size: int,
        goal_size: int,
        action_size: int,
        *,
        key: PRNGKeyArray,
    ) -> None:
        value_key, actor_key, *critic_keys = jax.random.split(key, 4)
        input_size, hidden = state_size + goal_size, settings.hidden
        self.value = NormalizedMLP([input_size, *hidden, 1], key=value_key)
        self.critics = tuple(
            NormalizedMLP([input_size + action_size, *hidden, 1], key=key) for key in critic_keys
        )
        self.actor = ContrastiveActor(state_size, action_size, goal_size, hidden, key=actor_key)

    @override
    def __call__(self, state: Array, goal: Array, *, key: Any) -> Array:
        return self.actor(state, goal)

    @override
    def compute_losses(
        self, target: Any, batch: GoalBatch, actor_batch: GoalBatch, settings: BaselineConfig
    ) -> dict[str, Array]:
        critic_inputs = batch.state, batch.goal, batch.action
        target_value = apply_ensemble(target.critics, *critic_inputs).min(axis=1, keepdims=True)
        value_error = target_value - apply_ensemble((self.value,), batch.state, batch.goal)
        next_value = apply_ensemble((self.value,), batch.next_state, batch.goal)
        td_target = compute_goal_target(next_value, batch.is_reached[:, None], settings.discount)
        td_error = td_target - apply_ensemble(self.critics, *critic_inputs)

        state, goal = actor_batch.state, actor_batch.goal

        def compute_values(action: Array) -> Array:
            return apply_ensemble(stop_gradient(self.critics), state, goal, action)

        cloning = CLONING if settings.cloning is None else settings.cloning
        return {
            "value_loss": expectile_loss(value_error, settings.expectile or EXPECTILE),
            "critic_loss": jnp.square(td_error).mean(),
            "actor_loss": self.actor.loss(state, actor_batch.action, goal, compute_values, cloning),
        }
