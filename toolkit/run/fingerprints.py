"""Small summaries of a run's inputs, which distinguish a changed input from rounding error.

A checksum would reject unchanged data that another processor computed. So floats are summarised
by weighted sums, each with a tolerance for rounding.
"""

import json
import math
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from toolkit.errors import InputError, require
from toolkit.run.devices import to_data
from toolkit.run.files import write_json

INPUTS_FILE = "inputs.json"
PER_SEED = "per_seed"
_ROW_BLOCKS = 16
_COLUMN_GROUPS = 16
_SPREAD_TOLERANCE = 3e-5  # of a column's standard deviation: accumulated rounding
_MAGNITUDE_TOLERANCE = 5e-7  # of a column's root mean square: a few float32 roundings

Fingerprint = dict[str, Any]
"""JSON. `exact` must be equal. Each of `sums` must agree within its entry of `tolerances`, unless
that is null. Fingerprints whose `generator` differs came from other random numbers, and match."""


def make_fingerprint(
    exact: Any = None, sums: ArrayLike = (), tolerances: ArrayLike = (), generator: Any = None
) -> Fingerprint:
    """Build a `Fingerprint`.

    Args:
        exact: A JSON value, such as a shape.
        sums: Numbers that rounding may alter.
        tolerances: The largest difference for each of `sums`. An infinite one is not compared.
        generator: A JSON value that identifies the random numbers from which `sums` were drawn.

    Returns:
        The fingerprint, as `json.loads` would return it.
    """
    sums, tolerances = (array.ravel() for array in np.broadcast_arrays(sums, tolerances))
    compared = np.isfinite(sums) & np.isfinite(tolerances)
    return {
        "exact": json.loads(json.dumps(exact)),
        "sums": np.where(compared, sums, 0).tolist(),
        "tolerances": [float(t) if c else None for t, c in zip(tolerances, compared, strict=True)],
        "generator": generator,
    }


def fingerprint_arrays(tree: Any) -> Fingerprint:
    """Summarise the arrays of a PyTree: integers by a checksum, and floats up to rounding.

    Args:
        tree: Any PyTree of arrays or numbers. The first axis of each is its rows.

    Returns:
        A fingerprint of at most 256 sums for each array.
    """
    exact, sums, tolerances = [], [np.zeros(0)], [np.zeros(0)]
    for leaf in jax.tree.leaves(tree):
        array = np.atleast_1d(to_data(leaf) if isinstance(leaf, jax.Array) else leaf)
        exact.append(array.shape)
        if array.dtype.kind != "f" or not array.size:
            wide = array.dtype.kind in "iu" and array.itemsize > 1  # jax_enable_x64 widens these
            exact.append(zlib.crc32(np.ascontiguousarray(array, np.int64 if wide else None).data))
            continue
        table = array.reshape(len(array), -1)
        if not (is_finite := np.isfinite(table)).all():
            exact.append(zlib.crc32(np.packbits(is_finite).data))
            table = np.where(is_finite, table, 0)
        for block in np.array_split(table, min(_ROW_BLOCKS, len(table))):
            block_sums, block_tolerances = _summarize_block(block)
            sums.append(block_sums)
            tolerances.append(block_tolerances)
    return make_fingerprint(exact, np.concatenate(sums), np.concatenate(tolerances))


def mark_per_seed(fingerprint: Fingerprint) -> Fingerprint:
    """Mark the fingerprint of an input that depends on the seed, so that `compare` pools the runs.

    Args:
        fingerprint: Any fingerprint.

    Returns:
        A marked copy.
    """
    return fingerprint | {PER_SEED: True}


def fingerprints_match(first: Fingerprint, second: Fingerprint) -> bool:
    """Check whether two fingerprints can be of the same input.

    Args:
        first: A fingerprint.
        second: The fingerprint to compare it with.

    Returns:
        True if they agree within their tolerances, or if their `generator` entries differ.
    """
    if first["generator"] != second["generator"]:
        return True
    if first["exact"] != second["exact"] or len(first["sums"]) != len(second["sums"]):
        return False
    difference = abs(np.subtract(first["sums"], second["sums"]))
    tolerances = np.array([first["tolerances"], second["tolerances"]], float)  # None becomes NaN
    return not (difference > tolerances.max(axis=0)).any()


