"""Goal reaching in any Gymnasium goal environment, or in one that the user's function builds."""

import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import permutations
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, override
from unittest.mock import patch

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from gymnasium.wrappers import TimeLimit
from jaxtyping import PRNGKeyArray

from toolkit.data import Trajectories
from toolkit.envs.goal_reaching import GoalPolicy
from toolkit.envs.ogbench_envs import check_shapes, ogbench_scorer, run_episodes
from toolkit.errors import InputError, require
from toolkit.scripted_policies import seeded_numpy

MAX_EPISODE_STEPS = 10_000  # for an environment that has no time limit
_GOAL_ENV_KEYS = ("observation", "achieved_goal", "desired_goal")


def make_goal_scorer(
    name: str,
    data: Trajectories,
    episodes: int = 50,
    goal_columns: Sequence[int] | None = None,
    observation_parts: Sequence[str] | None = None,
) -> Callable[[GoalPolicy, PRNGKeyArray], dict[str, Any]]:
    """Build an evaluation function for a goal-reaching environment.

    The environment gives its goal as the `desired_goal` of a Dict observation, or as `goal` in the
    info of `reset`. An episode succeeds at the first step whose info has a true `is_success` or
    `success`. OGBench's environments follow `ogbench_scorer` instead.

    Args:
        name: A Gymnasium ID, "module:ID" to import the module that registers it, "module:function"
            for a function that returns an environment, or the name of an OGBench dataset.
        data: The training data, whose shapes must match the environment's.
        episodes: Number of episodes or, in OGBench, of episodes for each task.
        goal_columns: The observation columns that form a goal, if goals are not full observations.
        observation_parts: The keys of a Dict observation that `data` joins, in order. With None,
            they are inferred from its size and from `goal_columns`.

    Returns:
        A function of `(policy, key)` that returns at least `env`, `success` and `episodes`.

    Raises:
        InputError: The environment is unavailable, has no goal, or does not match the data.
    """
    if _is_ogbench_name(name):
        return ogbench_scorer(name, data, episodes, goal_columns)
    shape = data.observations.shape[1:]
    with seeded_numpy(0), _make_env(name) as env:
        observation, info = env.reset(seed=0)
        _get_goal(name, observation, info)
        parts = None
        if isinstance(observation, Mapping):
            parts = _select_parts(observation, shape, goal_columns, observation_parts)
        _check_env(name, _FlatGoalEnv(env, name, parts), data, goal_columns)

    def make_env() -> _FlatGoalEnv:
        return _FlatGoalEnv(_make_env(name), name, parts)

    def evaluate_policy(policy: GoalPolicy, key: PRNGKeyArray) -> dict[str, Any]:
        outcomes = run_episodes(make_env, policy, [{}] * episodes, key=key)
        success = float(np.mean([outcome.success for outcome in outcomes]))
        return {"env": name, "success": success, "episodes": episodes}

    return evaluate_policy


class _FlatGoalEnv(gymnasium.Wrapper):
    """Gives a goal environment OGBench's interface: an array, `goal` and `success` in the info."""

    def __init__(self, env: gymnasium.Env, name: str, parts: Sequence[str] | None) -> None:
        has_time_limit = env.spec is not None and env.spec.max_episode_steps is not None
        super().__init__(env if has_time_limit else TimeLimit(env, MAX_EPISODE_STEPS))
        self._name, self._flatten = name, partial(_join_parts, parts=parts)

    @override
    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        observation, info = self.env.reset(seed=seed)
        return self._flatten(observation), {"goal": _get_goal(self._name, observation, info)}

    @override
    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        success = info.get("is_success", info.get("success"))
        require(
            success is not None,
            f"the info of a step of '{self._name}' needs is_success or success; got {list(info)}",
        )
        is_done = bool(terminated or success)
        return self._flatten(observation), reward, is_done, truncated, {"success": bool(success)}


def _is_ogbench_name(name: str) -> bool:
    """Check whether OGBench registered `name`, or else could have a dataset of that name."""
    if ":" in name:
        return False
    if name not in gymnasium.registry and find_spec("gymnasium_robotics"):
        import_module("gymnasium_robotics")  # it registers its environments
    if name in gymnasium.registry:
        return str(gymnasium.registry[name].entry_point).startswith("ogbench.")
    require(
        find_spec("ogbench"),
        f"Gymnasium has no environment for '{name}'. Pass module:ID to import the module that "
        "registers it, or install the ogbench extra if it is OGBench's",
    )
    return True


def _make_env(name: str) -> gymnasium.Env:
    module, _, attribute = name.rpartition(":")
    is_function = module and all(part.isidentifier() for part in attribute.split("."))
    # A script's path has its own directory, but not the working directory.
    with patch.object(sys, "path", [*sys.path, str(Path.cwd())]):
        try:
            with warnings.catch_warnings(action="ignore"):
                if not is_function:
                    return gymnasium.make(name)
                function = resolve_name(name)
        except (gymnasium.error.Error, ImportError, AttributeError, ValueError) as error:
            raise InputError(f"cannot load the environment '{name}': {error}") from error
        require(callable(function), f"'{name}' must be a function; got {type(function).__name__}")
        env = function()
    require(
        isinstance(env, gymnasium.Env),
        f"'{name}' must return a gymnasium.Env; got {type(env).__name__}",
    )
    return env


def _get_goal(name: str, observation: Any, info: Mapping[str, Any]) -> np.ndarray:
    if isinstance(observation, Mapping) and "desired_goal" in observation:
        return np.array(observation["desired_goal"])
    require(
        "goal" in info,
        f"'{name}' is not one of OGBench's environments, and has no goal: it needs desired_goal "
        "in a Dict observation, or goal in the info of reset",
    )
    return np.array(info["goal"])


def _join_parts(observation: Any, parts: Sequence[str] | None) -> np.ndarray:
    if parts is None:
        return np.array(observation)
    if len(parts) == 1:  # it may be a frame
        return np.atleast_1d(np.array(observation[parts[0]]))
    return np.concatenate([np.ravel(observation[part]) for part in parts])


def _select_parts(
    observation: Mapping[str, Any],
    shape: tuple[int, ...],
    goal_columns: Sequence[int] | None,
    parts: Sequence[str] | None,
) -> Sequence[str]:
    """Find the keys that give the data's `shape`, preferably with achieved_goal at its columns."""
    if parts is not None:
        require(
            set(parts) <= observation.keys(),
            f"the data's observations have the parts {list(parts)}, but the environment's have "
            f"{list(observation)}",
        )
        return parts
    keys = [key for key in _GOAL_ENV_KEYS if key in observation]
    candidates = [
        tuple(sorted(observation.keys() - {"desired_goal"})),
        *(order for count in range(1, len(keys) + 1) for order in permutations(keys, count)),
    ]

    def rank_candidate(parts: Sequence[str]) -> tuple[bool, bool]:
        joined = _join_parts(observation, parts)
        if joined.shape != shape or goal_columns is None or max(goal_columns) >= len(joined):
            return joined.shape == shape, False
        return True, np.array_equal(
            joined[list(goal_columns)], observation.get("achieved_goal", ())
        )

    return max(candidates, key=rank_candidate)


def _check_env(
    name: str, env: _FlatGoalEnv, data: Trajectories, goal_columns: Sequence[int] | None
) -> None:
    actions = env.action_space
    require(isinstance(actions, Box), f"'{name}' needs a Box action space; got {actions}")
    observation, info = env.reset(seed=0)
    check_shapes(name, np.shape(observation), actions.shape, info["goal"].shape, data, goal_columns)
    env.step(actions.sample())  # its info must report success
