"""A training run that can be killed at any moment and started again."""

import errno
import json
import math
import sys
import time
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree
from tqdm import tqdm

from toolkit.config import Tracker
from toolkit.data import Trajectories
from toolkit.data.archives import convert_read_errors, read_arrays
from toolkit.errors import DivergedError, SimulatorError, StorageError, require
from toolkit.paths import expand_path
from toolkit.run.checkpoints import Checkpoints, get_named_arrays
from toolkit.run.chunks import Stage, Stepper
from toolkit.run.compilation import announce_compilations
from toolkit.run.components import AbstractComponents
from toolkit.run.directory import lock_run_directory, read_config, record_model
from toolkit.run.files import atomic_path, write_json
from toolkit.run.fingerprints import Fingerprint, check_inputs
from toolkit.run.log import METRICS_FILE, MetricsLog
from toolkit.run.processes import (
    broadcast_arrays,
    is_equal_in_all_processes,
    is_primary_process,
    run_on_primary,
)
from toolkit.run.signals import defer_signals
from toolkit.run.trackers import check_tracker, open_tracker

MILESTONES = 5  # evaluations and checkpoints, evenly spaced through each stage
RECORDS = 50  # lines of metrics a stage, or a multiple if they would be too far apart
MAX_RECORD_STEPS = 1000
MAX_UNSAVED_SECONDS = 120
MAX_UNOPTIMIZED_STEPS = 100  # so few updates take less time than optimising their machine code
_DATASET_KEYS = ("observations", "actions", "terminals", "rewards", "terminated")
DISK_FULL_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Run:
    """A context manager that locks a run directory. The same config in that directory resumes.

    Args:
        directory: The run directory. It must be absent, empty, or hold a run with the same config.
        config: Settings that JSON can hold. A field called `steps` may change between starts,
            but not to fewer than have been saved.
        free: Dotted names of fields that may change, since they do not affect training.
        evaluate_only: Make no update: `train` gives the newest saved state, finished or not.
        tracker: Send the metrics there too.

    Raises:
        InputError: The directory is unwritable, in use, or holds something else.
        StorageError: The disk filled up while the run was open.
    """

    def __init__(
        self,
        directory: str | Path,
        config: Mapping[str, Any],
        free: Collection[str] = (),
        *,
        evaluate_only: bool = False,
        tracker: Tracker | None = None,
    ) -> None:
        self.directory, self.evaluate_only = expand_path(directory).absolute(), evaluate_only
        self.config = config
        self.log = MetricsLog(self.directory / METRICS_FILE)
        check_tracker(tracker)
        checksum = zlib.crc32(json.dumps(config, sort_keys=True).encode())
        require(
            is_equal_in_all_processes(checksum), "every process must be given the same settings"
        )

        def acquire() -> None:
            if evaluate_only:
                read_config(self.directory)  # raises if there is no run, before creating one
            stack.callback(
                lock_run_directory(self.directory, config, free, record=not evaluate_only).release
            )
            if tracker and not evaluate_only:
                self.log.mirror = stack.enter_context(open_tracker(tracker, self.directory, config))

        with ExitStack() as stack:
            run_on_primary(acquire)
            self._exit_stack = stack.pop_all()
        self.resumed_from = 0
        self.updates = 0
        self.devices = 0  # until it trains
        self.repairs_data = True  # unless `check_inputs` finds that it began on unrepaired data

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        self._exit_stack.__exit__(kind, error, trace)
        if isinstance(error, OSError) and error.errno in DISK_FULL_ERRORS:
            checkpoint_status = (
                "; ".join(map(_describe_last_checkpoint, self._list_stages()))
                or "no checkpoint was saved yet"
            )
            raise StorageError(
                f"cannot write in {self.directory}: {error.strerror}; {checkpoint_status}. "
                "Free some disk space, and the same command resumes."
            ) from error

    def checkpoints(self, name: str) -> Checkpoints:
        """Return the checkpoints of the stage called `name`."""
        return Checkpoints.of(self.directory, name)

    def check_inputs(
        self,
        make_fingerprints: Callable[[], Mapping[str, Fingerprint]],
        components: AbstractComponents | None = None,
        spec: Mapping[str, Any] | None = None,
    ) -> None:
        """Record what a new run is trained on, or check that a resumed run's inputs match.

        Args:
            make_fingerprints: Returns the inputs' fingerprints by name, such as
                `{"data": fingerprint_arrays(data)}`. Only process 0 calls it.
            components: The user's custom components. config.json records their names.
            spec: With `components`, the sizes that a loader needs. config.json records them.

        Raises:
            InputError: The run has a checkpoint, and the named inputs or components have changed.
        """

        def check() -> bool:
            has_checkpoint = any(stage.steps for stage in self._list_stages())
            saved = read_config(self.directory)
            if components and has_checkpoint:
                components.check_saved(saved, self.directory)
            options = {"has_checkpoint": has_checkpoint, "record": not self.evaluate_only}
            check_inputs(self.directory, make_fingerprints(), **options)
            if components is None:
                return True
            repairs_data = not has_checkpoint or saved.get("spec", {}).get("repairs_data", False)
            if not self.evaluate_only:
                full_spec = {**(spec or {}), "repairs_data": repairs_data}
                record_model(self.directory, components.get_names(), full_spec)
            return repairs_data

        self.repairs_data = bool(run_on_primary(check, like=False))

    def _list_stages(self) -> list[Checkpoints]:
        return [Checkpoints(path) for path in sorted(self.directory.glob("checkpoints/*"))]

    def dataset(self, name: str, collect: Callable[[], Trajectories]) -> Trajectories:
        """Collect and save a dataset on the first start, and read it when the run resumes.

        Args:
            name: The file is NAME.npz, in the run directory.
            collect: Returns the dataset. Only process 0 calls it.

        Returns:
            The dataset, in every process.
        """
        path = self.directory / f"{name}.npz"

        def load_or_collect() -> Trajectories:
            if path.exists():
                with convert_read_errors(
                    path
                ):  # its flags are exact, so `load`'s corrections are not needed
                    return Trajectories.from_arrays(**read_arrays(path, _DATASET_KEYS))
            data = collect()
            with atomic_path(path) as temporary_path:
                data.save(temporary_path)
            return data

        if jax.process_count() == 1:
            return load_or_collect()

        def load_arrays() -> list[Any]:
            data = load_or_collect()
            optional = data.rewards, data.terminated, data.origin
            optional = [np.zeros(0) if array is None else array for array in optional]
            return [data.observations, data.actions, data.terminals, *optional]

        *arrays, origin = broadcast_arrays(load_arrays, ranks=(2, 2, 1, 1, 1, 1))
        outcomes = [array if len(array) else None for array in arrays[3:]]
        data = Trajectories.from_arrays(*arrays[:3], *outcomes)
        return replace(data, origin=jnp.asarray(origin)) if len(origin) else data

    def train(
        self,
        name: str,
        stage: Stage,
        evaluate: Callable[[PyTree], Mapping[str, float]] | None = None,
    ) -> PyTree:
        """Run a stage's remaining updates, with logging and checkpoints.

        Args:
            name: Name of the stage.
            stage: The stage, with its initial state.
            evaluate: `evaluate(state)` returns metrics to log. It is called five times in the
                stage.

        Returns:
            The final state.

        Raises:
            KeyboardInterrupt, SystemExit: Ctrl-C or SIGTERM came, and the state has been saved.
            DivergedError: A metric or the state is not finite. No checkpoint holds that state.
        """
        return train_together(name, [Job(self, stage, evaluate)])[0]

    def resume(self, name: str, stage: Stage) -> tuple[int, Stage]:
        """Restore a stage from its newest valid checkpoint, if it has one.

        Args:
            name: Name of the stage.
            stage: The stage, with its initial state.

        Returns:
            The number of saved updates, and the stage with the restored state.
        """
        checkpoints = self.checkpoints(name)

        def restore() -> tuple[int, dict]:
            start, state = 0, stage.state
            if checkpoints.steps or (self.evaluate_only and stage.steps):
                start, arrays = checkpoints.read_newest()
                state = checkpoints.restore(state, arrays)
            if not self.evaluate_only:
                checkpoints.rename_damaged(start)
                self.log.rewind(name, start)
            return start, get_named_arrays(state)

        start, arrays = run_on_primary(restore, like=(0, get_named_arrays(stage.state)))
        self.resumed_from += int(start)
        steps = 0 if self.evaluate_only else stage.steps
        self.updates += max(int(start), steps)
        state = checkpoints.restore(stage.state, arrays)
        return int(start), replace(stage, state=state, steps=steps)

    def report(self, results: Mapping[str, Any]) -> dict[str, Any]:
        """Write results.json. Earlier results for the same number of updates are kept.

        Args:
            results: JSON-serialisable results, by name.

        Returns:
            The file's contents, which include `updates`, `resumed_from` and `devices`.
        """
        path = self.directory / "results.json"
        previous = {}
        with suppress(FileNotFoundError, ValueError):  # a damaged file must not block the new one
            previous = json.loads(path.read_bytes())
        report = {
            **(previous if previous.get("updates") == self.updates else {}),
            **results,
            "updates": self.updates,
            "resumed_from": self.resumed_from,
            "devices": self.devices or previous.get("devices", jax.device_count()),
        }
        if is_primary_process():
            write_json(path, report)
        return report


