"""Validate a user's array and convert it to float32 rows."""

import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike, DTypeLike

from toolkit.errors import InputError, require

MAX_ROWS = 200_000_000
MAX_BYTES = 16 * 2**30
_SAMPLED_VALUES = 500_000
_MAX_ROUNDING = 0.01  # float32's spacing, as a fraction of a typical step


def check_size(name: str, shape: Sequence[int], dtype: DTypeLike) -> None:
    """Raise `InputError` if an array would exceed `MAX_ROWS` or `MAX_BYTES`.

    Args:
        name: Name of the array, for error messages.
        shape: Its shape.
        dtype: Its stored dtype. Except in frames, each value counts as at least 4 bytes.
    """
    byte_count = math.prod(shape) * (
        1 if _holds_frames(shape, dtype) else max(np.dtype(dtype).itemsize, 4)
    )
    require(
        math.prod(shape[:1]) <= MAX_ROWS and byte_count <= MAX_BYTES,
        f"'{name}' is shaped {tuple(shape)}, past the limit of {MAX_ROWS:,} rows "
        f"and {MAX_BYTES // 2**30} GiB",
    )


def validate_rows(name: str, values: ArrayLike) -> np.ndarray:
    """Check that an array holds numeric rows or uint8 frames.

    Args:
        name: Name of the array, for error messages. Frames require a name with "observation".
        values: The array to validate.

    Returns:
        The array in its original dtype. A flat array becomes one column.
    """
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise InputError(f"the rows of '{name}' differ in length") from error
    check_size(name, array.shape, array.dtype)
    require(array.dtype.kind in "biuf", f"'{name}' must hold numbers, not {array.dtype}")
    if "observation" in name and _holds_frames(array.shape, array.dtype):
        return array
    require(
        array.ndim in (1, 2) and 0 not in array.shape[1:],
        f"'{name}' must be shaped (rows, size){', or be uint8 frames' * ('observation' in name)}, "
        f"not {array.dtype} shaped {array.shape}",
    )
    return array[:, None] if array.ndim == 1 else array


def convert_to_float32(rows: np.ndarray, origin: np.ndarray | None = None) -> np.ndarray:
    """Convert rows to float32. Frames stay uint8.

    Args:
        rows: Result of `validate_rows`.
        origin: An offset to subtract in float64, before the conversion.

    Returns:
        The converted array, which may be `rows` itself.
    """
    if _holds_frames(rows.shape, rows.dtype):
        return rows
    with np.errstate(over="ignore"):
        if origin is None:
            return rows.astype(np.float32, copy=False)
        return np.subtract(rows, origin, out=np.empty(rows.shape, np.float32), dtype=float)


def check_finite(name: str, table: np.ndarray) -> np.ndarray:
    """Raise `InputError`, naming the first invalid row, if an array has a NaN or an infinity.

    Args:
        name: Name of the array, for error messages.
        table: Rows or frames.

    Returns:
        `table`, unchanged.
    """
    if table.dtype.kind == "f" and not (is_finite := np.isfinite(table)).all():
        row = is_finite.argmin() // table.shape[1]
        raise InputError(f"'{name}' has a NaN or an infinity (in float32) in row {row}")
    return table


def as_table(name: str, values: ArrayLike) -> np.ndarray:
    """Apply `validate_rows`, `convert_to_float32` and `check_finite`.

    Args:
        name: Name of the array, for error messages.
        values: The array to validate.

    Returns:
        Finite float32 rows, or uint8 frames.
    """
    return check_finite(name, convert_to_float32(validate_rows(name, values)))


def sample_indices(count: int, column_count: int) -> Int[np.ndarray, " samples"]:
    """Select a deterministic sample of rows for computing statistics.

    Args:
        count: Number of rows.
        column_count: Number of values in a row.

    Returns:
        All indices below `count`, or a sorted random sample if the rows hold too many values.
    """
    limit = max(_SAMPLED_VALUES // column_count, 1000)
    if count <= limit:
        return np.arange(count)
    return np.sort(np.random.default_rng(0).integers(count, size=limit))


def measure_typical_steps(steps: np.ndarray) -> Float[np.ndarray, " columns"]:
    """Measure the typical step size in each column.

    Args:
        steps: Differences between observations, shaped (rows, columns).

    Returns:
        The upper quartile of each column's nonzero absolute steps, or infinity if it has none.
    """
    nonzero_steps = (column[column > 0] for column in abs(steps.T))
    return np.array(
        [np.quantile(column, 0.75) if len(column) else np.inf for column in nonzero_steps]
    )


def find_origin(observations: np.ndarray) -> Float[np.ndarray, " columns"] | None:
    """Find the offset to subtract so that float32 resolves steps, as in map coordinates.

    Args:
        observations: Rows in order of time, in the type that they were stored in.

    Returns:
        A float32 offset, which is 0 in columns that need none, or None if no column needs one.

    Raises:
        InputError: No offset preserves the steps.
    """
    if np.can_cast(observations.dtype, np.float32) or len(observations) < 2:
        return None
    indices = sample_indices(len(observations) - 1, observations.shape[1])
    values, successors = (observations[index].astype(float) for index in (indices, indices + 1))
    if not abs(np.array([values, successors])).max() < np.finfo(np.float32).max:
        return None  # `check_finite` names the row
    typical_step, median = measure_typical_steps(successors - values), np.median(values, axis=0)
    origin = median.astype(np.float32)

    def measure_spacing(values: np.ndarray) -> np.ndarray:
        spacing = np.spacing(np.quantile(abs(values), 0.99, axis=0).astype(np.float32))
        return spacing * (values != values.astype(np.float32)).any(axis=0)

    spacing_before, spacing_after = measure_spacing(values), measure_spacing(values - origin)
    # A constant with rounding noise, such as a unit quaternion's w, has no steps to preserve.
    is_moving = np.isfinite(typical_step) & (typical_step > 1e-12 * abs(median))
    is_improved = is_moving & (abs(median) > 2) & (4 * spacing_after <= spacing_before)
    is_shifted = is_improved & (spacing_before > _MAX_ROUNDING * typical_step)
    is_shifted = (
        is_shifted.any() & is_improved & (spacing_before > _MAX_ROUNDING / 10 * typical_step)
    )
    is_resolved = np.where(is_shifted, spacing_after, spacing_before) < typical_step / 2
    require(
        not is_moving.any() or is_resolved[is_moving].any(),
        "'observations' range too widely for float32 to resolve their steps: express them in "
        "local coordinates",
    )
    return np.where(is_shifted, origin, np.float32(0)) if is_shifted.any() else None


def _holds_frames(shape: Sequence[int], dtype: DTypeLike) -> bool:
    return len(shape) == 4 and dtype == np.uint8
