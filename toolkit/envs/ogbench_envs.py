"""Goal reaching in any of OGBench's environments. It needs the `ogbench` extra."""

import os
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cache, partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from toolkit.data import Trajectories
from toolkit.envs.goal_reaching import GoalPolicy, scores
from toolkit.errors import InputError, require
from toolkit.scripted_policies import require_ogbench_extra, seeded_numpy

_ENV_BATCH_SIZE = 50  # simulators stepped together, so that the policy acts on a batch
_RENDER_CHECK = (
    "import mujoco; mujoco.Renderer(mujoco.MjModel.from_xml_string('<mujoco/>')).render()"
)


class Outcome(NamedTuple):
    """The result of one episode.

    Attributes:
        success: Whether the last step reported success.
        goal: The goal observation.
        path: Every observation with `keep_paths`, and otherwise only the first.
    """

    success: bool
    goal: np.ndarray
    path: list[np.ndarray]


def make_ogbench_env(name: str) -> Any:
    """Create one of OGBench's goal-reaching environments.

    Args:
        name: A Gymnasium ID of OGBench's, or the name of one of its datasets.

    Returns:
        The Gymnasium environment. The caller closes it.
    """
    require_ogbench_extra()
    if name.startswith("visual"):
        _select_renderer()
    with warnings.catch_warnings(action="ignore"):  # about displays, and float32 bounds
        import gymnasium
        import ogbench

        try:
            if name in gymnasium.registry:
                env: Any = gymnasium.make(name)
            else:
                env = ogbench.make_env_and_datasets(name, env_only=True)
        except gymnasium.error.Error as error:
            raise InputError(f"OGBench has no environment for '{name}': {error}") from error
        unwrapped = env.unwrapped
        require(
            hasattr(unwrapped, "task_infos") and "singletask" not in name,
            f"'{name}' is not one of OGBench's goal-reaching environments",
        )
        # Resets take random actions. Some environments build a new, unseeded space for each.
        unwrapped.__class__ = type(
            type(unwrapped).__name__, (type(unwrapped),), {"action_space": unwrapped.action_space}
        )
    return env


def ogbench_scorer(
    name: str, data: Trajectories, episodes: int = 50, goal_columns: Sequence[int] | None = None
) -> Callable[[GoalPolicy, PRNGKeyArray], dict[str, Any]]:
    """Build an evaluation function that follows OGBench's protocol of five tasks.

    Args:
        name: A Gymnasium ID of OGBench's, or the name of one of its datasets.
        data: The training data, whose shapes must match the environment's.
        episodes: Number of episodes for each task.
        goal_columns: The observation columns that form a goal, if goals are not full observations.

    Returns:
        A function of `(policy, key)` that returns `env` and the entries of `scores`.

    Raises:
        InputError: The environment is unavailable, or its shapes differ from the data's.
    """
    with seeded_numpy(0), make_ogbench_env(name) as env, warnings.catch_warnings(action="ignore"):
        observation, info = env.reset(seed=0)
        shapes = np.shape(observation), env.action_space.shape, np.shape(info["goal"])
    check_shapes(name, *shapes, data, goal_columns)

    def evaluate_policy(policy: GoalPolicy, key: PRNGKeyArray) -> dict[str, Any]:
        reset_options = [{"task_id": task} for task in range(1, 6) for _ in range(episodes)]
        outcomes = run_episodes(name, policy, reset_options, key=key)
        success = np.reshape([outcome.success for outcome in outcomes], (5, episodes))
        return {"env": name, **scores(success)}

    return evaluate_policy


def check_shapes(
    name: str,
    observation_shape: tuple[int, ...],
    action_shape: tuple[int, ...] | None,
    goal_shape: tuple[int, ...],
    data: Trajectories,
    goal_columns: Sequence[int] | None,
) -> None:
    """Check that a policy that is trained on a dataset can act in an environment.

    Args:
        name: The environment's name, for the error message.
        observation_shape: The shape of its observations.
        action_shape: The shape of its actions.
        goal_shape: The shape of its goals.
        data: The training data.
        goal_columns: The observation columns that form a goal, if goals are not full observations.

    Raises:
        InputError: A shape differs.
    """
    env_shapes = observation_shape, action_shape
    data_shapes = data.observations.shape[1:], data.actions.shape[1:]
    require(
        env_shapes == data_shapes,
        f"{name} has observations and actions shaped {env_shapes[0]} and {env_shapes[1]}, "
        f"but the data's are {data_shapes[0]} and {data_shapes[1]}",
    )
    require(
        goal_shape in (data_shapes[0], (len(goal_columns or ()),)),
        f"{name} has goals shaped {goal_shape}, so goal_columns must have that length; "
        f"got {goal_columns=}",
    )


