"""Meta-RL on any gymnax environment: pools of tasks, and trials of several episodes."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces
from jaxtyping import Array, PRNGKeyArray

from toolkit.data import TimeStep
from toolkit.envs.stepping import reset_episode, step_with_reset
from toolkit.errors import require


class TaskPool(eqx.Module):
    """A distribution of environment parameters, whose fields are sampled independently.

    Attributes:
        params: The values of the fields that are not sampled.
        choices: By field name, the candidate values, stacked on the first axis.
    """

    params: Any
    choices: dict[str, Array]

    def __call__(self, *, key: PRNGKeyArray) -> Any:
        """Return `params` with each field in `choices` sampled uniformly with `key`."""
        keys = jax.random.split(key, len(self.choices))
        fields = zip(sorted(self.choices.items()), keys, strict=True)
        return self.params.replace(
            **{name: jax.random.choice(k, pool) for (name, pool), k in fields}
        )


@struct.dataclass
class TrialState(environment.EnvState):
    """The state of a trial.

    Attributes:
        time: Number of steps taken in the trial.
        episode: Number of completed episodes.
        inner: The inner environment's state.
    """

    time: Any
    episode: Any
    inner: Any


class Trials(environment.Environment[TrialState, Any]):
    """Runs `episodes` episodes of one task as one long episode, truncated after the last.

    Its parameters are the inner environment's. Its observation is a `TimeStep`, which tells the
    agent when an inner episode has ended, and how. It holds a discrete action as a one-hot vector.

    >>> from toolkit.envs import Wind
    >>> step, state = Trials(Wind(), episodes=3).reset(jax.random.key(0))
    >>> step.observation.tolist(), bool(step.reset)
    ([0.0, 0.0], True)

    Args:
        env: A gymnax environment or wrapper.
        episodes: Number of episodes in a trial, at least 1.
    """

    def __init__(self, env: Any, episodes: int) -> None:
        require(episodes >= 1, f"a trial needs at least one episode, not {episodes}")
        self.env, self.episodes = env, episodes

    @property
    def default_params(self) -> Any:
        """The inner environment's default parameters."""
        return self.env.default_params

    def reset_env(self, key: PRNGKeyArray, params: Any) -> tuple[Any, TrialState]:
        """Start an episode, and return the first observation and the state."""
        observation, inner = reset_episode(self.env, key, params)
        action_size = len(self._flatten_action(self.action_space(params).sample(key), params))
        return TimeStep.first(_flatten(observation), action_size), TrialState(0, 0, inner)

    def step_env(
        self, key: PRNGKeyArray, state: TrialState, action: Any, params: Any
    ) -> tuple[Any, TrialState, Array, Array, dict[str, Any]]:
        """Step without a reset. Return the observation, state, reward, `terminated` and `info`."""
        observation, inner, reward, terminated, truncated, info = step_with_reset(
            self.env, key, state.inner, action, params
        )
        reward, reset = _flatten(reward).reshape(()), terminated | truncated
        final_observation = _flatten(info["final_observation"])
        step = TimeStep(
            self._flatten_action(action, params),
            reward,
            final_observation,
            _flatten(observation),
            reset,
            terminated,
        )
        state = TrialState(state.time + 1, state.episode + reset, inner)
        return step, state, reward, jnp.array(False), info

    def is_truncated(self, state: TrialState, params: Any) -> Array:
        """Check whether the last episode of the trial has ended."""
        return state.episode >= self.episodes

    @property
    def num_actions(self) -> int:
        """The length of an action."""
        return self.env.num_actions

    def action_space(self, params: Any) -> Any:
        """Get the space of actions."""
        return self.env.action_space(params)

    def observation_space(self, params: Any) -> spaces.Dict:
        """The spaces of a `TimeStep`'s fields."""
        observation, flag = self.env.observation_space(params), spaces.Discrete(2)
        reward = spaces.Box(-jnp.inf, jnp.inf, ())
        fields = {"reward": reward, "final_observation": observation, "observation": observation}
        action = self.action_space(params)
        action = spaces.Box(0, 1, (action.n,)) if isinstance(action, spaces.Discrete) else action
        return spaces.Dict({"action": action, **fields, "reset": flag, "terminated": flag})

    def _flatten_action(self, action: Any, params: Any) -> Array:
        space = self.action_space(params)
        return (
            jax.nn.one_hot(action, space.n)
            if isinstance(space, spaces.Discrete)
            else _flatten(action)
        )


def _flatten(values: Any) -> Array:
    """Concatenate a dictionary's parts, in order of name."""
    return jnp.concatenate([jnp.asarray(part, float).ravel() for part in jax.tree.leaves(values)])
