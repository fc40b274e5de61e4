"""Plots of a point maze."""

from pathlib import Path

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Circle

from toolkit.data import Trajectories
from toolkit.envs.goal_reaching import Episodes
from toolkit.envs.maze import Maze
from toolkit.envs.pointmaze import CELL_SIZE, TELEPORT_RADIUS, get_cell_centre
from toolkit.goals import AbstractGoals, HindsightGoals
from toolkit.run.plots import save_figure

_GOAL_SAMPLE_COUNT = 1500
_START_STYLE = {"marker": "o", "s": 70, "edgecolors": "black", "zorder": 3}
_GOAL_STYLE = {"marker": "*", "s": 190, "edgecolors": "black", "zorder": 3}


def plot_overview(
    path: Path, maze: Maze, data: Trajectories, goals: AbstractGoals, *, key: PRNGKeyArray
) -> None:
    """Plot the data, the tasks and one row's goals, as in the TD-Aug paper's Figure 2.

    Args:
        path: The output PNG file.
        maze: The map.
        data: Trajectories in that maze.
        goals: The goal source to sample from.
        key: Random key.
    """
    figure, (left, middle, right) = _create_panels(maze, 3, column_count=3)
    observations, last = np.asarray(data.observations), np.asarray(data.last)

    for episode in np.split(observations, np.unique(last)[:14] + 1)[:-1]:
        left.plot(*_break_at_jumps(episode).T, linewidth=1.8)
    left.set_title("Training data: short episodes")

    for index, (start, goal) in enumerate(np.asarray(get_cell_centre(maze.tasks))):
        shift = 0.45 * (index - 2)  # tasks may share a cell
        middle.plot(*(np.stack([start, goal]) + shift).T, ":", color=f"C{index}")
        middle.scatter(*start + shift, color=f"C{index}", **_START_STYLE)
        middle.scatter(*goal + shift, color=f"C{index}", **_GOAL_STYLE)
    middle.set_title("Evaluation tasks: start ● to goal ★")

    # The start of the episode that begins nearest the maze's middle.
    start_indices = np.unique(last, return_index=True)[1]
    start_index = start_indices[
        np.linalg.norm(observations[start_indices] - observations.mean(0), axis=1).argmin()
    ]
    samples = eqx.filter_jit(
        lambda goals: goals(jnp.full(_GOAL_SAMPLE_COUNT, start_index), key=key)
    )(goals)
    goal_source_label = "Real" if isinstance(goals, HindsightGoals) else "Imagined"
    right.scatter(*np.asarray(samples).T, s=7, color="C3", alpha=0.45, linewidths=0)
    right.plot(*_break_at_jumps(observations[start_index : last[start_index] + 1]).T, color="black")
    right.scatter(*observations[start_index], color="white", **_START_STYLE)
    right.set_title(f"{goal_source_label} goals for one step ○ of an episode")
    save_figure(figure, path)


def plot_paths(path: Path, maze: Maze, episodes: Episodes, max_episodes: int = 12) -> None:
    """Plot each task's evaluation paths: blue if they reached the goal, and red if not.

    Args:
        path: The output PNG file.
        maze: The map.
        episodes: Result of `reach_goals`.
        max_episodes: Maximum number of episodes to plot for each task.
    """
    success, paths, goals = map(np.asarray, (episodes.success, episodes.paths, episodes.goals))
    figure, panels = _create_panels(maze, len(success), column_count=3)
    for task, axes in enumerate(panels):
        for reached, points in zip(success[task, :max_episodes], paths[task], strict=False):
            colour = "C0" if reached else "C3"
            axes.plot(*_break_at_jumps(points).T, color=colour, linewidth=0.9, alpha=0.6)
        axes.scatter(*paths[task, :, 0].mean(axis=0), color="white", **_START_STYLE)
        axes.scatter(*goals[task].mean(axis=0), color="gold", **_GOAL_STYLE)
        axes.set_title(f"Task {task + 1}: {success[task].mean():.0%} reached")
    save_figure(figure, path)


def _create_panels(maze: Maze, panel_count: int, column_count: int) -> tuple[Figure, list[Axes]]:
    height, width = maze.walls.shape
    row_count = -(-panel_count // column_count)
    aspect = min(max(height / width, 0.3), 1.5)
    figure = Figure((4.4 * column_count, (4.4 * aspect + 0.35) * row_count), layout="constrained")
    left, right, bottom, top = (np.array([0, width, 0, height]) - 1.5) * CELL_SIZE
    panels = [
        figure.add_subplot(row_count, column_count, index + 1) for index in range(panel_count)
    ]
    for axes in panels:
        colours = ListedColormap(["white", "#c9ced6"])
        axes.imshow(maze.walls, colours, origin="lower", extent=(left, right, bottom, top))
        for cells, fill in ((maze.teleports, True), (maze.exits, False)):
            for x, y in np.asarray(get_cell_centre(cells)):
                axes.add_patch(Circle((x, y), TELEPORT_RADIUS, color="C4", fill=fill, alpha=0.5))
        axes.set(xlim=(left, right), ylim=(bottom, top))
        axes.set_axis_off()
    return figure, panels


def _break_at_jumps(points: np.ndarray) -> np.ndarray:
    """Insert NaN at each teleport, so that the plotted line has a gap there."""
    jumps = np.flatnonzero(np.linalg.norm(np.diff(points, axis=0), axis=1) > 1)
    return np.insert(points, jumps + 1, np.nan, axis=0)
