"""Read observations that an .npz file or an HDF5 group stores as several named arrays."""

from collections.abc import Sequence

import numpy as np

from toolkit.data import layouts
from toolkit.data.archives import Archive, list_arrays, read_arrays, read_headers
from toolkit.data.observation_parts import (
    ObservationLayout,
    describe_part,
    find_default_keys,
    select_parts,
)

OBSERVATION_KEYS = ("observations", "observation", "obs")
ACTION_KEYS = ("actions", "action")
_RESERVED_KEYS = {*layouts.KEYS, *ACTION_KEYS} - {*OBSERVATION_KEYS}


def find_archive_layout(archive: Archive, keys: Sequence[str] | None) -> ObservationLayout | None:
    """Select an archive's observation parts, from its headers alone.

    Args:
        archive: A file or an HDF5 group.
        keys: The parts to select. None selects those of `find_default_keys`.

    Returns:
        The layout, or None if there are no `keys` and the observations are one array or absent.
    """
    names = [name for name in list_arrays(archive) if name not in _RESERVED_KEYS]
    names = [name for name in names if not name.startswith("next_")]
    if keys is None and (not names or any(name in OBSERVATION_KEYS for name in names)):
        return None
    available = {
        name: describe_part(name, shape[1:], dtype)
        for name, (shape, dtype) in read_headers(archive, names).items()
        if shape and 0 not in shape[1:] and dtype.kind in "biuf"
    }
    return select_parts(available, find_default_keys(available) if keys is None else keys)


def read_with_layout(
    archive: Archive, keys: Sequence[str], layout: ObservationLayout | None
) -> dict[str, np.ndarray]:
    """Apply `read_arrays`, and concatenate the observations from their parts.

    Args:
        archive: A file or an HDF5 group.
        keys: Names of the arrays to read.
        layout: Result of `find_archive_layout`. No other part is read.

    Returns:
        The arrays by name. With a `layout`, they include `observations`, and `next_observations`
        if every part's successors are stored under its key with the prefix "next_".
    """
    if layout is None:
        return read_arrays(archive, keys)
    keys = [key for key in keys if key.removeprefix("next_") not in OBSERVATION_KEYS]
    successor_keys = [f"next_{key}" for key in layout.parts]
    stored = read_arrays(archive, [*keys, *layout.parts, *successor_keys])
    arrays = {key: stored[key] for key in keys if key in stored}
    arrays["observations"] = layout.concatenate(stored)
    if all(key in stored for key in successor_keys):
        arrays["next_observations"] = layout.concatenate(stored, "next_")
    return arrays
