"""An environment's fingerprint: its spaces, its tasks, and seeded rollouts of random actions."""

import zlib
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from toolkit.data import TimeStep
from toolkit.envs import AbstractTaskDistribution, GymnasiumTaskDistribution, RandomActor
from toolkit.errors import InputError
from toolkit.hosted.task_env import draw_task
from toolkit.run.fingerprints import (
    Fingerprint,
    draw_weights,
    fingerprint_arrays,
    group_columns,
    identify_generators,
    make_fingerprint,
    mark_per_seed,
)
from toolkit.scripted_policies import seeded_numpy

FINGERPRINT_TRIALS = 4
_GENERATED_STEPS = 8
_TASK_DRAWS = 64
_TASK_LEAF_VALUES = 64  # of each array in a task, which may hold a whole motion library
_SUMMARIZED_TRIALS = 16
_PERTURBATION = 1e-4  # of the action range: far above rounding, so it bounds rounding's effect
_DISCRETE_STEPS = 16  # discrete actions cannot be perturbed, so only these first steps count
_TOLERANCE = 1e-3  # of a column's standard deviation
_DIVERGED = 1e-2  # likewise. From here on, a trial is too sensitive to compare


def fingerprint_environment(
    distribution: AbstractTaskDistribution,
    trial_count: int = FINGERPRINT_TRIALS,
    episode_count: int = 1,
) -> dict[str, Fingerprint]:
    """Summarise an environment and its task distribution.

    The rollouts are made three times. A repeat shows whether they are reproducible at all. One with
    perturbed actions shows how far rounding on another processor could carry each trial. What is
    not reproducible is left out, so it is never a reason to reject a run.

    Args:
        distribution: The environment and its tasks.
        trial_count: How many trials to roll out.
        episode_count: The episodes in each trial.

    Returns:
        Fingerprints by name: the spaces, `time limit`, `task distribution`, `dynamics`, `rewards`.
    """
    low, high = distribution.action_bounds
    keys, rewarded = jax.random.split(jax.random.key(0), trial_count), jnp.ones(trial_count, bool)

    def collect_tables(perturbation: float) -> tuple[np.ndarray, np.ndarray]:
        actor = RandomActor(low + perturbation * (high - low), high)
        rollouts = distribution.collect_rollouts(
            actor, episode_count * distribution.max_episode_steps, keys, rewarded
        )
        steps = jax.tree.map(lambda leaf: np.asarray(leaf, float), rollouts.steps)
        has_rewards = np.broadcast_to(np.asarray(rollouts.rewarded)[:, None], steps.reward.shape)
        dynamics = np.dstack([steps.final_observation, steps.reset, steps.terminated])
        return dynamics, np.dstack([steps.reward, has_rewards])

    # On a CPU, the default precision is full, and keeping it reuses the compiled rollout.
    on_cpu = jax.default_backend() == "cpu"
    with nullcontext() if on_cpu else jax.default_matmul_precision("highest"):
        dynamics, rewards = zip(*map(collect_tables, (0.0, 0.0, _PERTURBATION)), strict=True)
        tasks, repeated_tasks = (_fingerprint_tasks(distribution) for _ in range(2))
    sensitivity = _measure_sensitivity(*dynamics)
    reward_sensitivity = _measure_sensitivity(*rewards)
    if distribution.first_action is not None:
        sensitivity[:, _DISCRETE_STEPS:] = reward_sensitivity[:, _DISCRETE_STEPS:] = np.inf
    if np.isfinite(sensitivity).any():  # a sparse reward can hide that its trial has diverged
        reward_sensitivity = np.maximum(reward_sensitivity, sensitivity)
    sampled = {
        "task distribution": tasks if tasks == repeated_tasks else None,
        "dynamics": _fingerprint_rollouts(dynamics[0], sensitivity),
        "rewards": _fingerprint_rollouts(rewards[0], reward_sensitivity),
    }
    bounds = None
    with suppress(InputError, NotImplementedError):  # an environment need not declare them
        bounds = distribution.observation_bounds
    generator = {"generator": identify_generators()}
    return {
        "action space": fingerprint_arrays((low, high)),
        "observation space": fingerprint_arrays(
            (distribution.observation_size, _cap_bounds(bounds))
        ),
        "time limit": make_fingerprint(distribution.max_episode_steps),
        **{name: fingerprint | generator for name, fingerprint in sampled.items() if fingerprint},
    }


def fingerprint_generated_trials(trials: TimeStep) -> dict[str, Fingerprint]:
    """Summarise demonstrations that each seed simulates for itself.

    Rounding can change a simulated trial, so only its first steps and its mean must be close.

    Args:
        trials: Shaped (trials, time).

    Returns:
        The fingerprints by name.
    """
    first_steps = jax.tree.map(lambda leaf: leaf[:, :_GENERATED_STEPS], trials)
    table = np.dstack([trials.observation, trials.action, trials.reward]).astype(float)
    means, deviations = table.mean(axis=(0, 1)), table.std(axis=(0, 1))
    tolerances = 0.1 * deviations + 1e-5 * (1 + abs(means))
    return {
        "generated demonstrations": mark_per_seed(fingerprint_arrays(first_steps)),
        "generated demonstrations' means": mark_per_seed(
            make_fingerprint(table.shape, means, tolerances)
        ),
    }


