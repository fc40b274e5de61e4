"""Read motion capture from CSV files."""

import csv
import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float
from scipy.spatial.transform import Rotation

from toolkit.data.motion import ROOT, Motion
from toolkit.errors import InputError, require
from toolkit.paths import expand_path

MAX_BYTES = 2**28
_INDEX_NAMES = ("", "frame", "index", "unnamed: 0")
_UNITS_PER_METRE = (1, 100, 1000)
_MAX_HEIGHT = 3.0  # metres
_STANDING_HEIGHTS = 0.4, 1.5  # metres, of a humanoid's root

Table = Float[np.ndarray, "frames columns"]


def load_motion(path: str | Path, joints: int | Sequence[str] = 29, rate: float = 30.0) -> Motion:
    """Read a CSV file in the layout of LAFAN1 as retargeted to the Unitree G1.

    A row is the root's position, its quaternion, and the joints' angles in radians. The quaternion
    is x, y, z, w, unless a header names another order. Positions in centimetres or millimetres are
    recognised by the root's height.

    Args:
        path: The file. Commas, semicolons or tabs separate its columns.
        joints: The number of joints, or their names. A header with those names sets their order.
        rate: The file's frames per second.

    Returns:
        The clip, in metres and in MuJoCo's order.

    Raises:
        InputError: The file is malformed or ambiguous.
    """
    require(0 < rate < math.inf, f"rate must be a positive number of frames per second; got {rate}")
    path, names = expand_path(path), [] if isinstance(joints, int) else list(joints)
    try:
        require(
            path.stat().st_size <= MAX_BYTES,
            f"the file size exceeds the limit of {MAX_BYTES >> 20} MiB",
        )
        column_count = ROOT + (joints if isinstance(joints, int) else len(names))
        header, table = _parse_table(path.read_text("utf-8-sig").splitlines(), column_count)
        table = table[:, _order_columns(header, names, column_count)]
        rotations = Rotation.from_quat(table[:, 3:ROOT])
        if _order_axes(header[3:ROOT], "xyzw") is None:
            _check_scalar_last(rotations)
        table[:, :3] /= _find_length_unit(table[:, 2], rotations)
    except UnicodeError as error:
        raise InputError(f"cannot read {path}: it is not UTF-8 text") from error
    except (OSError, InputError, csv.Error) as error:
        raise InputError(f"cannot read {path}: {error}") from error
    table[:, 3:ROOT] = rotations.as_quat(scalar_first=True)
    return Motion(table, rate)


def load_motions(
    path: str | Path, joints: int | Sequence[str] = 29, rate: float = 30.0
) -> list[Motion]:
    """Read one or more clips with `load_motion`.

    Args:
        path: A CSV file, or a directory of them.
        joints: The number of joints, or their names.
        rate: The files' frames per second.

    Returns:
        The clips, in order of file name.
    """
    path = expand_path(path)
    files = sorted(path.glob("[!.]*.[cCtT][sS][vV]")) if path.is_dir() else [path]
    require(files, f"{path} holds no CSV file")
    return [load_motion(file, joints, rate) for file in files]


def _parse_table(lines: list[str], column_count: int) -> tuple[list[str], Table]:
    """Return the header, which is empty if there is none, and the numeric table."""
    line_numbers = [
        line_number for line_number, line in enumerate(lines, 1) if line.strip(',;" \t')
    ]
    require(line_numbers, "a clip requires at least two frames; got an empty file")
    last_line = lines[line_numbers[-1] - 1]
    delimiter = next((d for d in ";\t" if last_line.count(d) > ROOT), ",")
    readers = (
        csv.reader([lines[n - 1]], delimiter=delimiter, skipinitialspace=True) for n in line_numbers
    )
    rows = [next(reader) for reader in readers]
    rows = [row[:-1] if not row[-1].strip() else row for row in rows]  # a trailing separator
    # Before the numbers there may be a title, the names and their units.
    start = next((index for index, row in enumerate(rows) if not _is_header(row)), len(rows))
    header = next((row for row in rows[:start] if len(row) >= column_count), [])
    rows, line_numbers = rows[start:], line_numbers[start:]
    if len(header) == column_count + 1 and header[0].strip().lower() in _INDEX_NAMES:
        header, rows = header[1:], [row[1:] for row in rows]
    separator = {",": "comma", ";": "semicolon", "\t": "tab"}[delimiter]
    for line_number, row in zip(line_numbers, rows, strict=True):
        require(
            len(row) == column_count,
            f"line {line_number} has {len(row)} {separator}-separated columns, and a clip has "
            f"{column_count}",
        )
    require(len(rows) >= 2, f"a clip requires at least two frames; got {len(rows)}")
    table = np.array([[_parse_number(cell) for cell in row] for row in rows])
    for is_valid, problem in (
        (np.isfinite(table).all(axis=1), "a value that is not a finite number"),
        (abs(np.linalg.norm(table[:, 3:ROOT], axis=1) - 1) < 0.05, "no unit quaternion"),
        ((abs(table[:, ROOT:]) < 2 * np.pi).all(axis=1), "an angle too large for radians"),
    ):
        require(is_valid.all(), f"line {line_numbers[is_valid.argmin()]} has {problem}")
    return header, table


