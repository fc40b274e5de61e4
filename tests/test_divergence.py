"""A rare non-finite trial is discarded, and frequent ones stop training and evaluation."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from gymnax.environments import environment
from rollouts import collect_replay_steps
from test_metabfm import TINY
from test_wrappers import TASK, Counter
from test_zero_shot import SMALL

from recipes import metabfm, zero_shot
from recipes.metabfm.agent import init_agent as init_metabfm_agent
from recipes.zero_shot.agent import init_agent
from toolkit.data import EnvironmentSpec
from toolkit.envs import GymnaxTaskDistribution, TaskPool
from toolkit.envs.divergence import (
    EnvironmentDivergedError,
    check_divergence_history,
    check_divergence_rate,
)
from toolkit.errors import InputError
from toolkit.run import Run

pytestmark = pytest.mark.compile_bound

BFM = replace(TINY, method="bfm", collect_every=1, optimizer="adamw")


@struct.dataclass
class Params(environment.EnvParams):
    max_steps_in_episode: int = 3
    observation_offset: float = 0.0
    start_offset: float = 0.0
    reward: float = 1.0
    rewarded: bool = True


class Unstable(Counter):
    """Its parameters can be NaN, and it never sets `info["diverged"]`."""

    default_params = Params()

    def reset_env(self, key, params):
        observation, state = super().reset_env(key, params)
        return observation + params.start_offset, state

    def step_env(self, key, state, action, params):
        observation, state, reward, *rest = super().step_env(key, state, action, params)
        return observation + params.observation_offset, state, reward * params.reward, *rest


ENV = Unstable()


def make_tasks(nan_count, task_count, field="observation_offset"):
    values = jnp.where(jnp.arange(task_count) < nan_count, jnp.nan, 0.0)
    return TaskPool(Params(), {field: values})


@pytest.mark.parametrize(("diverged", "total"), [(0, 1), (1, 2), (1, 4), (2, 16), (100, 10_000)])
def test_check_divergence_rate_accepts_rare_failures(diverged, total):
    check_divergence_rate(diverged, total, "trials")


@pytest.mark.parametrize(("diverged", "total"), [(1, 1), (3, 4), (10, 16), (50, 1000)])
def test_check_divergence_rate_rejects_frequent_failures(diverged, total):
    with pytest.raises(EnvironmentDivergedError, match=f"{diverged} of {total:,} trials"):
        check_divergence_rate(diverged, total, "trials")


def test_check_divergence_history_detects_a_late_onset():
    totals = list(range(100, 10_001, 100))
    check_divergence_history(list(range(1, 101)), totals, "trials")
    with pytest.raises(EnvironmentDivergedError, match="recent trials"):
        check_divergence_history([0] * 99 + [60], totals, "trials")


def test_metabfm_refuses_frequent_non_finite_random_trials(key):
    with pytest.raises(InputError, match=r"non-finite.* of 16 random trials"):
        config = replace(BFM, collect_trials=16)
        metabfm.make_stage(config, GymnaxTaskDistribution(ENV, make_tasks(5, 8)), key=key)


@pytest.mark.slow
def test_metabfm_stops_when_collected_trials_are_non_finite(tmp_path, key):
    stage = metabfm.make_stage(
        replace(BFM, steps=20), GymnaxTaskDistribution(ENV, make_tasks(0, 8)), key=key
    )
    stage = replace(stage, inputs=(GymnaxTaskDistribution(ENV, make_tasks(5, 8)), None))
    with Run(tmp_path, {}) as run, pytest.raises(EnvironmentDivergedError, match="training trials"):
        run.train("agent", stage)


def test_metabfm_evaluation_averages_finite_rewarded_trials(key):
    agent = init_metabfm_agent(BFM, EnvironmentSpec((2,), 1, 6), key=key)

    def adapt(nan_count):
        choices = make_tasks(nan_count, 100).choices | {"rewarded": jnp.array([True, False])}
        return metabfm.adapt(
            agent, ENV, TaskPool(Params(), choices), None, 0, 400, episodes=2, key=key
        )

    trials = adapt(1)
    assert 390 < len(trials.metrics["return"]) == len(trials.params.reward) < 400
    assert trials.curves["return"] == [3, 3]
    with pytest.raises(EnvironmentDivergedError, match="of 400 evaluation trials"):
        adapt(62)


@pytest.mark.parametrize("field", ["observation_offset", "start_offset", "reward"])
def test_zero_shot_detects_a_nan_that_is_not_flagged(field, key):
    agent, params = init_agent(SMALL, zero_shot.Layout(2, 1), key=key), Params(**{field: np.nan})
    replay_steps, steps = collect_replay_steps(agent, ENV, params, 3, key)
    assert replay_steps.diverged[1:].all() and not replay_steps.episode_step.any()
    assert np.isfinite(replay_steps.observation).all() and np.isfinite(steps.reward).all()


def test_zero_shot_evaluation_refuses_frequent_divergence(key):
    agent, params = init_agent(SMALL, zero_shot.Layout(2, 1), key=key), Params(reward=np.nan)
    with pytest.raises(EnvironmentDivergedError, match="10 of 10 evaluation episodes"):
        zero_shot.returns(agent, ENV, params, TASK, key=key)
    with pytest.raises(EnvironmentDivergedError, match="30 of 30 evaluation episodes"):
        zero_shot.adapt(agent, ENV, params, key=key)


@pytest.mark.slow
def test_zero_shot_training_stops_only_on_frequent_divergence(tmp_path, key):
    config = replace(SMALL, steps=8, trial_steps=3, collect_every=1, optimizer="adamw")
    config = replace(config, collect_trials=64)
    rare, frequent = (zero_shot.Simulator.of(ENV, make_tasks(count, 200)) for count in (1, 124))
    stage = zero_shot.make_stage(config, rare, key=key)
    with Run(tmp_path / "rare", {}) as run:
        assert run.train("agent", stage).buffers.diverged > 0
    with Run(tmp_path / "frequent", {}) as run, pytest.raises(EnvironmentDivergedError):
        run.train("agent", replace(stage, inputs=(frequent, stage.inputs[1])))


def test_zero_shot_agent_refuses_a_non_finite_observation(key):
    agent = init_agent(SMALL, zero_shot.Layout(2, 1), key=key)
    policy = agent.policy(TASK)
    for call in (policy, agent.start):
        with pytest.raises(InputError, match="observation must be finite"):
            call(jnp.array([0.0, np.nan]))
    np.testing.assert_allclose(jax.jit(jax.vmap(policy))(jnp.ones((1, 2)))[0], policy([1, 1]), 1e-5)
