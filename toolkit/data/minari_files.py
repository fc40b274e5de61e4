"""Read a Minari dataset. It needs the `minari` extra."""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import numpy as np

from toolkit.data import layouts
from toolkit.data.observation_parts import MIN_IMAGE_SIZE, ObservationLayout, Part, select_parts
from toolkit.data.tables import check_size
from toolkit.errors import require, require_extra

_Route = tuple[str | int, ...]  # the keys that lead to an array, through Dict and Tuple spaces


def find_minari_directory(path: Path) -> Path | None:
    """Find the directory that holds a Minari dataset's metadata.json.

    Args:
        path: A dataset's directory, its `data` subdirectory, or its main_data.hdf5.

    Returns:
        The directory, or None if `path` is not a Minari dataset.
    """
    for directory in (path.parent,) if path.name == "main_data.hdf5" else (path / "data", path):
        patterns = "main_data.hdf5", "*/*.arrow", "*/*.parquet"
        if (directory / "metadata.json").exists() and any(any(directory.glob(p)) for p in patterns):
            return directory
    return None


def find_minari_layout(directory: Path, keys: Sequence[str] | None) -> ObservationLayout:
    """Select the observation parts, from the dataset's observation space.

    Args:
        directory: Result of `find_minari_directory`.
        keys: The dotted keys of a Dict observation to keep. None means all but `desired_goal`.

    Returns:
        The layout. Its parts are in order of name, whatever the order of `keys`.
    """
    space = _open_storage(directory).observation_space
    spaces = dict(_list_numeric_parts(space))
    require(spaces, f"its observations have no numeric part: {space}")
    available = {
        _format_route(route): Part(space.shape, space.dtype, _is_image(space))
        for route, space in spaces.items()
    }
    if keys is None:  # a task's goal is no part of a state
        keys = [_format_route(route) for route in spaces if "desired_goal" not in route]
    selected = select_parts(available, keys).parts
    return select_parts(available, [key for key in available if key in selected])


def read_minari(directory: Path, layout: ObservationLayout) -> layouts.DatasetArrays:
    """Read a dataset's episodes.

    Args:
        directory: Result of `find_minari_directory`.
        layout: Result of `find_minari_layout`.

    Returns:
        The validated arrays.
    """
    from gymnasium.spaces import Box

    storage = _open_storage(directory)
    actions = storage.action_space
    require(isinstance(actions, Box), f"its actions are not continuous, but {actions}")
    routes = {
        _format_route(route): route for route, _ in _list_numeric_parts(storage.observation_space)
    }
    row_count = storage.total_steps + storage.total_episodes
    layout.check_row_count(row_count)
    check_size("actions", (row_count, int(np.prod(actions.shape or 1))), np.float32)

    def convert(episode: Mapping[str, Any]) -> dict[str, Any]:
        parts = {
            key: np.asarray(reduce(getitem, routes[key], episode["observations"]))
            for key in layout.parts
        }
        flat_actions = np.reshape(episode["actions"], (len(episode["actions"]), -1))
        return {**episode, "observations": layout.concatenate(parts), "actions": flat_actions}

    return layouts.from_episodes(map(convert, storage.get_episodes(range(storage.total_episodes))))


def _open_storage(directory: Path) -> Any:
    require_extra("minari", "minari")
    from minari.dataset.minari_storage import MinariStorage

    for key in ("observation_space", "action_space"):  # or Minari would run the code it names
        require(key in MinariStorage.read_raw_metadata(directory), f"metadata.json has no '{key}'")
    return MinariStorage.read(directory)


def _list_numeric_parts(space: Any, route: _Route = ()) -> Iterator[tuple[_Route, Any]]:
    """In order of name. Text has no shape."""
    if isinstance(space, Mapping | Sequence):
        for key in sorted(space) if isinstance(space, Mapping) else range(len(space)):
            yield from _list_numeric_parts(space[key], (*route, key))
    elif space.shape is not None:
        yield route, space


def _format_route(route: _Route) -> str:
    return ".".join(map(str, route)) or "observations"


def _is_image(space: Any) -> bool:
    is_large = np.prod(space.shape) >= MIN_IMAGE_SIZE
    return bool(space.dtype == np.uint8 and len(space.shape) in (2, 3) and is_large)