def _cap_bounds(bounds: Any) -> Any:
    """Make infinite bounds comparable."""
    return jax.tree.map(lambda bound: np.clip(bound, -1e30, 1e30), bounds)


def _fingerprint_tasks(distribution: Any) -> Fingerprint:
    """The numbers and names in seeded draws of tasks."""
    if isinstance(distribution, GymnasiumTaskDistribution):
        with seeded_numpy(0):
            tasks = [draw_task(distribution.sample_task, seed) for seed in range(_TASK_DRAWS)]
        leaves = [leaf for task in tasks for leaf in _flatten_task(task)]
        return _fingerprint_values(np.concatenate([[0.0], *leaves]))

    def draw(key: jax.Array) -> list[jax.Array]:
        leaves = map(jnp.asarray, jax.tree.leaves(distribution.tasks(key=key)))
        numbers = [x for x in leaves if not jnp.issubdtype(x.dtype, jax.dtypes.prng_key)]
        return [leaf.ravel()[:_TASK_LEAF_VALUES].astype(float) for leaf in numbers]

    leaves = jax.jit(jax.vmap(draw))(jax.random.split(jax.random.key(0), _TASK_DRAWS))
    return _fingerprint_values(np.hstack([np.zeros((_TASK_DRAWS, 1)), *leaves]))


def _fingerprint_values(values: np.ndarray) -> Fingerprint:
    """A task's numbers differ in scale, and a large one must not hide a change in the others."""
    return fingerprint_arrays(np.arcsinh(100 * values.astype(float)))


def _flatten_task(task: Any, depth: int = 3) -> Iterator[np.ndarray]:
    """Its numbers, down through objects' public attributes. A path may differ between machines."""
    for leaf in jax.tree.leaves(task):
        if isinstance(leaf, str) and not {*"/\\"} & {*leaf}:
            yield np.array([zlib.crc32(leaf.encode()) / 2**32])
        elif isinstance(leaf, int | float | np.number | np.ndarray | jax.Array):
            array = np.ravel(leaf)[:_TASK_LEAF_VALUES]
            yield array if array.dtype.kind in "biuf" else np.zeros(0)
        elif depth and not callable(leaf):
            names = getattr(leaf, "__dataclass_fields__", None) or getattr(leaf, "__dict__", ())
            public = [getattr(leaf, name) for name in names if not name.startswith("_")]
            yield from _flatten_task(public, depth - 1)


def _measure_sensitivity(
    rollouts: Float[np.ndarray, "trials time columns"],
    repeated: Float[np.ndarray, "trials time columns"],
    perturbed: Float[np.ndarray, "trials time columns"],
) -> Float[np.ndarray, "trials time"]:
    """The perturbation's largest effect so far in each trial, in standard deviations.

    It is infinite once a trial has diverged, and everywhere if the rollouts are not reproducible.
    """
    if not np.array_equal(rollouts, repeated, equal_nan=True):
        return np.full(rollouts.shape[:2], np.inf)
    with np.errstate(invalid="ignore"):
        effect = (abs(perturbed - rollouts) / _measure_scale(rollouts)).max(axis=2)
    effect = np.maximum.accumulate(effect, axis=1)
    return np.where(effect < _DIVERGED, effect, np.inf)


def _fingerprint_rollouts(
    rollouts: Float[np.ndarray, "trials time columns"],
    sensitivity: Float[np.ndarray, "trials time"],
) -> Fingerprint:
    """Sums over windows of doubling length, since later steps are more sensitive."""
    scale, length = _measure_scale(rollouts), rollouts.shape[1]
    rollouts, sensitivity = rollouts[:_SUMMARIZED_TRIALS], sensitivity[:_SUMMARIZED_TRIALS]
    starts = np.append(0, 2 ** np.arange((length - 1).bit_length()))
    sums = np.add.reduceat(rollouts * draw_weights(length)[:, None], starts, axis=1)
    errors = (_TOLERANCE + sensitivity[..., None]) * scale + 1e-6 * abs(rollouts)
    tolerances = np.sqrt(np.add.reduceat(errors**2, starts, axis=1))
    return make_fingerprint(None, *group_columns(sums, tolerances))


def _measure_scale(rollouts: Float[np.ndarray, "trials time columns"]) -> np.ndarray:
    """Each column's standard deviation, with a floor for columns that hold only rounding noise."""
    finite = np.where(np.isfinite(rollouts), rollouts, 0)
    deviation = finite.std(axis=(0, 1))
    return np.maximum(deviation, max(1e-4 * deviation.max(), 1e-12))
