"""A run resumes on inputs that are equal up to rounding, and its error names changed inputs."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_identical
from test_zero_shot import ENV, SMALL, Params, make_random_walks
from walks import CONFIG, make_stage, read_files

from recipes import metabfm, td_aug, zero_shot
from recipes.configs.dataset import PRESETS
from toolkit.data import Trajectories
from toolkit.envs import TaskPool, make_family
from toolkit.errors import InputError
from toolkit.run import Run, fingerprint_arrays, read_config
from toolkit.run.environment_fingerprints import fingerprint_environment
from toolkit.run.fingerprints import find_changed_inputs, fingerprints_match
from toolkit.run.migrations import split_as_saved, upgrade_settings

pytestmark = pytest.mark.compile_bound

RNG = np.random.default_rng(0)
TABLE = (RNG.normal(size=(100_000, 3)) * [1, 1e-4, 10] + [0, 0, 1000]).astype("f4")


@pytest.mark.parametrize(
    ("change", "matches"),
    [
        (lambda x: np.nextafter(x, np.float32(np.inf)), True),
        (lambda x: x * (1 + 2e-7 * RNG.normal(size=x.shape)), True),
        (lambda x: x * 1.001, False),
        (lambda x: x * [1, -1, 1], False),
        (lambda x: x + (np.arange(len(x)) == 777)[:, None] * [0.2, 0, 0], False),
        (lambda x: x[::-1], False),
        (lambda x: x[:-1], False),
    ],
    ids=["ulp", "rounding", "scaled", "small_column", "one_value", "reordered", "shorter"],
)
def test_array_fingerprint_ignores_only_rounding(change, matches):
    saved = json.loads(json.dumps(fingerprint_arrays(TABLE)))
    assert fingerprints_match(saved, fingerprint_arrays(change(TABLE))) == matches


def test_array_fingerprint_compares_finite_values_of_arrays_with_nans(key):
    padded = np.where(np.arange(len(TABLE))[:, None] % 50 == 49, np.nan, TABLE)
    first, same, other = (fingerprint_arrays((table, key)) for table in (padded, padded, -padded))
    assert fingerprints_match(first, same) and not fingerprints_match(first, other)


def test_task_objects_are_fingerprinted_by_their_attributes():
    def fingerprint_tasks(low, name="left"):
        def sample_task(rng):
            return SimpleNamespace(goal=rng.uniform(low, low + 1), name=name, seed=10**9)

        return fingerprint_environment(make_family(lambda _: make_pendulum(9), sample_task), 2, 1)

    saved = fingerprint_tasks(1)
    changes = [
        find_changed_inputs(saved, fingerprint_tasks(*x)) for x in ([1], [1.1], [1, "right"])
    ]
    assert changes == [[], ["task distribution"], ["task distribution"]]


def test_older_run_keeps_its_split_by_whole_episodes(tmp_path):
    data = make_random_walks(2)
    legacy_split = data.split(0.1, whole_episodes=True)[0]
    assert len(split_as_saved(tmp_path, data, 0.1)[0].last) == 38
    with Run(tmp_path, {"dataset": legacy_split.fingerprint()}):
        assert len(split_as_saved(tmp_path, data, 0.1)[0].last) == 21


def test_inputs_are_fixed_by_the_first_checkpoint(tmp_path):
    def start_run(value, steps):
        with Run(tmp_path, CONFIG) as run:
            run.check_inputs(lambda: {"table": fingerprint_arrays(value)})
            run.train("walk", make_stage(steps))

    start_run(1.0, 0)
    start_run(2.0, 5)
    before = read_files(tmp_path)
    with pytest.raises(InputError, match=r"These have changed: table$"):
        start_run(1.0, 10)
    assert read_files(tmp_path) == before


def make_pendulum(gravity, reward_scale=1.0, noise=0.0, gain=1.0, limit=50, bound=2.0):
    env = gym.make("Pendulum-v1", g=gravity * gain, max_episode_steps=limit)
    env = gym.wrappers.RescaleAction(env, np.float32(-bound), np.float32(bound))
    rng = np.random.default_rng()  # not seeded
    env = gym.wrappers.TransformObservation(env, lambda x: x + noise * rng.random(3), None)
    return gym.wrappers.TransformReward(env, lambda reward: reward_scale * reward)


def fingerprint_pendulums(high=12, **options):
    distribution = make_family(
        lambda g: make_pendulum(g, **options), lambda rng: rng.uniform(4, high)
    )
    return fingerprint_environment(distribution, 4, 1)


@pytest.mark.parametrize(
    ("saved", "current", "changed"),
    [
        ({}, {}, []),
        ({"limit": 600}, {"limit": 600, "gain": 1 + 1e-6, "reward_scale": 1 + 1e-6}, []),
        ({"noise": 0.1}, {"noise": 0.1}, []),
        ({"noise": 0.1}, {"noise": 0.1, "reward_scale": -1}, ["rewards"]),
        ({}, {"reward_scale": 1.05}, ["rewards"]),
        ({}, {"gain": 1.05}, ["dynamics", "rewards"]),
        ({}, {"high": 12.5}, ["task distribution", "dynamics", "rewards"]),
        ({}, {"bound": 1.0}, ["action space"]),
        ({}, {"limit": 40}, ["time limit", "dynamics", "rewards"]),
    ],
)
def test_environment_fingerprint_names_what_changed(saved, current, changed):
    pair = (fingerprint_pendulums(**options) for options in (saved, current))
    assert find_changed_inputs(*pair) == changed


def test_td_aug_refuses_other_data_and_another_key(tmp_path, key):
    config, data = replace(PRESETS["smoke"], augment="none"), make_random_walks(10)

    def train(data, key=key):
        with Run(tmp_path, config.settings()) as run:
            return td_aug.train(run, config, data, key=key).policy

    policy = train(data)
    assert_identical(train(replace(data, observations=data.observations * (1 + 1e-7))), policy)
    for changed in (replace(data, actions=-data.actions), data.cut(np.array([3]))):
        with pytest.raises(InputError, match=r"changed: data$"):
            train(changed)
    with pytest.raises(InputError, match=r"changed: key$"):
        train(data, jax.random.key(1))
    (tmp_path / "inputs.json").unlink()
    assert_identical(train(data), policy)
    assert read_config(tmp_path)["spec"]["repairs_data"]


def test_run_without_fingerprints_resumes_and_records_them(tmp_path):
    directory = shutil.copytree(Path(__file__).parent / "format_1/td_aug", tmp_path / "run")
    config = upgrade_settings(read_config(directory), {})
    data = Trajectories.load(directory / "dataset.npz")
    for _ in range(2):
        with Run(directory, config) as run:
            run.check_inputs(lambda: {"data": fingerprint_arrays(data)}, td_aug.Components())
            assert not run.repairs_data
    with Run(directory, config) as run, pytest.raises(InputError, match="changed: data"):
        run.check_inputs(lambda: {"data": fingerprint_arrays(data.cut(np.array([3])))})


@pytest.mark.slow
def test_metabfm_refuses_other_demonstrations_and_rewards(tmp_path):
    path, zeros = tmp_path / "demonstrations.npz", np.zeros((10, 3))
    sizes = {"steps": 2, "trial_episodes": 1, "collect_trials": 4, "replay_trials": 8}
    config = metabfm.MetaBFMConfig(
        method="meta_rl", optimizer="adamw", demonstrations=str(path), **sizes
    )

    def train(demonstrated_reward=0.0, **options):
        arrays = {"observations": zeros, "next_observations": zeros, "actions": zeros[:, 0]}
        if demonstrated_reward is not None:
            np.savez(path, **arrays, rewards=zeros[:, 0] + demonstrated_reward)
        make_env, sample_task = (
            lambda g: make_pendulum(g, limit=10, **options),
            lambda rng: rng.uniform(4, 12),
        )
        return metabfm.train(make_env, sample_task, tmp_path / "run", config)

    agent = train()
    with pytest.raises(InputError, match=r"changed: rewards$"):
        train(reward_scale=-1)
    with pytest.raises(InputError, match=r"changed: demonstrations$"):
        train(1.0)
    path.unlink()  # the replay buffer contains the demonstrations
    assert_identical(train(None), agent)


@pytest.mark.slow
@pytest.mark.parametrize("online", [False, True])
def test_zero_shot_refuses_other_rewards_data_and_dynamics(online, tmp_path):
    config = replace(SMALL, steps=2, optimizer="adamw", reward_weight=1.0)

    def train(wind=0.0, column=0):
        source = zero_shot.Simulator.of(ENV, TaskPool(Params(wind=wind), {}))
        if not online:
            source = replace(
                make_random_walks(10), observations=make_random_walks(10).observations + wind
            )

        def rewards(observation):
            return jnp.sin(observation[column])[None]

        return zero_shot.run_experiment(config, source, tmp_path, rewards=rewards)

    train()
    assert train(wind=0.0 if online else 1e-7)["resumed_from"] == 2
    with pytest.raises(InputError, match=r"changed: training rewards$"):
        train(column=1)
    with pytest.raises(InputError, match="dynamics" if online else "changed: data"):
        train(wind=0.05)