def run_episodes(
    name: str | Callable[[], Any],
    policy: GoalPolicy,
    resets: Sequence[Mapping[str, Any]],
    keep_paths: bool = False,
    *,
    key: PRNGKeyArray,
) -> list[Outcome]:
    """Run a policy in an OGBench environment. The same key gives the same episodes.

    A policy may return a chunk of actions, which are all taken before it is called again.

    Args:
        name: A Gymnasium ID of OGBench's, the name of one of its datasets, or a function that
            returns an environment with their interface.
        policy: `policy(observation, goal, key=key)` returns an action or a chunk of actions.
        resets: The `options` of `env.reset` for each episode, such as `{"task_id": 1}`.
        keep_paths: Whether to record every observation.
        key: Random key.

    Returns:
        One outcome for each of `resets`.
    """
    make_env = partial(make_ogbench_env, name) if isinstance(name, str) else name
    starts = range(0, len(resets), _ENV_BATCH_SIZE)
    seed_key, *keys = jax.random.split(key, 1 + len(starts))
    with ExitStack() as stack, warnings.catch_warnings(action="ignore", category=UserWarning):
        stack.enter_context(seeded_numpy(0))  # constructors draw from the global generator too
        envs = [stack.enter_context(make_env()) for _ in resets[:_ENV_BATCH_SIZE]]
        stack.enter_context(seeded_numpy(int(jax.random.bits(seed_key, dtype="uint32"))))
        return [
            outcome
            for start, key in zip(starts, keys, strict=True)
            for outcome in _run_episode_batch(
                envs, policy, resets[start : start + _ENV_BATCH_SIZE], keep_paths, key
            )
        ]


def _run_episode_batch(
    envs: list[Any],
    policy: GoalPolicy,
    resets: Sequence[Any],
    keep_paths: bool,
    key: PRNGKeyArray,
) -> Iterator[Outcome]:
    seeds, starts = np.random.randint(2**31, size=len(resets)).tolist(), []
    for env, options, seed in zip(envs, resets, seeds, strict=False):
        env.unwrapped.action_space.seed(seed)
        starts.append(env.reset(seed=seed, options=dict(options)))
    observations = np.stack([observation for observation, _ in starts])
    goals = np.stack([info["goal"] for _, info in starts])
    paths = [[initial] for initial, _ in starts]
    success, is_running = np.zeros(len(resets), bool), np.ones(len(resets), bool)
    actions = envs[0].action_space
    while is_running.any():
        chunks, key = _compute_actions(policy, observations.copy(), goals, key)
        for i, chunk in enumerate(np.asarray(chunks).clip(actions.low, actions.high)):
            for action in np.atleast_2d(chunk):
                if is_running[i]:
                    observation, _, terminated, truncated, info = envs[i].step(action)
                    observations[i], success[i] = observation, info["success"]
                    is_running[i] = not (terminated or truncated)
                    paths[i] += [observation] * keep_paths
    return map(Outcome._make, zip(success.tolist(), goals, paths, strict=True))


@eqx.filter_jit
def _compute_actions(
    policy: GoalPolicy, observations: ArrayLike, goals: ArrayLike, key: PRNGKeyArray
) -> tuple[Array, PRNGKeyArray]:
    key, action_key = jax.random.split(key)
    keys = jax.random.split(action_key, np.shape(goals)[0])
    return jax.vmap(policy)(observations, goals, key=keys), key


@cache
def _select_renderer() -> None:
    """Select MuJoCo's GL library and test it in a subprocess, since a missing one can crash."""
    if sys.platform == "linux" and "mujoco" not in sys.modules and "DISPLAY" not in os.environ:
        os.environ.setdefault("MUJOCO_GL", "egl")
    require(
        subprocess.run([sys.executable, "-c", _RENDER_CHECK], capture_output=True).returncode == 0,
        "MuJoCo cannot render here: install EGL (on Debian, libegl1 and libgl1-mesa-dri), "
        "and set MUJOCO_GL=egl",
    )
