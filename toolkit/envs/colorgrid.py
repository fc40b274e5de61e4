"""MetaBFM's ColorGrid: find the best cell of a grid whose cells are shown shuffled."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import environment, spaces
from jaxtyping import Array, PRNGKeyArray

from toolkit.envs.trials import TaskPool
from toolkit.errors import require

MAX_SIZE = 32
MAX_POOL_SIZE = 100_000  # two pools of this size still fit in the 9! layouts of the smallest grid


@struct.dataclass
class ColorGridState(environment.EnvState):
    """The state of a `ColorGrid` episode.

    Attributes:
        time: Number of steps taken in the episode.
        position: The true (x, y).
    """

    time: Any
    position: Any


@struct.dataclass
class ColorGridParams(environment.EnvParams):
    """One task. The index of a true cell is size·⌊y⌋ + ⌊x⌋.

    Attributes:
        max_steps_in_episode: The time limit.
        layout: For each true cell, the index of the cell that is observed.
        rewards: The reward of each true cell.
    """

    max_steps_in_episode: Any = 60
    layout: Any = None
    rewards: Any = None


class ColorGrid(environment.Environment[ColorGridState, ColorGridParams]):
    """A point that starts anywhere in [0, size)², moves by its action, and earns its cell's reward.

    It observes its true offset within its cell, but the cell itself through a hidden permutation.
    Episodes last 60 steps, or 80 from size 9. `info["oracle_reward"]` is what an oracle that
    teleports to the best cell earns on each step, and `info["crossed"]` whether the cell changed.

    Args:
        size: Number of cells along each side, from 3 to 32.
    """

    def __init__(self, size: int = 5) -> None:
        require(3 <= size <= MAX_SIZE, f"the grid's size must be from 3 to {MAX_SIZE}, not {size}")
        self.size = size

    @property
    def default_params(self) -> ColorGridParams:
        """The default parameters of the environment."""
        cells = jnp.arange(self.size**2)
        return ColorGridParams(60 if self.size < 9 else 80, cells, (cells == 0).astype(float))

    def tasks(
        self,
        split: Literal["train", "test"],
        layouts: int = 10_000,
        rewards: int = 10_000,
        sparse: bool = False,
        seed: int = 0,
    ) -> TaskPool:
        """Generate layouts and reward grids that are disjoint from the other split's.

        Rewards are N(0, 3²), clipped to ±10, with at least one above zero. If `sparse`, only the
        best cell keeps its reward. Another `seed` gives other tasks, for choosing settings.

        Args:
            split: "train" or "test".
            layouts: Number of permutations, at most 100,000.
            rewards: Number of reward grids, at most 100,000.
            sparse: Whether to zero the reward of every cell but the best.
            seed: Seed of the pool.

        Returns:
            A pool that samples a layout and a reward grid independently.
        """
        require(
            min(layouts, rewards) >= 1 and max(layouts, rewards) <= MAX_POOL_SIZE,
            f"layouts and rewards must be from 1 to {MAX_POOL_SIZE:,}; got {layouts=}, {rewards=}",
        )
        split_index, cell_count = ("train", "test").index(split), self.size**2
        rng = np.random.default_rng([split_index, seed, 0])
        permutations = rng.permuted(
            np.tile(np.arange(cell_count, dtype=np.int32), (4 * layouts + 64, 1)), axis=1
        )
        # Swapping two cells flips a layout's parity, so the even ones can train and the odd test.
        needs_swap = _compute_parity(permutations) != split_index
        permutations[needs_swap, :2] = permutations[needs_swap, 1::-1]
        unique_indices = np.sort(np.unique(permutations, axis=0, return_index=True)[1])
        permutations = permutations[unique_indices][:layouts]

        grids = (
            np.random.default_rng([split_index, seed, 1])
            .normal(0, 3, (2 * rewards + 8, cell_count))
            .clip(-10, 10)
        )
        grids = grids[grids.max(axis=1) > 0][:rewards]
        if sparse:
            grids *= np.arange(cell_count) == grids.argmax(axis=1, keepdims=True)
        choices = {"layout": jnp.asarray(permutations), "rewards": jnp.asarray(grids)}
        return TaskPool(self.default_params, choices)

    def reset_env(self, key: PRNGKeyArray, params: ColorGridParams) -> tuple[Array, ColorGridState]:
        """Start an episode, and return the first observation and the state."""
        state = ColorGridState(0, self._clip_position(self.size * jax.random.uniform(key, (2,))))
        return self.observe(key, state, None, params), state

    def step_env(
        self, key: PRNGKeyArray, state: ColorGridState, action: Any, params: ColorGridParams
    ) -> tuple[Array, ColorGridState, Array, Array, dict[str, Array]]:
        """Step without a reset. Return the observation, state, reward, `terminated` and `info`."""
        previous_cell = self._get_cell_index(state.position)
        position = state.position + jnp.clip(action, -1, 1)
        state = ColorGridState(state.time + 1, self._clip_position(position))
        observation, state = self._apply_transition_gradient_policy(
            self.observe(key, state, action, params), state
        )
        cell = self._get_cell_index(state.position)
        info = {"oracle_reward": params.rewards.max(), "crossed": cell != previous_cell}
        return observation, state, params.rewards[cell], jnp.array(False), info

    def observe(
        self, key: PRNGKeyArray, state: ColorGridState, action: Any, params: ColorGridParams
    ) -> Array:
        """Compute the observation of `state`."""
        row, column = jnp.divmod(params.layout[self._get_cell_index(state.position)], self.size)
        # The margin keeps rounding from carrying the point into the next cell.
        return jnp.stack([column, row]) + jnp.minimum(state.position % 1, 1 - 1e-5)

    def _get_cell_index(self, position: Array) -> Array:
        x, y = position.astype(int)
        return self.size * y + x

    def _clip_position(self, position: Array) -> Array:
        return jnp.clip(position, 0, self.size - 1e-5)

    @property
    def num_actions(self) -> int:
        """The length of an action."""
        return 2

    def action_space(self, params: ColorGridParams) -> spaces.Box:
        """Get the space of actions."""
        return spaces.Box(-1.0, 1.0, (2,))

    def observation_space(self, params: ColorGridParams) -> spaces.Box:
        """Get the space of observations."""
        return spaces.Box(0.0, float(self.size), (2,))


def _compute_parity(permutations: np.ndarray) -> np.ndarray:
    """Return the parity of each row's number of inversions."""
    inversion_counts = [
        (permutations[:, :i] > permutations[:, i, None]).sum(axis=1)
        for i in range(permutations.shape[1])
    ]
    return np.sum(inversion_counts, axis=0) % 2
