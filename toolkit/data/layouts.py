"""Convert users' arrays to one validated layout: observations, actions and last rows."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from toolkit.data.boundaries import align_flags
from toolkit.data.flags import (
    FLAG_KEYS,
    REWARD_KEYS,
    Flags,
    check_row_count,
    parse_flags,
    read_end_flags,
)
from toolkit.data.outcomes import (
    find_terminations,
    read_episode_outcomes,
    read_rewards,
)
from toolkit.data.successors import (
    find_stored_resets,
    has_final_observations,
    match_successors,
    measure_rounding,
)
from toolkit.data.tables import check_finite, convert_to_float32, find_origin, validate_rows
from toolkit.errors import InputError, require

EXACT_KEY = "exact_terminals"
"""A file with an array of this name has flags that need no check against its observations."""
KEYS = (
    *("observations", "actions", "next_observations", "valids", EXACT_KEY),
    *REWARD_KEYS,
    *FLAG_KEYS,
)

Episode = Mapping[str, ArrayLike] | Sequence[ArrayLike]


class DatasetArrays(NamedTuple):
    """OGBench's raw layout.

    Attributes:
        observations: Float32 vectors or uint8 frames, in time order.
        actions: The action taken from each observation.
        terminals: Flags each episode's last row, which has no successor.
        origin: What has been subtracted from the observations, if anything.
        rewards: The reward for each row's action, or None.
        terminated: Flags the last rows that are terminal states, or None if that is unknown.
    """

    observations: np.ndarray
    actions: np.ndarray
    terminals: np.ndarray
    origin: np.ndarray | None = None
    rewards: np.ndarray | None = None
    terminated: np.ndarray | None = None


def parse_arrays(
    arrays: Mapping[str, ArrayLike], cut_at: str | None = None, known_ends: Flags | None = None
) -> DatasetArrays:
    """Read OGBench's raw, compact or regular layout, or D4RL's.

    Args:
        arrays: By name. Unless `EXACT_KEY` is among them, `align_flags` corrects their flags.
        cut_at: The name of another array of flags, whose rows end episodes too.
        known_ends: Rows that certainly end an episode, besides those that `arrays` flag.

    Returns:
        The checked arrays.
    """
    for key in ("observations", "actions"):
        require(key in arrays, f"it has no '{key}' array")
    keys = [key for key in ("observations", "actions", "next_observations") if key in arrays]
    stored = {key: validate_rows(key, arrays[key]) for key in keys}
    row_count, origin = len(stored["observations"]), find_origin(stored["observations"])
    for key, rows in stored.items():
        check_row_count(key, rows, row_count)
    require(row_count, "there is no transition: it has no rows")
    observations = check_finite("observations", convert_to_float32(stored["observations"], origin))
    actions, flags = convert_to_float32(stored["actions"]), read_end_flags(arrays, row_count)
    require(
        flags or "valids" in arrays or known_ends is not None,
        "it has no 'terminals' array, nor another that marks episodes, such as 'timeouts', 'dones' "
        "or 'episode_starts'",
    )
    ends = np.zeros(row_count, bool) if known_ends is None else known_ends.copy()
    valid = np.ones_like(ends)
    if "valids" in arrays:
        valid = parse_flags("valids", arrays["valids"], row_count)

    successors, follows = None, np.append(valid[:-1], False)
    if "next_observations" in stored and valid.all():
        shapes = stored["next_observations"].shape, observations.shape
        require(shapes[0] == shapes[1], "'next_observations' is shaped {}, not {}".format(*shapes))
        successors = convert_to_float32(stored["next_observations"], origin)
        successors = check_finite("next_observations", successors)
        rounding = measure_rounding(stored["observations"], stored["next_observations"])
        follows = match_successors(observations, successors, rounding)
        _check_order(follows, np.any([ends, *flags.values()], axis=0))
    ends |= ~follows  # D4RL's loader drops the time limits' flags
    if EXACT_KEY not in arrays and valid.all():
        detect_resets = successors is None or not has_final_observations(follows, flags)
        flags = align_flags(flags, observations, actions, ends, detect_resets=detect_resets)
    if cut_at:
        flags[cut_at] = parse_flags(cut_at, arrays[cut_at], row_count)
    # The compact layout flags the row before an invalid one too.
    ends |= np.any([ends, *flags.values()], axis=0) & np.roll(valid, -1)

    outcomes = read_rewards(arrays, ends), find_terminations(arrays, flags, ends)
    if successors is None:
        raw = DatasetArrays(observations, _check_actions(actions, ends), ends, origin, *outcomes)
    else:
        raw = DatasetArrays(observations, check_finite("actions", actions), ends, origin, *outcomes)
        raw = _add_final_rows(raw, successors, follows)
    require(not raw.terminals.all(), "there is no transition: no episode has two rows")
    return raw


def from_episodes(episodes: Iterable[Episode]) -> DatasetArrays:
    """Validate and concatenate episodes.

    Args:
        episodes: Pairs of observations and actions, or mappings with those keys.

    Returns:
        The validated arrays.
    """
    parts: list[dict[str, np.ndarray]] = []
    for index, episode in enumerate(episodes):
        try:
            parts.append(parse_episode(episode))
            check_row_shapes(parts[-1], parts[0])
        except InputError as error:
            raise InputError(f"episode {index}: {error}") from error
    require(parts, "there is no episode")
    arrays, ends = concatenate_parts(parts)
    return parse_arrays(arrays | {EXACT_KEY: True}, known_ends=ends)


def parse_episode(episode: Any) -> dict[str, np.ndarray]:
    """Validate one episode. If its last observation lacks an action, the previous one is repeated.

    Args:
        episode: A pair of observations and actions, or a mapping with those keys. It may also
            have `rewards`, and `terminated` or `terminations`.

    Returns:
        Those arrays, with equal numbers of rows.
    """
    keys = ("observations", "actions")
    if not isinstance(episode, Mapping):
        require(len(episode) == 2, "it must be a pair of observations and actions, or a mapping")
        episode = dict(zip(keys, episode, strict=True))
    for key in keys:
        require(key in episode, f"it has no '{key}' array")
    observations, actions = (validate_rows(key, episode[key]) for key in keys)
    row_count = len(observations)
    require(
        len(actions) and row_count - len(actions) in (0, 1),
        f"it has {row_count} observations and {len(actions)} actions, but needs an action for "
        "each, or for all but the last",
    )
    check_finite("observations", convert_to_float32(observations))
    check_finite("actions", convert_to_float32(actions[: row_count - 1]))
    actions = actions.take(np.arange(row_count), axis=0, mode="clip")
    outcomes = read_episode_outcomes(episode, row_count)
    return {"observations": observations, "actions": actions, **outcomes}


def check_row_shapes(part: Mapping[str, np.ndarray], first: Mapping[str, np.ndarray]) -> None:
    """Raise `InputError` if two parts of a dataset have rows of different shapes.

    Args:
        part: The arrays to check, by name.
        first: The first part's arrays, which give the expected shapes.
    """
    for key in sorted(part.keys() & first.keys(), reverse=True):
        shape, expected = part[key].shape[1:], first[key].shape[1:]
        require(shape == expected, f"a row of '{key}' is shaped {shape}, after {expected} before")


def concatenate_parts(
    parts: Sequence[Mapping[str, np.ndarray]],
) -> tuple[dict[str, np.ndarray], Flags]:
    """Concatenate the parts of a dataset.

    Args:
        parts: Each part's arrays by name, including `observations`.

    Returns:
        The arrays that every part has, and flags on each part's last row.
    """
    keys = [key for key in parts[0] if all(key in part for part in parts)]
    arrays = {key: np.concatenate([part[key] for part in parts]) for key in keys}
    ends = np.zeros(len(arrays["observations"]), bool)
    ends[np.cumsum([len(part["observations"]) for part in parts]) - 1] = True
    return arrays, ends


def _check_actions(actions: np.ndarray, ends: Flags) -> np.ndarray:
    """A last row's action starts no transition. If it is a NaN, the one before is repeated."""
    rows = np.flatnonzero(ends)
    padded = rows[~np.isfinite(actions[rows]).all(axis=1)]
    if len(padded):
        actions = actions.copy()
        actions[padded] = np.where(ends[padded - 1, None], 0, actions[padded - 1])
    return check_finite("actions", actions)


