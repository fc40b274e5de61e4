"""gymnax wrappers take effect wherever the project steps a user's environment."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from gymnax.environments import environment, spaces
from gymnax.wrappers.purerl import FlattenObservationWrapper, GymnaxWrapper, LogWrapper
from rollouts import collect_random, collect_replay_steps
from test_zero_shot import SMALL

from recipes.zero_shot import Layout, Motions, Simulator, adapt, load_agent, returns, run_experiment
from recipes.zero_shot.agent import init_agent
from recipes.zero_shot.collection import Behaviour, TaskActor, convert_rollouts
from toolkit.envs import Maze, PointMaze, TaskPool, collect_routes, make_family, reach_goals
from toolkit.errors import InputError

pytestmark = pytest.mark.compile_bound

PARAMS = environment.EnvParams(max_steps_in_episode=3)
TASK = jnp.ones(SMALL.task_size)
COUNTS = np.array([0, 1, 2, 3, 0, 1, 2, 3])


@struct.dataclass
class CounterState(environment.EnvState):
    frame: Any


class Counter(environment.Environment):
    """Observes its step count and last action, with reward 1 per step. Its frames start at 2."""

    default_params = PARAMS

    def reset_env(self, key, params):
        return jnp.zeros(2), CounterState(0, 2)

    def step_env(self, key, state, action, params):
        state = CounterState(state.time + 1, state.frame + 1)
        return jnp.append(state.time, action), state, jnp.ones(()), jnp.array(False), {}

    def action_space(self, params):
        return spaces.Box(-1.0, 1.0, (1,))

    def observation_space(self, params):
        return spaces.Box(-99.0, 99.0, (2,))


class Rescale(GymnaxWrapper):
    """Like many users' wrappers, it does not update `info["final_observation"]`."""

    def reset(self, key, params=None):
        observation, state = self._env.reset(key, params)
        return 10 * observation + 5, state

    def step(self, key, state, action, params=None):
        observation, state, reward, *rest = self._env.step(key, state, 0 * action + 0.5, params)
        return 10 * observation + 5, state, -2 * reward, *rest


class RescaleSubclass(Counter):
    def reset(self, key, params=None):
        observation, state = super().reset(key, params)
        return 10 * observation + 5, state

    def step(self, key, state, action, params=None):
        observation, state, reward, *rest = super().step(key, state, 0 * action + 0.5, params)
        return 10 * observation + 5, state, -2 * reward, *rest


class RescaleHooks(GymnaxWrapper):
    def reset_env(self, key, params):
        observation, state = self._env.reset_env(key, params)
        return 10 * observation + 5, state

    def step_env(self, key, state, action, params):
        observation, state, reward, *rest = self._env.step_env(key, state, 0 * action + 0.5, params)
        return 10 * observation + 5, state, -2 * reward, *rest


class StackCounts(GymnaxWrapper):
    """Observes the previous and the current count, and handles the automatic reset itself."""

    def reset(self, key, params=None):
        observation, state = self._env.reset(key, params)
        return jnp.full(2, observation[0]), (state, observation[0])

    def step(self, key, state, action, params=None):
        observation, inner, reward, terminated, truncated, info = self._env.step(
            key, state[0], action, params
        )
        info = info | {"final_observation": jnp.append(state[1], info["final_observation"][0])}
        previous = jnp.where(terminated | truncated, observation[0], state[1])
        stacked = jnp.append(previous, observation[0])
        return stacked, (inner, observation[0]), reward, terminated, truncated, info


RESCALED = {
    "wrapper": Rescale(Counter()),
    "subclass": RescaleSubclass(),
    "hooks": RescaleHooks(Counter()),
    "inside": LogWrapper(FlattenObservationWrapper(Rescale(Counter()))),
    "outside": Rescale(FlattenObservationWrapper(LogWrapper(Counter()))),
}


@pytest.fixture(scope="module")
def agent():
    return init_agent(SMALL, Layout(2, 1), key=jax.random.key(0))


def run_trial(agent, env, key):
    return collect_replay_steps(agent, env, PARAMS, 7, key)


