"""Dyn-Aug: goals from rollouts of a one-step model."""

from typing import override

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from toolkit.data import Trajectories
from toolkit.ghm import DynamicsModel
from toolkit.goals.sources import AbstractGoals, Goals, Indices
from toolkit.nn import Standardizer
from toolkit.samplers import geometric

GOALS_PER_ROLLOUT = 8


class RolloutGoals(AbstractGoals):
    """Goals that lie a geometric number of steps into a rollout of a one-step model.

    A rollout lasts two mean horizons. Rollouts are expensive, so `relabel` keeps an eighth of its
    indices, and samples eight goals for each.

    Attributes:
        data: The dataset that `rows` index.
        model: The trained one-step model.
        units: The normaliser that the model was trained with.
        step_scale: Typical one-step change of each normalised state column, as in training.
        bounds: The minimum and maximum state of a rollout, in the dataset's units.
        discount: γ. The mean horizon is 1 / (1 − γ) steps.
        history: Number of recent states that the model is conditioned on.
    """

    data: Trajectories
    model: DynamicsModel
    units: Standardizer
    step_scale: Float[Array, " state_size"]
    bounds: Float[Array, "2 state_size"]
    discount: float = eqx.field(static=True, default=0.99)
    history: int = eqx.field(static=True, default=4)

    @override
    def __call__(self, rows: Indices, *, key: PRNGKeyArray) -> Goals:
        return self._sample_goals(rows, 1, key)

    @override
    def relabel(self, rows: Indices, *, key: PRNGKeyArray) -> tuple[Indices, Goals]:
        count, start_indices = len(rows), rows[: -(-len(rows) // GOALS_PER_ROLLOUT)]
        goals = self._sample_goals(start_indices, GOALS_PER_ROLLOUT, key)
        return jnp.repeat(start_indices, GOALS_PER_ROLLOUT)[:count], goals[:count]

    def _sample_goals(self, indices: Indices, goals_per_rollout: int, key: PRNGKeyArray) -> Array:
        states, normalize = self.data.observations, jax.vmap(self.units)
        steps = round(2 / (1 - self.discount))
        bounds = normalize(self.bounds)

        def sample_rollout_goals(index: Array, key: PRNGKeyArray) -> Array:
            offset_key, key = jax.random.split(key)
            recent_states = normalize(states[self.data.history(index, self.history)])
            action = self.data.actions[index]
            trajectory = self.model.roll_out(
                recent_states, action, self.step_scale, steps, bounds, key=key
            )
            offsets = geometric(self.discount, (goals_per_rollout,), key=offset_key)
            offsets = jnp.minimum(offsets, steps)
            return jax.vmap(self.units.invert)(trajectory[offsets - 1])

        goals = jax.vmap(sample_rollout_goals)(indices, jax.random.split(key, len(indices)))
        return jax.lax.collapse(goals, 0, 2)
