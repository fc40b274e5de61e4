"""Discrete actions and structured observations, in gymnax and Gymnasium."""

from dataclasses import replace

import gymnasium
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from recipes import metabfm, zero_shot
from recipes.configs.metabfm import CriticConfig, MetaBFMConfig, SuccessorConfig
from recipes.configs.zero_shot import ZeroShotConfig
from toolkit.data import EnvironmentSpec
from toolkit.data.spaces import encode_action, flatten_observation
from toolkit.envs import make_family
from toolkit.errors import InputError
from toolkit.policies import CategoricalPolicy, randomize_code

LENGTH, TIME_LIMIT = 5, 6


class Corridor(gymnasium.Env):
    """The actions −1, 0 and 1 move from the middle cell. Only the hidden `goal` cell pays."""

    action_space = spaces.Discrete(3, start=-1)
    observation_space = spaces.Dict(position=spaces.Discrete(LENGTH), bias=spaces.Box(0, 1, (1,)))

    def __init__(self, goal):
        self.goal = goal

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = LENGTH // 2
        return self.get_observation(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.position = int(np.clip(self.position + action, 0, LENGTH - 1))
        return self.get_observation(), float(self.position == self.goal), False, False, {}

    def get_observation(self):
        return {"bias": np.ones(1, np.float32), "position": self.position}


def make_corridor(goal=0):
    return gymnasium.wrappers.TimeLimit(Corridor(goal), TIME_LIMIT)


def sample_goal(rng):
    return int(rng.choice([0, LENGTH - 1]))


@pytest.mark.compile_bound
@pytest.mark.parametrize("library", ["gymnax", "gymnasium"])
def test_random_rollouts_record_the_actions_taken_as_one_hot_vectors(library, key):
    env = gymnax.make("CartPole-v1")[0] if library == "gymnax" else gymnasium.make("CartPole-v1")
    distribution = make_family(env)
    assert (distribution.spec.action_size, distribution.spec.first_action) == (2, 0)
    keys = jax.random.split(key, 50)
    steps = distribution.collect_rollouts(distribution.random_actor, 4, keys).steps
    actions = np.asarray(steps.action[:, 1:])
    is_accelerating = np.diff(steps.final_observation[..., 1], axis=1) > 0
    np.testing.assert_array_equal(actions, np.eye(2)[1 * is_accelerating])
    assert actions[..., 1].mean() == pytest.approx(0.5, abs=0.1)


def test_flatten_observation_matches_gymnasium():
    env = make_corridor()
    pair = spaces.Tuple([spaces.MultiBinary(2), spaces.MultiDiscrete([[2, 3]], start=[[1, 4]])])
    space = spaces.Dict([("z", spaces.Box(0, 1, (2, 2))), ("y", pair), ("a", spaces.Discrete(3))])
    env.unwrapped.observation_space = space
    parts = make_family(env).spec.observation_parts
    space.seed(0)
    for observation in (space.sample() for _ in range(5)):
        flat = spaces.flatten(space, observation)
        np.testing.assert_allclose(flatten_observation(observation, parts), flat, rtol=1e-6)
        assert flatten_observation(flat, parts) is flat
    with pytest.raises(InputError, match=r"no part observation\['y'\]\[0\]"):
        flatten_observation({"z": observation["z"]}, parts)
    with pytest.raises(InputError, match=r"\['a'\] must be one integer from 0 to 2; got 3"):
        flatten_observation(observation | {"a": 3}, parts)


@pytest.mark.compile_bound
def test_zero_shot_policy_takes_a_gymnax_grid_and_returns_an_integer(key):
    env, params = gymnax.make("Catch-bsuite")
    simulator, config = zero_shot.Simulator.of(env), ZeroShotConfig(width=8, encoder_width=8)
    agent = zero_shot.make_stage(config, simulator, key=key).state.model
    observation = env.reset(key, params)[0]
    action = agent.reach(observation)(observation)
    assert observation.ndim == 2 and action.shape == () and env.action_space().contains(action)


def test_spec_reads_observation_parts_from_json_lists():
    spec = EnvironmentSpec((3,), 2, observation_parts=[[["a", 0], 3, None]])
    assert spec.observation_parts == ((("a", 0), 3, None),) and hash(spec.observation_parts)


@pytest.mark.parametrize("action", [2, -2, 0.5, [0, 1]])
def test_encode_action_rejects_actions_outside_the_space(action):
    with pytest.raises(InputError, match="one integer from -1 to 1"):
        encode_action(action, 3, -1)


def test_categorical_policy_and_exploration_have_their_probabilities(key):
    policy, inputs = CategoricalPolicy(2, 3, [8], key=key), jnp.array([3.0, -2.0])
    keys = jax.random.split(key, 10_000)
    codes = jax.vmap(policy, (None,))(inputs, key=keys)
    expected = jax.nn.softmax(policy.network(inputs))
    np.testing.assert_allclose((codes > 0).mean(axis=0), expected, atol=0.02)
    codes = jax.vmap(randomize_code, (None, None))(jnp.array([1.0, -1, -1]), 0.3, key=keys)
    np.testing.assert_allclose((codes > 0).mean(axis=0), [0.8, 0.1, 0.1], atol=0.02)


@pytest.mark.slow
@pytest.mark.compile_bound
def test_metabfm_remembers_a_hidden_goal_with_discrete_actions(tmp_path, key):
    config = MetaBFMConfig(steps=600, collect_every=25, batch_rows=128, optimizer="adamw")
    config = replace(
        config,
        learning_rate=3e-3,
        target_rate=0.1,
        actor_hidden=(32, 32),
        critic=CriticConfig(hidden=(32, 32), discounts=(0.8,)),
        successor=SuccessorConfig(task_size=4, latent_size=8, width=32, encoder_width=32),
    )
    metabfm.train(make_corridor, sample_goal, tmp_path, config)
    agent = metabfm.load_agent(tmp_path)
    for goal in (0, LENGTH - 1):
        env, rewards = make_corridor(goal), []
        state = agent.start(env.reset()[0])
        for step_key in jax.random.split(key, 2 * TIME_LIMIT):
            action = int(agent.act(state, mode="supervised", key=step_key))
            observation, reward, _, truncated, _ = env.step(action)
            restart = env.reset()[0] if truncated else None
            state = agent.observe(state, action, reward, observation, restart)
            rewards.append(reward)
        # The optimum is 5. Without memory, the two goals' returns sum to at most 5.
        assert sum(rewards[TIME_LIMIT:]) >= 4
    with pytest.raises(InputError, match="mode must be one of supervised"):
        agent.act(state, mode="greedy", key=key)
    with pytest.raises(InputError, match="mode must be one of supervised"):
        metabfm.adapt(agent, make_corridor, sample_goal, mode="greedy", key=key)


@pytest.mark.slow
@pytest.mark.compile_bound
def test_zero_shot_reaches_every_cell_with_discrete_actions(tmp_path):
    config = ZeroShotConfig(steps=1000, batch_size=128, task_size=5, width=32, encoder_width=32)
    config = replace(config, discount=0.7, optimizer="adamw", landmarks=500, action_noise=2.0)
    config = replace(config, collect_trials=8, trial_steps=60, collect_every=250, task_steps=6)
    zero_shot.run_experiment(config, zero_shot.Simulator.of(make_corridor()), tmp_path)
    agent = zero_shot.load_agent(tmp_path)
    for goal in range(LENGTH):
        env = make_corridor(goal)
        observation, _ = env.reset()
        policy = agent.reach(observation | {"position": goal})
        for _ in range(TIME_LIMIT):
            observation = env.step(int(policy(observation)))[0]
        assert observation["position"] == goal
