"""Any MuJoCo, Brax or MJX task as a gymnax environment, with its dynamics as parameters."""

from collections.abc import Mapping
from copy import copy
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import environment, spaces
from jax.core import Tracer
from jaxtyping import Array, PRNGKeyArray
from numpy.typing import ArrayLike

from toolkit.envs.physics_mjx import configure_mjx, from_mjx_extra, simulate
from toolkit.envs.physics_simulation import Simulation, get_dynamics
from toolkit.envs.physics_state import SimulationState
from toolkit.errors import require

__all__ = [
    "Physics",
    "PhysicsParams",
    "PhysicsState",
    "Simulation",
    "SimulationState",
    "configure_mjx",
    "from_mjx_extra",
    "simulate",
]

NOT_IN_MJX = ("fast", "swimmer")


@struct.dataclass
class PhysicsParams(environment.EnvParams):
    """The parameters of `Physics`. The defaults leave the task's dynamics unchanged.

    Attributes:
        max_steps_in_episode: The time limit.
        mass: Multiplies masses and inertias. One number, or one for each body, the world first.
        friction: Multiplies every contact's sliding friction.
        gravity: Multiplies gravity.
        wind: A force on the first body after the world, in newtons along x, y and z. It adds to the
            force that the task has left there.
        centre_of_mass: Added to each body's, in metres. It is shaped (bodies, 3), or broadcasts.
        task: Attributes of the task to replace, by name, such as a goal.
    """

    max_steps_in_episode: Any = 1000
    mass: Any = 1.0
    friction: Any = 1.0
    gravity: Any = 1.0
    wind: Any = (0.0, 0.0, 0.0)
    centre_of_mass: Any = 0.0
    task: Any = struct.field(default_factory=dict)


@struct.dataclass
class PhysicsState(environment.EnvState):
    """The state of a `Physics` episode.

    Attributes:
        time: Number of steps taken in the episode.
        inner: The wrapped task's state.
        diverged: Whether the last step produced a NaN or an infinity.
    """

    time: Any
    inner: Any
    diverged: Any


