"""Read the numeric columns of a LeRobot dataset, v2.x or v3.0. It needs the `lerobot` extra.

Both versions store one row for each frame in `data/*/*.parquet`, and describe the columns in
`meta/info.json`. They differ in how many episodes share a file, which `episode_index` makes
irrelevant.
"""

import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int, Shaped

from toolkit.data import layouts
from toolkit.data.archive_parts import ACTION_KEYS
from toolkit.data.archives import prefix_errors
from toolkit.data.flags import Flags
from toolkit.data.observation_parts import (
    ObservationLayout,
    Part,
    describe_part,
    find_default_keys,
    select_parts,
)
from toolkit.data.tables import check_finite
from toolkit.errors import InputError, require, require_extra

_INFO_PATH = "meta/info.json"
_DATA_PATTERN = "data/*/[!.]*.parquet"  # without macOS metadata
_INDEX_KEYS = ("episode_index", "frame_index")
_REWARD_KEY = "next.reward"
_RESERVED_KEYS = (*_INDEX_KEYS, *ACTION_KEYS, "index", "task_index", "timestamp")
_ENCODED_DTYPES = ("image", "video")


def find_lerobot_directory(path: Path) -> Path | None:
    """Find the directory that holds a LeRobot dataset's meta/info.json.

    Args:
        path: A dataset's directory, its `data` subdirectory, or its info.json.

    Returns:
        The directory, or None if `path` is not a LeRobot dataset.
    """
    root = {"data": path.parent, "info.json": path.parent.parent}.get(path.name, path)
    for directory in (path, root):
        info_path = directory / _INFO_PATH
        if info_path.is_file() and (
            any(directory.glob(_DATA_PATTERN)) or b"codebase_version" in info_path.read_bytes()
        ):
            return directory
    return None


def find_lerobot_layout(directory: Path, keys: Sequence[str] | None) -> ObservationLayout:
    """Select the observation parts, from meta/info.json alone.

    Args:
        directory: Result of `find_lerobot_directory`.
        keys: The columns to select. None selects the vectors among `observation.*`, or `state`.

    Returns:
        The layout.
    """
    available = {}
    for key, feature in _read_info(directory)["features"].items():
        if key not in _RESERVED_KEYS and not key.startswith("next."):
            with prefix_errors(f"{_INFO_PATH}: feature '{key}'"):
                available |= {key: part} if (part := _describe_feature(key, feature)) else {}
    vector_keys = sorted(key for key, part in available.items() if not part.is_image)
    if keys is None:
        keys = find_default_keys({key: available[key] for key in vector_keys})
        keys = keys or [key for key in vector_keys if key == "state"]
    layout = select_parts(available, keys)
    require(layout.columns, f"images and videos are not decoded: choose from {vector_keys}")
    return layout


def read_lerobot(directory: Path, layout: ObservationLayout) -> layouts.DatasetArrays:
    """Read the rows in order of episode and frame. No other column is read.

    Args:
        directory: Result of `find_lerobot_directory`.
        layout: Result of `find_lerobot_layout`.

    Returns:
        The validated arrays. An episode also ends where `frame_index` skips frames.
    """
    require_extra("lerobot", "pyarrow")
    info = _read_info(directory)
    action_key = next((key for key in ACTION_KEYS if key in info["features"]), None)
    if action_key is None:
        raise InputError(f"it has no 'action' column, only {list(info['features'])}")
    names = sorted(path.relative_to(directory).as_posix() for path in directory.glob(_DATA_PATTERN))
    require(names, f"it has a {_INFO_PATH}, but no data/*/*.parquet files")
    tables, row_count = {}, 0
    for name in names:
        with prefix_errors(name):
            table = _read_table(directory / name, layout, action_key, row_count)
            if table:
                tables[name] = table
                row_count += len(table["actions"])
                layouts.check_row_shapes(table, next(iter(tables.values())))
    require(tables, "there is no transition: it has no rows")
    if row_count != info.get("total_frames", row_count):
        print(
            f"{directory} has {row_count:,} rows, but {_INFO_PATH} gives total_frames="
            f"{info['total_frames']}",
            file=sys.stderr,
        )
    arrays, file_ends = layouts.concatenate_parts(list(tables.values()))
    names = list(tables)
    del tables
    episodes, frames = (arrays.pop(key)[:, 0].astype(np.int64) for key in _INDEX_KEYS)
    order = np.lexsort((frames, episodes))
    file_indices = file_ends.cumsum() - file_ends
    ends = _find_episode_ends(episodes[order], frames[order], file_indices[order], names)
    arrays = {key: array[order] for key, array in arrays.items()}
    return layouts.parse_arrays(arrays | {layouts.EXACT_KEY: True}, known_ends=ends)