class Job(NamedTuple):
    """One seed's arguments to `Run.train`.

    Attributes:
        run: The seed's open run.
        stage: The stage, with its initial state.
        evaluate: `evaluate(state)` returns metrics to log.
    """

    run: Run
    stage: Stage
    evaluate: Callable[[PyTree], Mapping[str, float]] | None = None


def train_together(name: str, jobs: Sequence[Job]) -> list[PyTree]:
    """`Run.train` for several seeds, in one compiled program. Their stages differ only in arrays.

    Seeds that were saved at different updates train in separate groups. If one diverges, the
    others in its group finish the stage before the error is raised.

    Args:
        name: Name of the stage.
        jobs: One for each seed.

    Returns:
        Each seed's final state.
    """
    starts, stages = zip(*(job.run.resume(name, job.stage) for job in jobs), strict=True)
    states = [stage.state for stage in stages]
    for start in sorted({start for start in starts if start < stages[0].steps}):
        group = [index for index, seed_start in enumerate(starts) if seed_start == start]
        optimize = stages[0].steps > MAX_UNOPTIMIZED_STEPS
        stepper = Stepper(*(stages[index] for index in group), step=start, optimize=optimize)
        trained = _train_group(name, stepper, [jobs[index] for index in group])
        for index, state in zip(group, trained, strict=True):
            states[index], jobs[index].run.devices = state, stepper.mesh.size
    return states


