import json
import os
import subprocess
import sys
from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_identical
from walks import CONFIG, make_stage, read_files, train_walk, update_walk

from toolkit.errors import DivergedError, InputError
from toolkit.run import Checkpoints, Run, checkpoint_formats, read_config


def test_inputs_are_prepared_once_and_only_if_updates_remain(tmp_path):
    calls = []
    noiseless_stage = replace(
        make_stage(), prepare=lambda inputs: calls.append(inputs) or 0 * inputs
    )
    for _ in range(2):
        np.testing.assert_array_equal(train_walk(tmp_path, noiseless_stage)[0]["x"], 0)
    assert len(calls) == 1


def test_metrics_are_means_and_checkpoints_are_spaced(tmp_path):
    _, run = train_walk(tmp_path, make_stage(100), lambda state: {"score": int(state["n"])})
    records = run.log.read()
    assert [(r["step"], r["loss"]) for r in records] == [(n, n - 0.5) for n in range(2, 101, 2)]
    assert [r["score"] for r in records if "score" in r] == [20, 40, 60, 80, 100]
    assert run.checkpoints("walk").steps == [60, 80, 100]
    assert run.report({"a": 1}) == {"a": 1, "updates": 100, "resumed_from": 0, "devices": 1}
    assert json.loads((tmp_path / "config.json").read_text())["packages"]["jax"] == jax.__version__


def test_resumed_run_matches_uninterrupted_run(tmp_path):
    def interrupt(state):
        if state["n"] == 12:
            raise KeyboardInterrupt
        return {}

    expected, uninterrupted_run = train_walk(tmp_path / "uninterrupted", make_stage())
    with pytest.raises(KeyboardInterrupt):
        train_walk(tmp_path / "interrupted", make_stage(), interrupt)
    # Simulate the partial files that a kill during each kind of write produces.
    with (tmp_path / "interrupted/metrics.jsonl").open("a") as log:
        log.write('{"stage": "wa')
    for name in ("12.partial", "12.orbax-checkpoint-tmp", "4.old"):
        (tmp_path / "interrupted/checkpoints/walk" / name).mkdir()
        (tmp_path / "interrupted/checkpoints/walk" / name / "half").touch()

    resumed, run = train_walk(tmp_path / "interrupted", make_stage())
    assert run.resumed_from == 8
    assert_identical(resumed, expected)
    assert run.log.read() == uninterrupted_run.log.read()
    assert sorted(path.name for path in run.checkpoints("walk").directory.iterdir()) == [
        "12",
        "16",
        "20",
    ]


def test_more_steps_extend_run_and_invalidate_results(tmp_path):
    train_walk(tmp_path / "extended", make_stage(10))[1].report({"old": 1})
    assert train_walk(tmp_path / "extended", make_stage(10))[1].report({"new": 2})["old"] == 1
    extended, run = train_walk(tmp_path / "extended", make_stage(20))
    assert_identical(extended, train_walk(tmp_path / "uninterrupted", make_stage(20))[0])
    assert run.report({}) == {"updates": 20, "resumed_from": 10, "devices": 1}


def test_chunks_compile_once_and_take_the_data_as_an_argument(tmp_path, caplog):
    traces = []

    def update(state, inputs, key):
        traces.append(isinstance(inputs, jax.core.Tracer))
        return update_walk(state, inputs, key)

    with jax.log_compiles():
        train_walk(tmp_path, make_stage(1003, update))
    assert traces == [True] and caplog.text.count("Compiling jit(_run_updates)") == 1


def test_state_may_contain_keys_and_functions(tmp_path, key):
    def update(state, inputs, key):
        return state | {"key": jax.random.split(state["key"])[0]}, {}

    state = {"key": key, "network": eqx.nn.MLP(1, 1, 2, 1, key=key)}
    first = train_walk(tmp_path, replace(make_stage(5, update), state=state))[0]
    restored = train_walk(tmp_path, replace(make_stage(5, update), state=state))[0]
    assert first["key"] == restored["key"] != key
    assert restored["network"](jnp.ones(1)) == state["network"](jnp.ones(1))


