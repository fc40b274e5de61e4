"""Returns, for a task that is given and for one that is inferred while acting."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Float, PRNGKeyArray

from recipes.zero_shot.agent import Agent
from recipes.zero_shot.collection import Behaviour, TaskActor
from toolkit.blr import Posterior
from toolkit.data import TimeStep, Trajectories
from toolkit.envs import (
    AbstractActor,
    AbstractTaskDistribution,
    RolloutBatch,
    TaskPool,
    make_family,
    sum_by_episode,
)
from toolkit.envs.divergence import check_divergence_rate
from toolkit.envs.gymnasium_tasks import is_gymnax
from toolkit.errors import require
from toolkit.nn import to_sphere
from toolkit.run.environment_fingerprints import FINGERPRINT_TRIALS
from toolkit.samplers import GeometricFuture

Reward = Callable[[Array], Array]
GOAL_SAMPLES = 1024


class ThompsonActor(AbstractActor):
    """The policy that infers its task from the rewards so far, by Thompson sampling.

    Attributes:
        agent: The agent.
        covariance: Of the task features of the agent's landmarks.
        prior: The belief over the task z before any reward.
        reward: A function of the observation reached, or None for the environment's reward.
    """

    agent: Agent
    covariance: Array
    prior: Posterior
    reward: Reward | None

    def init_state(self, step: TimeStep, rewarded: Array, key: PRNGKeyArray) -> tuple:
        """Start a trial, from the prior."""
        return self.agent.start(step.observation), self.prior

    def select_action(self, state: tuple, episode: Array, key: PRNGKeyArray) -> Array:
        """Act on a task that is sampled from the posterior."""
        agent, task = self.agent, to_sphere(state[1].sample(key=key))
        action = agent.select_normalized_action(agent.build_inputs(state[0][0], task))
        return agent.action_normalizer.invert(action)

    def update_state(self, state: tuple, step: TimeStep) -> tuple:
        """Update the agent's state and the posterior with `step`."""
        reward = step.reward if self.reward is None else self.reward(step.final_observation)
        features = self.agent.reward_features(step.final_observation, self.covariance)
        return self.agent.advance(state[0], step), state[1].update(features, reward * 1.0)


def returns(
    agent: Agent,
    env: Any,
    params: Any,
    task: Float[Array, " task_size"],
    rewards: Callable[[Array], Array] | None = None,
    episodes: int = 10,
    random: Array | bool = False,
    *,
    key: PRNGKeyArray,
) -> Float[Array, "episodes *rewards"]:
    """Score a task. Outside `jit`, it raises if the environment diverges more than rarely.

    Args:
        agent: A trained agent.
        env: Any environment that `Simulator.of` takes, or a simulator's `distribution`.
        params: A gymnax environment's parameters, or the task of a Gymnasium one, or None.
        task: The task z to act on.
        rewards: A function of the observation reached. With None, the environment's reward counts.
        episodes: How many to run.
        random: Whether actions are uniformly random, in which case `task` makes no difference.
        key: Random key.

    Returns:
        Each episode's sum of rewards. An episode that diverges ends at the step before.
    """
    actor = TaskActor(agent, Behaviour(jnp.asarray(task)[None], is_random=jnp.asarray(random)))
    return _measure_returns(actor, env, params, rewards, 1, episodes, key)[:, 0]


def adapt(
    agent: Agent,
    env: Any,
    params: Any,
    reward: Callable[[Array], Array] | None = None,
    episodes: int = 3,
    count: int = 10,
    noise: float = 0.1,
    *,
    key: PRNGKeyArray,
) -> Float[Array, "count episodes"]:
    """Score an agent that infers the task from the rewards so far, by Thompson sampling.

    It treats an environment that diverges as `returns` does.

    Args:
        agent: A trained agent.
        env: Any environment that `Simulator.of` takes, or a simulator's `distribution`.
        params: A gymnax environment's parameters, or the task of a Gymnasium one, or None.
        reward: A function of the observation reached. With None, the environment's reward counts.
        episodes: How many consecutive episodes share a posterior.
        count: How many independent sequences of episodes to run.
        noise: The posterior's σ.
        key: Random key.

    Returns:
        Each episode's sum of rewards.
    """
    prior = Posterior.prior(agent.config.task_size, noise=noise)
    actor = ThompsonActor(agent, _compute_covariance(agent, agent.landmarks), prior, reward)
    return _measure_returns(actor, env, params, reward, episodes, count, key)