class Physics(environment.Environment[PhysicsState, PhysicsParams]):
    """Actions are in [−1, 1]. Each reset samples a new start, and a time limit truncates.

    A step that gives a NaN or an infinity is invalid: it sets `info["diverged"]`, repeats the last
    observation, has zero reward and truncates the episode. MetaBFM and the zero-shot method keep it
    out of replay.

    Args:
        task: The name of one of Brax's tasks, or an object like those of Brax or MuJoCo
            Playground, without wrappers. It holds a `Simulation` or an `mjx.Model`, and has
            `action_size`, `reset(key)` and `step(state, action)`. Its states have `obs`, `reward`,
            `done`, and a `SimulationState` or an `mjx.Data`. A dictionary of observations is
            concatenated in order of name.
        action_range: The minimum and maximum actions that the task takes. Brax's and Playground's
            built-in tasks take [−1, 1], and scale it themselves.
        backend: What steps the task's `Simulation`: "c" for C MuJoCo, "mjx", or "warp" for MJX's
            Warp implementation. "auto" is C MuJoCo in a program compiled for a CPU, and MJX in any
            other. A task that holds an `mjx.Model` calls MJX itself, and takes "auto" or "mjx".
    """

    def __init__(
        self,
        task: Any,
        action_range: tuple[ArrayLike, ArrayLike] = (-1, 1),
        backend: str = "auto",
    ) -> None:
        task = _load_brax_task(task) if isinstance(task, str) else task
        require(getattr(task, "backend", "mjx") == "mjx", "a Brax task needs backend='mjx'")
        if simulation_names := _find_attributes(task, Simulation):
            task, self._model_names, data_type = copy(task), simulation_names, SimulationState
            for name in simulation_names:
                setattr(task, name, getattr(task, name).with_backend(backend))
        else:
            self._model_names, data_type = _find_mjx_models(task), from_mjx_extra("mujoco.mjx").Data
            require(
                backend in ("auto", "mjx"),
                f"a task that holds an mjx.Model requires backend='auto' or 'mjx'; got {backend!r}",
            )
        with configure_mjx():
            start = jax.eval_shape(task.reset, jax.random.PRNGKey(0))
            self._state_types = jax.eval_shape(task.step, start, jnp.zeros(task.action_size))
        data_names = _find_attributes(start, data_type)
        require(data_names, "the task's states hold no mjx.Data or SimulationState for its model")
        self.task, self.backend, self._data_name = task, backend, data_names[0]
        self._observation_size = jax.eval_shape(_flatten_observation, start.obs).size
        self._low, self._high = (np.broadcast_to(bound, task.action_size) for bound in action_range)

    @property
    def default_params(self) -> PhysicsParams:
        """The default parameters of the environment."""
        return PhysicsParams()

    def reset_env(self, key: PRNGKeyArray, params: PhysicsParams) -> tuple[Array, PhysicsState]:
        """Start an episode.

        Args:
            key: Random key.
            params: The world's dynamics and task attributes.

        Returns:
            The first observation and the state.
        """
        with configure_mjx():
            raw_key = jax.random.key_data(key)  # tasks may store it in their state
            inner = self._apply_params(params).reset(raw_key)
        inner = self._cast_state(inner)
        return _flatten_observation(inner.obs), PhysicsState(0, inner, jnp.array(False))

    def step_env(
        self, key: PRNGKeyArray, state: PhysicsState, action: Any, params: PhysicsParams
    ) -> tuple[Array, PhysicsState, Array, Array, dict[str, Any]]:
        """Take one control step, without a reset.

        Args:
            key: Unused: a task keeps its random key in its state.
            state: The current state.
            action: The action, in [−1, 1].
            params: The world's dynamics and task attributes.

        Returns:
            The observation, the state, the reward, `terminated` and `info`.
        """
        shape = jnp.shape(action)
        require(shape == self._low.shape, f"an action is shaped {self._low.shape}, not {shape}")
        action = self._low + (jnp.clip(action, -1, 1) + 1) / 2 * (self._high - self._low)
        data, wind = getattr(state.inner, self._data_name), jnp.asarray(params.wind)
        require(wind.shape == (3,), f"wind is a force along x, y and z, not shaped {wind.shape}")
        # This makes a copy, since tasks change their dictionaries in place.
        forces = data.xfrc_applied.at[1, :3].add(wind)
        wind_state = self._cast_state(state.inner)
        wind_state = wind_state.replace(**{self._data_name: data.replace(xfrc_applied=forces)})
        with configure_mjx():
            inner = self._cast_state(self._apply_params(params).step(wind_state, action))

        task_forces = data.xfrc_applied
        observation, data = _flatten_observation(inner.obs), getattr(inner, self._data_name)
        # Remove the wind again, except from a force that the task has set during this step.
        task_forces = jnp.where(data.xfrc_applied == forces, task_forces, data.xfrc_applied)
        inner = inner.replace(**{self._data_name: data.replace(xfrc_applied=task_forces)})
        is_finite = jnp.isfinite(
            jnp.hstack([observation, inner.reward, data.qpos, data.qvel])
        ).all()
        observation = jnp.where(is_finite, observation, _flatten_observation(state.inner.obs))
        state = PhysicsState(state.time + 1, inner, ~is_finite)
        observation, state = self._apply_transition_gradient_policy(observation, state)
        reward, terminated = jnp.where(is_finite, inner.reward, 0), is_finite & (inner.done > 0)
        return observation, state, reward, terminated, {"diverged": ~is_finite}

    def is_truncated(self, state: PhysicsState, params: PhysicsParams) -> Array:
        """Check whether the time limit is reached or the simulation has diverged."""
        return super().is_truncated(state, params) | state.diverged

    def observe(
        self, key: PRNGKeyArray, state: PhysicsState, action: Any, params: PhysicsParams
    ) -> Array:
        """Compute the observation of `state`."""
        return _flatten_observation(state.inner.obs)

    @property
    def num_actions(self) -> int:
        """The length of an action."""
        return len(self._low)

    def action_space(self, params: PhysicsParams) -> spaces.Box:
        """Get the space of actions."""
        return spaces.Box(-1.0, 1.0, self._low.shape)

    def observation_space(self, params: PhysicsParams) -> spaces.Box:
        """Get the space of observations."""
        return spaces.Box(-jnp.inf, jnp.inf, (self._observation_size,))

    def _cast_state(self, inner: Any) -> Any:
        """Cast to a step's dtypes: `reset` may return an integer where `step` returns a float."""
        return jax.tree.map(
            lambda leaf, like: jnp.asarray(leaf, like.dtype), inner, self._state_types
        )

    def _apply_params(self, params: PhysicsParams) -> Any:
        """Copy the task, with the attributes and dynamics of one world."""
        task = copy(self.task)
        for name, value in params.task.items():
            require(hasattr(task, name), f"the task has no attribute '{name}' to replace")
            setattr(task, name, value)
        for name in self._model_names:
            model = getattr(task, name)
            if isinstance(model, Simulation):
                model = model.with_dynamics(_scale_dynamics(model.source, model.dynamics, params))
            else:
                model = model.tree_replace(_scale_dynamics(model, get_dynamics(model), params))
            setattr(task, name, model)
        return task


