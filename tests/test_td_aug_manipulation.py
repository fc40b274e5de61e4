"""Manipulation, in OGBench's simulator."""

import os
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest

from recipes import td_aug
from recipes.configs import dataset
from recipes.configs.manipulation import GOAL_COLUMNS, PRESETS
from recipes.domain_features import CubeFeatures
from recipes.td_aug.validation import check_data
from recipes.td_aug_manipulation import main
from toolkit.data import Trajectories
from toolkit.envs.ogbench_envs import make_ogbench_env, run_episodes
from toolkit.errors import InputError
from toolkit.run import Run
from toolkit.run.datasets import collect_play


@pytest.mark.parametrize("task", GOAL_COLUMNS)
def test_goal_columns_match_ogbench_oracle_representation(task):
    with make_ogbench_env(f"{task}-v0") as env:
        ranges = []
        for task_id in range(1, 6):
            observation, _ = env.reset(seed=0, options={"task_id": task_id})
            oracle = env.unwrapped.compute_oracle_observation()
            np.testing.assert_array_equal(observation[list(GOAL_COLUMNS[task])], oracle)
            ranges.append(np.ptp(oracle))
    assert max(ranges) > 0


@pytest.mark.parametrize("cube_count", [2, 3])
def test_cube_features_match_simulator_offsets_and_angles(cube_count):
    with make_ogbench_env({2: "cube-double-v0", 3: "cube-triple-v0"}[cube_count]) as env:
        observation, info = env.reset(seed=0)
    positions = np.array([info[f"privileged/block_{i}_pos"] for i in range(cube_count)])
    yaws = np.ravel([info[f"privileged/block_{i}_yaw"] for i in range(cube_count)])
    offsets = 10 * (positions - info["proprio/effector_pos"]).ravel()
    angles = 4 * (yaws - info["proprio/effector_yaw"])
    expected = np.concatenate([offsets, np.tanh(3 * offsets), np.cos(angles), np.sin(angles)])
    np.testing.assert_allclose(
        CubeFeatures()(jnp.asarray(observation), jnp.zeros(1))[0], expected, atol=1e-5
    )


def test_crl_disables_and_rejects_cube_features():
    config = replace(PRESETS["full"], learner="crl")
    assert (
        PRESETS["full"].resolve_for_task().cube_features
        and not config.resolve_for_task().cube_features
    )
    with pytest.raises(InputError, match="not for --learner crl"):
        check_data(config, Trajectories.from_arrays(np.zeros((20, 37)), np.zeros(20), np.zeros(20)))


def test_collect_play_resumes_identically_and_each_subtask_moves_one_cube():
    path = collect_play("cube-double", 2)
    before, first_episode_path = path.read_bytes(), path.parent / "cube-double/0.npz"
    os.utime(first_episode_path, (0, 0))
    path.unlink()
    first_episode_path.with_name("1.npz").unlink()
    assert (
        collect_play("cube-double", 2).read_bytes() == before
        and first_episode_path.stat().st_mtime == 0
    )

    assert Trajectories.load(path).num_episodes == 2
    stitch = Trajectories.load(path, "subtask_terminals")
    ends, starts = np.unique(stitch.last, return_index=True)
    cubes = np.asarray(stitch.observations)[:, GOAL_COLUMNS["cube-double"]].reshape(-1, 2, 3)
    moved = np.linalg.norm(cubes[ends] - cubes[starts], axis=2) > 0.3
    assert len(ends) > 20 and (moved.sum(axis=1) == 1).mean() > 0.7


def test_puzzle_oracle_presses_buttons():
    stitch = Trajectories.load(collect_play("puzzle-4x4", 1), "subtask_terminals")
    ends, starts = np.unique(stitch.last, return_index=True)
    buttons = np.asarray(stitch.observations)[:, GOAL_COLUMNS["puzzle-4x4"]]
    assert np.isin((buttons[ends] != buttons[starts]).sum(axis=1), [3, 4, 5]).mean() > 0.8


def test_run_episodes_executes_chunks_open_loop_and_is_deterministic(key):
    def policy(observation, goal, *, key):
        return jnp.array([[0.0, 0, 1, 0, 0]] * 2 + [[0.0, 0, -1, 0, 0]] * 2)

    first, second = (
        run_episodes("cube-double-v0", policy, [{"task_id": 1}], True, key=key)[0] for _ in "ab"
    )
    np.testing.assert_array_equal(first.goal, second.goal)
    np.testing.assert_array_equal(first.path, second.path)
    height_changes = np.diff(np.array(first.path)[:, 14])[100:200].reshape(-1, 4).mean(axis=0)
    assert len(first.path) == 501 and height_changes[1] > 0 > height_changes[3]


@pytest.mark.parametrize(
    "task", ["cube-double", pytest.param("puzzle-4x4", marks=pytest.mark.slow)]
)
def test_smoke_preset_trains_and_evaluates(task, tmp_path, key):
    results = main(replace(PRESETS["smoke"], task=task, out=tmp_path))
    assert results["held_out"].keys() == {"prior_loss", "horizon_loss", "policy_loss"}
    assert results["env"] == f"{task}-play-oraclerep-v0" and len(results["task_success"]) == 5
    with make_ogbench_env(results["env"]) as env:
        observation, info = env.reset(seed=0)
    assert td_aug.load_policy(tmp_path)(observation, info["goal"], key=key).shape == (10, 5)


def test_execute_option_truncates_chunks_of_finished_run(tmp_path, key):
    values = np.arange(40.0)
    data = Trajectories.from_arrays(values, np.sin(values), values % 20 == 19)
    config, chunks = replace(dataset.PRESETS["smoke"], augment="none", chunk=4), []
    for execute in (None, 3):
        config = replace(config, execute=execute)
        with Run(tmp_path, config.settings(), dataset.FREE) as run:
            td_aug.train(run, config, data, key=key)
        chunks.append(td_aug.load_policy(tmp_path)([1.0], [9.0], key=key))
    assert run.resumed_from == 200 and chunks[0].shape == (4, 1)
    np.testing.assert_array_equal(chunks[0][:3], chunks[1])
