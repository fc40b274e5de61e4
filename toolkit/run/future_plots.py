"""Plots of generated futures beside real ones, for any dataset."""

from collections.abc import Callable
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from matplotlib.figure import Figure

from toolkit.data import Trajectories
from toolkit.goals import AbstractGoals, HindsightGoals
from toolkit.run.plots import save_figure

_START_COUNT = 6


def plot_futures(
    path: Path,
    data: Trajectories,
    goals: AbstractGoals,
    columns: tuple[int, ...] | None = None,
    *,
    key: PRNGKeyArray,
) -> None:
    """Plot sampled goals beside the remainder of the episode, for six random rows.

    More than two columns are shown by their first two principal components.

    Args:
        path: The output PNG file.
        data: Trajectories with vector observations.
        goals: The goal source to sample from.
        columns: The observation columns that form a goal. None selects all.
        key: Random key.
    """
    index_key, key = jax.random.split(key)
    states = np.asarray(data.observations)[:, slice(None) if columns is None else list(columns)]
    sample = states[np.asarray(data.sample_rows(5000, key=index_key))]
    project, labels = _fit_projection(sample, columns or tuple(range(states.shape[1])))
    start_indices, sampled_goals = _sample_goals(data, goals, 500, key)
    figure = Figure((12, 7.5), layout="constrained")
    for panel_index, (start_index, start_goals) in enumerate(
        zip(np.asarray(start_indices), np.asarray(sampled_goals), strict=True)
    ):
        axes = figure.add_subplot(2, 3, panel_index + 1, xlabel=labels[0], ylabel=labels[1])
        real_futures = project(states[start_index : int(data.last[start_index]) + 1])
        axes.scatter(*project(sample).T, s=4, color="0.85", label="The data")
        axes.scatter(
            *project(start_goals).T, s=6, color="C3", alpha=0.5, label="Goals for one step"
        )
        axes.plot(*real_futures.T, color="black", label="The rest of its episode")
        axes.scatter(
            *real_futures[0], s=60, color="white", edgecolors="black", zorder=3, label="That step"
        )
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    save_figure(figure, path)


def plot_frames(
    path: Path,
    frames: Trajectories,
    goals: AbstractGoals,
    decode: Callable[[Array], Array],
    *,
    key: PRNGKeyArray,
) -> None:
    """Plot six frames with real futures and decoded goals, as in the TD-Aug paper's Figure 5.

    Args:
        path: The output PNG file.
        frames: Trajectories with image observations.
        goals: The goal source to sample from.
        decode: Maps one goal to a uint8 image.
        key: Random key.
    """
    start_indices, sampled_goals = _sample_goals(frames, goals, 8, key)
    real_futures = _sample_goals(frames, HindsightGoals(frames), 3, key)[1]
    groups = {
        "Now": frames.observations[start_indices][:, None],
        "Later in the episode": real_futures,
        "Goals, decoded": jax.vmap(jax.vmap(decode))(sampled_goals),
    }
    figure = Figure((12, 6.3), layout="constrained")
    panels = figure.subplots(1, 3, width_ratios=[group.shape[1] for group in groups.values()])
    for axes, (title, group) in zip(panels, groups.items(), strict=True):
        padded = np.pad(group, [(0, 0)] * 2 + [(2, 2)] * 2 + [(0, 0)], constant_values=255)
        axes.imshow(np.vstack([np.hstack(image_row) for image_row in padded]))
        axes.set_title(title)
        axes.set_axis_off()
    save_figure(figure, path)


@eqx.filter_jit
def _sample_goals(
    data: Trajectories, goals: AbstractGoals, goals_per_start: int, key: PRNGKeyArray
) -> tuple[Array, Array]:
    index_key, key = jax.random.split(key)
    start_indices = data.sample_rows(_START_COUNT, key=index_key)
    sampled_goals = goals(jnp.repeat(start_indices, goals_per_start), key=key)
    return start_indices, sampled_goals.reshape(
        _START_COUNT, goals_per_start, *sampled_goals.shape[1:]
    )


def _fit_projection(sample: np.ndarray, columns: tuple[int, ...]) -> tuple[Callable, list[str]]:
    """Return a projection to two dimensions, and its axis labels."""
    if len(columns) <= 2:
        return lambda points: points[:, [0, -1]], [f"Column {columns[i]}" for i in (0, -1)]
    mean, scale = sample.mean(axis=0), np.where(np.ptp(sample, axis=0) > 0, sample.std(axis=0), 1)
    axes = np.linalg.svd((sample - mean) / scale, full_matrices=False)[2][:2]
    return lambda points: (points - mean) / scale @ axes.T, ["Component 1", "Component 2"]
