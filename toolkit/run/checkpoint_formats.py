"""The files of one checkpoint. Format 2 is written, and formats 1 and 2 are read."""

import errno
import json
import os
import re
import shutil
import zlib
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from toolkit.errors import InputError, require

FORMAT_VERSION = 2
"""The checkpoint format that is written, and the newest that is read."""
ARCHIVE = "arrays.npz"
_USER_DEFINED_DTYPE = 2  # `dtype.isbuiltin` of bfloat16 and the like, which .npy cannot describe
_ORBAX_SAFE_PATH = re.compile(r"(?!.*\.__lock)[\w ./,=+@~-]+", re.ASCII)


def write_checkpoint(directory: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Write a checkpoint in the current format, and flush it to disk.

    Args:
        directory: An existing directory.
        arrays: The arrays by name.
    """
    header = {
        "format_version": FORMAT_VERSION,
        "dtypes": {name: array.dtype.name for name, array in arrays.items()},
        "checksum": _compute_checksum(arrays),
    }
    members = [
        array.view(f"V{array.itemsize}") if array.dtype.isbuiltin == _USER_DEFINED_DTYPE else array
        for array in arrays.values()
    ]
    with (directory / ARCHIVE).open("wb") as stream:
        np.savez(stream, *members, header=json.dumps(header).encode(), allow_pickle=False)
        stream.flush()
        os.fsync(stream.fileno())


def read_checkpoint(directory: Path) -> dict[str, np.ndarray] | None:
    """Read a checkpoint of any released format.

    Args:
        directory: The checkpoint's directory, which is named after its step.

    Returns:
        The arrays by name, or None if the checkpoint is damaged.

    Raises:
        InputError: The format is newer, or the operating system cannot read a file.
    """
    read = _read_format_2 if os.path.lexists(directory / ARCHIVE) else _read_format_1
    try:
        saved = read(directory)
        version = saved["format_version"]
    except (MemoryError, ImportError):
        raise
    except Exception as error:  # zipfile, Orbax and TensorStore raise many types on damaged files
        # A damaged offset in an archive makes `seek` fail with EINVAL.
        if (code := _find_errno(error)) in (None, errno.ENOENT, errno.EINVAL):
            return None
        raise InputError(f"cannot read the checkpoint {directory}: {os.strerror(code)}") from error
    require(
        version <= FORMAT_VERSION,
        f"{directory} has checkpoint format {version}, and this successor-toolkit reads up to "
        f"{FORMAT_VERSION}: upgrade it",
    )
    arrays = saved.get("arrays", {})
    return arrays if saved.get("checksum") in (None, _compute_checksum(arrays)) else None


def _read_format_2(directory: Path) -> dict[str, Any]:
    with (directory / ARCHIVE).open("rb") as stream, np.load(stream) as archive:
        header = json.loads(archive["header"].item())
        if header["format_version"] > FORMAT_VERSION:
            return header
        arrays = {}
        for index, (name, dtype) in enumerate(header["dtypes"].items()):
            array = archive[f"arr_{index}"]
            arrays[name] = array.view(dtype) if array.dtype.kind == "V" else array
    return header | {"arrays": arrays}


def _read_format_1(directory: Path) -> dict[str, Any]:
    """Read an Orbax tree, from a temporary copy if Orbax would misread its path as a pattern."""
    is_merged = os.path.lexists(directory / "manifest.ocdbt")
    if is_merged and _ORBAX_SAFE_PATH.fullmatch(directory.as_posix()):
        return _restore_with_orbax(directory)
    with TemporaryDirectory() as temporary_directory:
        copy = Path(temporary_directory)
        # Under a path with "[", Orbax wrote the process's database but did not merge it.
        if not is_merged:
            shutil.copytree(directory / "ocdbt.process_0", copy, dirs_exist_ok=True)
        shutil.copytree(directory, copy, dirs_exist_ok=True)
        return _restore_with_orbax(copy)


def _restore_with_orbax(directory: Path) -> dict[str, Any]:
    import jax
    import orbax.checkpoint as ocp

    index = jax.process_index()  # it must not wait for the other processes
    options = ocp.options.MultiprocessingOptions(primary_host=index, active_processes={index})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=options)
    with ocp.Checkpointer(handler, multiprocessing_options=options) as reader:
        return reader.restore(directory)


def _find_errno(error: BaseException | None) -> int | None:
    """The errno behind an error, if there is one. TensorStore has it only in its message."""
    if error is None or isinstance(error, OSError):
        return error and error.errno
    match = re.search(r"os_error_code='(\d+)'", str(error))
    return int(match[1]) if match else _find_errno(error.__cause__)


def _compute_checksum(arrays: Mapping[str, np.ndarray]) -> int:
    checksum = 0
    for name in sorted(arrays):
        checksum = zlib.crc32(name.encode(), checksum)
        checksum = zlib.crc32(np.ravel(arrays[name]).view(np.uint8), checksum)
    return checksum
