"""OGBench's point maze, in JAX."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from toolkit.envs.maze import Maze
from toolkit.errors import require

CELL_SIZE = 4.0
SPEED = 0.2
AGENT_RADIUS = 0.7
GOAL_RADIUS = 1.0
TELEPORT_RADIUS = 1.5
WALL_STIFFNESS = 0.822785  # the fraction of an overlap that MuJoCo's contact undoes in a step
OGBENCH_TIME_LIMIT = 1000
STEPS_PER_CELL = round(2 * CELL_SIZE / SPEED)  # twice what crossing a cell takes at full speed

Position = Float[Array, "2"]


def get_cell_centre(cell: Int[ArrayLike, "*batch 2"]) -> Float[Array, "*batch 2"]:
    """Convert (row, column) cells to the (x, y) positions of their centres."""
    return (jnp.asarray(cell)[..., ::-1] - 1) * CELL_SIZE


def get_cell(position: Float[ArrayLike, "*batch 2"]) -> Int[Array, "*batch 2"]:
    """Convert (x, y) positions to the (row, column) cells that contain them."""
    return jnp.floor(jnp.asarray(position)[..., ::-1] / CELL_SIZE + 1.5).astype(int)


@struct.dataclass
class PointMazeState(environment.EnvState):
    """The state of a `PointMaze` episode.

    Attributes:
        time: Number of steps taken in the episode.
        position: The ball's (x, y), after any teleport.
        goal: The goal's (x, y).
        observation: The ball's (x, y), before any teleport.
    """

    time: Any  # gymnax says int, but it is an array once traced
    position: Array
    goal: Array
    observation: Array


@struct.dataclass
class PointMazeParams(environment.EnvParams):
    """The parameters of `PointMaze`.

    `env.default_params.replace(task=task)` keeps the time limit that suits the map.

    Attributes:
        max_steps_in_episode: The time limit.
        task: A (start, goal) pair of cells. With None, each reset samples one of the maze's tasks.
    """

    max_steps_in_episode: Any = OGBENCH_TIME_LIMIT
    task: Any = None


def get_maze_state(state: Any) -> PointMazeState:
    """Get the maze's state from within any wrappers' states.

    Args:
        state: The state of a `PointMaze`, or of a wrapper around one.

    Returns:
        The innermost state.
    """
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, PointMazeState))
    maze_states = [node for node in nodes if isinstance(node, PointMazeState)]
    require(len(maze_states) == 1, f"state must hold one PointMazeState; got {len(maze_states)}")
    return maze_states[0]


class PointMaze(environment.Environment[PointMazeState, PointMazeParams]):
    """A ball that moves by 0.2·action. It observes its (x, y); the goal is `state.goal`.

    Coming within 1 of the goal earns 1 and ends the episode. As in OGBench, actions are not
    clipped, and the start and the goal lie up to 1 from their cells' centres on each axis. Also as
    there, the step into a teleport is observed before the jump.

    >>> env = PointMaze(Maze.load("large"))
    >>> key = jax.random.key(0)
    >>> before, state = env.reset(key)
    >>> after, state, reward, terminated, truncated, info = env.step(key, state, jnp.ones(2))
    >>> bool(jnp.allclose(after - before, 0.2, atol=1e-5))
    True

    Args:
        maze: The map.
    """

    def __init__(self, maze: Maze) -> None:
        self.maze = maze

    @property
    def default_params(self) -> PointMazeParams:
        """OGBench's time limit, extended on another map to 40 steps per cell of its diameter."""
        diameter = 0 if self.maze.name else int(self.maze.distances.max())
        return PointMazeParams(max(OGBENCH_TIME_LIMIT, STEPS_PER_CELL * diameter))

    def reset_env(
        self, key: PRNGKeyArray, params: PointMazeParams
    ) -> tuple[Position, PointMazeState]:
        """Start an episode, and return the first observation and the state."""
        task_key, noise_key = jax.random.split(key)
        task = params.task
        if task is None:
            task = jax.random.choice(task_key, jnp.asarray(self.maze.tasks))
        noise = jax.random.uniform(noise_key, (2, 2), minval=-1, maxval=1)
        position, goal = get_cell_centre(jnp.asarray(task)) + noise
        return position, PointMazeState(0, position, goal, position)

    def step_env(
        self, key: PRNGKeyArray, state: PointMazeState, action: Any, params: PointMazeParams
    ) -> tuple[Position, PointMazeState, Float[Array, ""], Bool[Array, ""], dict[str, Array]]:
        """Step without a reset. Return the observation, state, reward, `terminated` and `info`."""
        position = self._move(state.position, SPEED * action)
        success = jnp.linalg.norm(position - state.goal) <= GOAL_RADIUS
        state = PointMazeState(state.time + 1, self._teleport(position, key), state.goal, position)
        position, state = self._apply_transition_gradient_policy(position, state)
        return position, state, success.astype(float), success, {"success": success}

    def _move(self, position: Position, displacement: Position) -> Position:
        """Apply `displacement`, then undo the fraction `WALL_STIFFNESS` of any wall overlap."""
        walls = jnp.asarray(self.maze.walls)
        next_position = position + displacement
        # A huge action can put the centre inside a wall; it is pushed back to the previous cell.
        cell = get_cell(next_position)
        cell = jnp.where(walls[*jnp.maximum(cell, 0)], get_cell(position), cell)
        offset = next_position - get_cell_centre(cell)

        # Only the three cells around the nearest corner are within reach.
        side = jnp.where(offset < 0, -1, 1)
        (row, column), (next_row, next_column) = cell, cell + side[::-1]
        faces = jnp.stack([walls[row, next_column], walls[next_row, column]])
        corner = walls[next_row, next_column] & ~faces.any()

        gap = CELL_SIZE / 2 - jnp.abs(offset)
        distance = jnp.sqrt(jnp.square(gap).sum() + 1e-12)
        overlap = faces * jnp.maximum(AGENT_RADIUS - gap, 0)
        overlap += corner * jnp.maximum(AGENT_RADIUS - distance, 0) * gap / distance
        return next_position - WALL_STIFFNESS * side * overlap

    def _teleport(self, position: Position, key: PRNGKeyArray) -> Position:
        if not len(self.maze.teleports):
            return position
        distances = jnp.linalg.norm(get_cell_centre(self.maze.teleports) - position[None], axis=1)
        exit_position = jax.random.choice(key, get_cell_centre(self.maze.exits))
        return jnp.where(distances.min() <= TELEPORT_RADIUS, exit_position, position)

    def observe(
        self, key: PRNGKeyArray, state: PointMazeState, action: Any, params: PointMazeParams
    ) -> Position:
        """Compute the observation of `state`."""
        return state.observation

    @property
    def num_actions(self) -> int:
        """The length of an action."""
        return 2

    def action_space(self, params: PointMazeParams) -> spaces.Box:
        """Get the space of actions."""
        return spaces.Box(-1.0, 1.0, (2,))

    def observation_space(self, params: PointMazeParams) -> spaces.Box:
        """Get the space of observations."""
        return spaces.Box(-jnp.inf, jnp.inf, (2,))

    def state_space(self, params: PointMazeParams) -> spaces.Dict:
        """Get the spaces of the fields of `PointMazeState`."""
        position_space = self.observation_space(params)
        time = spaces.Discrete(params.max_steps_in_episode + 1)
        return spaces.Dict(
            {
                "time": time,
                "position": position_space,
                "goal": position_space,
                "observation": position_space,
            }
        )
