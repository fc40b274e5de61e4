"""A run's metrics in TensorBoard, or in Weights & Biases."""

import os
import struct
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from toolkit.config import Tracker
from toolkit.errors import InputError, require, require_extra
from toolkit.run.files import atomic_path

_MODULES = {"tensorboard": "tensorboardX", "wandb": "wandb"}
_EVENT_HEADER = struct.Struct("<Q4x")  # TFRecord: the payload's length, and that length's CRC
_EVENT_CRC_SIZE = 4


class Mirror(NamedTuple):
    """What a tracker does when metrics.jsonl changes.

    Attributes:
        append: Takes a new record. Its metrics are named STAGE/NAME.
        rewind: Takes a stage and a step, and discards the stage's later records.
    """

    append: Callable[[dict[str, Any]], None] = lambda record: None
    rewind: Callable[[str, int], None] = lambda stage, step: None


def check_tracker(name: Tracker | None) -> None:
    """Raise `InputError` if the tracker `name` is unknown or not installed. None is valid."""
    if name is not None:
        require(name in _MODULES, f"unknown tracker '{name}': choose from {', '.join(_MODULES)}")
        require_extra(name, _MODULES[name])


def open_tracker(
    name: Tracker, run_directory: Path, config: Mapping[str, Any]
) -> AbstractContextManager[Mirror]:
    """Start a tracker for a run.

    Args:
        name: "tensorboard" or "wandb".
        run_directory: The run directory.
        config: The run's settings, which Weights & Biases records.

    Returns:
        A context manager that yields the callbacks for `MetricsLog.mirror`.
    """
    library = import_module(_MODULES[name])
    return (
        _open_wandb(library, run_directory, config)
        if name == "wandb"
        else _open_tensorboard(library, run_directory)
    )


@contextmanager
def _open_tensorboard(library: Any, run_directory: Path) -> Iterator[Mirror]:
    """It writes in this thread: `SummaryWriter`'s thread would die on a full disk, and deadlock."""

    directory, events, writer = run_directory / "tensorboard", library.event_file_writer, None

    def append(record: dict[str, Any]) -> None:
        nonlocal writer
        writer = writer or events.EventsWriter(str(directory / "events"), f".{time.time_ns()}")
        for name, value in _name_metrics(record).items():
            event_fields = {"wall_time": time.time(), "step": record["step"]}
            scalar = library.summary.scalar(name, value)
            writer.write_event(events.event_pb2.Event(summary=scalar, **event_fields))
        writer.flush()

    def close() -> None:
        nonlocal writer
        if writer:
            with suppress(OSError):  # `append` has raised it already
                writer.close()
        writer = None

    def rewind(stage: str, step: int) -> None:
        """TensorBoard's purge event would also discard the other stages' subsequent steps."""
        close()
        for path in directory.glob("events.out.tfevents.*[0-9]"):
            _discard_events(events.event_pb2.Event, path, stage, step)

    directory.mkdir(exist_ok=True)
    try:
        yield Mirror(append, rewind)
    finally:
        close()


def _discard_events(event_type: Any, path: Path, stage: str, step: int) -> None:
    """Rewrite an event file without the stage's scalars after `step`, or a partial last event."""
    content, kept_events, offset = path.read_bytes(), [], 0
    while (start := offset + _EVENT_HEADER.size) <= len(content):
        end = start + _EVENT_HEADER.unpack_from(content, offset)[0]
        if end + _EVENT_CRC_SIZE > len(content):
            break
        event = event_type.FromString(content[start:end])
        in_stage = any(value.tag.startswith(f"{stage}/") for value in event.summary.value)
        if not (in_stage and event.step > step):
            kept_events.append(content[offset : end + _EVENT_CRC_SIZE])
        offset = end + _EVENT_CRC_SIZE
    if sum(map(len, kept_events)) < len(content):
        with atomic_path(path) as temporary_path:
            temporary_path.write_bytes(b"".join(kept_events))


@contextmanager
def _open_wandb(library: Any, run_directory: Path, config: Mapping[str, Any]) -> Iterator[Mirror]:
    def mirror(record: dict[str, Any]) -> None:
        axis = f"{record['stage']}/step"  # each stage has a separate update count
        run.define_metric(f"{record['stage']}/*", step_metric=axis)
        run.log(_name_metrics(record) | {axis: record["step"]})

    try:
        run = library.init(
            project=os.getenv("WANDB_PROJECT", "successor-toolkit"),
            name="/".join(run_directory.parts[-2:]),
            dir=run_directory,
            config=dict(config),
            reinit="create_new",  # one for each seed
        )
    except library.Error as error:
        raise InputError(f"Weights & Biases: {error} WANDB_MODE=offline needs no login.") from error
    try:
        yield Mirror(mirror)  # each start is a new run there, so no step repeats
    finally:
        run.finish(exit_code=int(sys.exception() is not None))


def _name_metrics(record: Mapping[str, Any]) -> dict[str, float]:
    metrics = {name: value for name, value in record.items() if name not in ("stage", "step")}
    return {f"{record['stage']}/{name}": value for name, value in metrics.items()}
