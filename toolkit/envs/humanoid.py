"""A humanoid that starts from motion capture, as in MetaBFM's Appendix B.3."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int, PRNGKeyArray
from scipy.spatial.transform import Rotation

from toolkit.data import Motion
from toolkit.envs.physics import PhysicsParams, Simulation, SimulationState, from_mjx_extra
from toolkit.envs.robots import TIMESTEP, default_pose
from toolkit.errors import require

RATE = 50  # control steps a second
SUBSTEPS = round(1 / RATE / TIMESTEP)
MAX_REACH = 2.0  # radians from the default pose
PUSH_EVERY = 150  # steps, on average
ROOT = 1
WORLD = 5


class Clips(NamedTuple):
    """Motions end to end, at the control rate. Each frame is moved to the origin, facing along x.

    Attributes:
        qpos: MuJoCo's positions in each frame.
        qvel: MuJoCo's velocities in each frame.
        last: For each frame, the last of its clip.
        starts: The upright frames with an episode's worth ahead, or that begin a shorter clip.
    """

    qpos: Float[Array, "frames positions"]
    qvel: Float[Array, "frames dofs"]
    last: Int[Array, " frames"]
    starts: Int[Array, " starts"]


@struct.dataclass
class HumanoidState:
    """The state of a `Humanoid` episode.

    Attributes:
        data: The `SimulationState`.
        obs: The observation.
        reward: The reward of the last step.
        done: Whether the robot has fallen.
        frame: Index of the current reference frame in the clips.
        key: Random key for pushes and sensor noise.
    """

    data: Any
    obs: Any
    reward: Any
    done: Any
    frame: Any
    key: Any


class Humanoid:
    """An episode starts in a random frame of the motions, and terminates on a fall.

    An action is each joint's PD target: 0 is the default pose, and ±1 the ends of its range, or
    two radians away. `Physics(...)` is the environment. An observation is:

    - the `privileged` state;
    - `WORLD` columns: the centre of mass's velocity in the world's frame, and the heading;
    - what the robot senses: joint angles from the default pose, joint velocities, a quarter of the
      root's angular velocity, and the direction of gravity, with noise; then the heading again.

    Args:
        source: A model from `load_robot`.
        motions: What to start from, and to track.
        episode_steps: How much of a clip a start must have ahead of it.
        all_bodies: Describe every body in the privileged state, not only the root and limbs' ends.

    Attributes:
        offsets: Added to each joint's target. `Disturbances` draws them.
        push: The largest random change in the root's velocity, in m/s.
        course: The reward is the centre of mass's velocity along x and y, times this. It is zero.
    """

    def __init__(
        self,
        source: Any,
        motions: Sequence[Motion],
        episode_steps: int = 250,
        all_bodies: bool = False,
    ) -> None:
        self.source, self.simulation, self.pose = source, Simulation(source), default_pose(source)
        bodies = np.arange(ROOT, source.nbody)
        ends = (bodies == ROOT) | ~np.isin(bodies, source.body_parentid)
        self.bodies, self.action_size = bodies if all_bodies else bodies[ends], source.nu
        self.privileged_size = 1 + 2 * source.nu + 15 * len(self.bodies)
        self.offsets, self.push, self.course = jnp.zeros(source.nu), 0.0, jnp.zeros(2)
        self.clips = self._concatenate_motions(
            [motion.resample(RATE) for motion in motions], episode_steps
        )

    def reset(self, key: Array | PRNGKeyArray) -> HumanoidState:
        """Start an episode in a random frame of `clips.starts`.

        Args:
            key: Random key.

        Returns:
            The first state of the episode.
        """
        start_key, key = jax.random.split(key)
        frame = jax.random.choice(start_key, self.clips.starts)
        data = self.simulation.make_state(self.clips.qpos[frame], self.clips.qvel[frame])
        return self._build_state(data, frame, key)

    def step(self, state: HumanoidState, action: Float[Array, " joints"]) -> HumanoidState:
        """Simulate one control step of 20 ms, with a random push.

        Args:
            state: The current state.
            action: Each joint's PD target, in [−1, 1].

        Returns:
            The next state.
        """
        push_key, key = jax.random.split(state.key)
        push_sample, angle_fraction, strength = jax.random.uniform(push_key, (3,))
        push_velocity = (
            self.push
            * strength
            * (push_sample < 1 / PUSH_EVERY)
            * _make_direction(2 * jnp.pi * angle_fraction)
        )
        control = (self.targets(action) + self.offsets)[self.source.actuator_trnid[:, 0] - 1]
        data = state.data.replace(ctrl=control, qvel=state.data.qvel.at[:3].add(push_velocity))
        data = self.simulation.step(data, SUBSTEPS)
        return self._build_state(
            data, jnp.minimum(state.frame + 1, self.clips.last[state.frame]), key
        )

    def targets(self, action: Float[Array, " joints"]) -> Float[Array, " joints"]:
        """Convert an action in [−1, 1] to PD targets.

        Args:
            action: The action.

        Returns:
            The joints' target angles, in radians.
        """
        return action * self._get_reach(action) + self.pose[7:]

    def action(self, angles: Float[Array, " joints"]) -> Float[Array, " joints"]:
        """Convert joint `angles` in radians to an action.

        Args:
            angles: The joints' angles.

        Returns:
            The action with the nearest targets.
        """
        offsets = angles - self.pose[7:]
        return jnp.clip(offsets / jnp.maximum(self._get_reach(offsets), 1e-6), -1, 1)

    def privileged(self, qpos: Array, qvel: Array) -> Float[Array, " size"]:
        """Compute the noise-free state, relative to the root's position and heading.

        It is the centre of mass's velocity; the root's height; the joints' angles and velocities;
        and the bodies' positions, x and z axes, and linear and angular velocities.

        Args:
            qpos: MuJoCo's positions.
            qvel: MuJoCo's velocities.

        Returns:
            A vector of length `privileged_size`.
        """
        kinematics = self.simulation.compute_kinematics(jnp.asarray(qpos).at[:3].set(0), qvel)
        velocities, masses = (
            kinematics.velocities,
            self.source.body_mass / self.source.body_mass.sum(),
        )
        positions, axes = kinematics.positions[self.bodies[1:]], kinematics.rotations[self.bodies]
        body_vectors = (
            axes[..., 0],
            axes[..., 2],
            velocities[self.bodies],
            kinematics.angular_velocities[self.bodies],
        )
        x, y, z = jnp.vstack(
            [(masses[:, None] * velocities).sum(axis=0), positions, *body_vectors]
        ).T
        cos, sin = _compute_heading(qpos)
        vectors = jnp.column_stack([cos * x + sin * y, cos * y - sin * x, z])
        vectors = vectors.at[len(self.bodies), 1].set(0)  # the root's x axis: not rounding noise
        return jnp.hstack([vectors[0], qpos[2], qpos[7:], qvel[6:], vectors[1:].ravel()])

    def joints(self, observations: Any) -> Any:
        """Extract the noise-free joint angles.

        Args:
            observations: Privileged states or observations, with any leading axes.

        Returns:
            The angles, in radians.
        """
        return observations[..., 4 : 4 + self.action_size]

    def bones(self, state: np.ndarray) -> Float[np.ndarray, "bones 2 3"]:
        """Compute the line segments of a stick figure.

        Args:
            state: A privileged state or an observation.

        Returns:
            The endpoints of segments from each body through its centre of mass, and to its parent.
        """
        mujoco, joints = from_mjx_extra("mujoco"), self.action_size
        vectors, count = (
            state[4 + 2 * joints : self.privileged_size].reshape(-1, 3),
            len(self.bodies),
        )
        x, z = vectors[count - 1], vectors[2 * count - 1]
        rotation = Rotation.from_matrix(np.column_stack([x, np.cross(z, x), z]))
        data = mujoco.MjData(self.source)
        data.qpos = np.hstack(
            [0, 0, state[3], rotation.as_quat(scalar_first=True), self.joints(state)]
        )
        mujoco.mj_kinematics(self.source, data)
        tips, parents = 2 * data.xipos - data.xpos, data.xpos[self.source.body_parentid]
        lines = (
            np.stack([data.xpos, tips], axis=1)[ROOT:],
            np.stack([data.xpos, parents], axis=1)[2:],
        )
        return np.concatenate(lines)

    def reference(self) -> Float[Array, "frames size"]:
        """Compute the privileged state of each frame of the clips.

        Returns:
            One row for each frame.
        """
        compute = jax.jit(
            lambda *clips: jax.lax.map(self._compute_privileged, clips, batch_size=2**14)
        )
        return compute(self.clips.qpos, self.clips.qvel)

    def _get_reach(self, directions: Array) -> Array:
        down, up = np.minimum(abs(self.source.jnt_range[1:].T - self.pose[7:]), MAX_REACH)
        return jnp.where(directions < 0, down, up)

    def _compute_privileged(self, frame: tuple[Array, Array]) -> Array:
        return self.privileged(*frame)

    def _build_state(
        self, data: SimulationState, frame: Array, key: Array | PRNGKeyArray
    ) -> HumanoidState:
        qpos, qvel, (noise_key, key) = data.qpos, data.qvel, jax.random.split(key)
        sensors = jnp.hstack(
            [qpos[7:] - self.pose[7:], qvel[6:], qvel[3:6] / 4, _compute_gravity_direction(qpos)]
        )
        noise = np.repeat([0.01, 0.5, 0.05], [self.action_size, self.action_size, 6])
        sensors += noise * jax.random.uniform(noise_key, sensors.shape, minval=-1)
        state, (cos, sin) = self.privileged(qpos, qvel), _compute_heading(qpos)
        velocity = cos * state[0] - sin * state[1], sin * state[0] + cos * state[1], state[2]
        observation = jnp.hstack([state, *velocity, cos, sin, sensors, cos, sin])
        reward = self.course[0] * velocity[0] + self.course[1] * velocity[1]
        return HumanoidState(data, observation, reward, self._has_fallen(qpos), frame, key)

    def _has_fallen(self, qpos: Array) -> Array:
        """The root is below half its height, or leans by over 60°."""
        return (qpos[2] < self.pose[2] / 2) | (_compute_gravity_direction(qpos)[2] > -0.5)

    def _concatenate_motions(self, motions: Sequence[Motion], episode_steps: int) -> Clips:
        require(motions, "there is no motion")
        for count in {motion.qpos.shape[1] - 7 for motion in motions}:
            require(
                count == self.action_size,
                f"a motion has {count} joints, and the model has {self.action_size}",
            )
        joined = Motion(np.vstack([motion.qpos for motion in motions]), RATE)
        qpos, qvel, rotations = (
            joined.qpos,
            np.vstack([clip.qvel for clip in motions]),
            joined.turns,
        )
        x, y, _ = rotations.apply([1, 0, 0]).T
        inverse_yaw = Rotation.from_rotvec(np.outer(-np.arctan2(y, x), [0, 0, 1]))
        qpos[:, :2], qpos[:, 3:7] = 0, (inverse_yaw * rotations).as_quat(scalar_first=True)
        qvel[:, :3] = inverse_yaw.apply(qvel[:, :3])

        lengths = [len(motion.qpos) for motion in motions]
        last, frames = np.repeat(np.cumsum(lengths) - 1, lengths), np.arange(len(qpos))
        is_valid_start = (frames + episode_steps <= last) | (
            frames == last + 1 - np.repeat(lengths, lengths)
        )
        starts = np.flatnonzero(is_valid_start & ~jax.jit(jax.vmap(self._has_fallen))(qpos))
        require(len(starts), "no frame of the motions is upright: are they in metres, with z up?")
        return Clips(*map(jnp.asarray, (qpos, qvel, last, starts)))


class Disturbances(eqx.Module):
    """Draws a humanoid's dynamics, from the ranges of MetaBFM's Figure 12.

    Attributes:
        params: The parameters that are not randomised.
        wind: The minimum and maximum force, in newtons. It is horizontal, from any direction.
        gravity: The minimum and maximum relative change in gravity, of either sign.
    """

    params: PhysicsParams
    wind: Float[Array, "2"]
    gravity: Float[Array, "2"]

    @staticmethod
    def of(
        robot: Humanoid,
        episode_steps: int = 250,
        wind: tuple[float, float] = (0.0, 30.0),
        gravity: tuple[float, float] = (0.0, 0.2),
    ) -> "Disturbances":
        """Build the distribution of dynamics for a robot.

        Args:
            robot: The humanoid.
            episode_steps: The time limit.
            wind: The minimum and maximum horizontal force, in newtons.
            gravity: The minimum and maximum relative change in gravity.

        Returns:
            The distribution, with pushes of up to 0.5 m/s.
        """
        heaviest = jnp.eye(robot.source.nbody)[robot.source.body_mass.argmax(), :, None]
        task = {"clips": robot.clips, "offsets": robot.offsets, "push": 0.5}
        params = PhysicsParams(episode_steps, centre_of_mass=heaviest, task=task)
        return Disturbances(params, jnp.array(wind, float), jnp.array(gravity, float))

    def __call__(self, *, key: PRNGKeyArray) -> PhysicsParams:
        """Sample the `PhysicsParams` of one task with `key`."""
        keys, params = iter(jax.random.split(key, 8)), self.params

        def sample_uniform(low: Any, high: Any, *shape: int) -> Array:
            return jax.random.uniform(next(keys), shape, minval=low, maxval=high)

        offsets = sample_uniform(-0.02, 0.02, len(params.task["offsets"]))
        return replace(
            params,
            mass=sample_uniform(0.95, 1.05, len(params.centre_of_mass)),
            centre_of_mass=params.centre_of_mass * sample_uniform(-0.02, 0.02, 1, 3),
            friction=sample_uniform(0.5, 1.25),
            wind=sample_uniform(*self.wind) * _make_direction(sample_uniform(-jnp.pi, jnp.pi)),
            gravity=1 + sample_uniform(*self.gravity) * jnp.sign(sample_uniform(-1, 1)),
            task=params.task | {"offsets": offsets},
        )


def _make_direction(angle: Array) -> Array:
    return jnp.array([jnp.cos(angle), jnp.sin(angle), 0])


def _compute_heading(qpos: Array) -> Array:
    """The cosine and sine of the root's yaw."""
    w, x, y, z = qpos[3:7]
    return _make_direction(jnp.arctan2(2 * (x * y + w * z), 1 - 2 * (y * y + z * z)))[:2]


def _compute_gravity_direction(qpos: Array) -> Array:
    """Gravity's direction in the root's frame."""
    w, x, y, z = qpos[3:7]
    return jnp.array([2 * (w * y - x * z), -2 * (y * z + w * x), 2 * (x * x + y * y) - 1])
