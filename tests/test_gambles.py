"""Episodes are split at stochastic jumps, and all other transitions are kept."""

import numpy as np
import pytest

from toolkit.data import Trajectories, find_gambles
from toolkit.envs import Maze, PointMaze, collect_stitch

ONE_EXIT = Maze(("###########", "#X....T...#", "#.#######.#", "#....T....#", "###########"))


def find_teleports(data):
    steps = np.linalg.norm(np.diff(data.observations, axis=0), axis=1)
    return np.flatnonzero((steps > 1) & ~np.asarray(data.terminals)[:-1])


@pytest.mark.parametrize(
    ("maze", "has_jumps", "is_stochastic"),
    [
        (Maze.load("teleport"), True, True),
        (Maze.load("large"), False, False),
        (ONE_EXIT, True, False),
    ],
    ids=["three exits", "no teleport", "one exit"],
)
def test_find_gambles_selects_only_teleports_with_several_exits(
    maze, has_jumps, is_stochastic, key
):
    data = collect_stitch(PointMaze(maze), 100_000, key=key)
    jumps = find_teleports(data)
    assert (len(jumps) > 50) == has_jumps
    np.testing.assert_array_equal(find_gambles(data), jumps if is_stochastic else [])
    assert len(find_teleports(data.cut(find_gambles(data)))) == (0 if is_stochastic else len(jumps))


@pytest.mark.parametrize("episode_count", [20, 100])
@pytest.mark.parametrize("is_deterministic", [True, False])
def test_find_gambles_ignores_jumps_determined_by_action(is_deterministic, episode_count):
    """Sixty small steps, then a jump left or right. The second column is constant."""
    sides, random_sides = np.random.default_rng(0).choice([-1.0, 1.0], (2, episode_count, 1))
    ends = 50 * (sides if is_deterministic else random_sides)
    positions = np.hstack([np.tile(np.linspace(0, 1, 60), (episode_count, 1)), ends])
    states = np.stack([positions.ravel(), np.full(positions.size, 7.0)], axis=1)
    data = Trajectories.from_arrays(states, sides.repeat(61), np.arange(positions.size) % 61 == 60)
    assert len(find_gambles(data)) == (0 if is_deterministic else episode_count)


def test_find_gambles_ignores_typical_steps_in_mostly_stationary_data():
    rng = np.random.default_rng(0)
    actions = rng.choice([-1.0, 1.0], (400_000, 2)) * (rng.random((400_000, 1)) < 0.05)
    displacements = (actions + 0.1 * abs(actions) * rng.normal(size=actions.shape)).reshape(
        -1, 20, 2
    )
    states = (displacements.cumsum(axis=1) - displacements).reshape(-1, 2)
    data = Trajectories.from_arrays(states, actions, np.arange(len(states)) % 20 == 19)
    assert len(find_gambles(data)) == 0


def test_find_gambles_finds_all_jumps_beyond_reference_limit():
    positions = np.tile(np.linspace(0, 1, 31), (6000, 1))
    positions[:, -1] = np.random.default_rng(0).choice([-50, 50], 6000)
    ends = np.arange(positions.size) % 31 == 30
    data = Trajectories.from_arrays(positions.ravel(), np.ones(positions.size), ends)
    np.testing.assert_array_equal(find_gambles(data), np.flatnonzero(ends) - 1)
