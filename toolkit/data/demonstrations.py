"""Recorded trials, with their rewards, to seed a replay with."""

from collections.abc import Mapping
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from toolkit.data.archives import convert_read_errors, read_arrays
from toolkit.data.boundaries import align_flags
from toolkit.data.flags import FLAG_KEYS, TERMINATION_KEYS, TRUNCATION_KEYS, Flags, read_end_flags
from toolkit.data.replay import TimeStep
from toolkit.data.successors import (
    find_stored_resets,
    has_final_observations,
    match_successors,
    measure_rounding,
)
from toolkit.data.tables import as_table, validate_rows
from toolkit.errors import require
from toolkit.paths import expand_path

REQUIRED_KEYS = ("observations", "actions", "rewards", "next_observations")


def load_trials(path: str | Path, steps: int, episode_steps: int | None = None) -> TimeStep:
    """Read recorded trials from a file.

    Args:
        path: An .npz or HDF5 file with the arrays that `split_into_trials` takes.
        steps: Number of transitions in a trial.
        episode_steps: The time limit, by default the length of the longest episode.

    Returns:
        Steps shaped (trials, `steps` + 1).
    """
    path = expand_path(path)
    with convert_read_errors(path):
        return split_into_trials(read_arrays(path, REQUIRED_KEYS + FLAG_KEYS), steps, episode_steps)


def split_into_trials(
    arrays: Mapping[str, ArrayLike], steps: int, episode_steps: int | None = None
) -> TimeStep:
    """Split D4RL's arrays into trials. Each trial must have a single task.

    Args:
        arrays: `observations`, `actions`, `rewards`, `next_observations`, and episode flags under
            any of the names that `Trajectories.load` reads.
        steps: Number of transitions in a trial.
        episode_steps: The time limit, by default the longest episode. A flag such as `done`, which
            does not say how an episode ended, is a truncation there, and a termination before.

    Returns:
        Steps shaped (trials, `steps` + 1), since a trial's first holds only an observation.
    """
    for key in REQUIRED_KEYS:
        require(key in arrays, f"it has no '{key}' array")
    tables = {key: as_table(key, arrays[key]) for key in REQUIRED_KEYS}
    row_count = tables["observations"].shape[0]
    observation_shape = tables["observations"].shape[1:]
    for key, table in tables.items():
        expected_shape = (
            row_count,
            *{"actions": table.shape[1:]}.get(key, observation_shape if "obs" in key else [1]),
        )
        require(
            table.ndim == 2 and table.shape == expected_shape,
            f"'{key}' is not shaped {expected_shape}; got {table.shape}",
        )
    require(
        row_count and row_count % steps == 0,
        f"its {row_count:,} rows are not whole trials of {steps} steps",
    )
    flags = _find_episode_ends(arrays, tables, steps, episode_steps)

    observations, actions, rewards, next_observations = (
        table.reshape(-1, steps, table.shape[1]) for table in tables.values()
    )
    reset, terminated = (flag.reshape(-1, steps) for flag in flags)
    next_row_observations = np.roll(observations, -1, axis=1)

    def prepend(first: ArrayLike, rest: np.ndarray) -> jnp.ndarray:
        first = np.broadcast_to(np.asarray(first, rest.dtype), rest[:, :1].shape)
        return jnp.asarray(np.concatenate([first, rest], axis=1))

    return TimeStep(
        prepend(0, actions),
        prepend(0, rewards[..., 0]),
        prepend(observations[:, :1], next_observations),
        prepend(
            observations[:, :1],
            np.where(reset[..., None], next_row_observations, next_observations),
        ),
        prepend(True, reset),
        prepend(False, terminated),
    )


def _find_episode_ends(
    arrays: Mapping[str, ArrayLike],
    tables: dict[str, np.ndarray],
    steps: int,
    episode_steps: int | None,
) -> tuple[Flags, Flags]:
    """Return flags for the rows that end an episode, and for those that terminate it.

    A successor in `tables` that is the next episode's start becomes that row's observation.
    """
    observations, successors = tables["observations"], tables["next_observations"]
    indices, no_flags = np.arange(len(observations)), np.zeros(len(observations), bool)
    stored = (validate_rows(key, arrays[key]) for key in ("observations", "next_observations"))
    is_contiguous = match_successors(observations, successors, measure_rounding(*stored))
    trial_ends = indices % steps == steps - 1
    flags = read_end_flags(arrays, len(indices))
    detect_resets = not has_final_observations(is_contiguous, flags)
    flags = align_flags(
        flags, observations, tables["actions"], ~is_contiguous, detect_resets=detect_resets
    )
    reset = np.any([no_flags, *flags.values()], axis=0)
    jumps = ~(reset | is_contiguous | trial_ends)
    require(
        not jumps.any(),
        f"row {jumps.argmax()} does not lead to the next, and no flag such as 'terminals' or "
        "'timeouts' ends its episode",
    )
    stored_resets = find_stored_resets(
        observations, successors, np.append(reset[:-1], True), is_contiguous
    )
    if 2 * stored_resets[:-1].sum() > max(reset.sum(), 4):  # not a coincidence
        tables["next_observations"] = np.where(stored_resets[:, None], observations, successors)

    terminations, truncations = (
        [flags[key] for key in keys if key in flags] for keys in (TERMINATION_KEYS, TRUNCATION_KEYS)
    )
    if terminations:
        return reset, np.any(terminations, axis=0)
    if truncations:
        return reset, reset & ~np.any(truncations, axis=0)
    episode_step = indices + 1 - np.maximum.accumulate(indices * np.roll(reset | trial_ends, 1))
    return reset, reset & ~trial_ends & (episode_step < (episode_steps or episode_step.max()))
