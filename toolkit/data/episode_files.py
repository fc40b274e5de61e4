"""Read a directory with a file for each episode, in ExoRL's convention or the usual one."""

import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from toolkit.data import layouts
from toolkit.data.archive_parts import (
    ACTION_KEYS,
    OBSERVATION_KEYS,
    find_archive_layout,
    read_with_layout,
)
from toolkit.data.archives import list_arrays, prefix_errors
from toolkit.data.flags import TERMINATION_KEYS, read_end_flags
from toolkit.data.observation_parts import ObservationLayout
from toolkit.data.outcomes import AMBIGUOUS_KEYS
from toolkit.data.tables import check_size, validate_rows
from toolkit.errors import require

_SUFFIXES = (".npz", ".h5", ".hdf5")
_OTHER_DATA_SUFFIXES = ("", ".npy", ".pkl", ".pickle", ".pt", ".pth", ".gz", ".zip", ".mat", ".csv")
_EXORL_KEYS = ("observation", "action")
_EXORL_NAME = re.compile(r"(?:episode|\d{8}T\d{6})_\d+_(\d+)")  # it ends with the action count
_MAX_FITTED_ROWS = 20_000


class _Episode(NamedTuple):
    """One file.

    Attributes:
        is_ambiguous: Whether a row's action may be the one that led to it, as in ExoRL.
        has_exorl_name: Whether its name is like ExoRL's, and ends with its count of actions.
    """

    arrays: dict[str, np.ndarray]
    is_ambiguous: bool
    has_exorl_name: bool


def find_episode_files(directory: Path) -> list[Path]:
    """List every .npz and HDF5 file below `directory`, in order of path.

    Hidden files, macOS metadata and the output directories of runs are left out.

    Args:
        directory: The directory to search recursively.

    Returns:
        The sorted paths.

    Raises:
        InputError: A file is named like the episodes, but has another format.
    """
    paths, visited = [], set()
    for parent, directories, names in directory.walk(on_error=_raise, follow_symlinks=True):
        is_run = "config.json" in names and (".lock" in names or "checkpoints" in directories)
        if (is_run and parent != directory) or parent.resolve() in visited:
            directories.clear()
            continue
        visited.add(parent.resolve())
        directories[:] = [name for name in directories if not name.startswith((".", "__MACOSX"))]
        paths += [parent / name for name in names if not name.startswith(".")]
    episodes = sorted(path for path in paths if path.suffix.lower() in _SUFFIXES)
    stems = {path.name.partition(".")[0] for path in episodes}
    patterns = {re.sub(r"\d+", "0", stem) for stem in stems}
    for path in (path for path in paths if path.suffix.lower() in _OTHER_DATA_SUFFIXES):
        stem = path.name.partition(".")[0]
        require(
            stem in stems or re.sub(r"\d+", "0", stem) not in patterns,
            f"{path.relative_to(directory)} is named like an episode, but is not an .npz or HDF5 "
            "file: convert it, or move it away",
        )
    return episodes


def find_episode_layout(
    directory: Path, paths: Sequence[Path], keys: Sequence[str] | None
) -> ObservationLayout | None:
    """Select the observation parts, from the headers of the first episode.

    Args:
        directory: The dataset's directory. Errors give paths relative to it.
        paths: Result of `find_episode_files(directory)`.
        keys: The parts to select, or None for the default.

    Returns:
        The layout, or None if the observations are one array.
    """
    for path in paths:
        with prefix_errors(path.relative_to(directory)):
            if _is_episode(path):
                return find_archive_layout(path, keys)
    return None


def read_episode_files(
    directory: Path, paths: Sequence[Path], layout: ObservationLayout | None
) -> layouts.DatasetArrays:
    """Read and concatenate episode files. Each file's last row ends an episode.

    Args:
        directory: The dataset's directory. Errors give paths relative to it.
        paths: Result of `find_episode_files(directory)`.
        layout: Result of `find_episode_layout`.

    Returns:
        The validated arrays.
    """
    episodes: list[_Episode] = []
    row_count = 0
    for path in paths:
        with prefix_errors(path.relative_to(directory)):
            if not _is_episode(path):
                print(
                    f"{path} holds no observations or actions, so it is no episode", file=sys.stderr
                )
                continue
            episodes.append(_parse_episode(path, _read_episode(path, layout)))
            layouts.check_row_shapes(episodes[-1].arrays, episodes[0].arrays)
        observations = episodes[-1].arrays["observations"]
        row_count += len(observations)
        check_size("observations", (row_count, *observations.shape[1:]), observations.dtype)

    ambiguous = [episode for episode in episodes if episode.is_ambiguous]
    require(episodes, "none of its files holds observations and actions")
    is_exorl = bool(ambiguous) and _has_exorl_alignment(ambiguous)
    if is_exorl:
        for episode in ambiguous:
            for key in episode.arrays.keys() & {"actions", "rewards"}:
                episode.arrays[key] = _shift_rows(episode.arrays[key])
    parts = [episode.arrays for episode in episodes]
    for key in {key for part in parts for key in part if part[key].ndim == 1}:  # the flags
        for part in parts:
            part.setdefault(key, np.zeros(len(part["actions"]), bool))
    arrays, ends = layouts.concatenate_parts(parts)
    exact = {layouts.EXACT_KEY: True} if is_exorl else {}  # one episode in each file
    return layouts.parse_arrays(arrays | exact, known_ends=ends)


