"""Evaluation in OGBench's MuJoCo point maze. It needs the `ogbench` extra."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from toolkit.envs.goal_reaching import Episodes, GoalPolicy
from toolkit.envs.maze import Tasks
from toolkit.envs.ogbench_envs import run_episodes
from toolkit.envs.pointmaze import OGBENCH_TIME_LIMIT, PointMaze
from toolkit.errors import require
from toolkit.scripted_policies import require_ogbench_extra


def require_ogbench(env: PointMaze) -> None:
    """Raise `InputError` unless OGBench is installed and `env` is one of its mazes."""
    require(env.maze.name, "OGBench's simulator has only its own mazes, not a map from a file")
    require_ogbench_extra()


def reach_goals_in_ogbench(
    env: PointMaze, policy: GoalPolicy, tasks: Tasks, episodes: int = 50, *, key: PRNGKeyArray
) -> Episodes:
    """Run `reach_goals` in OGBench's MuJoCo simulator. The same key gives the same episodes.

    Args:
        env: One of OGBench's named mazes.
        policy: `policy(observation, goal, key=key)` returns an action or a chunk of actions.
        tasks: Pairs of a start cell and a goal cell.
        episodes: Number of episodes for each task.
        key: Random key.

    Returns:
        Each episode's success, path and goal, shaped (tasks, episodes).
    """
    require_ogbench(env)
    episode_tasks = np.repeat(tasks, episodes, axis=0)
    reset_options = [
        {"task_info": {"init_ij": start, "goal_ij": goal}} for start, goal in episode_tasks
    ]
    outcomes = run_episodes(f"pointmaze-{env.maze.name}-v0", policy, reset_options, True, key=key)
    success, goals, paths = zip(*outcomes, strict=True)
    steps = np.arange(1 + OGBENCH_TIME_LIMIT)
    paths = [np.take(path, steps, axis=0, mode="clip") for path in paths]
    fields = map(np.array, (success, paths, goals))
    return Episodes(*(jnp.asarray(x.reshape(len(tasks), episodes, *x.shape[1:])) for x in fields))