def score_in_simulator(
    distribution: AbstractTaskDistribution, agent: Agent, key: PRNGKeyArray
) -> dict[str, float]:
    """Score online inference of the environment's own reward, beside a random policy.

    Args:
        distribution: The environment and the distribution of its dynamics.
        agent: The agent.
        key: Random key.

    Returns:
        The mean `return` in the second episode of four trials, and the mean `random_return`.
    """
    count = FINGERPRINT_TRIALS  # the random trials then share the fingerprints' compiled program
    inferred = adapt(agent, distribution, None, episodes=2, count=count, key=key)
    random = _measure_returns(distribution.random_actor, distribution, None, None, 1, count, key)
    return {"return": float(inferred[:, -1].mean()), "random_return": float(random.mean())}


@eqx.filter_jit
def score_on_dataset(data: Trajectories, agent: Agent, key: PRNGKeyArray) -> dict[str, Array]:
    """Measure whether the successor features tell a transition's future from other states.

    Args:
        data: The dataset.
        agent: The agent.
        key: Random key.

    Returns:
        `goal_accuracy`: how often Q is higher for reaching a later state of the same episode than
        for reaching a random state. An untrained agent gets 0.5.
    """
    index_key, future_key, key = jax.random.split(key, 3)
    indices = data.sample_rows(GOAL_SAMPLES, key=index_key)
    futures = GeometricFuture(agent.config.discount)(indices, data.last[indices], key=future_key)

    def compute_value(index: Array, goal_index: Array) -> Array:
        state, task = data.observations[index], agent.features(data.observations[goal_index])
        action = agent.action_normalizer(data.actions[index])
        return agent.bfm.value(agent.build_state(state), action, task).mean()

    future_values, random_values = (
        jax.vmap(compute_value)(indices, goals)
        for goals in (futures, jax.random.permutation(key, futures))
    )
    return {"goal_accuracy": (future_values > random_values).mean()}


_compute_covariance = eqx.filter_jit(Agent.compute_covariance)


def _measure_returns(
    actor: AbstractActor,
    env: Any,
    params: Any,
    reward: Reward | None,
    episodes: int,
    count: int,
    key: PRNGKeyArray,
) -> Float[Array, "count episodes *rewards"]:
    with ExitStack() as stack:
        distribution = env
        if not isinstance(env, AbstractTaskDistribution):
            tasks = TaskPool(params, {}) if is_gymnax(env) else lambda rng: params
            distribution = stack.enter_context(make_family(env, None if params is None else tasks))
        step_count, keys = episodes * distribution.max_episode_steps, jax.random.split(key, count)
        rollouts = distribution.collect_rollouts(actor, step_count, keys, jnp.ones(count, bool))
    totals, diverged = _sum_rewards(rollouts._replace(params=None), reward, episodes)
    if isinstance(totals, Tracer):
        return totals
    diverged_count = int(np.sum(np.asarray(diverged)))
    check_divergence_rate(diverged_count, diverged.size, "evaluation episodes")
    require(jnp.isfinite(totals).all(), "the reward function returned a NaN or an infinity")
    if diverged_count:
        print(
            f"{diverged_count} of {diverged.size} evaluation episodes diverged and were truncated.",
            file=sys.stderr,
        )
    return totals


@eqx.filter_jit
def _sum_rewards(
    rollouts: RolloutBatch, reward: Reward | None, episodes: int
) -> tuple[Array, Array]:
    steps, diverged = rollouts.steps, rollouts.info["diverged"]
    rewards = steps.reward[:, 1:]
    if reward is not None:

        def compute_reward(observation: Array, diverged: Array) -> Array:
            return jnp.where(diverged, 0, reward(observation))

        rewards = jax.vmap(jax.vmap(compute_reward))(steps.final_observation[:, 1:], diverged)
    return sum_by_episode(steps, rewards, episodes), sum_by_episode(steps, diverged, episodes)