def _is_episode(path: Path) -> bool:
    """Check whether a file has a number in its name, or holds observations or actions."""
    has_number = bool(re.search(r"\d", path.stem))
    return has_number or not {*OBSERVATION_KEYS, *ACTION_KEYS}.isdisjoint(list_arrays(path))


def _read_episode(path: Path, layout: ObservationLayout | None) -> dict[str, np.ndarray]:
    """Read a file. Concatenated parts get the singular name if their alignment needs a check."""
    stored = read_with_layout(path, (*_EXORL_KEYS, *layouts.KEYS), layout)
    if layout and "action" in stored and "actions" not in stored:
        if all(key.startswith("observations/") for key in layout.parts):  # as in ALOHA
            stored["actions"] = stored.pop("action")
        else:
            stored["observation"] = stored.pop("observations")
    return stored


def _parse_episode(path: Path, stored: Mapping[str, np.ndarray]) -> _Episode:
    is_singular = "observation" in stored
    keys = _EXORL_KEYS if is_singular else ("observations", "actions")
    for key in keys:
        require(key in stored, f"it has no '{key}' array")
    observations, actions = (validate_rows(key, stored[key]) for key in keys)
    has_each_action = len(actions) == len(observations)
    if is_singular and has_each_action and np.isnan(actions[:1]).all():  # a placeholder
        actions = np.concatenate([np.zeros_like(actions[:1]), actions[1:]])
    arrays = layouts.parse_episode({**stored, "observations": observations, "actions": actions})
    if has_each_action:  # the file may hold several episodes
        flags = read_end_flags(stored, len(actions))
        if "valids" in stored:
            arrays["valids"] = validate_rows("valids", stored["valids"])
        if "next_observations" in stored:
            arrays["next_observations"] = validate_rows(
                "next_observations", stored["next_observations"]
            )
        # Terminations and the rest stay apart, since `align_flags` checks each array by itself.
        for key, values in flags.items():
            name = "terminated" if key in TERMINATION_KEYS else "timeouts"
            name = "terminals" if key in AMBIGUOUS_KEYS else name
            arrays[name] = arrays.get(name, False) | values
    name = _EXORL_NAME.fullmatch(path.stem)
    has_exorl_name = name is not None and int(name[1]) == len(actions) - 1
    is_ambiguous = is_singular and has_each_action
    return _Episode(arrays, is_ambiguous, has_exorl_name)


def _has_exorl_alignment(episodes: Sequence[_Episode]) -> bool:
    """Whether each row's action led to that row, so that the first is a placeholder of zeros.

    Where the placeholder and the file format disagree, a linear model of the dynamics decides.
    """
    parts = [episode.arrays for episode in episodes]
    starts_with_zeros = not any(part["actions"][0].any() for part in parts)
    ends_with_zeros = not any(part["actions"][-1].any() for part in parts)
    has_name = all(episode.has_exorl_name for episode in episodes)
    if starts_with_zeros and has_name:
        return True
    as_stored, shifted = _measure_fit_errors(parts)
    if as_stored < shifted / 2:
        return False
    # A placeholder precedes an action of the usual size, and a start from rest a small one.
    second_sizes = [abs(part["actions"][1:2]).mean() for part in parts if len(part["actions"]) > 1]
    usual_size = np.mean([np.nanmean(abs(part["actions"])) for part in parts])
    starts_from_rest = np.mean(second_sizes or [usual_size]) < usual_size / 2
    if starts_with_zeros and (ends_with_zeros or starts_from_rest):
        is_exorl, is_certain = True, shifted < as_stored / 2
    else:
        is_exorl = starts_with_zeros or has_name
        is_certain = is_exorl or shifted >= as_stored / 10
    require(
        is_certain,
        "its files do not show whether a row's 'action' led to that row, as in ExoRL, or was taken "
        "from it. Save them as 'observations' and 'actions', where action t follows observation t",
    )
    return is_exorl


def _measure_fit_errors(parts: Sequence[Mapping[str, np.ndarray]]) -> tuple[float, float]:
    """The fraction of each step's variance that its action leaves unexplained: as stored, shifted.

    Both are 1 if the data are frames, or too few.
    """
    tables, row_count = [], 0
    for part in parts:
        observations, actions = (
            part[key][:_MAX_FITTED_ROWS] for key in ("observations", "actions")
        )
        if observations.ndim != 2 or row_count > _MAX_FITTED_ROWS:
            break
        observations, actions = observations.astype(float), np.nan_to_num(actions.astype(float))
        tables.append((observations[:-1], np.diff(observations, axis=0), actions[:-1], actions[1:]))
        row_count += len(observations) - 1
    if not tables or row_count < 5 * (tables[0][0].shape[1] + tables[0][2].shape[1]):
        return 1.0, 1.0
    states, steps, *alignments = (np.concatenate(column) for column in zip(*tables, strict=True))
    states, steps = states - states.mean(axis=0), steps - steps.mean(axis=0)
    errors = []
    for actions in alignments:
        inputs = np.hstack([states, actions - actions.mean(axis=0)])
        residuals = steps - inputs @ np.linalg.lstsq(inputs, steps)[0]
        errors.append(residuals.var(axis=0) / (steps.var(axis=0) + 1e-30) + 1e-4)
    # Columns that no action drives fit equally either way, so the most decisive column counts.
    column = abs(np.log(errors[0] / errors[1])).argmax()
    return errors[0][column], errors[1][column]


def _shift_rows(table: np.ndarray) -> np.ndarray:
    return np.concatenate([table[1:], table[-1:]])


def _raise(error: OSError) -> None:
    raise error
