"""The settings that TD-Aug computes from its data, and the offline measure of goal following."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.generalization import count_ranked_pairs
from benchmarks.generalization_systems import SYSTEMS
from recipes import td_aug
from recipes.configs import pointmaze
from recipes.configs.dataset import PRESETS
from recipes.td_aug import defaults
from toolkit.cli import parse_arguments
from toolkit.data import Trajectories
from toolkit.errors import InputError
from toolkit.goals import OfflineSimulator, RegionModel
from toolkit.run import Run, export_model

pytestmark = pytest.mark.compile_bound

RELEASED_RUN = Path(__file__).parent / "format_1/td_aug_0.1.0"


def make_autoregression(relaxation_time, length, row_count=60_000):
    """A stationary Gaussian process of unit variance, whose actions are its innovations."""
    rng, correlation = np.random.default_rng(0), np.exp(-1 / relaxation_time)
    actions = rng.normal(size=(length, row_count // length))
    states = [rng.normal(size=actions.shape[1])]
    for action in actions[:-1]:
        states.append(correlation * states[-1] + np.sqrt(1 - correlation**2) * action)
    return Trajectories.from_episodes(zip(np.transpose(states), actions.T / 4, strict=True))


def make_directed_walks():
    """Walks of ten steps up or down, on a line of 200."""
    rng = np.random.default_rng(0)
    starts, signs = rng.uniform(0, 200, 2000), rng.choice([-1.0, 1.0], 2000)
    return Trajectories.from_episodes(
        (start + sign * np.arange(11), np.full(10, sign))
        for start, sign in zip(starts, signs, strict=True)
    )


def compute_config(data, arguments=""):
    config = parse_arguments(PRESETS, arguments.split())
    return config.with_defaults(defaults.compute_defaults(config, data)[0])


@pytest.mark.parametrize(("relaxation_time", "length"), [(10, 50), (10, 3000), (200, 30)])
def test_estimate_relaxation_time_matches_autoregression(relaxation_time, length):
    regions = RegionModel.fit(make_autoregression(relaxation_time, length))
    assert regions.episode_length == pytest.approx(length - 1, rel=0.05)
    assert regions.estimate_relaxation_time() == pytest.approx(relaxation_time, rel=0.15)


def test_estimate_stitched_fraction_counts_only_reachable_pairs():
    """Of the six forward pairs in 0 → 1 → 2 → 3, episodes hold three."""
    data = Trajectories.from_episodes([([start, start + 1], [1]) for start in range(3)] * 100)
    assert RegionModel.fit(data).estimate_stitched_fraction() == pytest.approx(0.5)


def test_compute_defaults_uses_near_real_goals_if_episodes_mix():
    data = make_autoregression(30, 1000)
    config = compute_config(data)
    assert config.policy.imagined_fraction == 0 and not config.policy.favour_rare
    assert 1 / (1 - config.policy.goal_discount) == pytest.approx(10, rel=0.2)
    assert config.policy.guidance == defaults.MAX_GUIDANCE
    horizon = defaults.compute_defaults(PRESETS["quick"], data)[0]["horizon"]
    assert horizon["steps"] == defaults.UNUSED_HORIZON_STEPS


def test_compute_defaults_imagines_far_goals_if_episodes_are_short():
    config = compute_config(make_directed_walks())
    assert config.policy.imagined_fraction == 0.75 and config.policy.favour_rare
    assert config.policy.goal_discount is None and config.policy.guidance == 1.5
    assert config.jump_discount == pytest.approx(0.9, abs=0.02) and config.discount >= 0.98


@pytest.mark.parametrize(
    ("arguments", "discount", "jump_discount"),
    [
        ("--horizon.discount 0.9", 0.9, 0.8),
        ("--horizon.discount 0", 0.0, 0.0),
        ("--horizon.long-discount 0.9", 0.9, 0.8),
        ("--horizon.jump-discount 0.995", 0.9975, 0.995),
        ("--horizon.discount 0.5 --horizon.jump-discount 0.5", 0.5, 0.5),
    ],
)
def test_compute_defaults_fits_one_discount_to_the_other(arguments, discount, jump_discount):
    config = compute_config(make_directed_walks(), arguments)
    assert (config.discount, config.jump_discount) == pytest.approx((discount, jump_discount))


@pytest.mark.parametrize("states", [np.zeros(2), np.zeros(500), np.arange(2.0), np.arange(500.0)])
def test_compute_defaults_accepts_degenerate_data(states):
    config = compute_config(Trajectories.from_arrays(states, 0 * states, 0 * states))
    assert 0 <= config.jump_discount <= config.discount < 1 and config.policy.guidance == 1


def test_paper_preset_keeps_its_constants(tmp_path):
    config = PRESETS["paper"]
    with Run(tmp_path, config.settings()) as run:
        config = td_aug.TDAug(run, 0, config=config, source=make_directed_walks()).config
    assert (config.discount, config.jump_discount) == (0.998, 0.99)
    assert (config.policy.imagined_fraction, config.policy.guidance) == (0.5, 1)
    assert config.policy.goal_discount is None


def test_run_prints_records_and_reuses_its_defaults(tmp_path, key, capsys, monkeypatch):
    config, data = replace(PRESETS["smoke"], augment="none"), make_autoregression(5, 100, 2000)

    def train():
        with Run(tmp_path / "run", config.settings()) as run:
            return td_aug.train(run, config, data, key=key).policy

    assert train().model.guidance == 4
    assert "--policy.guidance 4.0" in capsys.readouterr().out
    monkeypatch.setattr(defaults, "MAX_GUIDANCE", 2.0)
    assert train().model.guidance == 4
    export_model(tmp_path / "run", tmp_path / "model")
    assert td_aug.load_policy(tmp_path / "model").model.guidance == 4


@pytest.mark.parametrize(
    ("preset", "guidance", "discount"), [("smoke", 1.5, 0.998), ("full", 2, 0.9986)]
)
def test_released_run_keeps_the_former_defaults(preset, guidance, discount, tmp_path):
    shutil.copytree(RELEASED_RUN, tmp_path, dirs_exist_ok=True)
    saved = json.loads((tmp_path / "config.json").read_text()) | {"preset": preset}
    saved["policy"]["guidance"] = guidance
    saved["horizon"]["long_discount"] = discount if preset == "full" else None
    (tmp_path / "config.json").write_text(json.dumps(saved))
    arguments = "smoke --rows 200 --horizon.hidden 8 --policy.hidden 8"
    config = replace(parse_arguments(pointmaze.PRESETS, arguments.split()), preset=preset)
    changed = replace(config, policy=replace(config.policy, guidance=3.0))
    with pytest.raises(InputError, match="guidance"):
        Run(tmp_path, changed.settings(), pointmaze.FREE)
    with Run(tmp_path, config.settings(), pointmaze.FREE) as run:
        config = td_aug.TDAug(run, 0, config=config, source=make_directed_walks()).config
    assert (config.discount, config.jump_discount) == (discount, 0.99)
    assert (config.policy.imagined_fraction, config.policy.guidance) == (0.75, guidance)


def test_measure_goal_following_orders_policies(key):
    rng = np.random.default_rng(0)
    starts, actions = rng.uniform(-1, 1, (2, 4000, 2))
    data = Trajectories.from_episodes(
        ([start, start + 0.1 * action], [action])
        for start, action in zip(starts, actions, strict=True)
    )
    simulator = OfflineSimulator.fit(data, steps=200, key=key)

    def select_action(gain, state, goal, *, key):
        return jnp.clip(gain * (goal - state) + 0.3 * jax.random.normal(key, (2,)), -1, 1)

    zero_gain_score, low_gain_score, high_gain_score = (
        simulator.measure_goal_following(eqx.Partial(select_action, jnp.array(gain)), 40, key=key)
        for gain in (0.0, 0.4, 10.0)
    )
    assert abs(zero_gain_score) < 0.05 and 0.15 < low_gain_score < 0.8 and high_gain_score > 0.95


@pytest.mark.parametrize("name", SYSTEMS)
def test_benchmark_system_collects_data_that_random_actions_do_not_solve(name):
    system, rng = SYSTEMS[name], np.random.default_rng(0)
    data = system.collect_dataset(3000)
    assert len(data.last) >= 3000 and data.longest < system.episode_lengths[1]
    assert 10 <= data.sizes[0] <= 30 and data.sizes[1] == system.action_size

    def sample_actions(observations, goals):
        return rng.uniform(-1, 1, (len(goals), system.action_size))

    assert system.measure_success(sample_actions, 100, seed=0) < 0.25


def test_count_ranked_pairs_skips_ties():
    runs = [
        {"success": s, "goal_following": x} for s, x in [(0.1, 0), (0.5, 3), (0.9, 2), (0.91, 1)]
    ]
    assert count_ranked_pairs(runs) == (3, 5)
