"""A humanoid beside the motion that it tracks, as stick figures. It needs no renderer."""

from pathlib import Path

import numpy as np
from jaxtyping import Float
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from toolkit.envs.humanoid import RATE, Humanoid
from toolkit.run.plots import save_figure

PROJECTION = np.array([[0.5, 0.0], [0.87, 0.0], [0.0, 1.0]])  # an oblique front view
FRAME_COUNT = 10


def plot_motion_frames(
    path: Path,
    robot: Humanoid,
    states: Float[np.ndarray, "time size"],
    reference: Float[np.ndarray, "time privileged_size"],
) -> None:
    """Plot evenly spaced frames of a rollout, below those of its reference motion.

    Args:
        path: The output PNG file.
        robot: The humanoid.
        states: The rollout's privileged states or observations.
        reference: The reference's privileged states, at least as many as `states`.
    """
    figure = Figure((1.2 * FRAME_COUNT, 4), layout="constrained")
    steps = np.linspace(0, len(states) - 1, FRAME_COUNT).round().astype(int)
    height = 2 * robot.pose[2]
    sequences = {"Reference": (reference, "0.4"), "Policy": (states, "C0")}
    for axes, (name, (sequence, colour)) in zip(
        figure.subplots(2, sharex=True), sequences.items(), strict=True
    ):
        offsets = 0.65 * height * np.arange(FRAME_COUNT)
        for offset, step in zip(offsets, steps, strict=True):
            bones = robot.bones(sequence[step]) @ PROJECTION + [offset, 0]
            axes.add_collection(
                LineCollection(list(bones), colors=colour, linewidths=2.5, capstyle="round")
            )
        axes.set(xlim=(-height / 2, offsets[-1] + height / 2), ylim=(0, height), aspect="equal")
        axes.set(
            ylabel=name, yticks=[], xticks=offsets, xticklabels=[f"{s / RATE:.1f} s" for s in steps]
        )
        axes.spines[["top", "right", "left"]].set_visible(False)
    save_figure(figure, path)
