"""MetaWorld's meta-RL benchmarks as Gymnasium task families, with hidden goals."""

import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from toolkit.errors import require, require_extra

EPISODE_STEPS = 250
MAX_IDLE = 64  # simulators, of about 25 MB each
POOL_SEED = 0
_idle: list[Any] = []


class Goals(NamedTuple):
    """A distribution of MetaWorld tasks. Each is a skill, with object and goal positions.

    Attributes:
        tasks: The `metaworld.Task` objects.
    """

    tasks: Sequence[Any]

    def __call__(self, rng: np.random.Generator) -> Any:
        """Sample a task uniformly with `rng`."""
        return self.tasks[int(rng.integers(len(self.tasks)))]


def benchmark(name: str) -> dict[str, Goals]:
    """Load a MetaWorld benchmark. Each skill has 50 goals.

    Args:
        name: "ml10", "ml45", or a skill's name without "-v3" for its ML1.

    Returns:
        The task distributions of the `train` and `test` splits.
    """
    require_extra("metaworld", "metaworld")
    metaworld = import_module("metaworld")
    skills = [skill.removesuffix("-v3") for skill in metaworld.ML1.ENV_NAMES]
    require(
        name in ("ml10", "ml45", *skills),
        f"MetaWorld has no task '{name}': choose from ml10, ml45, {', '.join(skills)}",
    )
    if name in skills:
        suite = metaworld.ML1(f"{name}-v3", seed=POOL_SEED)
    else:
        suite = getattr(metaworld, name.upper())(seed=POOL_SEED)
    return {"train": Goals(suite.train_tasks), "test": Goals(suite.test_tasks)}


def make(task: Any) -> gym.Env:
    """Create a task's environment. Its goal is fixed, and is zeroed in the observations.

    Args:
        task: A task sampled from `Goals`.

    Returns:
        The environment, with a time limit of `EPISODE_STEPS`.
    """
    env_class = import_module("metaworld").ALL_V3_ENVIRONMENTS[task.env_name]
    idle_indices = [index for index, env in enumerate(_idle) if type(env) is env_class]
    env = _idle.pop(idle_indices[0]) if idle_indices else env_class()
    env.set_task(task)
    return gym.wrappers.TimeLimit(_Lent(env), EPISODE_STEPS)


class _Lent(gym.Wrapper):
    """Closing keeps the simulator for another task: making one costs as much as an episode."""

    def close(self) -> None:
        _idle.append(self.env)
        del _idle[:-MAX_IDLE]


def demonstrate(
    goals: Goals, trials: int, episodes: int, noise: float, seed: int
) -> dict[str, np.ndarray]:
    """Collect trials with MetaWorld's scripted policies. Only the policy observes the goal.

    Args:
        goals: The task distribution.
        trials: Number of trials, each in one task.
        episodes: Number of episodes in a trial.
        noise: Maximum standard deviation of the Gaussian action noise. Each trial samples its
            standard deviation uniformly up to this value.
        seed: Seed of the tasks and the noise.

    Returns:
        D4RL's arrays: `observations`, `actions`, `rewards`, `next_observations` and `timeouts`.
    """
    policies, rng = import_module("metaworld.policies").ENV_POLICY_MAP, np.random.default_rng(seed)
    rows = []
    for _ in range(trials):
        task, noise_std = goals(rng), noise * rng.uniform()
        policy = policies[task.env_name]()
        with make(task) as env, warnings.catch_warnings(action="ignore"):  # of unclipped actions
            simulator: Any = env.unwrapped
            for _ in range(episodes):
                observation, truncated = env.reset()[0], False
                while not truncated:
                    action = policy.get_action(
                        np.append(observation[:-3], simulator._get_pos_goal())
                    )
                    action = (action.clip(-1, 1) + rng.normal(0, noise_std, 4)).clip(-1, 1)
                    next_observation, reward, _, truncated, _ = env.step(action)
                    rows.append((observation, action, reward, next_observation, truncated))
                    observation = next_observation
    names = "observations", "actions", "rewards", "next_observations", "timeouts"
    columns = (np.array(column, np.float32) for column in zip(*rows, strict=True))
    return dict(zip(names, columns, strict=True))
