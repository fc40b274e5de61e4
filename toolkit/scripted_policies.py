"""OGBench's `play` episodes, from its scripted policies. It needs the `ogbench` extra.

Worker processes import this module, so it loads no JAX: each would allocate the accelerator.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from toolkit.errors import require_extra

EPISODE_ROWS = 1001
# The range of an episode's probability of stacking a cube. Puzzles ignore it.
STACKING = {"cube-double": (0.0, 0.25), "cube-triple": (0.05, 0.35), "puzzle-4x4": (0.0, 0.0)}


def require_ogbench_extra() -> None:
    """Raise `InputError` with the installation command if OGBench is not installed."""
    require_extra("ogbench", "ogbench")


def collect_play_episode(name: str, seed: int) -> dict[str, np.ndarray]:
    """Collect one episode of random subtasks with OGBench's scripted policy.

    `subtask_terminals` flags the rows where the oracle finished one, successfully or not.

    Args:
        name: An environment name in `STACKING`, such as "cube-double".
        seed: Seed of the episode.

    Returns:
        `observations`, `actions`, `terminals` and `subtask_terminals`, each of `EPISODE_ROWS` rows.
    """
    with warnings.catch_warnings(action="ignore"), seeded_numpy(seed):  # it warns about displays
        observations, actions, finished = zip(*_generate_steps(name, seed), strict=True)
    return {
        "observations": np.array(observations, np.float32),
        "actions": np.array(actions, np.float32),
        "terminals": np.arange(EPISODE_ROWS) == EPISODE_ROWS - 1,
        "subtask_terminals": np.array(finished),
    }


def _generate_steps(name: str, seed: int) -> Iterator[tuple[np.ndarray, np.ndarray, bool]]:
    from ogbench.manipspace.oracles.plan.button_plan import ButtonPlanOracle
    from ogbench.manipspace.oracles.plan.cube_plan import CubePlanOracle

    env, stack_probability = _make_env(name), np.random.uniform(*STACKING[name])
    oracle = ButtonPlanOracle(env=env, gripper_always_closed=True)
    if name.startswith("cube"):
        oracle = CubePlanOracle(env=env)
    observation, info = env.reset(seed=seed)
    oracle.reset(observation, info)
    for _ in range(EPISODE_ROWS):
        action = np.clip(oracle.select_action(observation, info), -1, 1)
        yield observation, action, oracle.done
        observation, *_, info = env.step(action)
        if oracle.done:
            oracle.reset(*env.unwrapped.set_new_target(p_stack=stack_probability))


@contextmanager
def seeded_numpy(seed: int) -> Iterator[None]:
    """Seed NumPy's global generator within a `with` block, and restore its state afterwards.

    OGBench and other simulators draw from that generator.

    Args:
        seed: From 0 to 2³² − 1.
    """
    saved_state = np.random.get_state(legacy=False)
    np.random.seed(seed)
    try:
        yield
    finally:
        np.random.set_state(saved_state)


@cache
def _make_env(name: str) -> Any:
    import ogbench

    options = {"mode": "data_collection", "terminate_at_goal": False}
    return ogbench.make_env_and_datasets(
        f"{name}-play-v0", env_only=True, max_episode_steps=EPISODE_ROWS, **options
    )
