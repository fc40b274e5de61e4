"""The components of particular domains, and the options that select them without any code.

The methods know only the components' interfaces. A run records the option, so it loads as it is.
"""

from collections.abc import Callable
from typing import Any, override

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from recipes.configs.metabfm import MetaBFMConfig
from recipes.configs.td_aug import TDAugConfig
from toolkit.errors import require
from toolkit.features import AbstractFeatures
from toolkit.nn import Standardizer, fourier_features, tile_features

ARM_SIZE, CUBE_SIZE = 19, 9  # entries of an OGBench observation, whose positions are in decimetres


class TileFeatures(AbstractFeatures):
    """ColorGrid's features: one-hot tiles across each bounded coordinate, and offsets within them.

    Attributes:
        tiles: Number of tiles for each coordinate.
    """

    tiles: int = eqx.field(static=True)

    @override
    def __call__(self, x: Array) -> Array:
        return tile_features(x, self.tiles)

    @override
    def count_task_inputs(self, size: int) -> int:
        return size * self.tiles  # the tile, not the offset within it

    @override
    def make_normalizer(self, get_bounds: Callable[[], Any]) -> Standardizer:
        low, high = (jnp.asarray(bound, float) for bound in get_bounds())
        require(jnp.isfinite(high - low).all(), "tiles need bounded observations")
        return Standardizer(low, (high - low) / self.tiles)

    @property
    @override
    def has_fixed_scale(self) -> bool:
        return True


class SquashedFeatures(AbstractFeatures):
    """Wind's features: tanh(zoom·x), which bounds an observation, and its Fourier features.

    Attributes:
        zoom: The factor inside tanh. With None, x is not squashed.
        frequencies: The angular frequencies of the Fourier features.
    """

    zoom: float | None = eqx.field(static=True)
    frequencies: tuple[float, ...] = eqx.field(static=True)

    @override
    def __call__(self, x: Array) -> Array:
        return fourier_features(jnp.tanh(self.zoom * x) if self.zoom else x, self.frequencies)


class CubeFeatures(eqx.Module):
    """Inputs that let a small policy grasp OGBench's cubes. They come from the observation."""

    def __call__(
        self,
        state: Float[Array, " state_size"],
        goal_offset: Float[Array, " goal_size"],
    ) -> tuple[Float[Array, " state_features"], Float[Array, " goal_features"]]:
        """Compute each cube's pose relative to the gripper, and fine features of the goal's offset.

        Args:
            state: An unnormalised observation of an OGBench cube environment.
            goal_offset: The goal minus the state's goal columns.

        Returns:
            The cubes' offsets and the cosines and sines of four times their yaws, and the goal's
            offset. Each offset is followed by tanh(3·offset), which resolves a few centimetres.
        """
        require(
            len(state) in [ARM_SIZE + CUBE_SIZE * count for count in range(1, 9)],
            f"cube_features need an OGBench cube world's observations; got {state.shape}",
        )
        gripper, cubes = state[12:17], state[ARM_SIZE:].reshape(-1, CUBE_SIZE)
        rotations = ((cubes[:, 7] + 1j * cubes[:, 8]) * (gripper[3] - 1j * gripper[4])) ** 4
        offsets = _magnify_offset((cubes[:, :3] - gripper[None, :3]).ravel())
        state_features = jnp.concatenate([offsets, rotations.real, rotations.imag])
        return state_features, _magnify_offset(goal_offset)


def select_observation_features(config: MetaBFMConfig) -> AbstractFeatures | None:
    """Return the `observation_features` that `tiles`, `zoom` or `frequencies` select, if any."""
    if config.tiles:
        return TileFeatures(config.tiles)
    is_used = config.zoom or config.frequencies
    return SquashedFeatures(config.zoom, tuple(config.frequencies)) if is_used else None


def select_policy_features(config: TDAugConfig) -> CubeFeatures | None:
    """Return the `policy_features` that `config.cube_features` selects, if it is set."""
    return CubeFeatures() if config.cube_features else None


def _magnify_offset(offset: Array) -> Array:
    return jnp.append(offset, jnp.tanh(3 * offset))