def _load_brax_task(name: str) -> Any:
    brax = from_mjx_extra("brax.envs")
    names = [known_name for known_name in brax._envs if known_name not in NOT_IN_MJX]
    require(name in names, f"Brax has no task '{name}' in MJX: try {', '.join(names)}")
    with configure_mjx():
        return brax.get_environment(name, backend="mjx")


def _find_attributes(instance: Any, attribute_type: type) -> list[str]:
    return [name for name, value in vars(instance).items() if isinstance(value, attribute_type)]


def _find_mjx_models(task: Any) -> list[str]:
    names = _find_attributes(task, from_mjx_extra("mujoco.mjx").Model)
    require(names, "the task holds no mjx.Model or Simulation: pass it without wrappers")
    require(
        all(
            leaf.is_fully_addressable
            for leaf in jax.tree.leaves([getattr(task, name) for name in names])
            if isinstance(leaf, jax.Array) and not isinstance(leaf, Tracer)
        ),
        "the task's mjx.Model is on another process's device: call join_processes() before "
        "mjx.put_model, or pass it device=jax.local_devices()[0]",
    )
    return names


def _scale_dynamics(
    model: Any, dynamics: Mapping[str, Array], params: PhysicsParams
) -> dict[str, Array]:
    """Apply `params` to the result of `get_dynamics`, for every backend."""
    shape = jnp.shape(params.mass)
    require(shape in ((), (model.nbody,)), f"mass is one number or {model.nbody}, not {shape}")
    scale = jnp.broadcast_to(params.mass, model.nbody)
    subtrees = np.eye(model.nbody, dtype=np.float32)
    for body in range(model.nbody - 1, 0, -1):  # a parent comes before its children
        subtrees[model.body_parentid[body]] += subtrees[body]
    masses = scale * dynamics["body_mass"]
    return {
        "body_mass": masses,
        "body_ipos": dynamics["body_ipos"] + params.centre_of_mass,
        "body_inertia": scale[:, None] * dynamics["body_inertia"],
        "body_subtreemass": jnp.sum(subtrees * masses[None], axis=1),
        "geom_friction": dynamics["geom_friction"].at[:, 0].multiply(params.friction),
        "pair_friction": dynamics["pair_friction"].at[:, :2].multiply(params.friction),
        "opt.gravity": params.gravity * dynamics["opt.gravity"],
    }


def _flatten_observation(observation: Array | Mapping[str, Array]) -> Array:
    return jnp.concatenate([part.ravel() for part in jax.tree.leaves(observation)])
