"""Rollout helpers shared by the tests."""

import jax
import jax.numpy as jnp

from recipes.zero_shot.collection import Behaviour, TaskActor, convert_rollouts
from toolkit.envs import TaskPool, make_family


def collect_episodes(distribution, actor, episode_count, *arguments):
    step_count = episode_count * distribution.max_episode_steps
    return distribution.collect_rollouts(actor, step_count, *arguments)


def collect_random(distribution, episode_count, keys):
    return collect_episodes(distribution, distribution.random_actor, episode_count, keys)


def collect_replay_steps(agent, env, params, step_count, key):
    """Run one trial on a fixed task, and return its replay steps and time steps."""
    actor = TaskActor(agent, Behaviour(jnp.ones((1, agent.config.task_size))))
    distribution = make_family(env, TaskPool(params, {}))
    steps, info, _, _ = distribution.collect_rollouts(actor, step_count, key[None])
    return jax.tree.map(lambda leaf: leaf[0], (convert_rollouts(agent, steps, info), steps))
