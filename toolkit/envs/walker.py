"""DeepMind Control's planar walker, with TD-JEPA's four rewards."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, PRNGKeyArray
from scipy.spatial.transform import Rotation

from toolkit.envs.physics import Simulation, SimulationState, from_mjx_extra
from toolkit.errors import require

TASKS = ("stand", "walk", "run", "spin")
SUBSTEPS = 10
STAND_HEIGHT = 1.2
SPEEDS = {"walk": 1.0, "run": 8.0}
TORSO = 1


@struct.dataclass
class WalkerState:
    """The state of a `Walker` episode.

    Attributes:
        data: The `SimulationState`.
        obs: The observation.
        reward: The reward of the last step.
        done: Always 0, since an episode never terminates.
    """

    data: Any
    obs: Any
    reward: Any
    done: Any


class Walker:
    """dm_control's model, initial states and observations. `Physics(Walker())` is the environment.

    An observation has each body's pitch as a cosine and sine, the torso's height, and the nine
    joint velocities. An episode never terminates.

    Args:
        task: The reward to use: "stand", "walk", "run" or "spin".
    """

    action_size = 6

    def __init__(self, task: str = "walk") -> None:
        require(task in TASKS, f"the walker has no task '{task}': choose from {', '.join(TASKS)}")
        mujoco = from_mjx_extra("mujoco")
        package: Any = find_spec("dm_control")  # importing its suite would look for a display
        self.source = mujoco.MjModel.from_xml_path(
            str(Path(package.origin).parent / "suite/walker.xml")
        )
        options = self.source.opt  # float32 cannot reach the model's default tolerance
        options.iterations, options.ls_iterations, options.tolerance = 12, 12, 1e-5
        self.task, self.simulation = task, Simulation(self.source)

    def reset(self, key: Array | PRNGKeyArray) -> WalkerState:
        """Sample a state at rest in the air, with a uniform pitch and uniform joint angles.

        Args:
            key: Random key.

        Returns:
            The first state of an episode.
        """
        low, high = jnp.asarray(self.source.jnt_range).at[2].set([-jnp.pi, jnp.pi]).T
        qpos = jax.random.uniform(key, low.shape, minval=low, maxval=high)
        data = self.simulation.make_state(qpos)
        return WalkerState(data, self._observe(data), jnp.zeros(()), jnp.zeros(()))

    def step(self, state: WalkerState, action: Float[Array, "6"]) -> WalkerState:
        """Simulate one control step.

        Args:
            state: The current state.
            action: The six motor controls, in [−1, 1].

        Returns:
            The next state.
        """
        return self.state(self.simulation.step(state.data.replace(ctrl=action), SUBSTEPS))

    def state(self, data: SimulationState) -> WalkerState:
        """Build the task's state from the simulation's.

        Args:
            data: The simulation's state.

        Returns:
            The state, with its observation and reward.
        """
        observation = self._observe(data)
        return WalkerState(data, observation, self.rewards(observation)[self.task], jnp.zeros(()))

    def rewards(self, observation: Float[Array, "24"]) -> dict[str, Float[Array, ""]]:
        """Compute every task's reward, so that any data can be relabelled.

        Stand, walk and run are dm_control's. Spin is the body's angular momentum about y, over 10,
        clipped to [0, 1].

        Args:
            observation: The observation that a step reached.

        Returns:
            The rewards by task name.
        """
        cosines, sines = observation[:14].reshape(7, 2).T
        pitches = jnp.arctan2(sines, cosines)
        joints = pitches[self.source.body_parentid[2:] - TORSO] - pitches[1:]
        qpos = jnp.hstack([0.0, 0.0, pitches[0], joints])  # the root position has no effect
        speed, spin = self._compute_speed_and_spin(qpos, observation[15:])

        shortfall = jnp.maximum(STAND_HEIGHT - observation[14], 0) / (STAND_HEIGHT / 2)
        stand = (3 * 0.1 ** jnp.square(shortfall) + (1 + cosines[0]) / 2) / 4
        moving = {k: stand * (5 * jnp.clip(speed / v, 0, 1) + 1) / 6 for k, v in SPEEDS.items()}
        return {"stand": stand, **moving, "spin": jnp.clip(spin / 10, 0, 1)}

    def _observe(self, data: SimulationState) -> Float[Array, "24"]:
        pitches = _compute_pitches(data.qpos[2:])
        orientations = jnp.stack([jnp.cos(pitches), jnp.sin(pitches)], axis=1).ravel()
        height = self.source.body_pos[TORSO, 2] + data.qpos[0]
        return jnp.hstack([orientations, height, data.qvel])

    def _compute_speed_and_spin(
        self, qpos: Float[Array, "9"], qvel: Float[Array, "9"]
    ) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """The centre of mass's velocity along x, and the angular momentum about it along y."""
        bodies, dynamics = self.simulation.compute_kinematics(qpos, qvel), self.simulation.dynamics
        masses = dynamics["body_mass"][:, None]
        velocity = (masses * bodies.velocities).sum(axis=0, keepdims=True) / masses.sum()
        orbital = jnp.cross(bodies.centres, masses * (bodies.velocities - velocity))[:, 1]
        # Every body rotates about y alone, so its moment of inertia about y is constant.
        principal_axes = Rotation.from_quat(self.source.body_iquat, scalar_first=True).as_matrix()
        inertias = (principal_axes[:, 1] ** 2 * dynamics["body_inertia"]).sum(axis=1)
        return velocity[0, 0], (orbital + inertias * bodies.angular_velocities[:, 1]).sum()


def _compute_pitches(angles: Float[Array, "7"]) -> Float[Array, "7"]:
    """Each body's pitch, from the torso's and the leg joints', which have the opposite sign."""
    return angles[0] - jnp.append(0.0, angles[1:].reshape(2, 3).cumsum(axis=1))
