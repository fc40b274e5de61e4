"""A run for each of several seeds, and their results together."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from toolkit.config import Tracker
from toolkit.metrics import margin
from toolkit.paths import expand_path
from toolkit.run.directory import SEED_DIRECTORIES
from toolkit.run.files import write_json
from toolkit.run.processes import run_on_primary
from toolkit.run.runner import Run
from toolkit.run.trackers import check_tracker
from toolkit.terminal import print_text


class Seeds:
    """A context manager that opens a `Run` for each of several seeds.

    Args:
        directory: The parent of each seed's directory seedN, which is the same as a single run's.
        config: JSON-serialisable settings. `config["seed"]` is the first seed.
        free: Dotted names of settings that may change, since they do not affect training.
        count: Number of consecutive seeds. With None, there is one run, in `directory` itself.
        evaluate_only: Whether to restore the newest checkpoints without training.
        tracker: The tracker that also receives the metrics, if any.

    Attributes:
        runs: The open runs, by seed.
    """

    def __init__(
        self,
        directory: str | Path,
        config: Mapping[str, Any],
        free: Collection[str] = (),
        count: int | None = None,
        *,
        evaluate_only: bool = False,
        tracker: Tracker | None = None,
    ) -> None:
        check_tracker(tracker)
        start = partial(Run, evaluate_only=evaluate_only, tracker=tracker)
        self.directory = directory = expand_path(directory).absolute()
        self._is_nested, first = count is not None, config["seed"]
        with ExitStack() as stack:
            if count is None:
                self.runs = {first: stack.enter_context(start(directory, config, free))}
            else:
                shared = {**config, "seeds": SEED_DIRECTORIES}
                stack.enter_context(start(directory, shared, (*free, "seed"), tracker=None))
                self.runs = {
                    seed: stack.enter_context(
                        start(self.directory / f"seed{seed}", {**config, "seed": seed}, free)
                    )
                    for seed in range(first, first + count)
                }
            self._exit_stack = stack.pop_all()

    def __enter__(self) -> "Seeds":
        return self

    def __exit__(self, *exception: Any) -> None:
        self._exit_stack.__exit__(*exception)

    def report(self, report_fn: Callable[[int], Mapping[str, Any]]) -> dict[str, Any]:
        """Write each run's results.json and curves.png, and a summary in the parent directory.

        Args:
            report_fn: `report_fn(seed)` returns that seed's results. Only process 0 calls it.

        Returns:
            The single run's report or, with `count`, the `summarize` of all reports. The other
            processes wait, and get an empty dictionary.
        """
        from toolkit.run.plots import plot_curves  # Matplotlib is slow to import

        results: dict[str, Any] = {}
        reports: list[dict[str, Any]] = []

        def write_report(seed: int, run: Run) -> None:
            plot_curves(run.directory / "curves.png", run.log.read())
            reports.append(run.report(report_fn(seed)))

        for seed, run in self.runs.items():  # one wait for them all could time out
            run_on_primary(partial(write_report, seed, run))

        def write() -> None:
            if self._is_nested:
                results.update(summarize(reports), seeds=list(self.runs))
                write_json(self.directory / "results.json", results)
            else:
                results.update(reports[0])
            print_text(f"Results and pictures are in {self.directory}")

        run_on_primary(write)
        return results


def summarize(reports: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Average the reports of several seeds.

    >>> summary = summarize([{"score": 1.0, "maze": "large"}, {"score": 2.0, "maze": "large"}])
    >>> summary["score"], round(summary["margin"]["score"], 2), summary["maze"]
    (1.5, 6.35, 'large')

    Args:
        reports: Each seed's results, which may be nested.

    Returns:
        The mean of each number. With several reports, `margin` has the same structure, and holds
        the half-widths of the 95% confidence intervals.
    """
    means, margins = _average_reports(reports)
    return means | ({"margin": margins} if len(reports) > 1 else {})


def _average_reports(values: Sequence[Any]) -> tuple[Any, Any]:
    first = values[0]
    if isinstance(first, Mapping):
        names = [name for name in first if all(name in value for value in values)]
        merged = {name: _average_reports([value[name] for value in values]) for name in names}
        margins = {
            name: half_width for name, (_, half_width) in merged.items() if half_width is not None
        }
        return {name: mean for name, (mean, _) in merged.items()}, margins
    if len(values) == 1 or np.asarray(first).dtype.kind not in "iuf":
        return first, None
    is_constant = all(value == first for value in values)  # so that a count stays an integer
    return first if is_constant else np.mean(values, axis=0).tolist(), margin(values).tolist()
