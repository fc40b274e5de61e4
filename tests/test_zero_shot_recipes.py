import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from recipes import bfm_humanoid, zero_shot_control
from recipes.configs import control, humanoid
from recipes.zero_shot import load_agent
from toolkit.cli import parse_arguments
from toolkit.errors import InputError

pytestmark = pytest.mark.compile_bound

RECIPES = Path(__file__).parents[1] / "recipes"
WALKER = control.PRESETS["smoke"]
TASKS = {"stand", "walk", "run", "spin"}


def run_recipe(name, run_directory, *options):
    command = [sys.executable, RECIPES / f"{name}.py", "smoke", "--out", run_directory, *options]
    subprocess.run(command, check=True)
    return json.loads((run_directory / "results.json").read_text())


def write_exorl_files(data_directory, size=24):
    rng = np.random.default_rng(0)
    for index in range(3):
        arrays = {"observation": rng.normal(size=(21, size)), "action": rng.uniform(-1, 1, (21, 6))}
        np.savez_compressed(data_directory / f"episode_{index:06}_20.npz", **arrays)
    return str(data_directory)


@pytest.mark.slow
def test_walker_recipe_explores_trains_and_evaluates_online(tmp_path):
    results = run_recipe("zero_shot_control", tmp_path)
    assert set(results["returns"]) == set(results["random_returns"]) == TASKS
    assert results["return"] == pytest.approx(np.mean([*results["returns"].values()]))
    assert 0 < results["random_returns"]["run"] < results["random_returns"]["stand"] < 50
    assert load_agent(tmp_path).solve(lambda observation: observation[14])(np.zeros(24)).shape == (
        6,
    )

    online = run_recipe("zero_shot_control", tmp_path, "--regime", "offline_online")
    assert online["resumed_from"] == online["updates"] == results["updates"]
    assert online["returns"] == {name: curve[1] for name, curve in online["curves"].items()}


@pytest.mark.slow
def test_walker_recipe_trains_on_exorl_files_with_training_rewards(tmp_path):
    options = "--training-rewards walk spin --reward-fraction 0.3 --reward-weight 1 --bfm td_jepa"
    run_directory = tmp_path / "run"
    assert run_recipe(
        "zero_shot_control", run_directory, "--data", write_exorl_files(tmp_path), *options.split()
    )["return"]
    assert "reward_loss" in (run_directory / "metrics.jsonl").read_text()
    assert not (run_directory / "dataset.npz").exists()


@pytest.mark.slow
@pytest.mark.optimized
def test_control_recipe_learns_and_infers_brax_task_online(tmp_path):
    options = "--env inverted_pendulum --regime online --steps 1500 --replay-trials 200"
    results = run_recipe("zero_shot_control", tmp_path, *options.split())
    assert 1 <= results["random_returns"]["inverted_pendulum"] < 30  # reward 1 per upright step
    assert results["return"] > 2 * results["random_return"]


@pytest.mark.slow
def test_humanoid_recipe_reports_agent_and_baselines(tmp_path):
    results = run_recipe("bfm_humanoid", tmp_path)
    assert set(results["tracking"]) == {"calm", "test", "ood"}
    assert set(results["probe"]) == {"wind_x", "wind_y", "gravity"}
    for by_policy in results["tracking"].values():
        assert set(by_policy) == {"agent", "untrained", "default_pose"}
        for metrics in by_policy.values():
            assert 0 < metrics["emd"] <= metrics["mpjpe"] / 1000 + 1e-6
            assert 0 < metrics["seconds_upright"] <= 0.8
        assert by_policy["untrained"]["velocity"] > by_policy["default_pose"]["velocity"]
    assert (tmp_path / "strip.png").exists()
    assert load_agent(tmp_path).networks.context is not None


def test_walker_recipe_rejects_mismatched_data_sizes(tmp_path):
    config = replace(WALKER, data=write_exorl_files(tmp_path, 17), out=tmp_path / "run")
    with pytest.raises(InputError, match=r"sizes \(17, 6\), and the walker's are \(24, 6\)"):
        zero_shot_control.main(config)


def test_humanoid_recipe_rejects_mismatched_column_count(tmp_path):
    np.savetxt(tmp_path / "clip.csv", np.zeros((3, 36)), delimiter=",")
    config = replace(humanoid.PRESETS["smoke"], motions=str(tmp_path), out=tmp_path / "run")
    with pytest.raises(InputError, match="has 36 comma-separated columns, and a clip has 24"):
        bfm_humanoid.main(config)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--regime online --data here", "takes no data"),
        ("--reward-weight 1", "training_rewards goes with"),
        ("--env hopper", "env='hopper' requires regime='online'"),
        ("--discount 1", "discount must be"),
        ("--explorer.episodes 0", "explorer.episodes must be"),
    ],
)
def test_parse_arguments_names_invalid_option(options, message):
    with pytest.raises(InputError, match=message):
        parse_arguments(control.PRESETS, options.split())


def test_variant_sets_context_objective():
    for variant, objective in {"single": None, "multi": None, "latent": "latent"}.items():
        assert (
            parse_arguments(humanoid.PRESETS, ["--variant", variant]).context_objective == objective
        )
