"""The rewards and the true terminations that a dataset may have beside its transitions."""

import sys
from collections.abc import Mapping

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from toolkit.data.flags import REWARD_KEYS, TERMINATION_KEYS, TRUNCATION_KEYS, Flags

AMBIGUOUS_KEYS = ("terminals", "terminal")
"""OGBench ends every episode with these flags, and D4RL only those that terminate."""
_EXPLICIT_KEYS = tuple(key for key in TERMINATION_KEYS if key not in AMBIGUOUS_KEYS)


def read_rewards(arrays: Mapping[str, ArrayLike], ends: Flags) -> Float[np.ndarray, " rows"] | None:
    """Read the reward for each row's action.

    Args:
        arrays: A dataset's arrays, by name.
        ends: Flags each episode's last row, where a NaN is padding and becomes 0.

    Returns:
        The rewards, or None if there are none. Unusable ones are reported on standard error.
    """
    key = next((key for key in REWARD_KEYS if key in arrays), None)
    if key is None:
        return None
    rewards = np.asarray(arrays[key])
    if rewards.dtype.kind in "biuf" and rewards.shape in (ends.shape, (*ends.shape, 1)):
        is_finite = abs(rewards.ravel()) <= np.finfo(np.float32).max
        if (is_finite | ends).all():
            return np.where(is_finite, rewards.ravel(), 0).astype(np.float32)
    print(f"Ignored '{key}', which is not one finite number for each row", file=sys.stderr)
    return None


def find_terminations(
    arrays: Mapping[str, ArrayLike], flags: Mapping[str, Flags], ends: Flags
) -> Flags | None:
    """Find the episodes that ended in a terminal state, as opposed to a time limit.

    Args:
        arrays: A dataset's arrays, by name.
        flags: Its episode flags by name, after alignment with the resets.
        ends: Flags each episode's last row.

    Returns:
        Flags on those episodes' last rows, or None if the dataset does not distinguish them.
    """
    explicit = [flags[key] for key in _EXPLICIT_KEYS if key in flags]
    if explicit:
        return np.any(explicit, axis=0) & ends
    terminals = next((flags[key] for key in AMBIGUOUS_KEYS if key in flags), None)
    if terminals is None:
        return None
    if flags.keys() & {*TRUNCATION_KEYS}:
        return terminals & ends
    if {"rewards", "next_observations"} <= arrays.keys():  # D4RL's loader drops `timeouts`
        lengths = np.zeros(len(ends), int)
        lengths[ends] = np.diff(np.flatnonzero(ends), prepend=-1)
        return terminals & ends & (lengths < lengths.max())
    return None


def read_episode_outcomes(
    episode: Mapping[str, ArrayLike], row_count: int
) -> dict[str, np.ndarray]:
    """Read one episode's rewards and termination.

    Args:
        episode: Its arrays by name. They have an entry for each row, or for all but the last.
        row_count: Its number of observations.

    Returns:
        Any `rewards` as a column, and any `terminated` flags, each with `row_count` rows.
    """
    outcomes = {}
    for key in episode.keys() & REWARD_KEYS:
        rewards = np.ravel(episode[key])
        if rewards.dtype.kind in "biuf" and row_count - len(rewards) in (0, 1):
            outcomes["rewards"] = np.pad(rewards, (0, row_count - len(rewards)))[:, None]
    for key in episode.keys() & _EXPLICIT_KEYS:
        is_terminal = np.ravel(episode[key])[-1:].any()
        outcomes["terminated"] = (np.arange(row_count) == row_count - 1) & is_terminal
    return outcomes
