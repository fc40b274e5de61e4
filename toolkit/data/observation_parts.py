"""Select the named parts of a dataset's observations, and concatenate them."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Shaped

from toolkit.data.tables import check_finite, check_size
from toolkit.errors import require

MIN_IMAGE_SIZE = 32 * 32
_OBSERVATION_PREFIX = re.compile(r"\A(observations?|obs)[./]")
_IMAGE_NAME = re.compile("image|rgb|depth|pixel", re.IGNORECASE)
_OPTION = "observation_parts (--observation-keys)"


class Part(NamedTuple):
    """One named array of an observation.

    Attributes:
        shape: Its shape in one observation.
        dtype: Its stored dtype.
        is_image: Whether it is an image, which is never flattened into a vector.
        column_names: A name for each of its entries, if the dataset has them.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    is_image: bool
    column_names: tuple[str, ...] = ()

    @property
    def size(self) -> int:
        """The number of entries in one observation."""
        return math.prod(self.shape)


@dataclass(frozen=True)
class ObservationLayout:
    """The named parts that make up an observation: one image, or vectors that are concatenated.

    Attributes:
        parts: The selected parts by key, in order of column.
        unused_keys: The keys of the dataset's other parts.
    """

    parts: Mapping[str, Part]
    unused_keys: tuple[str, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one observation."""
        first = next(iter(self.parts.values()))
        if first.is_image:
            return (*first.shape, 1)[:3]
        return (sum(part.size for part in self.parts.values()),)

    @property
    def columns(self) -> dict[str, range]:
        """The columns that each part occupies. It is empty if the observation is an image."""
        columns, start = {}, 0
        for key, part in self.parts.items():
            if not part.is_image:
                columns[key] = range(start, start + part.size)
                start += part.size
        return columns

    def find_columns(self, keys: Sequence[str]) -> tuple[int, ...]:
        """Convert keys to column indices, such as a config's `goal_columns`.

        Args:
            keys: Keys of selected parts, or names of their entries, alone or as `PART.NAME`.

        Returns:
            The indices, in the order of `keys` and without repeats.

        Raises:
            InputError: A key names no column, or entries of several parts.
        """
        columns, indices = self.columns, []
        require(columns, f"the observation is the image {list(self.parts)}, which has no columns")
        entries = [
            (key, name, columns[key][index])
            for key, part in self.parts.items()
            for index, name in enumerate(part.column_names)
        ]
        qualified = [f"{key}.{name}" for key, name, _ in entries]
        for key in keys:
            if matches := _match_key(key, columns):
                indices += [index for match in matches for index in columns[match]]
                continue
            require(
                not _match_key(key, self.unused_keys),
                f"'{key}' is not among the observation's parts, {list(columns)}: add it to "
                f"{_OPTION}",
            )
            found = {
                index: part
                for part, name, index in entries
                if key == name or _match_key(key, [f"{part}.{name}"])
            }
            require(found, f"no column is named '{key}': choose from {[*columns, *qualified]}")
            require(
                len(set(found.values())) == 1,
                f"several parts have an entry '{key}': choose from {qualified}",
            )
            indices += found
        return tuple(dict.fromkeys(indices))

    def concatenate(
        self, arrays: Mapping[str, Shaped[np.ndarray, "..."]], prefix: str = ""
    ) -> Shaped[np.ndarray, "rows *observation_shape"]:
        """Validate the parts of a sequence of observations, and concatenate them.

        Args:
            arrays: Each part's rows, by key. Other keys are ignored.
            prefix: What precedes each key in `arrays`, such as "next_".

        Returns:
            Vectors in the parts' common dtype, or uint8 frames.
        """
        tables = {}
        for key, part in self.parts.items():
            name = prefix + key
            require(name in arrays, f"it has no '{name}' array: choose the parts with {_OPTION}")
            rows = arrays[name]
            require(rows.dtype.kind in "biuf", f"'{name}' must hold numbers, not {rows.dtype}")
            is_flattened = rows.ndim <= 2 and math.prod(rows.shape[1:]) == part.size
            require(
                rows.ndim and (is_flattened or rows.shape[1:] == part.shape),
                f"a row of '{name}' is shaped {rows.shape[1:]}, but {part.shape} is expected",
            )
            tables[name] = check_finite(name, rows.reshape(len(rows), part.size))
        row_counts = {name: len(table) for name, table in tables.items()}
        require(
            len(set(row_counts.values())) == 1,
            f"the parts have different row counts, {row_counts}: choose them with {_OPTION}",
        )
        first, *others = tables.values()
        return np.hstack([first, *others]) if others else first.reshape(-1, *self.shape)

    def check_row_count(self, row_count: int) -> None:
        """Raise `InputError` if `row_count` observations would exceed the size limits."""
        dtype = np.float32 if self.columns else np.uint8
        check_size("observations", (row_count, *self.shape), dtype)

    def __str__(self) -> str:
        """List each part with its columns, as a Python slice, and then the unused keys."""
        parts = [f"{key} [{span.start}:{span.stop}]" for key, span in self.columns.items()]
        text = ", ".join(parts or [f"{key} (image)" for key in self.parts])
        return text + (f". Unused: {', '.join(self.unused_keys)}" if self.unused_keys else "")


def describe_part(key: str, shape: Sequence[int], dtype: np.dtype) -> Part:
    """Describe a stored array. Depth maps, point clouds and encoded frames count as images.

    Args:
        key: The array's name.
        shape: Its shape in one observation.
        dtype: Its stored dtype.

    Returns:
        The part.
    """
    is_large = math.prod(shape) >= MIN_IMAGE_SIZE
    if len(shape) == 2:
        is_image = is_large or bool(_IMAGE_NAME.search(key))
    else:
        is_image = len(shape) > 2 or (is_large and dtype == np.uint8)
    return Part(tuple(shape), dtype, is_image)


def find_default_keys(available: Mapping[str, Part]) -> list[str]:
    """List the vectors in a dataset's observation group or, if there are none, its images.

    Args:
        available: The dataset's parts by key. The group is `obs`, `observation` or `observations`.

    Returns:
        The sorted keys, without `desired_goal`, since a task's goal is no part of a state.
    """
    keys = sorted(key for key in available if _OBSERVATION_PREFIX.match(key))
    keys = [key for key in keys if not _match_key("desired_goal", [key])]
    return [key for key in keys if not available[key].is_image] or keys


def select_parts(available: Mapping[str, Part], keys: Sequence[str]) -> ObservationLayout:
    """Select the parts that make up an observation.

    Args:
        available: The dataset's parts, by key.
        keys: Keys of parts, or of groups of them, in order of column.

    Returns:
        The layout.

    Raises:
        InputError: A key is unknown, or the parts are neither vectors nor one uint8 image.
    """
    names = sorted(available)
    require(not isinstance(keys, str), f"{_OPTION} must be a sequence of keys; got {keys!r}")
    require(keys, f"no array is selected as its observation: choose from {names} with {_OPTION}")
    parts = {}
    for key in keys:
        matches = _match_key(key, names)
        require(matches, f"it has no numeric part '{key}': {_OPTION} must be among {names}")
        parts |= {match: available[match] for match in matches}
    for key, part in parts.items():
        require(
            not part.is_image or len(parts) == 1,
            f"its observations have an image beside other parts, {names}: choose one image, such "
            f"as '{key}', or only vectors, with {_OPTION}",
        )
        require(
            not part.is_image or (part.dtype == np.uint8 and len(part.shape) in (2, 3)),
            f"'{key}' is {part.dtype} shaped {part.shape}, which is neither a vector nor a uint8 "
            f"frame: choose from {names} with {_OPTION}",
        )
    return ObservationLayout(parts, tuple(name for name in names if name not in parts))


def _match_key(key: str, names: Collection[str]) -> list[str]:
    """Find the part that `key` names, with or without its observation prefix, or else a group's."""
    if key in names:
        return [key]
    prefix = f"{key.strip('/').replace('/', '.')}."
    spellings = {
        name: [f"{text.replace('/', '.')}." for text in (name, _OBSERVATION_PREFIX.sub("", name))]
        for name in names
    }
    return [name for name in names if prefix in spellings[name]] or [
        name for name in names if any(text.startswith(prefix) for text in spellings[name])
    ]
