"""Read named arrays from an .npz or HDF5 file. Nothing is unpickled or run."""

import re
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.lib import format as npy

from toolkit.data.flags import OPTIONAL_KEYS
from toolkit.data.tables import check_size
from toolkit.errors import InputError, require

READ_ERRORS = (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)
_ALIASES = {"observations": "obs", "next_observations": "next_obs"}

Archive = Path | h5py.Group
"""The path of an .npz or HDF5 file, or a group within an open HDF5 file."""
Header = tuple[tuple[int, ...], np.dtype]
"""An array's shape and dtype."""


@contextmanager
def convert_read_errors(path: Path) -> Iterator[None]:
    """Convert read errors within a `with` block to a one-line `InputError` that names `path`."""
    try:
        yield
    except (*READ_ERRORS, KeyError, MemoryError) as error:
        raise InputError(f"cannot read {path}: {' '.join(str(error).split())}") from error


@contextmanager
def prefix_errors(location: str | Path) -> Iterator[None]:
    """Prefix read errors within a `with` block with `location`, a file or group of a dataset."""
    try:
        yield
    except READ_ERRORS as error:
        raise InputError(f"{location}: {error}") from error


def get_numeric_sort_key(name: str) -> tuple[list[str | int], str]:
    """Return a sort key for `name` that puts "demo_2" before "demo_10"."""
    tokens = re.split(r"(\d+)", name)
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)], name


def list_arrays(archive: Archive) -> list[str]:
    """List the names of the arrays in `archive`, with "/" after each enclosing group's name."""
    if not _is_hdf5(archive):
        with _open_npz(archive) as (_, zip_file):
            return [name[:-4] for name in zip_file.namelist() if name.endswith(".npy")]
    names = []
    with _open_hdf5(archive) as group:
        for name, member in group.items():
            if isinstance(member, h5py.Group):
                names += [f"{name}/{inner_name}" for inner_name in list_arrays(member)]
            elif isinstance(member, h5py.Dataset):
                names.append(name)
    return names


def read_headers(archive: Archive, names: Sequence[str]) -> dict[str, Header]:
    """Read the shapes and dtypes of arrays, without their contents.

    Args:
        archive: A file or an HDF5 group.
        names: Names from `list_arrays`.

    Returns:
        The headers by name.
    """
    if not _is_hdf5(archive):
        with _open_npz(archive) as (_, zip_file):
            return {name: _read_npy_header(zip_file, name) for name in names}
    with _open_hdf5(archive) as group:
        arrays: dict[str, Any] = {name: group[name] for name in names}
        return {name: (array.shape or (), array.dtype) for name, array in arrays.items()}


def read_arrays(archive: Archive, keys: Sequence[str]) -> dict[str, np.ndarray]:
    """Read selected arrays, without opening the others.

    Args:
        archive: A file or an HDF5 group.
        keys: Names of the arrays to read.

    Returns:
        The arrays by name. Keys that the archive lacks are omitted.
    """
    return (_read_hdf5 if _is_hdf5(archive) else _read_npz)(archive, keys)


def _is_hdf5(archive: Archive) -> bool:
    return isinstance(archive, h5py.Group) or h5py.is_hdf5(archive)


def _open_hdf5(archive: Archive) -> AbstractContextManager[h5py.Group]:
    return nullcontext(archive) if isinstance(archive, h5py.Group) else h5py.File(archive)


@contextmanager
def _open_npz(path: Archive) -> Iterator[tuple[np.lib.npyio.NpzFile, zipfile.ZipFile]]:
    assert isinstance(path, Path)
    with path.open("rb") as stream:
        require(zipfile.is_zipfile(stream), "the file is truncated, or is not an .npz or HDF5 file")
        with np.lib.npyio.NpzFile(stream) as file, zipfile.ZipFile(stream) as zip_file:
            yield file, zip_file


def _read_npy_header(zip_file: zipfile.ZipFile, name: str) -> Header:
    with zip_file.open(f"{name}.npy") as member:
        is_version_1 = npy.read_magic(member) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        shape, _, dtype = read_header(member)
    return shape, dtype


def _locate_keys(keys: Sequence[str], file: Collection[str]) -> dict[str, str]:
    """Return the name under which `file` stores each of the `keys` that it has."""
    names = {key: key if key in file else _ALIASES.get(key, key) for key in keys}
    return {key: name for key, name in names.items() if name in file}


def _read_npz(path: Archive, keys: Sequence[str]) -> dict[str, np.ndarray]:
    with _open_npz(path) as (file, zip_file):
        names = _locate_keys(keys, file)
        for key, name in list(names.items()):
            shape, dtype = _read_npy_header(zip_file, name)
            if dtype.hasobject and key in OPTIONAL_KEYS:
                del names[key]
                continue
            require(not dtype.hasobject, f"'{name}' holds pickled objects, not numbers")
            check_size(name, shape, dtype)
        with ThreadPoolExecutor() as pool:  # inflating and checksums release the GIL
            arrays = pool.map(lambda name: _load_array(name, lambda: file[name]), names.values())
            return dict(zip(names, arrays, strict=True))


def _read_hdf5(archive: Archive, keys: Sequence[str]) -> dict[str, np.ndarray]:
    with _open_hdf5(archive) as file:
        stored: dict[str, Any] = {key: file[name] for key, name in _locate_keys(keys, file).items()}
        for key, array in list(stored.items()):
            if key in OPTIONAL_KEYS and not isinstance(array, h5py.Dataset):
                del stored[key]
                continue
            require(isinstance(array, h5py.Dataset), f"'{key}' is a group, not an array")
            check_size(key, array.shape, array.dtype)
        return {
            key: _load_array(key, lambda array=array: array[()]) for key, array in stored.items()
        }


def _load_array(key: str, load: Callable[[], np.ndarray]) -> np.ndarray:
    try:
        return load()
    except READ_ERRORS as error:
        raise InputError(f"'{key}' is truncated or corrupt ({error})") from error
