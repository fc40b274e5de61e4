"""The recipes on virtual CPU devices, and on two processes joined over loopback."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from recipes.metabfm import load_agent
from recipes.td_aug import load_policy
from toolkit.run import Checkpoints
from toolkit.run.log import MetricsLog

pytestmark = pytest.mark.compile_bound

RECIPES = Path(__file__).parents[1] / "recipes"
# AdamW, since Muon magnifies rounding where a gradient is nearly singular.
MAZE = [RECIPES / "td_aug_pointmaze.py", "smoke"]
MAZE += [
    f"--{stage}.{option}"
    for stage in ("horizon", "policy")
    for option in ("steps=20", "optimizer=adamw")
]
MAZE += ["--policy.encoder", "64", "64", "--policy.precision=bfloat16"]
WIND = [
    RECIPES / "metabfm_wind.py",
    "smoke",
    "--steps=6",
    "--collect-every=3",
    "--learning-rate=1e-3",
]


def start_process(arguments, devices, **variables):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    command = [sys.executable, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(command, env=environment | variables, text=True, **pipes)


def run_recipe(run_directory, arguments, devices):
    process = start_process([*arguments, "--out", run_directory], devices)
    output, _ = process.communicate()
    assert process.returncode == 0, output
    return json.loads((run_directory / "results.json").read_text())


def run_pair(first, second):
    """Run two joined processes, and return each one's output and exit status."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    job = {"JAX_COORDINATOR_ADDRESS": address, "JAX_COORDINATOR_BIND_ADDRESS": address}
    processes = [
        start_process(arguments, 2, **job, JAX_NUM_PROCESSES="2", JAX_PROCESS_ID=str(index))
        for index, arguments in enumerate([first, second])
    ]
    try:
        return [(process.communicate(timeout=400)[0], process.returncode) for process in processes]
    finally:
        for process in processes:
            process.kill()


def assert_close(left, right):
    for stage in (right / "checkpoints").iterdir():
        actual, expected = (
            Checkpoints(directory / "checkpoints" / stage.name).read()
            for directory in (left, right)
        )
        assert actual.keys() == expected.keys()
        for name in actual:
            if "optimizer" not in name:
                # Where a gradient is near zero, rounding determines the sign of Adam's step.
                assert np.isclose(actual[name], expected[name], 1e-3, 1e-3).mean() > 0.98, name
                # Two opposite steps at the peak learning rate end this far apart.
                np.testing.assert_allclose(actual[name], expected[name], 1e-3, 2e-2, err_msg=name)
    logs = (MetricsLog(run_directory / "metrics.jsonl").read() for run_directory in (left, right))
    for actual, expected in zip(*logs, strict=True):
        assert actual.pop("stage") == expected.pop("stage")
        assert actual == pytest.approx(expected, rel=1e-2, abs=1e-3)


@pytest.fixture(scope="module")
def maze_run(tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("maze")
    run_recipe(run_directory, [*MAZE, "--seed", "1"], devices=1)
    return run_directory


def test_four_devices_match_one_device(maze_run, tmp_path, key):
    assert run_recipe(tmp_path, [*MAZE, "--seed", "1"], devices=4)["devices"] == 4
    assert_close(tmp_path, maze_run)
    actions = (
        load_policy(directory)([0, 0], [8, 4], key=key) for directory in (tmp_path, maze_run)
    )
    np.testing.assert_allclose(*actions, atol=1e-3)


@pytest.mark.slow
def test_two_processes_train_two_seeds_and_only_primary_writes(maze_run, tmp_path):
    # Process 1 uses a separate directory, as on a host without a shared file system.
    def run_processes(*options):
        commands = ([*MAZE, "--seeds=2", *options, "--out", tmp_path / name] for name in "ab")
        return run_pair(*commands)

    (primary_output, status), (secondary_output, other_status) = run_processes()
    assert status == other_status == 0, primary_output + secondary_output
    assert "Mean success" in primary_output and "success" not in secondary_output
    assert not (tmp_path / "b").exists()
    assert_close(tmp_path / "a/seed1", maze_run)

    assert [status for _, status in run_processes("--policy.steps=30")] == [0, 0]
    results = json.loads((tmp_path / "a/results.json").read_text())
    assert (results["resumed_from"], results["updates"], results["devices"]) == (40, 50, 4)

    (primary_output, status), (secondary_output, other_status) = run_processes(
        "--policy.batch-size=32"
    )
    assert status == other_status == 1
    assert (
        "holds a run with other settings" in primary_output
        and "process 0 has stopped" in secondary_output
    )


@pytest.mark.slow
def test_metabfm_seed_on_four_devices_matches_single_seed_run(tmp_path):
    run_recipe(tmp_path / "one", [*WIND, "--seed", "1"], devices=1)
    summary = run_recipe(tmp_path / "two", [*WIND, "--seeds", "2"], devices=4)
    assert len(summary["margin"]["curves"]["ood"]["zero_shot"]["return"]) == 4
    assert_close(tmp_path / "two/seed1", tmp_path / "one")
    assert load_agent(tmp_path / "two/seed1").config.seed == 1


def test_flops_are_partitioned_across_four_devices():
    script = """
from dataclasses import replace
import jax
from benchmarks.td_aug_jobs import KEY, QUICK, dataset, td_aug
from toolkit.run.devices import make_mesh

data = dataset(1000)
horizon = td_aug.horizon_stage(QUICK, data, key=KEY)
goals = td_aug.make_imagined_goals(QUICK, data, horizon.state)
configs = (replace(QUICK, policy=replace(QUICK.policy, pool=pool)) for pool in (None, 4096))
for stage in horizon, *(td_aug.policy_stage(config, data, goals, key=KEY) for config in configs):
    inputs = stage.prepare(stage.inputs)
    def count_flops():
        lowered = jax.jit(stage.update).lower(stage.state, inputs, KEY)
        return lowered.compile().cost_analysis()["flops"]
    total_flops = count_flops()
    with jax.set_mesh(make_mesh(1)):
        print("fraction", count_flops() / total_flops)
"""
    output, _ = start_process(["-c", script], 4, PYTHONPATH=str(RECIPES.parent)).communicate()
    fractions = [
        float(line.split()[1]) for line in output.splitlines() if line.startswith("fraction")
    ]
    assert len(fractions) == 3 and max(fractions) < 0.45, output
