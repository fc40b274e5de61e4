"""Hierarchical implicit Q-learning (Park et al., 2023)."""

from typing import Any, override

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from recipes.configs.td_aug_baselines import BaselineConfig
from recipes.td_aug.baselines.learner import AbstractGoalLearner, GoalBatch, apply_ensemble
from toolkit.goal_values import advantage_weighted_loss, compute_goal_target, expectile_loss
from toolkit.nn import MLP, NormalizedMLP, stop_gradient, to_sphere

EXPECTILE, REPRESENTATION_SIZE = 0.7, 10


class HIQL(AbstractGoalLearner):
    """One action-free V(s, φ(s, g)) trains two actors: one selects subgoals, and one reaches them.

    Args:
        settings: The stage's settings.
        state_size: Length of a state.
        goal_size: Length of a goal.
        action_size: Length of an action.
        key: Random key.
    """

    goal_encoder: NormalizedMLP
    values: tuple[NormalizedMLP, ...]
    high_actor: MLP
    low_actor: MLP

    def __init__(
        self,
        settings: BaselineConfig,
        state_size: int,
        goal_size: int,
        action_size: int,
        *,
        key: PRNGKeyArray,
    ) -> None:
        encoder_key, high_key, low_key, *value_keys = jax.random.split(key, 5)
        goal_sizes = state_size + goal_size, *settings.hidden, REPRESENTATION_SIZE
        encoded_sizes = state_size + REPRESENTATION_SIZE, *settings.hidden
        self.goal_encoder = NormalizedMLP(goal_sizes, key=encoder_key)
        self.values = tuple(NormalizedMLP([*encoded_sizes, 1], key=key) for key in value_keys)
        self.high_actor = MLP(goal_sizes, jax.nn.gelu, key=high_key)
        self.low_actor = MLP([*encoded_sizes, action_size], jax.nn.gelu, key=low_key)

    @override
    def __call__(self, state: Array, goal: Array, *, key: Any) -> Array:
        subgoal = to_sphere(self.high_actor(jnp.concatenate([state, goal])))
        return jnp.clip(self.low_actor(jnp.concatenate([state, subgoal])), -1, 1)

    @override
    def compute_losses(
        self, target: Any, batch: GoalBatch, actor_batch: GoalBatch, settings: BaselineConfig
    ) -> dict[str, Array]:
        next_values = target._compute_values(batch.next_state, batch.goal)
        td_targets = compute_goal_target(next_values, batch.is_reached[:, None], settings.discount)
        baseline = target._compute_values(batch.state, batch.goal).mean(axis=1)
        value_loss = expectile_loss(
            td_targets - self._compute_values(batch.state, batch.goal),
            settings.expectile or EXPECTILE,
            (td_targets.min(axis=1) - baseline)[:, None],
        )

        frozen, state = stop_gradient(self), actor_batch.state

        def compute_actor_loss(means: Array, labels: Array, reached: Array, goal: Array) -> Array:
            gains = frozen._compute_values(reached, goal) - frozen._compute_values(state, goal)
            advantages = gains.mean(axis=1)
            return advantage_weighted_loss(means, labels, advantages, settings.inverse_temperature)

        subgoal_code = frozen._encode_goals(state, actor_batch.subgoal)
        low_means = jax.vmap(self.low_actor)(jnp.hstack([state, subgoal_code]))
        high_means = jax.vmap(self.high_actor)(jnp.hstack([state, actor_batch.goal]))
        return {
            "value_loss": value_loss,
            "low_actor_loss": compute_actor_loss(
                low_means, actor_batch.action, actor_batch.next_state, actor_batch.subgoal
            ),
            "high_actor_loss": compute_actor_loss(
                high_means, subgoal_code, actor_batch.subgoal_state, actor_batch.goal
            ),
        }

    def _encode_goals(self, states: Array, goals: Array) -> Array:
        return jax.vmap(to_sphere)(jax.vmap(self.goal_encoder)(jnp.hstack([states, goals])))

    def _compute_values(self, states: Array, goals: Array) -> Array:
        return apply_ensemble(self.values, states, self._encode_goals(states, goals))