@pytest.mark.parametrize("name", RESCALED)
def test_rollout_applies_wrappers(name, agent, key):
    replay_steps, steps = run_trial(agent, RESCALED[name], key)
    np.testing.assert_array_equal(replay_steps.episode_step, COUNTS)
    np.testing.assert_array_equal(replay_steps.observation[:, 0], 10 * COUNTS + 5)
    np.testing.assert_array_equal(replay_steps.observation[:, 1], 5 * (COUNTS > 0) + 5)
    assert steps.reward.tolist() == [0] + [-2] * 7

    motions = Motions(jnp.zeros((9, 1)), jnp.zeros((9, 1)), jnp.full(9, 8))
    distribution = Simulator.of(RESCALED[name], motions=motions).distribution
    actor = TaskActor(agent, Behaviour(TASK[None]))
    steps, info, _, _ = distribution.collect_rollouts(actor, 7, key[None])
    np.testing.assert_array_equal(
        convert_rollouts(agent, steps, info, motions).frame[0], COUNTS + 2
    )


@pytest.mark.parametrize("name", RESCALED)
def test_trials_apply_wrappers_to_final_observation(name, key):
    steps = collect_random(make_family(RESCALED[name], TaskPool(PARAMS, {})), 2, key[None]).steps
    assert steps.final_observation[0, :, 0].tolist() == [5, 15, 25, 35, 15, 25, 35]
    assert steps.observation[0, :, 0].tolist() == [5, 15, 25, 5, 15, 25, 5]
    assert steps.reward[0, 1:].tolist() == [-2] * 6


def test_rollout_uses_the_final_observation_that_a_wrapper_computes(agent, key):
    replay_steps, _ = run_trial(agent, Rescale(StackCounts(Counter())), key)
    expected = np.stack([np.maximum(COUNTS - 1, 0), COUNTS], axis=1)
    np.testing.assert_array_equal(replay_steps.observation, 10 * expected + 5)


def test_rollout_applies_a_wrappers_reset_and_time_limit_to_every_episode(agent, key):
    class LateStartEarlyEnd(GymnaxWrapper):
        def reset(self, key, params=None):
            return jnp.array([1.0, 0.0]), CounterState(1, 0)

        def step(self, key, state, action, params=None):
            *outputs, _, info = self._env.step(key, state, action, params)
            return *outputs, jnp.array(True), info

    replay_steps, _ = run_trial(agent, LateStartEarlyEnd(Counter()), key)
    assert replay_steps.observation[:, 0].tolist() == [1, 2] * 4


@pytest.mark.slow
def test_training_and_evaluation_apply_wrappers(tmp_path, key):
    env = RESCALED["inside"]
    config = replace(SMALL, steps=1, trial_steps=7, optimizer="adamw", replay_trials=8)
    run_experiment(config, Simulator.of(env), tmp_path)
    agent = load_agent(tmp_path)
    assert agent.normalizer.mean[0] == pytest.approx(20)
    assert returns(agent, env, PARAMS, TASK, episodes=2, key=key).tolist() == [-6, -6]
    assert adapt(agent, env, PARAMS, episodes=2, count=1, key=key).tolist() == [[-6, -6]]


def test_motions_require_a_frame():
    class NoFrame(Counter):
        def reset_env(self, key, params):
            return jnp.zeros(2), environment.EnvState(0)

    motions = Motions(jnp.zeros((9, 1)), jnp.zeros((9, 1)), jnp.full(9, 8))
    assert Simulator.of(LogWrapper(Counter()), motions=motions).layout.described == 1
    with pytest.raises(InputError, match=r"field `frame`.*EnvState has none"):
        Simulator.of(NoFrame(), motions=motions)


def test_maze_functions_apply_wrappers(key):
    class ReverseActions(GymnaxWrapper):
        def step(self, key, state, action, params=None):
            return self._env.step(key, state, -action, params)

    maze = PointMaze(Maze.parse("#####\n#...#\n#####"))
    env, tasks = LogWrapper(ReverseActions(maze)), np.array([[[1, 1], [1, 3]]])

    def move_away(observation, goal, *, key):
        return observation - goal

    assert reach_goals(env, move_away, tasks, 2, key=key).success_rate == 1
    assert reach_goals(maze, move_away, tasks, 2, key=key).success_rate == 0
    assert len(collect_routes(env, tasks, key=key).observations) == 1000
