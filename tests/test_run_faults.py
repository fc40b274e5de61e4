"""Training progress is preserved after signals, full disks and file corruption."""

import os
import pickle
import random
import resource
import shutil
import signal
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from helpers import assert_identical
from walks import CONFIG, make_stage, read_files, train_walk

from toolkit.errors import InputError, SimulatorError, StorageError
from toolkit.run import Checkpoints, Refresh, Run, Seeds, Stage, checkpoint_formats, read_config


@pytest.mark.parametrize("workers_exit", [False, True])
@pytest.mark.parametrize(
    ("signal_number", "expected_exception"),
    [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)],
)
def test_signal_saves_checkpoint_before_exit(
    signal_number, expected_exception, workers_exit, tmp_path, capsys
):
    def collect(count, key):
        if count == 12:
            os.kill(os.getpid(), signal_number)
            if workers_exit:
                raise SimulatorError("a worker has died")
        return jnp.ones(3)

    default_handler = (
        signal.default_int_handler if signal_number == signal.SIGINT else signal.SIG_DFL
    )
    previous_handler = signal.signal(
        signal_number, default_handler
    )  # a shell's background jobs ignore Ctrl-C
    with pytest.raises(expected_exception):
        train_walk(
            tmp_path / "interrupted",
            replace(make_stage(1000), refresh=Refresh(13, lambda s: s["n"], collect)),
        )
    assert signal.signal(signal_number, previous_handler) == default_handler
    resumed, run = train_walk(tmp_path / "interrupted", make_stage(1000))
    assert 12 <= run.resumed_from <= 20  # the first regular checkpoint is at 200
    assert f"Saved update {run.resumed_from} " in capsys.readouterr().err
    assert_identical(resumed, train_walk(tmp_path / "uninterrupted", make_stage(1000))[0])


def truncate_file(path, rng):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def flip_random_bit(path, rng):
    content = bytearray(path.read_bytes())
    content[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
    path.write_bytes(content)


@pytest.mark.parametrize(
    "corrupt_file", [truncate_file, flip_random_bit, lambda path, rng: path.unlink()]
)
def test_read_newest_returns_valid_checkpoint_after_any_file_corruption(corrupt_file, tmp_path):
    rng, original = random.Random(0), Checkpoints(tmp_path / "original")
    trees = {step: {"x": np.random.default_rng(step).random(5000)} for step in (1, 2)}
    for step, tree in trees.items():
        original.save(step, tree)
    restored_steps = set()
    for path in sorted(read_files(original.directory / "2")):
        if path.stat().st_size:
            copy = shutil.copytree(original.directory, tmp_path / "copy")
            corrupt_file(copy / path.relative_to(original.directory), rng)
            step, arrays = Checkpoints(copy).read_newest()
            assert_identical(arrays, trees[step])
            restored_steps.add(step)
            shutil.rmtree(copy)
    assert 1 in restored_steps


def test_run_resumes_before_corrupt_checkpoint_and_keeps_it(tmp_path, capsys):
    expected, run = train_walk(tmp_path, make_stage())
    records, checkpoint_directory = run.log.read(), tmp_path / "checkpoints/walk"
    (checkpoint_directory / "20/arrays.npz").write_text("")
    resumed, run = train_walk(tmp_path, make_stage())
    assert (
        f"Using update 16, since the checkpoint {checkpoint_directory}/20 is damaged"
        in capsys.readouterr().err
    )
    assert run.resumed_from == 16 and run.log.read() == records
    assert_identical(resumed, expected)
    assert sorted(path.name for path in checkpoint_directory.iterdir()) == [
        "12",
        "16",
        "20",
        "20.damaged",
    ]


def test_run_without_valid_checkpoint_modifies_no_file(tmp_path):
    train_walk(tmp_path, make_stage())
    for path in tmp_path.glob("checkpoints/walk/*/arrays.npz"):
        path.write_text("")
    before = read_files(tmp_path)
    with pytest.raises(
        InputError, match="walk/20 is damaged, and there is no earlier valid checkpoint"
    ):
        train_walk(tmp_path, make_stage())
    assert read_files(tmp_path) == before


def test_os_error_does_not_mark_checkpoint_as_corrupt(tmp_path):
    train_walk(tmp_path, make_stage())
    archive = tmp_path / "checkpoints/walk/20/arrays.npz"
    archive.unlink()
    archive.symlink_to(archive)
    with pytest.raises(InputError, match=r"cannot read the checkpoint .*walk/20: Too many levels"):
        train_walk(tmp_path, make_stage())
    assert Checkpoints.of(tmp_path, "walk").steps == [12, 16, 20]


def test_read_does_not_skip_newer_format(tmp_path, monkeypatch):
    Checkpoints(tmp_path).save(1, {"x": jnp.ones(1)})
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint_formats, "FORMAT_VERSION", 3)
        Checkpoints(tmp_path).save(2, {"x": jnp.ones(1)})
    with pytest.raises(InputError, match="format 3"):
        Checkpoints(tmp_path).read()


