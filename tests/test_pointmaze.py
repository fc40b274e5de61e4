"""The JAX maze and its dataset, compared with OGBench's simulator."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import ogbench
import pytest
from helpers import assert_identical, draw

from toolkit.envs import (
    Maze,
    PointMaze,
    PointMazeParams,
    PointMazeState,
    collect_stitch,
    reach_goals,
    reach_goals_in_ogbench,
)
from toolkit.envs.pointmaze import get_cell, get_cell_centre

MAZE_NAMES = ["medium", "large", "giant", "teleport"]
UNREACHABLE_GOAL = np.array([-99.0, -99.0])


@cache
def make_env_pair(name):
    reference_env = ogbench.make_env_and_datasets(f"pointmaze-{name}-stitch-v0", env_only=True)
    reference_env.reset()
    return PointMaze(Maze.load(name)), reference_env.unwrapped


def step_reference(reference_env, position, action, goal=UNREACHABLE_GOAL):
    reference_env.set_xy(np.array(position, float))
    reference_env.set_goal(goal_xy=goal)
    return reference_env.step(np.array(action, float))


def step_jax(env, position, action, goal=UNREACHABLE_GOAL, *, key):
    position = jnp.asarray(position, float)
    state = PointMazeState(0, position, jnp.asarray(goal, float), position)
    return env.step_env(key, state, jnp.asarray(action, float), env.default_params)


@pytest.mark.parametrize("name", MAZE_NAMES)
def test_maps_and_tasks_match_ogbench(name):
    env, reference_env = make_env_pair(name)
    np.testing.assert_array_equal(env.maze.walls, reference_env.maze_map)
    tasks = [(task["init_xy"], task["goal_xy"]) for task in reference_env.task_infos]
    np.testing.assert_array_equal(get_cell_centre(env.maze.tasks), tasks)


@pytest.mark.parametrize("name", MAZE_NAMES)
def test_step_matches_mujoco_with_and_without_wall_contact(name, key):
    env, reference_env = make_env_pair(name)
    rng, steps = np.random.default_rng(0), []
    for cell in rng.choice(env.maze.cells, 40):
        position, heading = np.array(reference_env.ij_to_xy(cell), float), rng.uniform(-1, 1, 2)
        for _ in range(100):
            action = np.clip(heading + rng.normal(0, 0.5, 2), -1, 1)
            next_observations = step_reference(reference_env, position, action)[0]
            steps.append((position, action, next_observations, reference_env.get_xy()))
            position = reference_env.get_xy()
    start_positions, actions, next_observations, positions = map(np.array, zip(*steps, strict=True))
    step = jax.jit(jax.vmap(lambda p, a: step_jax(env, p, a, key=key)[:2]))
    actual, states = step(start_positions, actions)

    is_teleported = (positions != next_observations).any(axis=1)
    np.testing.assert_array_equal((states.position != actual).any(axis=1), is_teleported)
    errors = np.linalg.norm(actual - next_observations, axis=1)
    has_contact = np.linalg.norm(start_positions + 0.2 * actions - next_observations, axis=1) > 1e-6
    assert has_contact.sum() > 1000 and is_teleported.any() == (name == "teleport")
    assert errors[~has_contact].max() < 1e-5
    # MuJoCo differs only where the ball touches two wall blocks at once.
    assert np.median(errors[has_contact]) < 1e-5
    assert errors[has_contact].mean() < 0.01 and errors[has_contact].max() < 0.1


def test_trajectory_along_wall_matches_mujoco(key):
    env, reference_env = make_env_pair("large")
    actual = expected = np.zeros(2)
    step = jax.jit(lambda position: step_jax(env, position, [0.7, -1.0], key=key)[0])
    for _ in range(150):
        actual, expected = step(actual), step_reference(reference_env, expected, [0.7, -1.0])[0]
        np.testing.assert_allclose(actual, expected, atol=0.15)
    assert actual[1] == pytest.approx(-2 + 0.7 - 0.0431, abs=1e-3)


def test_actions_are_not_clipped_but_cannot_leave_the_maze(key):
    env, reference_env = make_env_pair("large")
    np.testing.assert_allclose(
        step_jax(env, [0, 0], [5, 0], key=key)[0],
        step_reference(reference_env, [0, 0], [5, 0])[0],
        atol=1e-6,
    )
    assert get_cell(step_jax(env, [0, 0], [-12, 0], key=key)[0]).tolist() == [1, 1]


def test_teleport_samples_ogbench_exits_uniformly_after_goal_check(key):
    env, reference_env = make_env_pair("teleport")
    teleport_edge = np.array(reference_env.ij_to_xy((4, 6))) - [0, 1.6]
    actual = draw(lambda key: step_jax(env, teleport_edge, [0, 1], key=key)[1].position, 3000, key)
    exits, counts = np.unique(actual, axis=0, return_counts=True)
    expected = [
        step_reference(reference_env, teleport_edge, [0, 1]) and reference_env.get_xy()
        for _ in range(100)
    ]
    np.testing.assert_array_equal(exits, np.unique(expected, axis=0))
    np.testing.assert_allclose(counts / 3000, 1 / 3, atol=0.03)
    assert (
        step_jax(env, teleport_edge, [0, 1], teleport_edge, key=key)[3]
        and step_reference(reference_env, teleport_edge, [0, 1], teleport_edge)[2]
    )


@pytest.mark.parametrize(("goal", "reached"), [([1.19, 0], True), ([1.21, 0], False)])
def test_success_matches_ogbench(goal, reached, key):
    env, reference_env = make_env_pair("large")
    actual = step_jax(env, [0, 0], [1, 0], goal, key=key)[2:4]
    assert (
        actual
        == step_reference(reference_env, [0, 0], [1, 0], np.array(goal))[1:3]
        == (reached, reached)
    )


def test_time_limit_truncates_and_keeps_final_observation(key):
    env, params = make_env_pair("large")[0], PointMazeParams(max_steps_in_episode=2)
    start, state = env.reset(key, params)
    for expected in (False, True):
        _, state, _, terminated, truncated, info = env.step(key, state, jnp.ones(2) / 2, params)
        assert (terminated, truncated) == (False, expected)
    np.testing.assert_allclose(info["final_observation"], start + 0.2, atol=1e-5)
    assert state.time == 0


def test_reset_samples_start_and_goal_uniformly_around_cell_centres(key):
    env = make_env_pair("large")[0]
    params = PointMazeParams(task=jnp.array([[1, 1], [7, 10]]))

    def sample_offsets(key):
        state = env.reset(key, params)[1]
        return jnp.append(state.position, state.goal - jnp.array([36, 24]))

    noise = draw(sample_offsets, 5000, key)
    assert np.abs(noise).max() <= 1
    np.testing.assert_allclose(np.cov(noise.T), np.eye(4) / 3, atol=0.03)


def test_collect_stitch_episodes_are_short_and_replay_in_mujoco(key):
    env, reference_env = make_env_pair("large")
    data = collect_stitch(env, 100_000, key=key)
    observations, actions = np.asarray(data.observations), np.asarray(data.actions)
    last_indices, first_indices, lengths = np.unique(
        data.last, return_index=True, return_counts=True
    )
    cells = env.maze.index[*np.asarray(get_cell(observations)).T]
    assert 100_000 <= len(observations) < 100_201
    assert lengths.min() > 10 and lengths.max() <= 201
    assert lengths.mean() == pytest.approx(86, abs=3)
    assert set(env.maze.distances[cells[first_indices], cells[last_indices]]) <= {3, 4}
    assert len(set(cells[first_indices])) == len(env.maze.cells) and np.abs(actions).max() == 1
    indices = np.asarray(data.sources[:500])
    replayed = [
        step_reference(reference_env, observations[index], actions[index])[0] for index in indices
    ]
    np.testing.assert_allclose(replayed, observations[indices + 1], atol=0.06)


def test_collect_stitch_actions_align_with_ogbench_oracle(key):
    env, reference_env = make_env_pair("giant")
    data = collect_stitch(env, 8000, key=key)
    observations, actions = np.asarray(data.observations), np.asarray(data.actions)
    projections = []
    for index in range(0, 8000, 4):
        subgoal, _ = reference_env.get_oracle_subgoal(
            observations[index], observations[data.last[index]]
        )
        heading = subgoal - observations[index]
        projections.append(actions[index] @ heading / np.linalg.norm(heading))
    # A unit heading, plus N(0, 0.5²) noise, clipped to ±1, keeps about 0.82 of its length.
    assert np.mean(projections) == pytest.approx(0.82, abs=0.04)


def move_towards_goal(observation, goal, *, key):
    return 5 * (goal - observation) + 0.1 * jax.random.normal(key, (2,))


@pytest.mark.parametrize("evaluate", [reach_goals, reach_goals_in_ogbench])
def test_straight_line_policy_reaches_only_unobstructed_goal(evaluate, key):
    tasks = np.array([[[1, 1], [1, 4]], [[1, 4], [1, 6]]])
    episodes = evaluate(make_env_pair("large")[0], move_towards_goal, tasks, 3, key=key)
    assert episodes.task_success == [1.0, 0.0] and episodes.success_rate == 0.5
    assert episodes.paths.shape == (2, 3, 1001, 2)
    assert np.linalg.norm(episodes.paths[0, :, -1] - episodes.goals[0], axis=1).max() <= 1
    assert np.abs(np.diff(episodes.paths[0], axis=1)).max() < 0.2001  # actions were clipped


def test_reach_goals_in_ogbench_depends_only_on_key(key):
    env = make_env_pair("teleport")[0]
    evaluate = partial(reach_goals_in_ogbench, env, move_towards_goal, env.maze.tasks[2:3], 2)
    np.random.seed(1)
    first = evaluate(key=key)
    assert np.random.random() == np.random.RandomState(1).random()
    assert_identical(evaluate(key=key), first)
    assert not np.array_equal(evaluate(key=jax.random.key(1)).goals, first.goals)
