"""Plots of any run. They need no display."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from toolkit.metrics import margin
from toolkit.run.files import atomic_path

Records = Sequence[Mapping[str, Any]]


def save_figure(figure: Figure, path: Path) -> None:
    """Save a figure atomically.

    Args:
        figure: The Matplotlib figure.
        path: The output PNG file.
    """
    with atomic_path(path) as temporary_path:
        figure.savefig(temporary_path, format="png", dpi=110)


def plot_curves(path: Path, records: Records | Mapping[str, Records]) -> None:
    """Plot one panel for each metric of each stage.

    Records with the same step are different seeds', and get a 95% interval.

    Args:
        path: The output PNG file.
        records: One run's records from metrics.jsonl, or several runs' records by label.
    """
    runs = records if isinstance(records, Mapping) else {"": records}
    panels: Any = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for run_index, run_records in enumerate(runs.values()):
        for record in run_records:
            for name, value in record.items():
                if name not in ("stage", "step"):
                    panels[record["stage"], name][run_index][record["step"]].append(value)
    column_count = min(max(len(panels), 1), 4)
    row_count = max(-(-len(panels) // column_count), 1)
    figure, handles = Figure((4 * column_count, 3.2 * row_count), layout="constrained"), {}
    for index, ((stage, name), values_by_run) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(row_count, column_count, index)
        for run_index, values_by_step in values_by_run.items():
            steps, values = zip(*sorted(values_by_step.items()), strict=True)
            mean = np.array([np.mean(seed_values) for seed_values in values])
            half_width = np.array(
                [margin(seed_values) if len(seed_values) > 1 else 0 for seed_values in values]
            )
            marker = "." if len(steps) < 20 else None
            (handles[run_index],) = axes.plot(steps, mean, color=f"C{run_index}", marker=marker)
            axes.fill_between(
                steps, mean - half_width, mean + half_width, color=f"C{run_index}", alpha=0.2, lw=0
            )
        axes.set(title=f"{stage}: {name.replace('_', ' ')}", xlabel="updates")
        axes.locator_params(axis="x", nbins=5)
        axes.grid(alpha=0.3)
    if handles and any(runs):
        labels = [
            list(runs)[run_index].replace("$", r"\$") for run_index in handles
        ]  # disable mathtext
        labels = [label.encode(errors="backslashreplace").decode() for label in labels]
        figure.legend(
            list(handles.values()), labels, loc="outside upper center", ncols=column_count
        )
    save_figure(figure, path)
