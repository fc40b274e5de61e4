"""Metrics are written to TensorBoard's and Weights & Biases' log files."""

import struct

import pytest
from tensorboardX.proto.event_pb2 import Event
from walks import CONFIG, make_stage
from wandb.proto.wandb_internal_pb2 import Record

from toolkit.errors import InputError
from toolkit.run import Run, Seeds


def train_two_seeds(run_directory, tracker):
    with Seeds(run_directory, CONFIG | {"seed": 0}, count=2, tracker=tracker) as seeds:
        for seed, run in seeds.runs.items():
            run.train("walk", make_stage(5 + seed))


def parse_messages(content, header, trailer=0):
    """Yield the messages in `content`, each of which follows a `header` with its length."""
    while content:
        (size,), start = struct.unpack_from(header, content), struct.calcsize(header)
        yield content[start : start + size]
        content = content[start + size + trailer :]


def test_tensorboard_records_metrics_of_each_seed(tmp_path):
    train_two_seeds(tmp_path, "tensorboard")
    for seed in (0, 1):
        (path,) = tmp_path.glob(f"seed{seed}/tensorboard/events*")
        events = map(Event.FromString, parse_messages(path.read_bytes(), "<Q4x", 4))
        scalars = [
            (value.tag, event.step, value.simple_value)
            for event in events
            for value in event.summary.value
        ]
        assert scalars == [("walk/loss", step, step) for step in range(1, 6 + seed)]


def test_wandb_records_metrics_offline(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    train_two_seeds(tmp_path, "wandb")
    for seed in (0, 1):
        (path,) = tmp_path.glob(f"seed{seed}/wandb/offline-run-*/*.wandb")
        records = map(Record.FromString, parse_messages(path.read_bytes()[7:], "<4xHx"))
        items = [item for record in records for item in record.history.item]
        losses = [item.value_json for item in items if "walk/loss" in (item.key, *item.nested_key)]
        assert list(map(float, losses)) == list(range(1, 6 + seed))


def test_missing_tracker_raises_before_directory_is_created(tmp_path, monkeypatch):
    monkeypatch.setattr("toolkit.errors.find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"pip install -e '.\[wandb\]'"):
        Run(tmp_path / "run", CONFIG, tracker="wandb")
    assert not any(tmp_path.iterdir())


def test_tensorboard_repeats_no_step_after_a_resume(tmp_path):
    def interrupt(state):
        if state["n"] == 12:
            raise KeyboardInterrupt
        return {}

    with pytest.raises(KeyboardInterrupt), Run(tmp_path, CONFIG, tracker="tensorboard") as run:
        run.train("first", make_stage())
        run.train("walk", make_stage(), interrupt)
    with Run(tmp_path, CONFIG, tracker="tensorboard") as run:
        run.train("first", make_stage())
        run.train("walk", make_stage())
    contents = [path.read_bytes() for path in sorted(tmp_path.glob("tensorboard/*"))]
    events = [
        Event.FromString(frame) for data in contents for frame in parse_messages(data, "<Q4x", 4)
    ]
    steps = [(value.tag, event.step) for event in events for value in event.summary.value]
    assert steps == [(f"{name}/loss", step) for name in ("first", "walk") for step in range(1, 21)]
