"""The recipe, through its command line and its Python interface."""

import json
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import ogbench
import pytest
from helpers import assert_identical, draw
from matplotlib.image import imread

from recipes import td_aug
from recipes.configs.pointmaze import PRESETS
from recipes.configs.td_aug_stages import PolicyConfig
from recipes.td_aug_pointmaze import main
from toolkit.cli import parse_arguments
from toolkit.data import Trajectories
from toolkit.errors import DivergedError, InputError
from toolkit.run import Checkpoints, Run

COMMAND = [sys.executable, str(Path(__file__).parents[1] / "recipes/td_aug_pointmaze.py")]


def run_command(*arguments):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True)


def run_to_end(run_directory, *arguments):
    process = run_command(*arguments, "--out", run_directory)
    assert process.returncode == 0, process.stderr
    return json.loads((run_directory / "results.json").read_text())


def kill_when(condition, run_directory, *arguments):
    """Start a run, and kill it as soon as `condition()` holds."""
    with subprocess.Popen(
        [*COMMAND, *arguments, "--out", run_directory], stderr=subprocess.DEVNULL
    ) as process:
        while process.poll() is None and not condition():
            time.sleep(0.002)
        process.kill()


def assert_same_run(left, right):
    for stage in ("horizon", "policy"):
        assert_identical(
            *(Checkpoints(directory / "checkpoints" / stage).read() for directory in (left, right))
        )
    assert (left / "metrics.jsonl").read_text() == (right / "metrics.jsonl").read_text()