def _read_info(directory: Path) -> dict[str, Any]:
    with prefix_errors(_INFO_PATH):
        info = json.loads((directory / _INFO_PATH).read_bytes())
        require(
            isinstance(info, dict) and isinstance(info.get("features"), dict),
            "it has no 'features' object, as LeRobot v2.x and v3.0 have",
        )
    return info


def _describe_feature(key: str, feature: Any) -> Part | None:
    """Describe an entry of `features`, or return None if it holds neither numbers nor images."""
    require(isinstance(feature, Mapping) and "dtype" in feature, "it has no 'dtype'")
    dtype, shape, names = str(feature["dtype"]), feature.get("shape"), feature.get("names")
    if dtype in _ENCODED_DTYPES:
        return Part((1, 1), np.dtype(np.uint8), is_image=True)
    if not dtype.startswith(("float", "int", "uint", "bool")):
        return None
    require(
        isinstance(shape, list) and all(isinstance(size, int) and size >= 0 for size in shape),
        f"'shape' must be a list of sizes; got {shape!r}",
    )
    part = describe_part(key, shape or [], np.dtype(np.uint8 if dtype == "uint8" else np.float32))
    if isinstance(names, Mapping) and len(names) == 1:  # such as {"motors": [...]}
        (names,) = names.values()
    if isinstance(names, list) and len(names) == part.size:  # otherwise they name axes
        part = part._replace(column_names=tuple(map(str, names)))
    return part if part.size else None


def _read_table(
    path: Path, layout: ObservationLayout, action_key: str, previous_row_count: int
) -> dict[str, np.ndarray]:
    """Read one file's observations, actions, indices and any rewards, unless it has no rows."""
    import pyarrow
    from pyarrow import parquet

    try:
        file = parquet.ParquetFile(path)
    except pyarrow.ArrowInvalid as error:
        raise InputError(
            "it is not a complete Parquet file. It may be a Git LFS pointer, a partial download, "
            "or a recording on which finalize() was not called"
        ) from error
    with file:
        if not file.metadata.num_rows:
            return {}
        layout.check_row_count(previous_row_count + file.metadata.num_rows)
        names, keys = file.schema_arrow.names, [*layout.parts, action_key, *_INDEX_KEYS]
        for key in keys:
            require(key in names, f"it has no '{key}' column, only {names}")
        keys += [_REWARD_KEY] * (_REWARD_KEY in names)
        columns = {key: _convert_column(key, file.read([key]).column(key)) for key in keys}
    arrays = {key: check_finite(key, columns[key]) for key in _INDEX_KEYS}
    arrays |= {"observations": layout.concatenate(columns), "actions": columns[action_key]}
    return arrays | ({"rewards": columns[_REWARD_KEY]} if _REWARD_KEY in columns else {})


def _convert_column(key: str, column: Any) -> Shaped[np.ndarray, "rows size"]:
    """Flatten an Arrow column of numbers, or of nested lists of them. A null number is a NaN."""
    import pyarrow

    values = column.combine_chunks()
    if isinstance(values, pyarrow.ExtensionArray):  # a matrix, once `datasets` is imported
        values = values.storage
    while hasattr(values, "value_lengths"):
        lengths = values.value_lengths().to_numpy(zero_copy_only=False)
        is_irregular = lengths != lengths[:1]
        if is_irregular.any():
            row = is_irregular.argmax() * len(column) // len(lengths)
            raise InputError(f"'{key}' is null in row {row}, or differs in length from row 0")
        values = values.flatten()
    table = values.to_numpy(zero_copy_only=False)
    require(table.dtype.kind in "biuf", f"'{key}' must hold numbers, not {column.type}")
    return table.reshape(len(column), len(table) // len(column))


def _find_episode_ends(
    episodes: Int[np.ndarray, " rows"],
    frames: Int[np.ndarray, " rows"],
    file_indices: Int[np.ndarray, " rows"],
    file_names: Sequence[str],
) -> Flags:
    """Flag the sorted rows whose successor is not the next frame of the same episode."""
    is_same_episode, steps = np.diff(episodes) == 0, np.diff(frames)
    if (is_repeated := is_same_episode & (steps == 0)).any():
        row = is_repeated.argmax()
        first, second = (file_names[index] for index in file_indices[row : row + 2])
        raise InputError(
            f"episode_index {episodes[row]} has frame_index {frames[row]} twice, in {first} and "
            f"{second}: remove the copy, or renumber the episodes"
        )
    is_gap = is_same_episode & (steps > 1)
    require(
        is_gap.sum() <= is_same_episode.sum() / 2,
        "'frame_index' skips frames after most rows, so the rows are not consecutive steps. If "
        "they were subsampled on purpose, renumber it",
    )
    if is_gap.any():
        print(f"Split episodes at {is_gap.sum():,} gaps in 'frame_index'", file=sys.stderr)
    return np.append(~is_same_episode | is_gap, True)
