"""The blocks behind the paper's baselines, on problems with known answers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import count_parameters, draw, fit_model

from toolkit import envs
from toolkit.contrastive import ContrastiveActor, ContrastiveCritic
from toolkit.data import Trajectories
from toolkit.flow import AbstractField, Euler, Midpoint, MLPField
from toolkit.ghm import DynamicsModel
from toolkit.goals import ClusterGoals, RolloutGoals
from toolkit.metrics import earth_movers_distance
from toolkit.nn import Standardizer
from toolkit.policies import ActionPrior


def test_cluster_goals_stitch_at_most_one_trajectory(key):
    data = Trajectories.from_episodes(([start, start + 10], [1]) for start in (0, 10, 20))
    goals = ClusterGoals.fit(data, 6, key=key)(jnp.zeros(4000, int), key=key)
    values, counts = np.unique(goals, return_counts=True)
    assert values.tolist() == [10, 20]
    np.testing.assert_allclose(counts / 4000, 0.5, atol=0.04)


def test_dynamics_model_conditions_on_action_then_history(key):
    """Each trajectory has one direction, observable only from the action or the history."""

    def loss(model, _, key):
        def compute_example_loss(key):
            keys = jax.random.split(key, 4)
            sign, time = (
                jax.random.rademacher(keys[0], (1,), float),
                jax.random.randint(keys[1], (), 0, 3),
            )
            history = jnp.maximum(time + jnp.array([-1, 0]), 0)[:, None] * sign[None]
            history += 4 * jax.random.normal(keys[2])
            return model.loss(history, sign, history[-1] + sign, jnp.ones(1), key=keys[3])

        return jax.vmap(compute_example_loss)(jax.random.split(key, 256)).mean()

    model = fit_model(
        loss, DynamicsModel(MLPField(1, 4, [32, 32], key=key), Midpoint(4)), 2000, key
    )
    for sign in (-1.0, 1.0):
        start = jnp.zeros((2, 1)), jnp.array([sign]), jnp.ones(1), 5
        paths = draw(lambda key, start=start: model.roll_out(*start, key=key), 200, key)
        np.testing.assert_allclose(np.median(paths, axis=0)[:, 0], sign * np.arange(1, 6), atol=0.3)


class UnitStepField(AbstractField):
    """A field for which one Euler step gives a state change of exactly 1."""

    size = 1

    def encode(self, condition):
        return condition

    def velocity(self, x, time, encoded):
        return 1 - x


def test_rollout_goals_are_geometric_up_to_two_horizons_and_clipped(key):
    data = Trajectories.from_arrays([0, 95, 100], np.zeros(3), np.zeros(3))
    model, normalizer = DynamicsModel(UnitStepField(), Euler(1)), Standardizer.identity(1)
    source = RolloutGoals(data, model, normalizer, jnp.ones(1), jnp.array([[0.0], [100]]), 0.8)
    indices, goals = source.relabel(jnp.arange(40_003) % 2, key=key)
    offsets = np.rint(goals[:, 0] - data.observations[indices, 0]).astype(int)
    expected = np.append(0.2 * 0.8 ** np.arange(9), 0.8**9)
    assert len(indices) == 40_003 and offsets[indices == 1].max() == 5
    np.testing.assert_allclose(np.bincount(offsets[indices == 0])[1:] / 20_000, expected, atol=0.01)


def test_contrastive_critic_learns_log_density_ratio(key):
    """With two states, the goal equals the state with probability 0.8."""

    def loss(critic, _, key):
        states, flips = jax.random.uniform(key, (2, 64, 1))
        states = jnp.rint(states)
        return critic.loss(states, 0 * states, jnp.where(flips < 0.8, states, 1 - states))

    critic = fit_model(loss, ContrastiveCritic(1, 1, 1, [16], 8, key=key), 1500, key)
    for goal, probability in ((1.0, 0.8), (0.0, 0.2)):
        value = critic(jnp.ones(1), jnp.zeros(1), jnp.array([goal]))
        np.testing.assert_allclose(value, np.log(probability / 0.5 / 63), atol=0.12)


def test_contrastive_actor_balances_minimum_value_against_cloning(key):
    """With Q = a − 2, the optimum has λ·a = 1/|Q|, so at λ = 4/3, a is 0.5."""
    zeros = jnp.zeros((4, 1))

    def loss(actor, _, key):
        return actor.loss(zeros, zeros, zeros, lambda a: jnp.hstack([a - 2, 5 - a]), 4 / 3)

    actor = fit_model(loss, ContrastiveActor(1, 1, 1, [8], key=key), 500, key)
    assert actor(jnp.zeros(1), jnp.zeros(1)) == pytest.approx(0.5, abs=0.01)


def test_contrastive_parameter_count_matches_ogbench(key):
    networks = ContrastiveCritic(2, 2, 2, key=key), ContrastiveActor(2, 2, 2, key=key)
    assert count_parameters(networks) == pytest.approx(3.70e6, rel=0.003)


def test_action_prior_learns_both_action_modes(key):
    def loss(prior, _, key):
        keys = jax.random.split(key, 257)
        actions = jnp.where(jax.random.bernoulli(keys[0], 0.7, (256, 1)), 0.5, -0.5)
        return jax.vmap(prior.loss)(jnp.zeros((256, 1)), actions, key=keys[1:]).mean()

    prior = fit_model(loss, ActionPrior(MLPField(1, 1, [32, 32], key=key), Euler(20)), 1500, key)
    actions = draw(lambda key: prior(jnp.zeros(1), key=key), 2000, key)
    assert (actions > 0).mean() == pytest.approx(0.7, abs=0.05)
    assert np.median(np.abs(actions)) == pytest.approx(0.5, abs=0.05)


def test_earth_movers_distance_of_translation_is_its_norm():
    points = np.random.default_rng(0).normal(size=(50, 2))
    assert earth_movers_distance(points, points[::-1] + np.array([3, 4])) == pytest.approx(5)


def test_collect_routes_connects_each_start_to_its_goal(key):
    maze = envs.Maze.load("large")
    data = envs.collect_routes(envs.PointMaze(maze), maze.tasks, key=key)
    ends, starts = np.unique(data.last, return_index=True)
    cells = envs.pointmaze.get_cell(data.observations[np.stack([starts, ends], axis=1)])
    assert (np.asarray(cells) == maze.tasks).mean() > 0.9  # an end may be just outside its cell
