"""The real MetaWorld package. `make test-metaworld` runs these in an environment that has it."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import assert_identical
from rollouts import collect_random

from toolkit.data import split_into_trials
from toolkit.envs import GymnasiumTaskDistribution
from toolkit.errors import InputError
from toolkit.hosted import metaworld
from toolkit.run import Checkpoints

pytestmark = pytest.mark.compile_bound

pytest.importorskip("metaworld")
RECIPE = Path(__file__).parents[1] / "recipes/metabfm_metaworld.py"


@pytest.fixture(scope="module")
def reach():
    return metaworld.benchmark("reach")


def test_goal_is_unobserved_constant_within_trial_and_held_out(reach):
    goals = []
    for task in (*reach["train"].tasks[:2], reach["test"].tasks[0]):
        with metaworld.make(task) as env:
            resets = [(env.reset()[0][-3:], env.unwrapped._target_pos.copy()) for _ in range(2)]
        assert (
            not np.any([observed_goal for observed_goal, _ in resets])
            and (resets[0][1] == resets[1][1]).all()
        )
        goals.append(tuple(resets[0][1]))
    assert len(set(goals)) == 3
    assert not {task.data for task in reach["train"].tasks} & {t.data for t in reach["test"].tasks}


def test_trials_depend_only_on_key(key):
    distribution = GymnasiumTaskDistribution(
        metaworld.make, metaworld.benchmark("door-open")["train"]
    )
    keys = jax.random.split(key, 4)
    first, _, repeated = (
        collect_random(distribution, 2, trial_keys) for trial_keys in (keys[:2], keys[2:], keys[:2])
    )
    assert_identical(first.steps, repeated.steps)
    assert np.flatnonzero(first.steps.reset[0]).tolist() == [0, 250, 500]
    assert not first.steps.terminated.any() and not first.steps.final_observation[..., -3:].any()


def test_demonstrations_reach_goals_and_omit_them_from_observations(reach):
    steps = split_into_trials(metaworld.demonstrate(reach["train"], 2, 1, 0.0, seed=0), 250)
    assert (steps.reward[:, -1] > 9.9).all() and not steps.final_observation[..., -3:].any()


def test_benchmark_names_unknown_task():
    with pytest.raises(InputError, match=r"no task 'door': choose from ml10, ml45, .*door-open"):
        metaworld.benchmark("door")


def test_smoke_preset_runs_and_resumes_on_ml10(tmp_path):
    def run_recipe():
        options = ["--task", "ml10", "--scripted", "2", "--episodes", "1", "--out", tmp_path]
        process = subprocess.run([sys.executable, RECIPE, "smoke", *options], capture_output=True)
        assert process.returncode == 0, process.stderr.decode()
        saved_arrays = Checkpoints(tmp_path / "checkpoints/agent").read()
        return json.loads((tmp_path / "results.json").read_text()), saved_arrays

    results, saved_arrays = run_recipe()
    assert list(results["curves"]) == ["train", "test"] and len(results["curves"]["test"]) == 5
    assert set(results["curves"]["test"]["auto"]) == {"return", "success"}
    assert (
        saved_arrays["buffers.replay.size"] == 2 + 2 + 2 * 2
    )  # random, scripted and collected trials
    for step in (40, 50):  # a collection occurs at update 40
        shutil.rmtree(tmp_path / f"checkpoints/agent/{step}")
    resumed, resumed_arrays = run_recipe()
    assert resumed["resumed_from"] == 30 and resumed["curves"] == results["curves"]
    assert_identical(saved_arrays, resumed_arrays)
