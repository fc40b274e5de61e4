"""Outliers, padding, large offsets and class labels do not distort what is learned."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_identical, draw

from recipes import td_aug
from recipes.configs.dataset import PRESETS
from toolkit.data import Trajectories
from toolkit.data.scales import has_discrete_actions, remove_observation_spikes, repair_actions
from toolkit.errors import InputError
from toolkit.run import Run

RNG = np.random.default_rng(0)
STEPS = RNG.uniform(-1, 1, (100, 20, 2))
OBSERVATIONS = (STEPS.cumsum(axis=1) - STEPS + RNG.uniform(-3, 3, (100, 1, 2))).reshape(-1, 2)
ACTIONS, ENDS = STEPS.reshape(-1, 2), np.arange(2000) % 20 == 19
MAP_OFFSET = np.array([512_345.678, 5_412_345.678])


def make_data(observations=OBSERVATIONS, actions=ACTIONS):
    return Trajectories.from_arrays(observations, actions, ENDS)


def replace_values(array, indices, value):
    array = array.copy()
    array[indices] = value
    return array


@pytest.mark.parametrize(
    "actions",
    [
        ACTIONS,
        RNG.normal(50, 20, (2000, 2)),
        ACTIONS * 5 * (RNG.random((2000, 1)) < 0.04),
        replace_values(ACTIONS / 1000, slice(0, None, 30), 1),
        np.sign(ACTIONS),
        replace_values(ACTIONS, ENDS, 0),
    ],
    ids=["uniform", "gaussian", "idle", "sparse_gripper", "bang_bang", "padding_in_range"],
)
def test_repair_returns_valid_data_unchanged(actions):
    data = make_data(actions=actions)
    assert repair_actions(data)[0] is remove_observation_spikes(data)[0] is data
    assert not has_discrete_actions(data) and data.origin is None


@pytest.mark.parametrize(
    ("offset", "indices", "value"),
    [(0, 5, 999), (0, [5, 70], -1e9), (0, 5, 20), (100, ENDS, 0), (0, ENDS, -999)],
)
def test_repair_actions_excludes_outliers_from_range(offset, indices, value):
    actions = replace_values(ACTIONS + offset, indices, value)
    repaired = np.asarray(repair_actions(make_data(actions=actions))[0].actions)
    assert 0.99 < abs(repaired - offset).max() <= 1
    is_intact = (actions != value).all(axis=1) & ~ENDS
    np.testing.assert_array_equal(repaired[is_intact], actions.astype("f4")[is_intact])


def test_rare_contacts_are_kept():
    contacts = replace_values(RNG.normal(0, 1e-6, 2000), [25, 730], 0.2)
    data = make_data(np.column_stack([OBSERVATIONS, contacts]))
    assert remove_observation_spikes(data)[0] is data


@pytest.mark.parametrize("active_count", [0, 20])
def test_repair_actions_clips_outlier_in_sparse_column(active_count):
    actions = replace_values(replace_values(ACTIONS, np.s_[active_count:, 1], 0), np.s_[50, 1], 999)
    repaired, clipped_count = repair_actions(make_data(actions=actions))
    assert clipped_count == 1 and repaired.actions.max() <= 1


def test_frequent_action_outliers_require_explicit_rule():
    data = make_data(actions=replace_values(ACTIONS, slice(0, None, 40), 999))
    with pytest.raises(InputError, match=r"50 actions lie far outside.*999 in column 0"):
        repair_actions(data)
    assert repair_actions(data, "keep")[0] is data
    assert repair_actions(data, "clip")[0].actions.max() <= 1


@pytest.mark.parametrize(
    ("indices", "value", "removed_count"),
    [
        ([25], -70, 2),
        ([25, 26], -9999, 3),
        (slice(5, None, 100), -9999, 40),
        (ENDS, 0, 100),
        ((ENDS, 1), 0, 100),
        (np.roll(ENDS, 1), -1, 100),
    ],
)
def test_observation_spikes_are_excluded_from_transitions_and_scale(indices, value, removed_count):
    data = remove_observation_spikes(make_data(replace_values(OBSERVATIONS + 500, indices, value)))[
        0
    ]
    steps = np.diff(data.observations, axis=0)[data.sources]
    np.testing.assert_allclose(steps, data.actions[data.sources], atol=1e-3)
    np.testing.assert_allclose(data.fit_normalizer().scale, OBSERVATIONS.std(axis=0), rtol=0.05)
    assert data.num_transitions == 1900 - removed_count


@pytest.mark.parametrize(
    "actions",
    [
        RNG.integers(0, 2, 2000),
        RNG.integers(1, 7, 2000).astype(float),
        RNG.choice([0, 2, 3], 2000),
        np.eye(4)[RNG.integers(0, 4, 2000)],
        replace_values(RNG.integers(0, 4, (2000, 2)), ENDS, -1),
        replace_values(RNG.integers(0, 5, 2000), [5, 6], [-1, 255]),
        RNG.integers(37, 41, 2000),
    ],
    ids=["binary", "floats_from_one", "unused_class", "one_hot", "padded", "outliers", "key_codes"],
)
def test_class_labels_are_refused_before_training(actions, tmp_path, key):
    with Run(tmp_path, {}) as run, pytest.raises(InputError, match="class labels"):
        td_aug.train(run, PRESETS["smoke"], make_data(actions=actions), key=key)


@pytest.mark.parametrize(
    ("offset", "scale"), [(MAP_OFFSET, 1), ([48.85, 2.35], 1e-6), ([1.7e9, 0], 0.1)]
)
def test_float64_offset_preserves_state_differences(offset, scale, tmp_path):
    observations = scale * OBSERVATIONS + offset
    episodes = zip(np.split(observations, 100), STEPS, strict=True)
    for data in (make_data(observations), Trajectories.from_episodes(episodes)):
        data.save(tmp_path / "data.npz")
        for part in (data, *Trajectories.load(tmp_path / "data.npz").split(0.1)):
            steps = np.diff(part.observations, axis=0)[part.sources] / scale
            np.testing.assert_allclose(steps, part.actions[part.sources], atol=1e-3)
        restored = np.asarray(data.observations, float) + np.asarray(data.origin)
        np.testing.assert_allclose(restored, observations, rtol=0, atol=1e-3 * scale)


@pytest.fixture(scope="module")
def map_run(tmp_path_factory):
    """Centimetre steps in map coordinates, with one action outlier and padded last rows."""
    config, directory = PRESETS["smoke"], tmp_path_factory.mktemp("run")
    policy = replace(config.policy, steps=1000, goal_discount=0.3, blur=0.0)
    config = replace(config, augment="none", policy=policy)
    actions = replace_values(replace_values(ACTIONS + 100, ENDS, 0), 5, 999)
    data = make_data(OBSERVATIONS / 100 + MAP_OFFSET, actions)
    with Run(directory, config.settings()) as run:
        return directory, td_aug.train(run, config, data, key=jax.random.key(0)).policy


def test_policy_resolves_a_centimetre_in_map_coordinates(map_run, key):
    policy = td_aug.load_policy(map_run[0])
    assert_identical(policy, map_run[1])
    for step in ([0.8, -0.8], [-0.8, 0.8]):
        goal = MAP_OFFSET + np.array(step) / 100
        actions = draw(lambda key, goal=goal: policy(MAP_OFFSET, goal, key=key), 200, key) - 100
        assert abs(actions).max() <= 1.001
        np.testing.assert_allclose(actions.mean(axis=0), step, atol=0.4)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_policy_rejects_non_finite_input_or_returns_nan_under_jit(value, map_run, key):
    policy, invalid = map_run[1], np.array([value, 0.0])
    with pytest.raises(InputError, match="the observation must be finite"):
        policy(invalid, MAP_OFFSET, key=key)
    with pytest.raises(InputError, match="the goal must be finite"):
        policy(MAP_OFFSET, invalid, key=key)
    assert jnp.isnan(jax.jit(lambda x: policy(x, MAP_OFFSET, key=key))(invalid)).all()
