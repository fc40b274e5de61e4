"""Wind, ColorGrid, the trial wrapper and the replay."""

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import draw

from toolkit.data import Replay
from toolkit.envs import ColorGrid, Trials, Wind, WindParams
from toolkit.envs.colorgrid import ColorGridState


def run_actions(env, params, actions, key):
    def step(state, inputs):
        key, action = inputs
        observation, state, reward, terminated, truncated, info = env.step(
            key, state, action, params
        )
        return state, (observation, reward, terminated, truncated, info)

    keys = jax.random.split(key, len(actions))
    return jax.lax.scan(step, env.reset(key, params)[1], (keys, actions))[1]


def test_wind_reward_depends_on_distance_and_goal_does_not_terminate(key):
    params = WindParams(wind=jnp.array([-0.08, 0.0]), goal=jnp.array([1.005, 0.0]))
    _, rewards, terminated, truncated, info = run_actions(
        Wind(), params, jnp.tile(jnp.array([5.0, 0]), (75, 1)), key
    )
    x = 0.02 * np.arange(1, 76)  # the action is clipped to 0.1
    is_at_goal = np.abs(x - 1.005) <= 0.03
    np.testing.assert_allclose(info["final_observation"][:, 0], x, atol=1e-5)
    np.testing.assert_allclose(rewards, np.exp(-np.abs(x - 1.005)) + is_at_goal, atol=1e-5)
    assert is_at_goal.sum() == 3 and (info["success"] == is_at_goal).all()
    assert not terminated.any() and np.flatnonzero(truncated).tolist() == [74]


def test_wind_tasks_have_upper_left_goals_only_in_ood_split(key):
    pools = {split: Wind().tasks(split) for split in ("train", "test", "ood")}
    for split, pool in pools.items():
        goals, winds = pool.choices["goal"], pool.choices["wind"]
        assert (((goals[:, 0] < 0) & (goals[:, 1] > 0)) == (split == "ood")).all()
        np.testing.assert_allclose(np.linalg.norm(goals, axis=1), 1, rtol=1e-6)
        assert len(goals) == len(winds) == 80 and 0.07 < np.abs(winds).max() <= 0.08
    assert not np.isin(pools["train"].choices["wind"], pools["test"].choices["wind"]).any()

    def sample_task(key):
        params = pools["train"](key=key)
        return jnp.append(params.wind, params.goal)

    assert len(np.unique(draw(sample_task, 1000, key), axis=0)) > 800  # sampled independently


def test_colorgrid_step_updates_true_position_and_observes_permuted_cell(key):
    env = ColorGrid(3)
    params = env.default_params.replace(layout=jnp.arange(9)[::-1], rewards=jnp.arange(9.0))
    state = ColorGridState(0, jnp.array([0.25, 2.5]))
    observation, state, reward, _, info = env.step_env(key, state, jnp.array([4.0, 1.0]), params)
    np.testing.assert_allclose(state.position, [1.25, 3], atol=1e-4)
    np.testing.assert_allclose(observation, [1.25, 1], atol=1e-4)  # cell 7 is observed as cell 1
    assert observation[1] < 1 and reward == 7 and info["oracle_reward"] == 8
    assert [ColorGrid(n).default_params.max_steps_in_episode for n in (5, 9)] == [60, 80]


@pytest.mark.parametrize("size", [3, 5])
def test_colorgrid_tasks_are_unique_and_splits_are_disjoint(size):
    train, test = (ColorGrid(size).tasks(split).choices for split in ("train", "test"))
    for name in ("layout", "rewards"):
        assert len(np.unique(np.concatenate([train[name], test[name]]), axis=0)) == 20_000
    assert (np.sort(test["layout"], axis=1) == np.arange(size**2)).all()
    assert train["rewards"].std() == pytest.approx(3, abs=0.05) and train["rewards"].max() == 10
    sparse = ColorGrid(size).tasks("train", sparse=True).choices["rewards"]
    assert (np.count_nonzero(sparse, axis=1) == 1).all()
    np.testing.assert_array_equal(sparse.sum(axis=1), train["rewards"].max(axis=1))


def test_trials_keep_final_observations_and_truncate_after_last_episode(key):
    params = WindParams(max_steps_in_episode=4)
    steps, _, terminated, truncated, _ = run_actions(
        Trials(Wind(), 2), params, jnp.full((8, 2), 0.1), key
    )
    np.testing.assert_allclose(
        steps.final_observation[:7, 0], [0.1, 0.2, 0.3, 0.4, 0.1, 0.2, 0.3], 1e-5
    )
    assert steps.observation[3, 0] == 0 and np.flatnonzero(steps.reset[:7]).tolist() == [3]
    assert not (terminated.any() or steps.terminated.any())
    assert np.flatnonzero(truncated).tolist() == [7]


def test_trials_reset_gymnax_environment_after_termination(key):
    env, params = gymnax.make("CartPole-v1")
    steps, *_ = run_actions(Trials(env, 100), params, jnp.ones(70, int), key)
    assert steps.reset.sum() >= 5 and (steps.terminated == steps.reset).all()
    assert len(np.unique(steps.observation[steps.reset], axis=0)) == steps.reset.sum()
    assert np.abs(steps.final_observation[steps.reset, 2]).min() > params.theta_threshold_radians


def test_replay_samples_only_stored_items(key):
    replay = Replay.empty({"x": jnp.zeros(2)}, 5).add({"x": jnp.array([[1.0, 1], [2, 2]])})
    assert set(replay.sample(200, key=key)["x"].ravel().tolist()) == {1, 2}
    replay = replay.add({"x": jnp.tile(jnp.arange(3.0, 8)[:4, None], (1, 2))})
    assert set(replay.sample(200, key=key)["x"].ravel().tolist()) == {2, 3, 4, 5, 6}


def test_replay_add_does_not_copy_donated_buffer():
    replay = Replay.empty(jnp.zeros(100), 10_000)
    address = replay.items.unsafe_buffer_pointer()
    add = jax.jit(Replay.add, donate_argnums=0).lower(replay, jnp.ones((4, 100))).compile()
    assert add(replay, jnp.ones((4, 100))).items.unsafe_buffer_pointer() == address
    assert add.memory_analysis().temp_size_in_bytes < 100_000
