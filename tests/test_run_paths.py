"""Runs and checkpoints work on any path, with any PyTree, without data loss."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_identical
from walks import CONFIG, make_stage, read_files, train_walk

from recipes.configs.dataset import PRESETS
from toolkit.cli import parse_arguments
from toolkit.errors import InputError, StorageError
from toolkit.run import Checkpoints, Run, Seeds, Stage, checkpoints, read_config

FORMAT_1 = Path(__file__).parent / "format_1/td_aug/checkpoints/policy"
NAMES = ["lr[0.01]", "a*b?", "a\\b", "gs:", "a.__lock", "é 中\n#%20", os.fsdecode(b"\xff"), "~x"]


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    return train_walk(tmp_path_factory.mktemp("run"), make_stage())[0]


@pytest.mark.parametrize("name", NAMES, ids=ascii)
def test_run_is_extended_on_any_path(name, uninterrupted, tmp_path):
    train_walk(tmp_path / name / name, make_stage(10))
    state, run = train_walk(tmp_path / name / name, make_stage())
    assert run.resumed_from == 10 and [path.name for path in tmp_path.iterdir()] == [name]
    assert_identical(state, uninterrupted)


@pytest.mark.parametrize("name", NAMES, ids=ascii)
def test_format_1_is_read_on_any_path(name, tmp_path):
    copy = shutil.copytree(FORMAT_1, tmp_path / name)
    assert_identical(Checkpoints(copy).read(), Checkpoints(FORMAT_1).read())


def test_format_1_that_orbax_left_unmerged_is_recovered(tmp_path):
    copy = shutil.copytree(FORMAT_1, tmp_path / "lr[0.01]")
    (copy / "200/manifest.ocdbt").unlink()
    shutil.rmtree(copy / "200/d")
    assert_identical(Checkpoints(copy).read(), Checkpoints(FORMAT_1).read())


def test_corrupt_format_1_falls_back_to_previous_checkpoint(tmp_path):
    for step in ("1", "2"):
        shutil.copytree(FORMAT_1 / "200", tmp_path / step)
    (tmp_path / "2/manifest.ocdbt").write_text("")
    assert Checkpoints(tmp_path).read_newest()[0] == 1


def test_tilde_is_expanded(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    with Seeds("~/run", CONFIG | {"seed": 0}, count=1) as seeds:
        seeds.runs[0].train("walk", make_stage())
    assert os.listdir() == ["home"] and read_config("~/run/seed0")["seed"] == 0  # noqa: PTH208
    assert Checkpoints.of("~/run/seed0", "walk").read()["n"] == 20


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("gs://bucket/run", "is a URL"),
        (Path("s3://bucket/run"), "is a URL"),
        ("a\0b", "null character"),
        ("x" * 300, "too long"),
        ("/".join(["x" * 200] * 20), "too long"),
    ],
    ids=["url", "url_as_path", "null", "long_name", "long_path"],
)
def test_run_rejects_unsupported_path_before_writing(path, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        Run(path, CONFIG)
    assert not read_files(tmp_path)


@pytest.mark.parametrize(
    ("data", "expected"), [("seed0.npz", "seed0"), ("quick.npz", "quick"), ("/", "unnamed")]
)
def test_default_directory_is_inside_runs(data, expected):
    assert parse_arguments(PRESETS, ["--data", data]).directory == Path("runs") / expected


def test_failed_checkpoint_verification_keeps_older_checkpoints(tmp_path, monkeypatch):
    def write_truncated(directory, arrays):
        write_checkpoint(directory, arrays)
        os.truncate(directory / "arrays.npz", 100)

    saved, write_checkpoint = Checkpoints(tmp_path), checkpoints.write_checkpoint
    (tmp_path / "notes.old").mkdir()
    for step in (1, 2, 3):
        saved.save(step, jnp.full(2, step))
    before = read_files(tmp_path)
    monkeypatch.setattr(checkpoints, "write_checkpoint", write_truncated)
    with pytest.raises(StorageError, match="update 4 could not be read back"):
        saved.save(4, jnp.full(2, 4))
    assert read_files(tmp_path) == before and (tmp_path / "notes.old").exists()


@pytest.mark.parametrize(
    "tree",
    [
        {"empty": jnp.zeros((0, 3)), "scalar": jnp.array(True)},
        {"a.b": jnp.ones(2), "a": {"b": jnp.zeros(2)}},
        {"a": [jnp.ones(1)], "a.0": jnp.zeros(3), "header": jnp.ones(1), "x/y\0": jnp.ones(1)},
        {"half": jnp.arange(3, dtype=jnp.bfloat16), "byte": jnp.ones((), jnp.float8_e5m2)},
        {"transposed": np.arange(6, dtype="f4").reshape(2, 3).T},
        {},
    ],
    ids=["empty", "colliding", "odd_names", "small_floats", "fortran_order", "no_arrays"],
)
def test_any_tree_is_restored(tree, tmp_path):
    Checkpoints(tmp_path).save(1, tree)
    restored = Checkpoints(tmp_path).restore(jax.tree.map(jnp.zeros_like, tree))
    assert_identical(restored, tree)
    assert [x.dtype for x in jax.tree.leaves(restored)] == [x.dtype for x in jax.tree.leaves(tree)]


def test_part_of_a_colliding_tree_is_restored(tmp_path):
    Checkpoints(tmp_path).save(1, {"a.b": jnp.array(1), "a": {"b": jnp.array(2)}})
    assert Checkpoints(tmp_path).restore({"a": {"b": jnp.array(0)}})["a"]["b"] == 2


def test_x64_state_keeps_its_precision_through_a_resume(tmp_path):
    def update(total, inputs, key):
        return total + 1e-12, {"loss": total}

    with jax.enable_x64(True):
        counter = Stage(update, jnp.ones(()), None, 5, jax.random.key(0))
        train_walk(tmp_path, counter)
        total, run = train_walk(tmp_path, replace(counter, steps=10))
        assert run.resumed_from == 5 and float(total) - 1 == pytest.approx(1e-11, rel=1e-3)


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text + "\n \n",
        lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n"),
        str.strip,
        lambda text: text + "\0" * 9,
    ],
    ids=["blank_lines", "bom_and_crlf", "no_final_newline", "power_loss"],
)
def test_edited_metrics_lose_no_record(edit, tmp_path):
    train_walk(tmp_path, make_stage(10))
    path = tmp_path / "metrics.jsonl"
    path.write_bytes(edit(path.read_text()).encode())
    assert [record["step"] for record in train_walk(tmp_path, make_stage())[1].log.read()] == [
        *range(1, 21)
    ]


def test_corrupt_metrics_line_is_named_and_kept(tmp_path):
    train_walk(tmp_path, make_stage(10))
    path = tmp_path / "metrics.jsonl"
    path.write_text("a note\n" + path.read_text())
    with pytest.raises(InputError, match=r"line 1 of .*metrics\.jsonl"):
        train_walk(tmp_path, make_stage())
    assert path.read_text().count("\n") == 11
