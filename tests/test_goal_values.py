"""The blocks of the value-based baselines, and each baseline on a chain with known values."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from recipes import td_aug
from recipes.configs.td_aug import TDAugConfig
from recipes.configs.td_aug_baselines import BaselineConfig
from toolkit.data import Trajectories
from toolkit.errors import InputError
from toolkit.goal_values import (
    advantage_weighted_loss,
    compute_goal_target,
    compute_interval_distance,
    expectile_loss,
)
from toolkit.goals import sample_goal_indices
from toolkit.run import Run
from toolkit.run.chunks import Stepper

LENGTH, DISCOUNT, EXPECTILE = 6, 0.9, 0.8


def make_chain():
    """Every episode is one step left or right, so every farther goal needs stitching."""
    starts = np.arange(LENGTH - 1)
    episodes = np.concatenate([np.c_[starts, starts + 1], np.c_[starts + 1, starts]])
    actions = np.repeat(np.diff(episodes).ravel(), 2)
    is_last = np.tile([False, True], len(episodes))
    return Trajectories.from_arrays(episodes.ravel() * 1.0, actions * 1.0, is_last)


def test_expectile_loss_is_minimal_at_the_expectile():
    targets = jnp.array([0.0, 1.0])
    gradient = jax.grad(lambda prediction: expectile_loss(targets - prediction, 0.9))
    assert gradient(0.9) == pytest.approx(0, abs=1e-6) and gradient(0.5) < 0
    assert expectile_loss(jnp.ones(1), 0.9, advantage=-jnp.ones(1)) == pytest.approx(0.1)


def test_compute_goal_target_stops_at_the_goal():
    target = compute_goal_target(jnp.full(2, -10.0), jnp.array([True, False]), 0.5)
    assert target.tolist() == [0, -6]


def test_advantage_weighted_loss_caps_its_weights():
    means, actions = jnp.zeros((2, 1)), jnp.ones((2, 1))
    loss = advantage_weighted_loss(means, actions, jnp.array([0.0, 1e6]), 3.0)
    assert loss == pytest.approx((1 + 100) / 4)


def test_compute_interval_distance_measures_unions_and_obeys_triangle_inequality(key):
    points = 1.0 * jax.random.randint(key, (12, 2, 5), 0, 8)  # integers, so that many are tied
    measure = jax.vmap(jax.vmap(compute_interval_distance, (None, 0, None)), (0, None, None))
    distances = np.asarray(measure(points, points, 0.25))
    midpoints, ends = np.arange(8) + 0.5, np.asarray(points)[..., None]
    lengths = ((ends[:, None] < midpoints) & (midpoints < ends[None])).any(axis=3).sum(axis=3)
    np.testing.assert_allclose(distances, 0.25 * lengths.max(axis=2) + 0.75 * lengths.mean(axis=2))
    assert (distances[:, None] <= distances[:, :, None] + distances[None] + 1e-5).all()


@pytest.mark.parametrize("discount", [None, 0.5])
def test_sample_goal_indices_mixes_current_future_and_random_goals(discount, key):
    data = Trajectories.from_arrays(np.zeros(5000), np.zeros(5000), np.arange(5000) % 5 == 4)
    goals = np.asarray(sample_goal_indices(data, jnp.full(20_000, 1), discount, key=key))
    future = [1 / 3] * 3 if discount is None else [0.5, 0.25, 0.25]
    expected = [0, 0.2, *(0.5 * np.array(future)), 0.3]
    np.testing.assert_allclose(np.bincount(goals.clip(0, 5)) / len(goals), expected, atol=0.012)
    with pytest.raises(InputError, match=r"current_fraction=0\.8"):
        sample_goal_indices(data, jnp.zeros(1, int), discount, current_fraction=0.8, key=key)


def solve_values():
    """Solve expectile regression in a table by state and goal, on the exact mixture of goals."""
    states, next_states = np.asarray(make_chain().observations, int).reshape(-1, 2).T
    count = len(states)
    # Each transition's goals: its own state, its next state, then each transition's first state.
    goals = np.c_[states, next_states, np.tile(states, (count, 1))]
    is_reached = np.c_[np.ones(count), np.zeros(count), np.eye(count)] > 0
    probabilities = np.r_[0.2, 0.5, np.full(count, 0.3 / count)]
    values, cells = np.zeros((LENGTH, LENGTH)), (states[:, None], goals)
    for _ in range(500):
        targets = np.where(is_reached, 0, DISCOUNT * values[next_states[:, None], goals] - 1)
        weights = probabilities * np.where(targets > values[cells], EXPECTILE, 1 - EXPECTILE)
        totals = np.zeros((LENGTH, LENGTH, 2))
        np.add.at(totals, cells, np.dstack([weights * targets, weights]))
        values = totals[..., 0] / totals[..., 1]
    return values


def predict_values(learner, model, states, goals):
    if learner == "qrl":
        return -model._measure_distances(*map(jax.vmap(model.encoder), (states, goals)))
    if learner == "hiql":
        return model._compute_values(states, goals).mean(axis=1)
    return jax.vmap(model.value)(jnp.hstack([states, goals]))[:, 0]


@pytest.mark.slow
@pytest.mark.parametrize("learner", ["gciql", "hiql", "qrl"])
def test_baseline_learns_shortest_paths_on_a_chain(learner, key):
    settings = BaselineConfig(steps=2500, batch_size=128, hidden=(32, 32), components=2)
    settings = replace(settings, discount=DISCOUNT, expectile=EXPECTILE, subgoal_steps=1)
    # The data has only the actions ±1. Cloning keeps the actor between them, where Q has a slope.
    settings = replace(settings, cloning=0.3)
    config = TDAugConfig(learner=learner, baseline=settings)
    stepper = Stepper(td_aug.make_baseline_stage(config, make_chain(), None, key=key))
    stepper.advance(settings.steps)
    policy = stepper.states()[0].model
    states, goals = 1.0 * np.argwhere(~np.eye(LENGTH, dtype=bool)).T[..., None]
    actions = jax.vmap(lambda *inputs: policy(*inputs, key=key))(states, goals)
    np.testing.assert_array_equal(np.sign(actions), np.sign(goals - states))
    inputs = map(jax.vmap(policy.normalizer), map(jnp.asarray, (states, goals)))
    expected = solve_values()[~np.eye(LENGTH, dtype=bool)]
    if learner == "qrl":  # its tolerance lets each step measure 1 + √0.05
        expected = -abs(goals - states)[:, 0] * (1 + 0.05**0.5)
    np.testing.assert_allclose(predict_values(learner, policy.model, *inputs), expected, atol=0.4)


@pytest.mark.compile_bound
@pytest.mark.parametrize("learner", ["gciql", "hiql", "qrl"])
def test_baseline_trains_on_imagined_goal_columns_and_loads(learner, tmp_path, key):
    chain = make_chain()
    observations = np.hstack([chain.observations, np.ones_like(chain.observations)])
    data = Trajectories.from_arrays(observations, chain.actions, chain.terminals)
    settings = BaselineConfig(steps=3, batch_size=8, hidden=(8,), optimizer="adamw", pool=None)
    config = TDAugConfig(learner=learner, augment="cluster", clusters=3, baseline=settings)
    config = replace(config, goal_columns=(0,), data_defaults=False)
    with Run(tmp_path, config.settings()) as run:
        policy = td_aug.train(run, config, data, key=key).policy
    action = td_aug.load_policy(tmp_path)([2.0, 1.0], [4.0], key=key)
    assert action.shape == (1,) and action == policy([2.0, 1.0], [4.0], key=key)
