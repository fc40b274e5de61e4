"""Wind (Ni et al., 2022), as MetaBFM varies it: find a hidden goal in a hidden wind."""

from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import environment, spaces
from jaxtyping import Array, PRNGKeyArray

from toolkit.envs.trials import TaskPool

MAX_ACTION = 0.1
MAX_WIND = 0.08
GOAL_RADIUS = 0.03


@struct.dataclass
class WindState(environment.EnvState):
    """The state of a `Wind` episode.

    Attributes:
        time: Number of steps taken in the episode.
        position: The point's (x, y).
    """

    time: Any
    position: Any


@struct.dataclass
class WindParams(environment.EnvParams):
    """One task of `Wind`.

    Attributes:
        max_steps_in_episode: The time limit.
        wind: The displacement that is added to every action.
        goal: The goal's (x, y).
    """

    max_steps_in_episode: Any = 75
    wind: Any = (0.0, 0.0)
    goal: Any = (0.0, 1.0)


class Wind(environment.Environment[WindState, WindParams]):
    """A point that starts at the origin and moves by action + wind. It observes its position.

    A step earns exp(−distance to the goal), plus 1 within 0.03 of it. Every episode runs 75 steps.
    """

    @property
    def default_params(self) -> WindParams:
        """The default parameters of the environment."""
        return WindParams()

    def tasks(
        self, split: Literal["train", "test", "ood"], size: int = 80, seed: int = 0
    ) -> TaskPool:
        """Generate a pool of winds, and of goals on the unit circle.

        Only "ood" has goals in the upper-left quadrant, and it has no others. Another `seed`
        gives other tasks of the same kind, for choosing settings.

        Args:
            split: "train", "test" or "ood".
            size: Number of winds, and of goals.
            seed: Seed of the pool.

        Returns:
            A pool that samples a wind and a goal independently.
        """
        rng = np.random.default_rng([("train", "test", "ood").index(split), seed])
        winds = rng.uniform(-MAX_WIND, MAX_WIND, (size, 2))
        angles = np.pi * (
            rng.uniform(0.5, 1, size) if split == "ood" else rng.uniform(-1, 0.5, size)
        )
        goals = np.stack([np.cos(angles), np.sin(angles)], axis=1)
        return TaskPool(
            self.default_params, {"wind": jnp.asarray(winds), "goal": jnp.asarray(goals)}
        )

    def reset_env(self, key: PRNGKeyArray, params: WindParams) -> tuple[Array, WindState]:
        """Start an episode, and return the first observation and the state."""
        return jnp.zeros(2), WindState(0, jnp.zeros(2))

    def step_env(
        self, key: PRNGKeyArray, state: WindState, action: Any, params: WindParams
    ) -> tuple[Array, WindState, Array, Array, dict[str, Array]]:
        """Step without a reset. Return the observation, state, reward, `terminated` and `info`."""
        displacement = jnp.clip(action, -MAX_ACTION, MAX_ACTION) + jnp.asarray(params.wind)
        state = WindState(state.time + 1, state.position + displacement)
        distance = jnp.linalg.norm(state.position - jnp.asarray(params.goal))
        success = distance <= GOAL_RADIUS
        position, state = self._apply_transition_gradient_policy(state.position, state)
        return position, state, jnp.exp(-distance) + success, jnp.array(False), {"success": success}

    def observe(
        self, key: PRNGKeyArray, state: WindState, action: Any, params: WindParams
    ) -> Array:
        """Compute the observation of `state`."""
        return state.position

    @property
    def num_actions(self) -> int:
        """The length of an action."""
        return 2

    def action_space(self, params: WindParams) -> spaces.Box:
        """Get the space of actions."""
        return spaces.Box(-MAX_ACTION, MAX_ACTION, (2,))

    def observation_space(self, params: WindParams) -> spaces.Box:
        """Get the space of observations."""
        return spaces.Box(-jnp.inf, jnp.inf, (2,))