def find_changed_inputs(
    saved: Mapping[str, Fingerprint], current: Mapping[str, Fingerprint]
) -> list[str]:
    """Compare two sets of fingerprints.

    Args:
        saved: The recorded fingerprints, by name.
        current: The new fingerprints, by name.

    Returns:
        The names that are in both, with fingerprints that do not match.
    """
    names = [name for name in saved if name in current]
    return [name for name in names if not fingerprints_match(saved[name], current[name])]


def read_fingerprints(run_directory: Path) -> dict[str, Fingerprint]:
    """Read a run's inputs.json.

    Args:
        run_directory: The run directory.

    Returns:
        The fingerprints by name, or an empty dictionary if the file is missing.
    """
    path = run_directory / INPUTS_FILE
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except ValueError as error:
        raise InputError(f"{path} is damaged: delete it to resume without this check") from error


def check_inputs(
    run_directory: Path, current: Mapping[str, Fingerprint], *, has_checkpoint: bool, record: bool
) -> None:
    """Compare a run's inputs with those that it was trained on.

    Args:
        run_directory: The run.
        current: The fingerprints of this start's inputs, by name.
        has_checkpoint: Whether the run has saved any training. If not, its inputs may change.
        record: Whether to add the fingerprints that inputs.json lacks.

    Raises:
        InputError: An input has changed.
    """
    saved = read_fingerprints(run_directory) if has_checkpoint else {}
    changed = find_changed_inputs(saved, current)
    require(
        not changed,
        f"{run_directory} was trained on other inputs, so choose another directory. "
        f"These have changed: {', '.join(changed)}",
    )
    if record and current.keys() - saved.keys():
        write_json(run_directory / INPUTS_FILE, {**current, **saved})


def identify_generators() -> int:
    """A checksum that changes if JAX's or NumPy's random numbers do, as with `jax_enable_x64`."""
    draws = jax.random.uniform(jax.random.split(jax.random.key(0))[1], (4,))
    return zlib.crc32(np.append(draws, np.random.default_rng(0).random(4)).tobytes())


def draw_weights(count: int) -> Float[np.ndarray, " count"]:
    """Return `count` fixed weights of either sign, which are the same in every NumPy version."""
    uniform = np.random.RandomState(0).uniform(-1, 1, count)
    return uniform + np.copysign(0.5, uniform)


def group_columns(
    sums: Float[np.ndarray, "*rows columns"], tolerances: Float[np.ndarray, "*rows columns"]
) -> tuple[Float[np.ndarray, "*rows groups"], Float[np.ndarray, "*rows groups"]]:
    """Reduce per-column sums to at most 16 weighted groups of columns.

    Args:
        sums: The sums, with columns on the last axis.
        tolerances: The tolerance of each sum.

    Returns:
        The groups' sums and tolerances.
    """
    count = sums.shape[-1]
    weights = np.broadcast_to(draw_weights(count), sums.shape)
    starts = np.arange(0, count, math.ceil(count / _COLUMN_GROUPS))
    return (
        np.add.reduceat(sums * weights, starts, axis=-1),
        np.add.reduceat(tolerances * abs(weights), starts, axis=-1),
    )


def _summarize_block(block: Float[np.ndarray, "rows columns"]) -> tuple[np.ndarray, np.ndarray]:
    """`einsum` accumulates in float64 without a float64 copy of the block."""
    sums = np.einsum("r,rc->c", draw_weights(len(block)), block, dtype=float)
    squares = np.einsum("rc,rc->c", block, block, dtype=float)
    centred_squares = squares - np.einsum("rc->c", block, dtype=float) ** 2 / len(block)
    spread = np.sqrt(np.maximum(centred_squares, 0))
    tolerances = 4 * (_SPREAD_TOLERANCE * spread + _MAGNITUDE_TOLERANCE * np.sqrt(squares))
    return group_columns(sums, tolerances)
