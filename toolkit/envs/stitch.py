"""The TD-Aug paper's stitch dataset: short, noisy episodes that end at their goal."""

from functools import partial
from itertools import count
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from toolkit.data import Trajectories
from toolkit.envs.maze import Tasks
from toolkit.envs.pointmaze import PointMaze, get_cell, get_cell_centre, get_maze_state
from toolkit.envs.stepping import reset_episode, step_episode
from toolkit.errors import require

GOAL_DISTANCE = 4
ACTION_NOISE = 0.5
MAX_STEPS = 201
MIN_STEPS = 11
MAX_ROWS = 100_000_000
_EPISODE_BATCH_SIZE = 1024


def collect_stitch(
    env: PointMaze | Any, rows: int = 1_000_000, *, key: PRNGKeyArray
) -> Trajectories:
    """Collect whole episodes until there are at least `rows` rows.

    Each starts in a random cell and follows a shortest path, with noisy actions, towards a goal
    four cells away (or in the same cell, if none is). It stops there or after 201 steps.
    Episodes of ten steps or fewer are dropped.

    Args:
        env: A `PointMaze`, or a gymnax wrapper around one.
        rows: Minimum number of rows, from 1 to `MAX_ROWS`.
        key: Random key.

    Returns:
        The dataset.
    """
    require(1 <= rows <= MAX_ROWS, f"rows must be between 1 and {MAX_ROWS:,}, not {rows:,}")
    distances = jnp.asarray(env.maze.distances)
    batches, row_count = [], 0
    for index in count():
        keys = jax.random.split(jax.random.fold_in(key, index), _EPISODE_BATCH_SIZE)
        observations, actions, done = jax.device_get(_collect_episode_batch(env, distances, keys))
        lengths = np.where(done.any(axis=1), done.argmax(axis=1) + 1, MAX_STEPS)
        lengths[lengths < MIN_STEPS] = 0
        lengths[row_count + lengths.cumsum() - lengths >= rows] = 0
        steps_left = lengths[:, None] - np.arange(MAX_STEPS)
        is_valid = steps_left > 0
        batches.append((observations[is_valid], actions[is_valid], steps_left[is_valid] == 1))
        row_count += lengths.sum()
        if row_count >= rows:
            break
    return Trajectories.from_arrays(*map(np.concatenate, zip(*batches, strict=True)))


def collect_routes(env: PointMaze | Any, tasks: Tasks, *, key: PRNGKeyArray) -> Trajectories:
    """Collect one episode for each task, with the noisy policy of `collect_stitch`.

    Args:
        env: A `PointMaze`, or a gymnax wrapper around one.
        tasks: Pairs of a start cell and a goal cell.
        key: Random key.

    Returns:
        The dataset. Each episode ends at its goal or at the time limit.
    """
    steps = env.default_params.max_steps_in_episode
    run_episode = partial(_run_noisy_policy, env, jnp.asarray(env.maze.distances), steps=steps)
    cells = env.maze.index[tasks[..., 0], tasks[..., 1]]
    keys = jax.random.split(key, (len(tasks), 3))
    observations, actions, done = jax.device_get(
        jax.vmap(run_episode)(jnp.asarray(cells), keys=keys)
    )
    lengths = np.where(done.any(axis=1), done.argmax(axis=1) + 1, steps)
    return Trajectories.from_episodes(
        (observations[i, :length], actions[i, :length]) for i, length in enumerate(lengths)
    )


@partial(jax.jit, static_argnums=0)
@partial(jax.vmap, in_axes=(None, None, 0))
def _collect_episode_batch(
    env: PointMaze | Any, distances: Int[Array, "cells cells"], key: PRNGKeyArray
) -> tuple[Float[Array, "steps 2"], Float[Array, "steps 2"], Bool[Array, " steps"]]:
    """Return a random task's observations, actions, and whether each step ended the episode."""
    start_key, goal_key, *keys = jax.random.split(key, 5)
    start = jax.random.randint(start_key, (), 0, len(distances))
    is_goal_candidate = distances[start] == GOAL_DISTANCE
    goal = jax.random.categorical(goal_key, jnp.where(is_goal_candidate, 0.0, -jnp.inf))
    goal = jnp.where(is_goal_candidate.any(), goal, start)
    return _run_noisy_policy(env, distances, jnp.stack([start, goal]), MAX_STEPS, jnp.stack(keys))


def _run_noisy_policy(
    env: PointMaze | Any, distances: Array, task: Int[Array, "2"], steps: int, keys: Array
) -> tuple[Array, Array, Array]:
    """Follow a shortest path from cell index `task[0]` to `task[1]`, with action noise."""
    cells, index, neighbours = map(
        jnp.asarray, (env.maze.cells, env.maze.index, env.maze.neighbours)
    )
    params = env.default_params.replace(task=cells[task])  # pyright: ignore[reportAttributeAccessIssue]
    goal = task[1]
    reset_key, noise_key, step_key = keys

    def step(
        carry: tuple, random_inputs: tuple[Array, Array]
    ) -> tuple[tuple, tuple[Array, Array, Array]]:
        (observation, state), (noise, key) = carry, random_inputs
        position = get_maze_state(state).position
        current_cell = index[*get_cell(position)]
        # The current cell is first, so it is chosen on ties, as when the goal is unreachable.
        candidates = jnp.append(current_cell, neighbours[current_cell])
        heading = (
            get_cell_centre(cells[candidates[distances[goal, candidates].argmin()]]) - position
        )
        heading /= jnp.linalg.norm(heading) + 1e-6
        action = jnp.clip(heading + ACTION_NOISE * noise, -1, 1)
        next_observation, state, _, terminated, truncated, _ = step_episode(
            env, key, state, action, params
        )
        return (next_observation, state), (observation, action, terminated | truncated)

    random_inputs = jax.random.normal(noise_key, (steps, 2)), jax.random.split(step_key, steps)
    return jax.lax.scan(step, reset_episode(env, reset_key, params), random_inputs)[1]
