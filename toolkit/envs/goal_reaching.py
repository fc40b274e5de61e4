"""Run a goal-conditioned policy on a maze's tasks, as one compiled program."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from toolkit.envs.maze import Tasks
from toolkit.envs.pointmaze import PointMaze, get_maze_state
from toolkit.envs.stepping import reset_episode, step_episode

GoalPolicy = Callable[..., Array]  # policy(observation, goal, key=key) -> action


class Episodes(eqx.Module):
    """Evaluation episodes. A path stays at its last position once its episode has ended.

    Attributes:
        success: Whether each episode reached its goal.
        paths: The (x, y) at each step, including the start.
        goals: The (x, y) of each goal.
    """

    success: Bool[Array, "*batch"]
    paths: Float[Array, "*batch steps 2"]
    goals: Float[Array, "*batch 2"]

    @property
    def success_rate(self) -> float:
        """The fraction of all episodes that reached their goal."""
        return float(np.mean(np.asarray(self.success)))

    @property
    def task_success(self) -> list[float]:
        """The success rate of each task."""
        return np.asarray(self.success).mean(axis=-1).tolist()


def scores(success: Bool[ArrayLike, "tasks episodes"]) -> dict[str, Any]:
    """Summarise an evaluation for results.json.

    Args:
        success: Whether each episode of each task succeeded.

    Returns:
        `success` (the overall rate), `task_success` (each task's) and `episodes` (per task).
    """
    table = np.asarray(success)
    rates = {"success": float(table.mean()), "task_success": table.mean(axis=1).tolist()}
    return rates | {"episodes": table.shape[1]}


@eqx.filter_jit
def reach_goals(
    env: PointMaze | Any,
    policy: GoalPolicy,
    tasks: Tasks,
    episodes: int = 50,
    *,
    sensor: Callable[[Array], Array] = jnp.asarray,
    key: PRNGKeyArray,
) -> Episodes:
    """Run every task `episodes` times, all at once. The results are shaped (tasks, episodes).

    Args:
        env: A `PointMaze`, or a gymnax wrapper around one. Its `default_params` set the time limit.
        policy: `policy(observation, goal, key=key)` returns an action, or a chunk of actions that
            are all taken before it is called again.
        tasks: Pairs of a start cell and a goal cell.
        episodes: Number of episodes for each task.
        sensor: Applied to each observation and goal before the policy gets them. A wrapper
            transforms only the observations: goals and paths are in the maze's coordinates.
        key: Random key.

    Returns:
        Each episode's success, path and goal.
    """

    def run_episode(task: Array, key: PRNGKeyArray) -> Episodes:
        params = env.default_params.replace(task=task)  # pyright: ignore[reportAttributeAccessIssue]
        reset_key, key = jax.random.split(key)
        observation, state = reset_episode(env, reset_key, params)
        initial_state = get_maze_state(state)
        goal = sensor(initial_state.goal)

        def step(carry: tuple, inputs: tuple[Array, PRNGKeyArray]) -> tuple[tuple, Array]:
            (observation, state, position, done, success), (action, key) = carry, inputs
            next_observation, state, _, terminated, truncated, info = step_episode(
                env, key, state, jnp.clip(action, -1, 1), params
            )
            observation = jnp.where(done, observation, next_observation)
            position = jnp.where(done, position, get_maze_state(state).observation)
            success |= ~done & info.get("success", terminated)
            return (observation, state, position, done | terminated | truncated, success), position

        def run_action_chunk(carry: tuple, key: PRNGKeyArray) -> tuple[tuple, Array]:
            action_key, key = jax.random.split(key)
            actions = jnp.atleast_2d(policy(sensor(carry[0]), goal, key=action_key))
            return jax.lax.scan(step, carry, (actions, jax.random.split(key, len(actions))))

        chunk_size = jax.eval_shape(lambda: policy(sensor(observation), goal, key=key)).size // 2
        keys = jax.random.split(key, params.max_steps_in_episode // chunk_size)
        carry = observation, state, initial_state.observation, jnp.array(False), jnp.array(False)
        (*_, success), path = jax.lax.scan(run_action_chunk, carry, keys)
        path = jax.lax.collapse(path, 0, 2)
        return Episodes(
            success, jnp.concatenate([initial_state.observation[None], path]), initial_state.goal
        )

    keys = jax.random.split(key, len(tasks) * episodes)
    flat_episodes = jax.vmap(run_episode)(jnp.repeat(tasks, episodes, axis=0), keys)
    return jax.tree.map(
        lambda leaf: leaf.reshape(len(tasks), episodes, *leaf.shape[1:]), flat_episodes
    )