def _is_header(row: Sequence[str]) -> bool:
    """Check whether a row has no number, or is pandas' default header 0, 1, 2…."""
    values = np.array([_parse_number(cell) for cell in row if cell.strip()])
    return bool(np.isnan(values).all() or np.array_equal(values, np.arange(max(len(values), ROOT))))


def _parse_number(cell: str) -> float:
    try:
        return float(cell.replace(",", "."))  # a comma inside a cell is a decimal comma
    except ValueError:
        return np.nan


def _order_columns(header: Sequence[str], joints: Sequence[str], column_count: int) -> list[int]:
    """Return the column indices in the order x, y, z, quaternion x, y, z, w, and `joints`."""
    position = _order_axes(header[:3], "xyz") or range(3)
    quaternion = _order_axes(header[3:ROOT], "xyzw") or range(4)
    stored, joint_columns = [_normalize_joint_name(name) for name in header[ROOT:]], {}
    for index, name in enumerate(map(_normalize_joint_name, joints)):
        if name and (matches := [column for column in stored if name in column]):
            joint_columns[index] = stored.index(min(matches, key=len))
    order = [joint_columns.get(index, index) for index in range(column_count - ROOT)]
    require(
        len(set(order)) == len(order)
        and (len(joint_columns) == len(order) or order == sorted(order)),
        "its header has some of the model's joints in another order, and lacks "
        + ", ".join(name for index, name in enumerate(joints) if index not in joint_columns),
    )
    return [*position, *(3 + index for index in quaternion), *(ROOT + index for index in order)]


def _order_axes(names: Sequence[str], axes: str) -> list[int] | None:
    """Return the index of each of `axes` in `names`, such as root_quat_w or w_rot, or None."""
    letters = [re.findall(f"[{axes}]", name.lower()) for name in names]
    for position in (-1, 0):
        order = [matches[position] for matches in letters if matches]
        if sorted(order) == sorted(axes):
            return [order.index(axis) for axis in axes]
    return None


def _check_scalar_last(rotations: Rotation) -> None:
    uprightness = _measure_uprightness(rotations)
    alternative = _measure_uprightness(Rotation.from_quat(rotations.as_quat(), scalar_first=True))
    require(
        alternative.mean() < max(0.8, uprightness.mean() + 0.1),
        "the root is more upright if its quaternion is read as w, x, y, z than as x, y, z, w: "
        "add a header that names those columns qw, qx, qy and qz in the file's order",
    )


def _find_length_unit(heights: Float[np.ndarray, " frames"], rotations: Rotation) -> int:
    """Return the number of the file's length units per metre."""
    if np.median(heights) < _MAX_HEIGHT:
        return 1
    standing = heights[_measure_uprightness(rotations) > 0.9]
    height = np.quantile(standing, 0.75) if len(standing) else np.nan
    candidate_units = [
        unit
        for unit in _UNITS_PER_METRE
        if _STANDING_HEIGHTS[0] < height / unit < _STANDING_HEIGHTS[1]
    ]
    require(
        candidate_units,
        f"the root's median height is {np.median(heights):g}, and the unit is unclear: convert the "
        "first three columns to metres, with z up",
    )
    return candidate_units[0]


def _measure_uprightness(rotations: Rotation) -> Float[np.ndarray, " frames"]:
    """Return the cosine of the root's tilt from the vertical."""
    return rotations.apply([0, 0, 1])[:, 2]


def _normalize_joint_name(name: str) -> str:
    return re.sub(r"[^a-z0-9]|joint|dof", "", name.lower())
