"""The arrays with which datasets mark their episodes, under their usual names."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Bool
from numpy.typing import ArrayLike

from toolkit.data.tables import as_table
from toolkit.errors import InputError, require

TERMINATION_KEYS = (
    *("terminals", "terminal", "terminated", "terminateds", "terminations", "termination"),
    "is_terminal",
)
TRUNCATION_KEYS = (
    *("timeouts", "timeout", "time_outs", "truncated", "truncateds", "truncations", "truncation"),
    *("TimeLimit.truncated", "infos/TimeLimit.truncated"),
)
_END_KEYS = ("dones", "done", "dones_float", "is_last", "episode_ends", "episode_end", "ends")
_START_KEYS = (
    *("episode_starts", "episode_start", "starts"),
    *("is_first", "first", "firsts", "is_init"),
)
_IDENTIFIER_KEYS = (
    *("episode_ids", "episode_id", "episode_index", "episode_idx", "episode", "episodes"),
    *("traj_ids", "traj_id", "trajectory_ids", "trajectory_id"),
)
_LENGTH_KEYS = ("episode_lengths", "traj_lengths", "trajectory_lengths")
_INDEX_KEYS = ("episode_ends", "episode_starts", *_LENGTH_KEYS)
FLAG_KEYS = (
    *TERMINATION_KEYS,
    *TRUNCATION_KEYS,
    *_END_KEYS,
    *_START_KEYS,
    *_IDENTIFIER_KEYS,
    *_LENGTH_KEYS,
)
_STRICT_KEYS = ("terminals", "timeouts", "terminations", "truncations", "dones")
REWARD_KEYS = ("rewards", "reward")
OPTIONAL_KEYS = frozenset((*FLAG_KEYS, *REWARD_KEYS)) - {*_STRICT_KEYS}
"""Names that may also hold metadata, such as a `timeout` of 1000. That is ignored."""

Flags = Bool[np.ndarray, " rows"]


def read_end_flags(arrays: Mapping[str, ArrayLike], row_count: int) -> dict[str, Flags]:
    """Convert every array that marks episodes into flags on their last rows.

    Args:
        arrays: A dataset's arrays, by name. Those not in `FLAG_KEYS` are ignored.
        row_count: Number of rows in the dataset.

    Returns:
        One flag for each row, by the name of the array that it came from.
    """
    flags, errors = {}, []
    for key in FLAG_KEYS:
        try:
            if key in arrays:
                flags[key] = _convert_to_flags(key, np.asarray(arrays[key]), row_count)
        except InputError as error:
            if key not in OPTIONAL_KEYS:
                raise
            errors += [error] * bool(np.ndim(arrays[key]))
    if errors and not any(flag.any() for flag in flags.values()):
        raise errors[0]
    return flags


def _convert_to_flags(key: str, values: np.ndarray, row_count: int) -> Flags:
    has_value_per_row = values.shape in ((row_count,), (row_count, 1))
    if key in _IDENTIFIER_KEYS:
        require(
            has_value_per_row,
            f"'{key}' must hold one identifier for each of {row_count:,} rows; "
            f"got shape {values.shape}",
        )
        return values.ravel() != np.roll(values.ravel(), -1)
    if key in _LENGTH_KEYS or (key in _INDEX_KEYS and not has_value_per_row):
        return _convert_indices(key, values.ravel(), row_count)
    return np.roll(parse_flags(key, values, row_count), -(key in _START_KEYS))


def parse_flags(name: str, values: ArrayLike, row_count: int) -> Flags:
    """Validate an array of flags and convert it to booleans.

    Args:
        name: Name of the array, for error messages.
        values: A 0 or 1 for each row.
        row_count: Number of rows in the dataset.

    Returns:
        One boolean for each row.
    """
    table = as_table(name, values)
    check_row_count(name, table, row_count)
    require(
        table.shape[1] == 1, f"'{name}' must hold one 0 or 1 for each row; got shape {table.shape}"
    )
    flags = table[:, 0]
    if (invalid := (flags != 0) & (flags != 1)).any():
        row = invalid.argmax()
        raise InputError(f"'{name}' must hold 0 or 1, not {flags[row]:g} in row {row}")
    return flags == 1


def check_row_count(name: str, table: np.ndarray, row_count: int) -> None:
    """Raise `InputError` unless an array has as many rows as the observations.

    Args:
        name: Name of the array, for error messages.
        table: The array.
        row_count: Number of rows in the dataset.
    """
    require(
        len(table) == row_count,
        f"'{name}' has {len(table):,} rows and 'observations' has {row_count:,}, "
        f"so row {min(len(table), row_count)} is in only one",
    )


def _convert_indices(key: str, values: np.ndarray, row_count: int) -> Flags:
    """Convert episode lengths, start indices or end indices (inclusive or not) to end flags."""
    message = (
        f"'{key}' must hold one flag for each row, or one integer for each episode that together "
        f"cover the {row_count:,} rows"
    )
    require(values.dtype.kind in "iuf" and len(values) and (values % 1 == 0).all(), message)
    stops = values.astype(int)
    if key in _LENGTH_KEYS:
        stops = (stops + (stops.sum() + len(stops) == row_count)).cumsum()  # rows, or transitions
    elif key in _START_KEYS:
        stops = np.append(stops[stops != 0], row_count)
    else:
        stops += stops[-1] == row_count - 1
    require(stops[-1] == row_count and (np.diff(stops, prepend=0) > 0).all(), message)
    flags = np.zeros(row_count, bool)
    flags[stops - 1] = True
    return flags