@pytest.mark.parametrize("size_limit", [100, 20_000])  # below the log or checkpoint size
def test_full_disk_error_names_last_valid_checkpoint(size_limit, tmp_path):
    def update(state, inputs, key):
        return state + jax.random.normal(key, state.shape), {"loss": state[0]}

    def limit_file_size(state):
        if len(run.log.read()) == 11:
            resource.setrlimit(resource.RLIMIT_FSIZE, (size_limit, limits[1]))
        return {}

    large_stage = Stage(update, jnp.zeros(50_000), None, 20, jax.random.key(0))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(
        StorageError, match=r"last good checkpoint is .*walk/8\. Free some disk space"
    ):
        try:
            with Seeds(tmp_path / "full", CONFIG | {"seed": 0}) as seeds:
                (run := seeds.runs[0]).train("walk", large_stage, limit_file_size)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(path.name for path in run.checkpoints("walk").directory.iterdir()) == ["4", "8"]
    with Run(tmp_path / "full", CONFIG | {"seed": 0}) as run:
        assert_identical(
            run.train("walk", large_stage), train_walk(tmp_path / "unlimited", large_stage)[0]
        )


def test_loading_unpickles_nothing(tmp_path, monkeypatch):
    train_walk(tmp_path, make_stage())
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.setattr(pickle, name, lambda *_, **__: pytest.fail("pickle was called"))
    assert train_walk(tmp_path, make_stage())[1].resumed_from == 20


def test_memory_is_bounded_over_many_chunks_and_saves(tmp_path):
    sizes, state = [], jnp.zeros(2**22)  # 16 MB, which every record copies

    def record_memory(state):
        sizes.append((psutil.Process().memory_info().rss, len(jax.live_arrays())))
        return {}

    counter_stage = Stage(
        lambda x, *_: (x + 1, {"loss": x[0]}), state, None, 500, jax.random.key(0)
    )
    train_walk(tmp_path, counter_stage, record_memory)
    assert sizes[-1][1] == sizes[1][1]
    assert sizes[-1][0] - sizes[1][0] < 8 * state.nbytes  # over 30 records and 3 saves


def test_evaluate_only_performs_no_update_and_requires_checkpoint(tmp_path):
    train_walk(tmp_path / "run", make_stage(10))
    with Run(tmp_path / "run", CONFIG | {"rate": 9}, ["rate"], evaluate_only=True) as run:
        assert read_config(run.directory)["rate"] == CONFIG["rate"]
        assert run.train("walk", make_stage(20))["n"] == 10 == run.report({})["updates"]
        assert run.checkpoints("walk").steps[-1] == 10
        with pytest.raises(InputError, match="there is no checkpoint"):
            run.train("later", make_stage())
    with pytest.raises(InputError, match="not a run directory"):
        Run(tmp_path / "typo", CONFIG, evaluate_only=True)
    assert not (tmp_path / "typo").exists()
