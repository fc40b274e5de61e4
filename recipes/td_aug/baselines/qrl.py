"""Quasimetric RL (Wang et al., 2023), with OGBench's DDPG+BC actor on a latent dynamics model."""

from typing import Any, ClassVar, override

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from recipes.configs.td_aug_baselines import BaselineConfig
from recipes.td_aug.baselines.learner import AbstractGoalLearner, GoalBatch
from toolkit.contrastive import ContrastiveActor
from toolkit.goal_values import compute_interval_distance, quasimetric_loss
from toolkit.nn import NormalizedMLP, stop_gradient

COMPONENT_SIZE, TOLERANCE, CLONING = 8, 0.05, 0.0003


class QRL(AbstractGoalLearner):
    """A quasimetric between embeddings learns the number of steps from a state to a goal.

    A goal that is only part of a state has an encoder of its own, and a transition of no cost from
    each state that achieves it.

    Args:
        settings: The stage's settings.
        state_size: Length of a state.
        goal_size: Length of a goal.
        action_size: Length of an action.
        key: Random key.
    """

    encoder: NormalizedMLP
    goal_encoder: NormalizedMLP | None
    dynamics: NormalizedMLP
    actor: ContrastiveActor
    max_weight_logit: Array
    log_multiplier: Array
    goal_fractions: ClassVar[tuple[float, float]] = (0.0, 1.0)

    def __init__(
        self,
        settings: BaselineConfig,
        state_size: int,
        goal_size: int,
        action_size: int,
        *,
        key: PRNGKeyArray,
    ) -> None:
        state_key, goal_key, dynamics_key, actor_key = jax.random.split(key, 4)
        hidden, size = settings.hidden, settings.components * COMPONENT_SIZE
        self.encoder = NormalizedMLP([state_size, *hidden, size], key=state_key)
        self.goal_encoder = None
        if goal_size != state_size:
            self.goal_encoder = NormalizedMLP([goal_size, *hidden, size], key=goal_key)
        self.dynamics = NormalizedMLP([size + action_size, *hidden, size], key=dynamics_key)
        self.actor = ContrastiveActor(state_size, action_size, goal_size, hidden, key=actor_key)
        self.max_weight_logit, self.log_multiplier = jnp.zeros(()), jnp.zeros(())

    @override
    def __call__(self, state: Array, goal: Array, *, key: Any) -> Array:
        return self.actor(state, goal)

    @override
    def compute_losses(
        self, target: Any, batch: GoalBatch, actor_batch: GoalBatch, settings: BaselineConfig
    ) -> dict[str, Array]:
        encode, encode_goal = jax.vmap(self.encoder), jax.vmap(self.goal_encoder or self.encoder)
        code, next_code = encode(batch.state), encode(batch.next_state)
        excess = self._measure_distances(code, next_code) - 1
        if self.goal_encoder is not None:
            achieved_code = encode_goal(batch.achieved_goal)
            excess = jnp.append(excess, self._measure_distances(code, achieved_code))
        distances = self._measure_distances(code, encode_goal(batch.goal))
        predicted = self._predict_codes(code, batch.action)
        model_errors = self._measure_distances(predicted, next_code)
        model_errors += self._measure_distances(next_code, predicted)

        frozen, state, goal = stop_gradient(self), actor_batch.state, actor_batch.goal
        actor_code, goal_code = stop_gradient((encode(state), encode_goal(goal)))

        def compute_values(action: Array) -> Array:
            predicted = frozen._predict_codes(actor_code, action)
            return -frozen._measure_distances(predicted, goal_code)[:, None]

        multiplier = jnp.exp(self.log_multiplier)
        cloning = CLONING if settings.cloning is None else settings.cloning
        return {
            "value_loss": quasimetric_loss(distances, excess, multiplier, TOLERANCE),
            "dynamics_loss": model_errors.mean() / 2,
            "actor_loss": self.actor.loss(state, actor_batch.action, goal, compute_values, cloning),
        }

    def _predict_codes(self, codes: Array, actions: Array) -> Array:
        return codes + jax.vmap(self.dynamics)(jnp.hstack([codes, actions]))

    def _measure_distances(self, sources: Array, destinations: Array) -> Array:
        shape, max_weight = (
            (len(sources), -1, COMPONENT_SIZE),
            jax.nn.sigmoid(self.max_weight_logit),
        )
        measure = jax.vmap(compute_interval_distance, (0, 0, None))
        return measure(sources.reshape(shape), destinations.reshape(shape), max_weight)
