"""The control recipe's scores."""

from functools import partial
from statistics import fmean
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray

from recipes.configs.control import ControlConfig
from recipes.zero_shot.agent import Agent
from recipes.zero_shot.evaluation import adapt, returns
from toolkit.envs import AbstractTaskDistribution
from toolkit.envs.walker import TASKS, Walker


class _Reward(eqx.Module):
    """Which of the walker's rewards is an array, so that all four share one compiled program."""

    walker: Walker = eqx.field(static=True)
    index: Int[Array, ""]

    def __call__(self, observation: Array) -> Array:
        return jnp.stack([self.walker.rewards(observation)[name] for name in TASKS])[self.index]


def score_agent(
    config: ControlConfig,
    distribution: AbstractTaskDistribution,
    walker: Walker | None,
    agent: Agent,
    key: PRNGKeyArray,
) -> dict[str, Any]:
    """Evaluate an agent on each task.

    Args:
        config: The recipe's settings.
        distribution: The environment.
        walker: The walker, whose rewards are the tasks. With None, the environment's reward is.
        agent: The agent.
        key: Random key.

    Returns:
        The mean `return`, each task's in `returns`, the `regime`, and the `curves` of online
        inference.
    """
    scores, curves = {}, {}
    for name, reward in _get_rewards(config, walker).items():
        if config.regime == "offline":
            task = _fit_task(agent, reward)
            totals = returns(agent, distribution, None, task, reward, config.episodes, key=key)
        else:
            sizes = config.adaptation_episodes, config.episodes, config.reward_noise
            totals = adapt(agent, distribution, None, reward, *sizes, key=key)
            curves[name] = totals.mean(axis=0).tolist()
        scores[name] = curves[name][-1] if curves else float(totals.mean())
    mean = fmean(scores.values())
    return {"regime": config.regime, "curves": curves, "return": mean, "returns": scores}


def score_random_policy(
    config: ControlConfig,
    distribution: AbstractTaskDistribution,
    walker: Walker | None,
    agent: Agent,
    key: PRNGKeyArray,
) -> dict[str, Any]:
    """Evaluate uniformly random actions on each task.

    Args:
        config: The recipe's settings.
        distribution: The environment.
        walker: As in `score_agent`.
        agent: The agent, whose compiled rollout is reused.
        key: Random key.

    Returns:
        The mean `random_return`, and each task's in `random_returns`.
    """
    evaluate = partial(returns, agent, distribution, None, jnp.zeros(config.task_size), key=key)
    scores = {
        name: float(evaluate(reward, config.episodes, True).mean())
        for name, reward in _get_rewards(config, walker).items()
    }
    return {"random_return": fmean(scores.values()), "random_returns": scores}


def _get_rewards(config: ControlConfig, walker: Walker | None) -> dict[str, Any]:
    if walker is None:
        return {config.env: None}
    return {name: _Reward(walker, jnp.array(index)) for index, name in enumerate(TASKS)}


@eqx.filter_jit
def _fit_task(agent: Agent, reward: _Reward) -> Array:
    return agent.fit(agent.landmarks, jax.vmap(reward)(agent.landmarks))
