"""TD-Aug on user-supplied data."""

import json
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_identical, draw
from matplotlib.image import imread

from recipes import td_aug
from recipes.configs.dataset import PRESETS
from recipes.td_aug_dataset import main
from toolkit import envs
from toolkit.cli import parse_arguments
from toolkit.data import Trajectories
from toolkit.errors import InputError
from toolkit.run import Run

SMOKE = PRESETS["smoke"]
COMMAND = [sys.executable, str(Path(__file__).parents[1] / "recipes/td_aug_dataset.py"), "smoke"]


def make_walks():
    """Eight steps up or down from 1000 to 1030. The second column and action are constant."""
    rng, episodes = np.random.default_rng(0), []
    for start, sign in zip(rng.uniform(0, 30, 400), rng.choice([-1, 1], 400), strict=True):
        states = np.stack([1000 + start + sign * np.arange(9), np.full(9, 7)], axis=1)
        episodes.append((states, np.tile([50 + 20 * sign, 3], (8, 1))))
    return Trajectories.from_episodes(episodes)


def compute_mean_action(policy, state, goal, key):
    return draw(partial(policy, state, goal), 200, key).mean(axis=0)


def test_main_trains_stitching_policy_on_unnormalized_data(tmp_path, key):
    make_walks().save(tmp_path / "walks.npz")
    horizon = replace(SMOKE.horizon, steps=2000, hidden=(32, 32), discount=0.95, jump_discount=0.8)
    policy = replace(SMOKE.policy, steps=2000, hidden=(32, 32), flow_steps=4)
    config = replace(SMOKE, data=str(tmp_path / "walks.npz"), horizon=horizon, policy=policy)
    results = main(replace(config, out=tmp_path / "run"))
    assert (
        results["held_out"].keys() == {"horizon_loss", "policy_loss"} and "success" not in results
    )
    assert imread(tmp_path / "run/futures.png").std() > 0.05
    loaded = td_aug.load_policy(tmp_path / "run")
    up, down = (compute_mean_action(loaded, [1015, 7], [goal, 7], key) for goal in (1030, 1000))
    assert 30 <= down[0] < 40 and 60 < up[0] <= 70 and down[1] == up[1] == 3

    (tmp_path / "walks.npz").rename(tmp_path / "moved.npz")
    config = replace(config, data=str(tmp_path / "moved.npz"), out=tmp_path / "run")
    assert main(config)["resumed_from"] == 4000
    make_walks().cut(np.array([3])).save(tmp_path / "moved.npz")
    with pytest.raises(InputError, match=r"other settings.*dataset"):
        main(config)


def test_two_seeds_are_evaluated_in_ogbench(tmp_path, key, monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "disable")  # states need no display
    envs.collect_stitch(envs.PointMaze(envs.Maze.load("medium")), 2000, key=key).save(
        tmp_path / "d.npz"
    )
    arguments = "--data d.npz --env pointmaze-medium-stitch-v0 --seeds 2 --augment cluster"
    process = subprocess.run(
        [*COMMAND, *arguments.split()], cwd=tmp_path, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    results = json.loads((tmp_path / "runs/d-cluster-smoke-seeds/results.json").read_text())
    assert results["success"] == pytest.approx(np.mean(results["task_success"]))
    assert results["margin"]["held_out"]["policy_loss"] > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "pass --data"),
        ("--data absent.npz", "absent.npz"),
        ("--data walks.npz --env antmaze-large-v0", r"shaped \(29,\) and \(8,\)"),
        ("--data walks.npz --env mouse-large-stitch-v0", "no environment for 'mouse"),
        ("--data walks.npz --env Pendulum-v1", "not one of OGBench's"),
        ("--data walks.npz --goal-columns 2", "below 2"),
        (
            "--data walks.npz --cube-features",
            "cube world",
        ),
        ("--data walks.npz --chunk 9", "long enough for 9"),
    ],
)
def test_main_names_invalid_argument_before_writing(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_walks().save("walks.npz")
    with pytest.raises(InputError, match=message):
        main(parse_arguments(PRESETS, ["smoke", *arguments.split()]))
    assert not Path("runs").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        "--augment mchc --chunk 2 --goal-columns 0",
        "--augment tdhc --goal-columns 0",
        "--augment dynamics",
        "--augment cluster --goal-columns 0 --chunk 3",
        # The data has only two actions, so the critic is unreliable between them.
        "--learner crl --augment mc --goal-columns 0 --crl.discount 0.8 --crl.cloning 1",
    ],
)
def test_each_variant_moves_toward_goal_and_reloads(arguments, tmp_path, key):
    sizes = (
        "--horizon.discount 0.9 --horizon.jump-discount 0.7 --policy.steps 1000 --crl.steps 1000"
    )
    config = parse_arguments(PRESETS, ["smoke", *sizes.split(), *arguments.split()])
    config = replace(config, policy=replace(config.policy, imagined_fraction=0.25))
    with Run(tmp_path, config.settings()) as run:
        agent = td_aug.train(run, config, make_walks(), key=key)
    loaded, goal_size = td_aug.load_policy(tmp_path), len(config.goal_columns or [0, 1])
    assert_identical(loaded, agent.policy)
    assert agent.goals(jnp.zeros(5, int), key=key).shape == (5, goal_size)
    up, down = (
        compute_mean_action(loaded, [1015, 7], [1020, 7][:goal_size], key),
        compute_mean_action(loaded, [1015, 7], [1010, 7], key),
    )
    assert up.shape == ((2,) if config.chunk == 1 else (config.chunk, 2))
    assert (up[..., 0] > 55).all() and (down[..., 0] < 45).all()


def test_make_objective_preserves_horizon_with_action_chunks():
    arguments = "--chunk 10 --horizon.discount 0.99 --horizon.jump-discount 0.98"
    objective = td_aug.make_objective(parse_arguments(PRESETS, arguments.split()))
    assert objective.weights == pytest.approx((0.1, 0.45, 0.45))
