"""A MuJoCo model that a task steps without knowing the backend."""

from collections.abc import Mapping
from copy import copy
from functools import partial
from operator import attrgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from toolkit.envs.physics_c import step_in_c
from toolkit.envs.physics_dispatch import update_by_platform
from toolkit.envs.physics_kinematics import Kinematics, compute_kinematics
from toolkit.envs.physics_mjx import from_mjx_extra, step_in_mjx, step_in_warp
from toolkit.envs.physics_state import SimulationState
from toolkit.errors import require

BACKENDS = ("auto", "c", "mjx", "warp")
DYNAMICS_FIELDS = (
    "body_mass",
    "body_ipos",
    "body_inertia",
    "body_subtreemass",
    "geom_friction",
    "pair_friction",
    "opt.gravity",
)


def get_dynamics(model: Any) -> dict[str, Array]:
    """Get the model fields that may differ between worlds.

    Args:
        model: A `mujoco.MjModel` or an `mjx.Model`.

    Returns:
        The values of `DYNAMICS_FIELDS`, by name.
    """
    return {name: jnp.array(attrgetter(name)(model)) for name in DYNAMICS_FIELDS}


class Simulation:
    """A model with pure functions to step it. `Physics` sets its backend and a world's dynamics.

    Args:
        source: A `mujoco.MjModel`. It is copied, so later changes to it have no effect.

    Attributes:
        source: The copy, with the original dynamics.
        backend: One of `BACKENDS`, as in `Physics`.
        dynamics: The world's values of `DYNAMICS_FIELDS`, by name.
    """

    def __init__(self, source: Any) -> None:
        require(
            source.nhistory == source.npluginstate == 0,
            "Simulation does not support models with delays or plugin state",
        )
        # C MuJoCo takes such a body's inertia from a constant, and would ignore `dynamics`.
        simple_bodies = np.unique(source.dof_bodyid[source.dof_simplenum > 0]).tolist()
        require(
            not simple_bodies,
            f'Simulation requires simple="false" in the XML of the bodies with ids {simple_bodies}',
        )
        self.source, self.backend, self.dynamics = copy(source), "auto", get_dynamics(source)

    def with_backend(self, backend: str) -> "Simulation":
        """Select the backend.

        Args:
            backend: One of `BACKENDS`.

        Returns:
            A copy that steps on that backend.

        Raises:
            InputError: The backend is unknown or not installed.
        """
        require(backend in BACKENDS, f"backend must be one of {BACKENDS}; got {backend!r}")
        require(
            backend != "warp" or from_mjx_extra("mujoco.mjx.warp").WARP_INSTALLED,
            "backend='warp' requires warp-lang: uv pip install 'mujoco-mjx[warp]'",
        )
        simulation = copy(self)
        simulation.backend = backend
        return simulation

    def with_dynamics(self, dynamics: Mapping[str, Array]) -> "Simulation":
        """Set one world's dynamics.

        Args:
            dynamics: New values for any of `DYNAMICS_FIELDS`, by name. They may be traced.

        Returns:
            A copy with those values.
        """
        simulation = copy(self)
        simulation.dynamics = {**self.dynamics, **dynamics}
        return simulation

    def make_state(
        self, qpos: Float[Array, " nq"], qvel: Float[Array, " nv"] | None = None
    ) -> SimulationState:
        """Build a state without controls or external forces. It runs no physics.

        Args:
            qpos: MuJoCo's positions.
            qvel: MuJoCo's velocities. The default is zero.

        Returns:
            The state.
        """
        return SimulationState(
            qpos=qpos,
            qvel=jnp.zeros(self.source.nv) if qvel is None else qvel,
            act=jnp.zeros(self.source.na),
            qacc_warmstart=jnp.zeros(self.source.nv),
            ctrl=jnp.zeros(self.source.nu),
            xfrc_applied=jnp.zeros((self.source.nbody, 6)),
        )

    def step(self, state: SimulationState, step_count: int = 1) -> SimulationState:
        """Advance a world, with constant controls and external forces.

        Args:
            state: The initial state.
            step_count: Number of physics steps.

        Returns:
            The final state. If the simulation diverged, it is not finite.
        """
        state = jax.tree.map(lambda leaf: jnp.asarray(leaf, float), state)
        expected = self.make_state(jnp.zeros(self.source.nq))
        for name, value in vars(state).items():
            shape = getattr(expected, name).shape
            require(value.shape == shape, f"{name} must have shape {shape}; got {value.shape}")
        return _step_on_backend(self.backend, self.source, step_count, state, self.dynamics)

    def compute_kinematics(
        self, qpos: Float[Array, " nq"], qvel: Float[Array, " nv"]
    ) -> Kinematics:
        """Compute every body's pose and velocity, in JAX on every backend.

        Args:
            qpos: MuJoCo's positions. Ball joints are not supported.
            qvel: MuJoCo's velocities.

        Returns:
            The poses and velocities, with the world's centres of mass.
        """
        return _compute_kinematics(self.source, self.dynamics["body_ipos"], qpos, qvel)


_compute_kinematics = jax.jit(compute_kinematics, static_argnums=0)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _step_on_backend(
    backend: str, source: Any, step_count: int, state: SimulationState, dynamics: dict[str, Array]
) -> SimulationState:
    if backend == "auto":
        return update_by_platform(
            state,
            dynamics,
            cpu=partial(step_in_c, source, step_count),
            default=partial(step_in_mjx, source, step_count, vectorize=True),
        )
    step = {"c": step_in_c, "mjx": step_in_mjx, "warp": step_in_warp}[backend]
    return step(source, step_count, state, dynamics)
