"""An offline measure of goal reaching: rollouts in a one-step model that is fitted to the data."""

from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from toolkit.data import Trajectories
from toolkit.goals.sources import nearest
from toolkit.nn import MLP, Standardizer

EPISODE_COUNT = 512
TOLERANCE_QUANTILES = (0.003, 0.01, 0.03)  # of the distance between two random goals
_SAMPLE_COUNT = 8192
_LANDMARK_COUNT = 1024
_GAP_QUANTILE = 0.99  # of the distance from a state of the data to the nearest landmark
_BATCH_SIZE = 256
_WIDTH = 96


class OfflineSimulator(eqx.Module):
    """A one-step model of a dataset, which keeps its states near the data.

    A step adds a random residual of the regression. A step that leaves the data's goal space ends
    at a nearby state of the data instead. Create one with `fit`. It is a coarse approximation of
    the environment: use it to compare policies on one dataset, not to predict a success rate.

    Attributes:
        data: The dataset.
        network: Maps a standardised state and an action to the standardised change of state.
        normalizer: The state normaliser.
        change_normalizer: The normaliser of the change of state in one step.
        columns: Indices of the state columns that make up a goal.
    """

    data: Trajectories
    network: MLP
    normalizer: Standardizer
    change_normalizer: Standardizer
    columns: tuple[int, ...] = eqx.field(static=True)

    @staticmethod
    @eqx.filter_jit
    def fit(
        data: Trajectories,
        columns: Sequence[int] | None = None,
        steps: int = 4000,
        *,
        key: PRNGKeyArray,
    ) -> "OfflineSimulator":
        """Fit the model by regression.

        Args:
            data: Trajectories with vector observations, and actions in about [−1, 1].
            columns: Indices of the state columns that make up a goal, or None for all.
            steps: Number of updates.
            key: Random key.

        Returns:
            The simulator.
        """
        (state_size, action_size), states = data.sizes, data.observations
        init_key, index_key = jax.random.split(key)
        normalizer = data.fit_normalizer()
        change_normalizer = Standardizer.fit(states[data.sources + 1] - states[data.sources])
        network = MLP([state_size + action_size, _WIDTH, _WIDTH, _WIDTH, state_size], key=init_key)
        optimizer = optax.adam(optax.linear_schedule(1e-2, 0, steps))

        def compute_loss(network: MLP, index: Array) -> Array:
            predicted = network(jnp.append(normalizer(states[index]), data.actions[index]))
            change = change_normalizer(states[index + 1] - states[index])
            return optax.huber_loss(predicted, change, delta=0.3).mean()

        def update(carry: tuple[Any, Any], indices: Array) -> tuple[tuple[Any, Any], None]:
            network, optimizer_state = carry
            gradients = jax.grad(lambda x: jax.vmap(compute_loss, (None, 0))(x, indices).mean())
            updates, optimizer_state = optimizer.update(gradients(network), optimizer_state)
            return (eqx.apply_updates(network, updates), optimizer_state), None

        batches = data.sample_rows(steps * _BATCH_SIZE, key=index_key).reshape(steps, -1)
        carry = network, optimizer.init(eqx.filter(network, eqx.is_array))
        network = jax.lax.scan(update, carry, batches)[0][0]
        goal_columns = tuple(columns or range(state_size))
        return OfflineSimulator(data, network, normalizer, change_normalizer, goal_columns)

    @eqx.filter_jit
    def measure_goal_following(
        self, policy: Callable[..., Array], time_limit: int, *, key: PRNGKeyArray
    ) -> Float[Array, ""]:
        """Measure how much more often a policy reaches its own goal than another episode's.

        Each of 512 episodes has a random start and a random goal from the data, however far apart.
        It reaches a goal if it comes nearer to it than 0.3%, 1% or 3% of the pairs of states in the
        data are. The score is the mean over those three tolerances.

        Args:
            policy: `policy(state, goal, key=key)` returns an action in the units of `data`.
            time_limit: Number of steps in an episode.
            key: Random key.

        Returns:
            (success − chance) / (1 − chance), where chance is the success rate for another
            episode's goal. It is 1 if every goal is reached, and near 0 if goals are ignored.
        """
        observations, columns = self.data.observations, jnp.array(self.columns)
        low, high = observations.min(axis=0), observations.max(axis=0)
        goal_normalizer = self.normalizer.select(self.columns)
        normalize_goals = jax.vmap(lambda state: goal_normalizer(state[columns]))

        index_key, key = jax.random.split(key)
        indices = self.data.sample_rows(_SAMPLE_COUNT, key=index_key)
        samples = observations[indices]
        predictions = jax.vmap(self._predict)(samples, self.data.actions[indices])
        residuals = observations[indices + 1] - predictions
        starts, goals = samples[:EPISODE_COUNT], samples[EPISODE_COUNT : 2 * EPISODE_COUNT]
        landmarks, points = jnp.split(normalize_goals(samples), [_LANDMARK_COUNT])

        def measure_gaps(points: Array) -> Array:
            return jnp.linalg.norm(points - landmarks[nearest(landmarks, points)], axis=1)

        max_gap = jnp.quantile(measure_gaps(points), _GAP_QUANTILE)
        pair_distances = jnp.linalg.norm(points - jnp.roll(points, 1, axis=0), axis=1)
        tolerances = jnp.quantile(pair_distances, jnp.array(TOLERANCE_QUANTILES))
        targets = normalize_goals(goals)
        targets = jnp.stack([targets, jnp.roll(targets, 1, axis=0)])

        def step(carry: tuple[Array, Array], key: PRNGKeyArray) -> tuple[tuple[Array, Array], None]:
            (states, min_distances), (action_key, noise_key) = carry, jax.random.split(key)
            keys = jax.random.split(action_key, EPISODE_COUNT)
            actions = jax.vmap(policy)(states, goals[:, columns], key=keys)
            next_states = jax.vmap(self._predict)(states, actions)
            next_states += jax.random.choice(noise_key, residuals, (EPISODE_COUNT,))
            next_states = jnp.clip(next_states, low[None], high[None])
            # The model blurs contacts, and knows no wall that the data never touched.
            is_outside = measure_gaps(normalize_goals(next_states)) > max_gap
            nearest_states = samples[nearest(landmarks, normalize_goals(states))]
            states = jnp.where(is_outside[:, None], nearest_states, next_states)
            distances = jnp.linalg.norm(normalize_goals(states)[None] - targets, axis=2)
            return (states, jnp.minimum(min_distances, distances)), None

        carry = starts, jnp.full((2, EPISODE_COUNT), jnp.inf)
        min_distances = jax.lax.scan(step, carry, jax.random.split(key, time_limit))[0][1]
        success, chance = (min_distances[..., None] <= tolerances[None, None]).mean(axis=(1, 2))
        return (success - chance) / jnp.maximum(1 - chance, 1e-6)

    def _predict(self, state: Array, action: Array) -> Array:
        change = self.network(jnp.append(self.normalizer(state), action))
        return state + self.change_normalizer.invert(change)