def _train_group(name: str, stepper: Stepper, jobs: Sequence[Job]) -> list[PyTree]:
    steps, saved_at = jobs[0].stage.steps, time.monotonic()
    records = RECORDS * math.ceil(steps / RECORDS / MAX_RECORD_STEPS)
    milestones = _get_even_steps(steps, MILESTONES)
    diverged: dict[Run, str] = {}
    histories: dict[Run, list[dict[str, Any]]] = {}  # for `check_records`

    def is_save_due() -> bool:
        return stepper.step in milestones or time.monotonic() - saved_at > MAX_UNSAVED_SECONDS

    def record(bar: tqdm, means: list[dict[str, float]], states: list[PyTree] | None) -> None:
        nonlocal saved_at
        stop, finite_jobs = stepper.step, []
        for job, metrics, state in zip(jobs, means, states or [None] * len(jobs), strict=True):
            if not (all(map(math.isfinite, metrics.values())) and _is_finite(state)):
                diverged.setdefault(
                    job.run, _describe_divergence(name, stop, job.run.checkpoints(name))
                )
            if job.run not in diverged:
                finite_jobs.append((job, metrics, state))
        for job, metrics, state in finite_jobs:
            if job.evaluate and stop in milestones:
                metrics |= job.evaluate(state)
            # The record goes first: one too many is rewound, but one too few is lost.
            new_record = {"stage": name, "step": stop, **metrics}
            if job.stage.check_records and job.run not in histories:
                histories[job.run] = [old for old in job.run.log.read() if old["stage"] == name]
            job.run.log.append(new_record)
            if job.stage.check_records:
                histories[job.run].append(new_record)
                job.stage.check_records(histories[job.run])
        bar.set_postfix(
            {key: fmean(seed_means[key] for seed_means in means) for key in means[0]}, refresh=False
        )
        if states is not None:
            for job, _, state in finite_jobs:
                job.run.checkpoints(name).save(stop, state)
            saved_at = time.monotonic()
        if diverged and (stop == steps or not finite_jobs):
            advice = " Resume each other seed alone, with --seed N --out its subdirectory."
            raise DivergedError(next(iter(diverged.values())) + (advice if finite_jobs else ""))

    def save(states: list[PyTree]) -> None:
        for job, state in zip(jobs, states, strict=True):
            checkpoints = job.run.checkpoints(name)
            if job.run not in diverged and _is_finite(state):
                if stepper.step > max(checkpoints.steps, default=0):
                    checkpoints.save(stepper.step, state)
                tqdm.write(f"Saved update {stepper.step} in {checkpoints.directory}", sys.stderr)

    bar_options = {
        "mininterval": 0.1 if sys.stderr.isatty() else 30,
        "disable": not is_primary_process(),
    }
    bar = tqdm(desc=name, initial=stepper.step, total=steps, **bar_options)
    with defer_signals() as is_interrupted, bar, announce_compilations():
        try:
            for stop in _get_even_steps(steps, records):
                if stop > stepper.step and not is_interrupted():
                    means = stepper.advance(stop, bar.update, is_interrupted)
                    if stepper.step == stop:
                        states = stepper.states() if run_on_primary(is_save_due, False) else None
                        run_on_primary(partial(record, bar, means, states))
        except SimulatorError:
            # After an interrupt, the error only means that the same signal stopped the workers.
            if jax.process_count() > 1 or not is_interrupted():
                raise
        if is_interrupted():
            run_on_primary(partial(save, stepper.states()))
    return stepper.states()


def _is_finite(state: PyTree) -> bool:
    """Check on the host, where a checkpoint needs the arrays anyway and nothing compiles."""
    return all(np.isfinite(array).all() for array in get_named_arrays(state).values())


def _get_even_steps(steps: int, count: int) -> list[int]:
    """Up to `count` evenly spaced update counts, ending at `steps`."""
    return sorted({-(-steps * index // count) for index in range(1, count + 1)})


def _describe_divergence(name: str, step: int, checkpoints: Checkpoints) -> str:
    return (
        f"the {name} loss or weights became non-finite by update {step}; "
        f"{_describe_last_checkpoint(checkpoints)}. Use a lower learning rate and a new directory."
    )


def _describe_last_checkpoint(checkpoints: Checkpoints) -> str:
    if not checkpoints.steps:
        return f"no checkpoint had been saved in {checkpoints.directory} yet"
    return f"the last good checkpoint is {checkpoints.directory / str(checkpoints.steps[-1])}"
