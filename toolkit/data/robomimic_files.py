"""Read a robomimic HDF5 file, which has a group `data/demo_N` for each episode."""

import sys
from collections.abc import Sequence
from pathlib import Path

import h5py
import numpy as np

from toolkit.data import layouts
from toolkit.data.archive_parts import OBSERVATION_KEYS, find_archive_layout, read_with_layout
from toolkit.data.archives import get_numeric_sort_key, prefix_errors
from toolkit.data.flags import check_row_count
from toolkit.data.observation_parts import ObservationLayout
from toolkit.data.tables import check_size, validate_rows
from toolkit.errors import InputError, require

# `dones` is not read: it marks success states, within episodes too, or else every last row.
_KEYS = ("observations", "next_observations", "actions", "rewards")


def is_robomimic_file(path: Path) -> bool:
    """Check whether `path` is an HDF5 file that holds episodes as groups within `data`."""
    if not h5py.is_hdf5(path):
        return False
    with h5py.File(path) as file:
        data = file.get("data")
        if not isinstance(data, h5py.Group) or any(key in file for key in OBSERVATION_KEYS):
            return False
        return any(isinstance(member, h5py.Group) for member in data.values())


def find_robomimic_layout(
    path: Path, keys: Sequence[str] | None, mask: str | None
) -> ObservationLayout | None:
    """Select the observation parts, from the headers of the first episode.

    Args:
        path: A robomimic file.
        keys: The parts to select. None selects every vector in `obs`.
        mask: The name of a list of episodes in the file's `mask` group. None means all episodes.

    Returns:
        The layout, or None if `obs` is one array.
    """
    with h5py.File(path) as file:
        groups = (_get_group(file, f"data/{name}") for name in _list_episodes(file, mask))
        episode = next((group for group in groups if not _is_empty(group)), None)
        if episode is None:
            raise InputError("there is no transition: every episode is empty")
        with prefix_errors(str(episode.name).lstrip("/")):
            require(
                keys or "states" not in episode or any(key in episode for key in OBSERVATION_KEYS),
                "it has simulator 'states' but no 'obs': extract observations with robomimic's "
                "dataset_states_to_obs.py, or pass --observation-keys states",
            )
            return find_archive_layout(episode, keys)


def read_robomimic(
    path: Path, layout: ObservationLayout | None, mask: str | None
) -> layouts.DatasetArrays:
    """Read the episodes in numeric order. Each group's last row ends an episode.

    Args:
        path: A robomimic file.
        layout: Result of `find_robomimic_layout`.
        mask: The name of a list of episodes in the file's `mask` group. None means all episodes.

    Returns:
        The validated arrays. `next_obs`, if stored, supplies each episode's final observation.
    """
    episodes, row_count = [], 0
    with h5py.File(path) as file:
        for name in _list_episodes(file, mask):
            group = _get_group(file, f"data/{name}")
            if _is_empty(group):
                print(f"Skipped data/{name}, which is empty", file=sys.stderr)
                continue
            with prefix_errors(f"data/{name}"):
                episodes.append(_read_episode(group, layout))
                layouts.check_row_shapes(episodes[-1], episodes[0])
            observations = episodes[-1]["observations"]
            row_count += len(observations)
            check_size("observations", (row_count, *observations.shape[1:]), observations.dtype)
    arrays, ends = layouts.concatenate_parts(episodes)
    del episodes
    return layouts.parse_arrays(arrays | {layouts.EXACT_KEY: True}, known_ends=ends)


def find_split_masks(path: Path, mask: str | None) -> tuple[str, str] | None:
    """Find the masks with which a robomimic file splits its episodes for validation.

    Args:
        path: Any dataset.
        mask: The name of the selected episodes, or of their training mask. None means all.

    Returns:
        `train` and `valid`, or `MASK_train` and `MASK_valid`. It is None unless both have
        episodes, share none, and together cover the selected episodes.
    """
    if not is_robomimic_file(path):
        return None
    prefix = "" if mask is None else f"{mask}_".removesuffix("train_")
    names = f"{prefix}train", f"{prefix}valid"
    with h5py.File(path) as file:
        if not all(f"mask/{name}" in file for name in names):
            return None
        training, validation = (_read_mask(file, name) for name in names)
        is_complete = training | validation >= set(_list_episodes(file, mask))
    return names if training and validation and is_complete and not training & validation else None


def _list_episodes(file: h5py.File, mask: str | None) -> list[str]:
    data = _get_group(file, "data")
    names = {str(name) for name in data if not isinstance(data.get(name), h5py.Dataset)}
    if mask is not None:
        selected = _read_mask(file, mask)
        require(selected, f"mask '{mask}' lists no episode")
        missing = sorted(selected - names, key=get_numeric_sort_key)
        require(not missing, f"mask '{mask}' lists episodes that 'data' lacks: {missing[:5]}")
        names = selected
    return sorted(names, key=get_numeric_sort_key)


def _read_mask(file: h5py.File, mask: str) -> set[str]:
    available = list(_get_group(file, "mask")) if "mask" in file else []
    require(mask in available, f"it has no mask '{mask}'; its masks are {available}")
    return {
        name.decode() if isinstance(name, bytes) else str(name)
        for name in np.ravel(np.asarray(file[f"mask/{mask}"]))
    }


def _get_group(file: h5py.File, name: str) -> h5py.Group:
    group = file.get(name)
    if not isinstance(group, h5py.Group):
        raise InputError(f"'{name}' is not a group, or is a broken link")
    return group


def _is_empty(episode: h5py.Group) -> bool:
    actions = episode.get("actions")
    return not len(episode) or (isinstance(actions, h5py.Dataset) and not actions.size)


def _read_episode(group: h5py.Group, layout: ObservationLayout | None) -> dict[str, np.ndarray]:
    stored = read_with_layout(group, _KEYS, layout)
    arrays = layouts.parse_episode(stored)
    row_count = len(arrays["observations"])
    if "next_observations" in stored and len(stored["actions"]) == row_count:
        successors = validate_rows("next_observations", stored["next_observations"])
        check_row_count("next_obs", successors, row_count)
        arrays["next_observations"] = successors
    return arrays
