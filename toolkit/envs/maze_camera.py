"""A point maze as 64 × 64 images, rendered in JAX."""

import jax.numpy as jnp
from jaxtyping import Array, Float, UInt8

from toolkit.envs.maze import Maze
from toolkit.envs.pointmaze import AGENT_RADIUS, CELL_SIZE

IMAGE_SIZE = 64
VIEW_WIDTH = 3 * CELL_SIZE


def render_maze(maze: Maze, position: Float[Array, "2"]) -> UInt8[Array, "64 64 3"]:
    """Render a top-down view, three cells wide, around the ball. The goal is not shown.

    As in OGBench's visual mazes, the camera follows the agent, and the floor's colour changes
    across the maze, so that no two positions look alike.

    >>> render_maze(Maze.load("medium"), jnp.zeros(2)).shape
    (64, 64, 3)

    Args:
        maze: The map.
        position: The ball's (x, y).

    Returns:
        An RGB image.
    """
    pixel_size = VIEW_WIDTH / IMAGE_SIZE
    offsets = pixel_size * (jnp.arange(IMAGE_SIZE) - (IMAGE_SIZE - 1) / 2)

    def rasterize_axis(coordinates: Array, cell_count: int) -> tuple[Array, Array]:
        """Return each pixel's coverage by each cell, and its normalised position in the maze."""
        distances = jnp.abs(coordinates[:, None] - CELL_SIZE * (jnp.arange(cell_count) - 1)[None])
        coverage = jnp.clip((CELL_SIZE / 2 - distances) / pixel_size + 0.5, 0, 1)
        return coverage, (coordinates / CELL_SIZE + 0.5) / (cell_count - 2)

    row_coverage, y = rasterize_axis(position[1] - offsets, maze.walls.shape[0])
    column_coverage, x = rasterize_axis(position[0] + offsets, maze.walls.shape[1])
    floor = row_coverage @ jnp.asarray(~maze.walls, float) @ column_coverage.T
    x, y = jnp.meshgrid(x, y)
    image = floor[..., None] * (0.15 + 0.85 * jnp.stack([x, y, 1 - (x + y) / 2], axis=-1))
    radii = jnp.hypot(offsets[:, None], offsets[None])[..., None]
    image += (1 - image) * jnp.clip((AGENT_RADIUS - radii) / pixel_size + 0.5, 0, 1)
    return jnp.rint(255 * jnp.clip(image, 0, 1)).astype(jnp.uint8)