@pytest.mark.parametrize("fault", ["loss", "weights"])
def test_divergence_stops_run_and_keeps_last_finite_checkpoint(fault, tmp_path):
    def update(state, inputs, key):
        state, metrics = update_walk(state, inputs, key)
        nan_offset = jnp.where(state["n"] == 12, jnp.nan, 0)
        if fault == "loss":
            return state, {"loss": metrics["loss"] + nan_offset}
        return state | {"x": state["x"] + nan_offset}, metrics

    with pytest.raises(
        DivergedError, match=r"by update 12; the last good checkpoint is .*walk/8\."
    ):
        train_walk(tmp_path, make_stage(20, update))
    saved = Checkpoints(tmp_path / "checkpoints/walk").read()
    assert saved["n"] == 8 and np.isfinite(saved["x"]).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rate": 0.2}, r"rate \(0.1 there, 0.2 here\)$"),
        ({"walk": {"steps": 10, "widths": (1, 3)}}, r"walk.steps \(20 there.*walk.widths"),
    ],
)
def test_run_names_changed_settings_and_modifies_no_file(change, message, tmp_path):
    train_walk(tmp_path, make_stage())
    before = read_files(tmp_path)
    with pytest.raises(InputError, match=message):
        Run(tmp_path, CONFIG | change)
    assert read_files(tmp_path) == before


def test_run_accepts_changed_steps_free_fields_and_package_versions(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"packages": {"jax": "0.1"}}))
    with Run(tmp_path, {"rate": 5, "walk": {"steps": 30, "widths": [1, 2]}}, free=["rate"]):
        assert read_config(tmp_path)["walk"]["steps"] == 30


def test_step_count_can_be_reduced_to_completed_updates(tmp_path):
    train_walk(tmp_path, make_stage())
    with Run(tmp_path, CONFIG | {"walk": {"steps": 10**9, "widths": (1, 2)}}):
        pass
    assert train_walk(tmp_path, make_stage())[1].resumed_from == 20


@pytest.mark.parametrize("name", ["thesis.tex", "config.json"])
def test_run_rejects_directory_with_unrelated_files(name, tmp_path):
    (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match="not a run directory"):
        Run(tmp_path, CONFIG)
    assert read_files(tmp_path) == {tmp_path / name: b"{}"}


def test_run_rejects_locked_directory(tmp_path):
    with Run(tmp_path, CONFIG), pytest.raises(InputError, match="another process"):
        Run(tmp_path, CONFIG)


def test_run_lock_excludes_second_process(tmp_path):
    script = f"from toolkit.run import Run; Run({str(tmp_path)!r}, {CONFIG!r})"
    with Run(tmp_path, CONFIG):
        second = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert second.returncode and "another process is running" in second.stderr


def test_read_names_unsupported_format_version(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint_formats, "FORMAT_VERSION", 99)
        Checkpoints(tmp_path).save(1, {"x": jnp.ones(1)})
    with pytest.raises(InputError, match="format 99"):
        Checkpoints(tmp_path).read()


def test_checkpoint_from_four_devices_restores_on_one(tmp_path):
    script = f"""
import jax
jax.config.update("jax_num_cpu_devices", 4)
from toolkit.run import Checkpoints
sharding = jax.NamedSharding(jax.make_mesh((4,), ("batch",)), jax.P("batch"))
Checkpoints({str(tmp_path)!r}).save(1, jax.device_put(jax.numpy.arange(8.0), sharding))
"""
    subprocess.run(
        [sys.executable, "-c", script], check=True, env=os.environ | {"JAX_PLATFORMS": "cpu"}
    )
    assert Checkpoints(tmp_path).restore(jnp.zeros(8)).tolist() == list(range(8))