@pytest.fixture(scope="module")
def smoke_run(tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("smoke")
    run_to_end(run_directory, "smoke", "--simulator", "ogbench")
    return run_directory


def test_run_writes_results_plots_and_ogbench_dataset(smoke_run):
    results = json.loads((smoke_run / "results.json").read_text())
    assert (results["updates"], results["resumed_from"], results["devices"]) == (400, 0, 1)
    assert results["success"] == pytest.approx(np.mean(results["ogbench"]["task_success"]))
    assert len(results["jax"]["task_success"]) == 5
    for name in ("overview", "paths", "curves"):
        assert imread(smoke_run / f"{name}.png").std() > 0.05
    _, train, held_out = ogbench.make_env_and_datasets(
        "pointmaze-large-stitch-v0", dataset_path=str(smoke_run / "dataset.npz")
    )
    assert len(train["actions"]) > 19_000 > 2_300 > len(held_out["actions"]) > 1_900


def test_killed_run_resumes_to_identical_weights(smoke_run, tmp_path):
    # Kill once during a horizon checkpoint write, and once between two policy checkpoints.
    kill_when(lambda: any(tmp_path.glob("checkpoints/horizon/120*")), tmp_path, "smoke")
    kill_when(lambda: (tmp_path / "checkpoints/policy/80").exists(), tmp_path, "smoke")
    results = run_to_end(tmp_path, "smoke", "--simulator", "ogbench")
    assert 280 <= results["resumed_from"] < 400
    assert results["ogbench"] == json.loads((smoke_run / "results.json").read_text())["ogbench"]
    assert_identical(*(imread(directory / "paths.png") for directory in (tmp_path, smoke_run)))
    assert_same_run(tmp_path, smoke_run)


@pytest.mark.slow
@pytest.mark.longest
def test_default_command_solves_large_maze(tmp_path):
    results = run_to_end(tmp_path, "--simulator", "ogbench")
    assert results["success"] >= 0.9 and results["ogbench"]["far_success"] >= 0.9


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--horizon.jump-discount", "0.9999"], "ω = 0.9999"),
        (["--maze", "huge"], "unknown maze 'huge'"),
        (["--out", "/dev/null/run"], "cannot write to the directory /dev/null/run"),
        (["--augment", "mhcc"], "mhcc"),
        (["quik"], "unknown preset 'quik'"),
    ],
)
def test_invalid_setting_prints_one_line_error_before_training(
    arguments, message, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    process = run_command(*arguments)
    assert process.returncode != 0 and not process.stdout and not any(tmp_path.iterdir())
    assert message in process.stderr and process.stderr.count("\n") == 1


@pytest.mark.parametrize(
    "option",
    [
        "policy.steps=0",
        "policy.learning_rate=nan",
        "policy.imagined_fraction=1.5",
        "policy.goal_dropout=1",
        "policy.pool=0",
        "horizon.discount=1",
        "horizon.hidden=0",
        "horizon.batch_size=1",
        "seed=-1",
        "rows=0",
        "episodes=0",
    ],
)
def test_parse_arguments_names_invalid_option(option):
    name, value = option.split("=")
    with pytest.raises(InputError, match=name):
        parse_arguments(PRESETS, ["smoke", "--" + name.replace("_", "-"), value])


def test_default_directory_depends_on_settings():
    assert parse_arguments(PRESETS, []).directory == Path("runs/large")
    config = parse_arguments(
        PRESETS, ["full", "--maze", "maps/a.txt", "--augment", "none", "--seed", "2"]
    )
    assert config.directory == Path("runs/a-none-full-seed2")


def test_main_rejects_changed_config_in_existing_run(smoke_run):
    with pytest.raises(InputError, match=r"augment \(mchc there, none here\)"):
        main(replace(PRESETS["smoke"], augment="none", out=smoke_run))


def test_custom_maze_trains_and_cannot_change_on_resume(tmp_path):
    maze = tmp_path / "room.txt"
    maze.write_text("######\n#....#\n#....#\n######\n")
    policy = replace(PRESETS["quick"].policy, steps=1000, batch_size=256, encoder=(64,))
    config = replace(
        PRESETS["smoke"], maze=str(maze), augment="none", policy=policy, out=tmp_path / "run"
    )
    assert main(config)["success"] >= 0.9
    with pytest.raises(InputError, match="only its own mazes"):
        main(replace(config, simulator="ogbench"))
    maze.write_text("######\n#....#\n#.#..#\n######\n")
    with pytest.raises(InputError, match=r"other settings.*maze"):
        main(config)


def make_line_data():
    """Walks of ten steps up or down from 100, far from the origin."""
    actions, time = np.repeat([-1.0, 1.0], 10), np.arange(20) % 10
    return Trajectories.from_arrays(100 + actions * time, actions, time == 9)


@pytest.mark.parametrize("augment", ["td2", "mc"])
def test_loaded_policy_matches_trained_policy(augment, tmp_path, key):
    paper_settings = {"imagined_fraction": 0.5, "pool": None, "blur": 0.0, "unguided_radius": 0.0}
    settings = replace(PRESETS["smoke"].policy, steps=3000, flow_steps=4, **paper_settings)
    config = replace(PRESETS["smoke"], augment=augment, policy=settings)
    with Run(tmp_path, config.settings()) as run:
        policy = td_aug.train(run, config, make_line_data(), key=key).policy
    loaded = td_aug.load_policy(tmp_path)
    assert loaded([100], [105], key=key) == policy(jnp.array([100.0]), np.array([105]), key=key)
    unconditional = loaded.with_guidance(0.0)
    assert unconditional([100], [95], key=key) == unconditional([100], [105], key=key)
    down, up = (draw(partial(loaded, [100], [goal]), 200, key).mean() for goal in (95, 105))
    assert down < 0 < up
    with pytest.raises(InputError, match="shaped"):
        loaded([100, 0], [105], key=key)


@pytest.mark.parametrize("split_episodes", [True, False])
def test_goals_do_not_cross_stochastic_transitions(split_episodes, tmp_path, key):
    """Each walk goes from 0 to 1, and then jumps stochastically to 50 or −50."""
    walks = np.hstack([np.tile(np.linspace(0, 1, 60), (20, 1)), np.resize([50, -50], (20, 1))])
    data = Trajectories.from_arrays(walks.ravel(), np.ones(1220), np.arange(1220) % 61 == 60)
    config = replace(PRESETS["smoke"], augment="none", cut_gambles=split_episodes)
    with Run(tmp_path, {}) as run:
        goals = td_aug.train(run, config, data, key=key).goals(jnp.full(100, 55), key=key)
    assert (jnp.abs(goals).max() <= 1) == split_episodes


@pytest.mark.parametrize(("length", "standardize"), [(10, True), (10, False), (5000, False)])
def test_blur_scales_with_data_deviation_up_to_six_steps(length, standardize, key):
    states = 3.0 * np.arange(length)
    data = Trajectories.from_arrays(states, np.ones(length), np.zeros(length))
    config = replace(PRESETS["smoke"], policy=PolicyConfig(standardize=standardize))
    stage = td_aug.policy_stage(config, data, None, key=key)
    unnormalized_blur = stage.prepare(stage.inputs)[-1] * stage.state.model.normalizer.scale
    np.testing.assert_allclose(unnormalized_blur, min(0.06 * states.std(), 6 * 3), rtol=1e-3)


def test_excessive_learning_rate_raises_diverged_error(tmp_path, key):
    policy = replace(PRESETS["smoke"].policy, learning_rate=1e30)
    config = replace(PRESETS["smoke"], augment="none", policy=policy)
    with Run(tmp_path, {}) as run, pytest.raises(DivergedError, match="policy loss"):
        td_aug.train(run, config, make_line_data(), key=key)


@pytest.mark.slow
def test_paper_preset_prints_time_estimate_before_training(tmp_path):
    process = run_command(
        "paper", "--horizon.steps", 2, "--policy.steps", 2, "--rows", 5000, "--episodes", 1,
        "--policy.hidden", 64, "--out", tmp_path,
    )  # fmt: skip
    assert process.returncode == 0, process.stderr
    assert process.stdout.index("hours") < process.stdout.index("success")


def test_load_policy_opens_a_format_1_run(key):
    """The fixture is a finished run, with a recorded action of its policy."""
    directory = Path(__file__).parent / "format_1/td_aug"
    action = td_aug.load_policy(directory)([0, 0], [8, 4], key=key)
    np.testing.assert_allclose(action, json.loads((directory / "action.json").read_text()), 1e-4)


def test_released_run_resumes_with_its_original_command(tmp_path):
    """Release 0.1.0 saved the fixture with these arguments, except for policy.steps=200."""
    shutil.copytree(Path(__file__).parent / "format_1/td_aug_0.1.0", tmp_path, dirs_exist_ok=True)
    arguments = "smoke --rows 200 --horizon.hidden 8 --policy.hidden 8 --episodes 1"
    config = replace(
        parse_arguments(PRESETS, [*arguments.split(), "--policy.steps=210"]), out=tmp_path
    )
    results = main(config)
    assert (results["resumed_from"], results["updates"]) == (400, 410)
    assert Checkpoints.of(tmp_path, "policy").steps == [200, 210]


def test_dataset_is_not_embedded_in_compiled_update(key):
    def measure_program_size(row_count):
        data = Trajectories.from_arrays(
            *np.random.default_rng(0).random((2, row_count)), np.zeros(row_count)
        )
        stage = td_aug.horizon_stage(PRESETS["smoke"], data, key=key)
        arguments = stage.state, stage.prepare(stage.inputs), key
        return len(jax.jit(stage.update).lower(*arguments).as_text())

    assert measure_program_size(100_000) < 1.05 * measure_program_size(1000)
