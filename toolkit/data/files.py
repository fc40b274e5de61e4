"""Choose the reader for a dataset's path."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from toolkit.data import layouts
from toolkit.data.archive_parts import find_archive_layout, read_with_layout
from toolkit.data.archives import convert_read_errors
from toolkit.data.episode_files import find_episode_files, find_episode_layout, read_episode_files
from toolkit.data.lerobot_files import find_lerobot_directory, find_lerobot_layout, read_lerobot
from toolkit.data.minari_files import find_minari_directory, find_minari_layout, read_minari
from toolkit.data.observation_parts import ObservationLayout
from toolkit.data.robomimic_files import find_robomimic_layout, is_robomimic_file, read_robomimic
from toolkit.errors import MissingCutsError, require
from toolkit.paths import expand_path


def read(
    path: Path,
    cut_at: str | None = None,
    observation_parts: Sequence[str] | None = None,
    mask: str | None = None,
) -> layouts.DatasetArrays:
    """Read a dataset in any supported format, and print the observation parts that it selects.

    Args:
        path: A file or a directory, as for `Trajectories.load`.
        cut_at: Name of another array of flags, whose rows also end episodes.
        observation_parts: The keys of the arrays that make up an observation.
        mask: The name of a robomimic file's list of episodes to read.

    Returns:
        The validated arrays.

    Raises:
        InputError: The dataset cannot be read. The message names `path`.
    """
    with convert_read_errors(path):
        layout, read_dataset = _open_dataset(path, cut_at, observation_parts, mask)
        if layout and observation_parts is None:
            print(f"Observation: {layout}", file=sys.stderr)
        return read_dataset()


def find_observation_layout(
    path: str | Path, observation_parts: Sequence[str] | None = None, mask: str | None = None
) -> ObservationLayout | None:
    """Find the columns in which `Trajectories.load` puts each named part. It reads only metadata.

    Args:
        path: The dataset.
        observation_parts: As for `Trajectories.load`.
        mask: As for `Trajectories.load`.

    Returns:
        The layout, or None if the observations are one array without named parts.

    Raises:
        InputError: The dataset cannot be read, or lacks one of the parts.
    """
    path = expand_path(path)
    with convert_read_errors(path):
        return _open_dataset(path, None, observation_parts, mask)[0]


def _open_dataset(
    path: Path, cut_at: str | None, keys: Sequence[str] | None, mask: str | None
) -> tuple[ObservationLayout | None, Callable[[], layouts.DatasetArrays]]:
    """Identify a dataset's format. Return its layout, and a function that reads its arrays."""
    minari_directory, lerobot_directory = find_minari_directory(path), find_lerobot_directory(path)
    is_file = not (minari_directory or lerobot_directory or path.is_dir())
    is_robomimic = is_file and is_robomimic_file(path)
    require(mask is None or is_robomimic, f"mask='{mask}' requires a robomimic HDF5 file")
    if is_file and not is_robomimic:
        require(path.suffix != ".parquet", "pass the LeRobot directory that holds meta/info.json")
        layout = find_archive_layout(path, keys)
        return layout, partial(_read_file, path, layout, cut_at)
    if cut_at:
        raise MissingCutsError(f"it has no '{cut_at}' array")
    if is_robomimic:
        layout = find_robomimic_layout(path, keys, mask)
        return layout, partial(read_robomimic, path, layout, mask)
    if minari_directory:
        layout = find_minari_layout(minari_directory, keys)
        return layout, partial(read_minari, minari_directory, layout)
    if lerobot_directory:
        layout = find_lerobot_layout(lerobot_directory, keys)
        return layout, partial(read_lerobot, lerobot_directory, layout)
    paths = find_episode_files(path)
    require(
        paths,
        "it has no .npz or HDF5 episode files, and is neither a Minari dataset nor a LeRobot "
        "dataset with a meta/info.json",
    )
    require(
        not is_robomimic_file(paths[0]),
        f"{paths[0].relative_to(path)} is a robomimic dataset, not an episode: pass one such file",
    )
    layout = find_episode_layout(path, paths, keys)
    return layout, partial(read_episode_files, path, paths, layout)


def _read_file(
    path: Path, layout: ObservationLayout | None, cut_at: str | None
) -> layouts.DatasetArrays:
    arrays = read_with_layout(path, [*layouts.KEYS, *filter(None, [cut_at])], layout)
    if cut_at and cut_at not in arrays:
        raise MissingCutsError(f"it has no '{cut_at}' array")
    return layouts.parse_arrays(arrays, cut_at)
