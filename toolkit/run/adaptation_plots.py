"""Plots of an agent adapting over the episodes of a trial."""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from toolkit.data import TimeStep
from toolkit.run.plots import save_figure


def plot_adaptation(
    path: Path, curves: Mapping[str, Mapping[str, Mapping[str, Sequence[float]]]]
) -> None:
    """Plot metrics against the episode of a trial, as in the MetaBFM paper's Figure 7.

    Args:
        path: The output PNG file.
        curves: `curves[split][mode][metric]` holds one value for each episode.
    """
    metrics = list(next(iter(next(iter(curves.values())).values())))
    figure = Figure((4 * len(curves), 3 * len(metrics) + 0.4), layout="constrained")
    grid = figure.subplots(len(metrics), len(curves), sharex=True, sharey="row", squeeze=False)
    for row, metric in zip(grid, metrics, strict=True):
        row[0].set_ylabel(metric.replace("_", " "))
        for axes, (split, modes) in zip(row, curves.items(), strict=True):
            for mode, values in modes.items():
                axes.plot(np.arange(len(values[metric])) + 1, values[metric], ".-", label=mode)
            axes.set(title=split, xlabel="episode")
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            axes.grid(alpha=0.3)
    legend_entries = grid[0, 0].get_legend_handles_labels()
    column_count = 5 if len(curves) > 1 else 2
    figure.legend(*legend_entries, loc="outside lower center", ncols=column_count)
    save_figure(figure, path)


def plot_episodes(
    path: Path, title: str, trials: Mapping[str, TimeStep], draw_background: Callable[[Axes], None]
) -> None:
    """Plot the first two coordinates of each trial's first four episodes and its last.

    Args:
        path: The output PNG file.
        title: Title of the figure.
        trials: The steps of one trial for each row of panels, by label.
        draw_background: Draws the background on a panel's axes.
    """
    episodes = {name: _split_episodes(steps) for name, steps in trials.items()}
    episode_count = min(map(len, episodes.values()))
    episode_indices = sorted({*range(min(episode_count, 4)), episode_count - 1})
    figure = Figure(
        (2.6 * len(episode_indices) + 0.4, 2.6 * len(trials) + 0.4), layout="constrained"
    )
    figure.suptitle(title)
    grid = figure.subplots(len(trials), len(episode_indices), squeeze=False)
    for row, (name, paths) in zip(grid, episodes.items(), strict=True):
        row[0].set_ylabel(name)
        for axes, index in zip(row, episode_indices, strict=True):
            points, episode_return = paths[index]
            axes.plot(*points[:, :2].T, ".-", color="black", linewidth=0.5, markersize=3)
            axes.plot(*points[0, :2], "o", color="white", markeredgecolor="black")
            axes.set(xticks=[], yticks=[], aspect="equal")
            axes.set_title(f"episode {index + 1}: return {episode_return:.0f}", fontsize=10)
            draw_background(axes)
    save_figure(figure, path)


def _split_episodes(steps: TimeStep) -> list[tuple[np.ndarray, float]]:
    """Return each finished episode's observations and return."""
    starts = np.flatnonzero(steps.reset)
    observations, final_observations, rewards = map(
        np.asarray, (steps.observation, steps.final_observation, steps.reward)
    )
    return [
        (
            np.vstack([observations[start:end], final_observations[end]]),
            float(rewards[start + 1 : end + 1].sum()),
        )
        for start, end in pairwise(starts)
    ]