def _check_order(follows: Flags, flagged: Flags) -> None:
    breaks = np.flatnonzero(~follows[:-1] & ~flagged[:-1])
    if 2 * len(breaks) > np.count_nonzero(~flagged):
        raise InputError(
            f"'next_observations' in row {breaks[0]}, and in most others, is not the next row of "
            "'observations': rows must be in the order of their episodes"
        )


def _add_final_rows(raw: DatasetArrays, successors: np.ndarray, follows: Flags) -> DatasetArrays:
    """Add each episode's final observation, which only `next_observations` holds."""
    observations, terminals, origin = raw.observations, raw.terminals, raw.origin
    ends = np.flatnonzero(terminals)
    if (successors[ends] == observations[ends]).all():  # filler, and not final observations
        return raw
    ends = ends[~find_stored_resets(observations, successors, terminals, follows)[ends]]
    terminals[ends] = False
    # Gathering whole rows is several times faster than `np.insert`, which masks each number.
    rows = np.insert(np.arange(len(terminals)), ends + 1, ends)
    final_indices = ends + 1 + np.arange(len(ends))
    observations, actions, terminals, rewards, terminated = (
        None if table is None else table.take(rows, axis=0) for table in (*raw[:3], *raw[4:])
    )
    assert observations is not None and actions is not None and terminals is not None
    observations[final_indices], terminals[final_indices] = successors[ends], True
    if rewards is not None:
        rewards[final_indices] = 0
    terminated = None if terminated is None else terminated & terminals
    return DatasetArrays(observations, actions, terminals, origin, rewards, terminated)
