"""Statistics pooled over collections equal those of all the data that counts."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
from test_divergence import BFM, ENV, Params
from test_zero_shot import SMALL

from recipes import metabfm, zero_shot
from toolkit.envs import GymnaxTaskDistribution, TaskPool
from toolkit.nn import Standardizer
from toolkit.run.chunks import Stepper

pytestmark = pytest.mark.compile_bound


@pytest.mark.parametrize(
    "parts",
    [
        [[-1, 1] * 99, [-0.9, 1.2]],
        [[-0.9, 1.2], [4, 6] * 99],
        [[-1, -1], [1, 1], [0, 3]],  # the first two pool to a deviation of 1
        [[2, 2], [2, 2], [2, 2.5]],
    ],
)
def test_pooled_distinguishes_unit_deviation_from_a_constant(parts):
    rows = jnp.array(parts[0], float)[:, None]
    pooled = Standardizer.fit(rows)
    for part in parts[1:]:
        new_rows = jnp.array(part, float)[:, None]
        rows = jnp.vstack([rows, new_rows])
        pooled = pooled.pooled(Standardizer.fit(new_rows), jnp.array(len(part) / len(rows)))
    np.testing.assert_allclose(pooled.scale, rows.std(axis=0), rtol=1e-5)


def test_reward_statistics_ignore_reward_free_trials(key):
    config = replace(BFM, remeasure=True, reward_free_fraction=0.8, collect_trials=2)
    config = replace(config, replay_trials=64, batch_trials=2)
    tasks = TaskPool(Params(), {"reward": jnp.linspace(100, 101, 50)})
    stepper = Stepper(metabfm.make_stage(config, GymnaxTaskDistribution(ENV, tasks), key=key))
    stepper.advance(20)
    assert 100 <= stepper.advance(30)[0]["replay_reward"] <= 101
    state = stepper.states()[0]
    trials, normalizer = state.buffers.replay.items, state.model.normalizers.reward
    rewards = np.asarray(trials.steps.reward)[np.asarray(trials.rewarded), 1:]
    np.testing.assert_allclose(normalizer.mean, rewards.mean(), rtol=1e-5)
    np.testing.assert_allclose(normalizer.scale, rewards.std(), rtol=1e-3)


def test_zero_shot_statistics_are_those_of_all_collections(key):
    config = replace(SMALL, trial_steps=3, collect_trials=1, collect_every=1, optimizer="adamw")
    tasks = TaskPool(Params(), {"observation_offset": jnp.linspace(-50, 50, 20)})
    stepper = Stepper(zero_shot.make_stage(config, zero_shot.Simulator.of(ENV, tasks), key=key))
    stepper.advance(10)
    state = stepper.states()[0]
    observations = np.asarray(state.buffers.replay.items.steps.observation[:10])
    for normalizer, values in (
        (state.model.normalizer, observations),
        (state.model.change_normalizer, np.diff(observations, axis=1)),
    ):
        np.testing.assert_allclose(normalizer.mean, values.mean(axis=(0, 1)), atol=1e-4)
        np.testing.assert_allclose(normalizer.scale, values.std(axis=(0, 1)), rtol=1e-4)
