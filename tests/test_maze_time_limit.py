"""A maze's time limit allows its longest task."""

import jax.numpy as jnp
import numpy as np
import pytest

from toolkit.envs import Maze, PointMaze, collect_routes, reach_goals
from toolkit.envs.pointmaze import get_cell, get_cell_centre


@pytest.mark.parametrize("name", ["medium", "large", "giant", "teleport"])
def test_ogbench_mazes_keep_their_time_limit(name):
    assert PointMaze(Maze.load(name)).default_params.max_steps_in_episode == 1000


def test_time_limit_allows_longest_task_of_serpentine_maze(key):
    corridor, turns = "#" + "." * 19 + "#", ["#" * 19 + ".#", "#." + "#" * 19]
    rows = [row for index in range(9) for row in (corridor, turns[index % 2])]
    maze = Maze(("#" * 21, *rows, corridor, "#" * 21))
    env, tasks = PointMaze(maze), np.array([[[1, 1], [19, 1]]])
    assert env.default_params.max_steps_in_episode == 40 * 198
    cells, index, neighbours, distances = map(
        jnp.asarray, (maze.cells, maze.index, maze.neighbours, maze.distances)
    )

    def follow_shortest_path(position, goal, *, key):
        current_cell, goal_cell = index[*get_cell(position)], index[*get_cell(goal)]
        next_cell = neighbours[
            current_cell, distances[goal_cell, neighbours[current_cell]].argmin()
        ]
        return (
            jnp.where(current_cell == goal_cell, goal, get_cell_centre(cells[next_cell])) - position
        )

    assert reach_goals(env, follow_shortest_path, tasks, 2, key=key).success_rate == 1
    assert get_cell(collect_routes(env, tasks, key=key).observations[-1]).tolist() == [19, 1]
