"""Values that would distort a dataset's scales: outliers, padding and class labels."""

from dataclasses import replace
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from toolkit.data.tables import sample_indices
from toolkit.data.trajectories import Trajectories
from toolkit.errors import InputError
from toolkit.nn import Standardizer

OutlierRule = Literal["auto", "clip", "keep"]
_FENCE_WIDTH = 4  # widths of the central 80%: about 12 standard deviations of a Gaussian
_RARE_FRACTION = 0.002
_RARE_COUNT = 3
_MIN_ROWS = 50
_MIN_HALF_RANGE = 0.25
_MAX_CLASSES = 32
_ERROR_CODES = (999, 9999, 99_999, 999_999, 32_767, 32_768, 65_535)


def has_discrete_actions(data: Trajectories) -> bool:
    """Check whether each action column takes a few, partly consecutive, non-negative integers.

    One-hot actions do too.

    Args:
        data: The dataset. Rare values do not count, nor do last rows, which may be padding.

    Returns:
        False also if there are under ten transitions for each class.
    """
    actions = np.asarray(data.actions)[_sample_sources(data)]
    if (actions % 1).any():
        return False
    is_label_column = []
    for column in actions.T:
        values, counts = np.unique(column, return_counts=True)
        if len(values) > min(_MAX_CLASSES, len(column) // 10):
            return False
        values = values[counts > max(1, _RARE_FRACTION * len(column))]
        if len(values) > 1:  # some classes may never occur
            is_dense = values[-1] <= 2 * len(values) or (np.diff(values) == 1).sum() >= 2
            is_label_column.append(values[0] >= 0 and is_dense)
    return bool(is_label_column) and all(is_label_column)


def repair_actions(data: Trajectories, rule: OutlierRule = "auto") -> tuple[Trajectories, int]:
    """Replace the padding on last rows, and clip outliers, so that neither sets the action range.

    Args:
        data: The dataset.
        rule: `auto` clips rare outliers and rejects frequent ones, which may be real commands.
            `clip` clips all of them, and `keep` none.

    Returns:
        The repaired data, which is `data` itself if nothing changed, and the count of clipped rows.

    Raises:
        InputError: `rule` is `auto`, and outliers are frequent.
    """
    actions, is_last = np.asarray(data.actions), np.asarray(data.terminals)
    low, high = _find_fences(actions[_sample_sources(data)])
    # Any value in the usual range is plausible, unless the rest use very little of that range.
    is_unit_range = (high - low > 1) & (low < 0) & (high > 0)
    low, high = np.where(is_unit_range, [np.minimum(low, -1), np.maximum(high, 1)], [low, high])
    is_outlier = ((actions < low) | (actions > high)) & ~is_last[:, None] & (rule != "keep")
    outliers = np.flatnonzero(is_outlier.any(axis=1))
    if rule == "auto" and not _is_rare(len(outliers), data):
        if abs(actions[outliers]).max() > 1:
            row, column = outliers[0], is_outlier[outliers[0]].argmax()
            raise InputError(
                f"{len(outliers):,} actions lie far outside the range of the rest, such as "
                f"{actions[row, column]:g} in column {column}. Pass --outliers clip if they are "
                "errors, or --outliers keep if the policy must reproduce them"
            )
        is_outlier[:], outliers = False, outliers[:0]  # sparse commands in the usual range

    is_inlier = ~is_outlier & ~is_last[:, None]
    low = actions.min(axis=0, where=is_inlier, initial=np.inf)
    high = actions.max(axis=0, where=is_inlier, initial=-np.inf)
    margin = (high - low) / 4
    last_indices = np.flatnonzero(is_last)
    last_actions = actions[last_indices]
    is_out_of_range = (last_actions < low - margin) | (last_actions > high + margin)
    padding_indices = last_indices[is_out_of_range.any(axis=1)]
    if not len(outliers) and not len(padding_indices):
        return data, 0
    actions = actions.clip(low, high)
    actions[padding_indices] = actions[padding_indices - 1]
    return replace(data, actions=jnp.asarray(actions)), len(outliers)


def remove_observation_spikes(data: Trajectories) -> tuple[Trajectories, int]:
    """Remove the rows that dominate a column's variance with padding or a sensor's error code.

    Those are codes such as −9999 and, if they are far beyond every column's spread: rare single
    rows, rare repeats of a value, and 0 or −1 on episodes' first or last rows. Each becomes a
    separate episode, which starts no transition and is never a goal, with the values of another
    row.

    Args:
        data: Trajectories with vector observations.

    Returns:
        The repaired data, which is `data` itself if nothing changed, and the count of those rows.
    """
    observations, is_last = np.asarray(data.observations), np.asarray(data.terminals)
    is_interior = ~is_last & ~np.roll(is_last, 1)
    sample = observations[_sample_sources(data)]
    low, high = _find_fences(sample)
    is_outlier = (observations < low) | (observations > high)
    inliers = sample[((sample >= low) & (sample <= high)).all(axis=1)]
    is_removed = np.zeros_like(is_last)
    for column in np.flatnonzero(is_outlier.any(axis=0) & bool(len(inliers))):
        outlier_indices = np.flatnonzero(is_outlier[:, column])
        values, value_indices, counts = np.unique(
            observations[outlier_indices, column], return_inverse=True, return_counts=True
        )
        is_error_code = np.isin(abs(values), _ERROR_CODES) | (abs(values) >= 1e9)
        is_padding = np.isin(values, (0, -1)) & _is_rare(
            np.bincount(value_indices, is_interior[outlier_indices]), data
        )
        is_padding |= (counts > 1) & _is_rare(len(outlier_indices), data)
        is_invalid = (is_error_code | is_padding)[value_indices]
        is_spike = (
            ~is_invalid
            & ~np.isin(outlier_indices - 1, outlier_indices)
            & ~np.isin(outlier_indices + 1, outlier_indices)
        )
        is_invalid |= is_spike & _is_rare(is_spike.sum(), data)
        deviations = observations[outlier_indices, column] - inliers[:, column].mean(dtype=float)
        # A contact in a mostly constant column is real, and of the size of the other columns.
        is_invalid &= is_error_code[value_indices] | (
            abs(deviations) > 10 * inliers.std(axis=0).max()
        )
        outlier_indices, deviations = outlier_indices[is_invalid], deviations[is_invalid]
        is_removed[outlier_indices] |= (
            np.square(deviations).sum() / len(is_last) > 10 * inliers[:, column].var()
        )
    spikes = np.flatnonzero(is_removed)
    if not len(spikes):
        return data, 0
    observations = observations.copy()
    observations[spikes] = inliers[np.arange(len(spikes)) % len(inliers)]
    data = replace(data, observations=jnp.asarray(observations))
    return data.cut(np.append(spikes, spikes - 1)), len(spikes)


def _sample_sources(data: Trajectories) -> Int[np.ndarray, " rows"]:
    sources = np.asarray(data.sources)
    return sources[sample_indices(len(sources), data.actions.shape[1])]


def _is_rare(row_count: Any, data: Trajectories) -> Any:
    return row_count <= max(_RARE_COUNT, _RARE_FRACTION * len(data.last))


def _find_fences(sample: Float[np.ndarray, "rows columns"]) -> Float[np.ndarray, "2 columns"]:
    """Return each column's outlier limits. A repeated median, such as 0, counts only once."""
    fences = np.repeat([[-np.inf], [np.inf]], sample.shape[1], axis=1)
    for index, column in enumerate(sample.T if len(sample) >= _MIN_ROWS else ()):
        median = float(np.median(column))
        active = np.sort(column[column != median]).astype(float)
        if len(active) > 2 * _RARE_COUNT:
            trimmed = max(len(active) // 10, 1)
            low, high = min(active[trimmed], median), max(active[-1 - trimmed], median)
        else:  # nearly constant
            low, high = median - max(abs(median), 1), median + max(abs(median), 1)
        fences[:, index] = low - _FENCE_WIDTH * (high - low), high + _FENCE_WIDTH * (high - low)
    return fences


def fit_action_normalizer(actions: Float[Array, "rows action_size"]) -> Standardizer:
    """Fit the map of each action column's range onto [−1, 1].

    Args:
        actions: A dataset's actions, after `repair_actions`.

    Returns:
        The map, which is the identity if the actions already lie in [−1, 1] and use much of it.
    """
    low, high = actions.min(axis=0), actions.max(axis=0)
    half_range = high / 2 - low / 2
    if low.min() >= -1 and high.max() <= 1 and half_range.min() >= _MIN_HALF_RANGE:
        return Standardizer.identity(len(low))
    scale = jnp.maximum(half_range, 1e-30)  # a constant column stays constant
    return Standardizer(low + half_range, scale)
