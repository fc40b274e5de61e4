"""Forward kinematics of a MuJoCo model in plain JAX, so that observations need no backend.

MJX's own kinematics unroll the tree level by level, which is slow to trace and to compile.
Here all joints are composed at once, in a number of rounds that is logarithmic in the depth.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from scipy.spatial.transform import Rotation

from toolkit.errors import require

_FREE, _BALL, _SLIDE, _HINGE = range(4)  # mujoco.mjtJoint


class Kinematics(NamedTuple):
    """Each body's pose and velocity in the world's frame. Body 0 is the world.

    Attributes:
        positions: The origins of the bodies' frames: MuJoCo's `xpos`.
        rotations: Their orientations: MuJoCo's `xmat`.
        centres: The bodies' centres of mass: MuJoCo's `xipos`.
        velocities: The linear velocities of those centres.
        angular_velocities: The bodies' angular velocities.
    """

    positions: Float[Array, "bodies 3"]
    rotations: Float[Array, "bodies 3 3"]
    centres: Float[Array, "bodies 3"]
    velocities: Float[Array, "bodies 3"]
    angular_velocities: Float[Array, "bodies 3"]


def compute_kinematics(
    source: Any,
    body_ipos: Float[Array, "bodies 3"],
    qpos: Float[Array, " nq"],
    qvel: Float[Array, " nv"],
) -> Kinematics:
    """Compute every body's pose and velocity.

    Args:
        source: A `mujoco.MjModel` with free, slide and hinge joints.
        body_ipos: Each body's centre of mass, in its own frame.
        qpos: MuJoCo's positions.
        qvel: MuJoCo's velocities.

    Returns:
        The poses and velocities.
    """
    tree = _build_tree(source)
    displacements = (qpos - source.qpos0)[tree.qpos_indices]
    # Rodrigues' formula. A slide's generator squares to zero.
    linear = jnp.where(tree.is_hinge, jnp.sin(displacements), displacements)[:, None, None]
    quadratic = 2 * jnp.sin(displacements / 2)[:, None, None] ** 2
    transforms = linear * tree.linear_terms + quadratic * tree.quadratic_terms + tree.offsets
    local_twists = qvel[tree.qvel_indices, None, None] * tree.twists
    for node, qpos_index, qvel_index in tree.free_joints:
        rotation = _convert_quaternion(qpos[qpos_index + 3 : qpos_index + 7])
        position, velocity = qpos[qpos_index : qpos_index + 3], qvel[qvel_index : qvel_index + 6]
        transforms = transforms.at[node, :3].set(jnp.column_stack([rotation, position]))
        twist = jnp.stack([velocity[3:], rotate_vectors(rotation.T, velocity[:3])])
        local_twists = local_twists.at[node].set(twist)

    # A loop, because XLA would fuse unrolled rounds and recompute each for every later one.
    def compose(transforms: Array, ancestors: Array) -> tuple[Array, None]:
        outer = transforms[ancestors]  # XLA's `matmul` is many times slower on 4×4 matrices
        x, y, z, w = (outer[:, :, k, None] * transforms[:, None, k] for k in range(4))
        return x + y + z + w, None

    transforms, _ = jax.lax.scan(compose, transforms, jnp.asarray(tree.ancestors))
    rotations, positions = transforms[:, :3, :3], transforms[:, :3, 3]
    angular, linear = (rotate_vectors(rotations, local_twists[:, part]) for part in range(2))
    twists = jnp.hstack([angular, linear + jnp.cross(positions, angular)])  # about the origin
    angular, linear = jnp.split(jnp.matmul(tree.is_ancestor, twists, precision="highest"), 2, 1)
    rotations, positions = rotations[tree.body_nodes], positions[tree.body_nodes]
    centres = positions + rotate_vectors(rotations, body_ipos)
    return Kinematics(positions, rotations, centres, linear + jnp.cross(angular, centres), angular)


def rotate_vectors(
    rotations: Float[Array, "*batch 3 3"], vectors: Float[Array, "*batch 3"]
) -> Float[Array, "*batch 3"]:
    """Multiply vectors by matrices, in full precision on every device.

    Args:
        rotations: The matrices.
        vectors: One vector for each.

    Returns:
        The products.
    """
    x, y, z = (rotations[..., axis] * vectors[..., axis, None] for axis in range(3))
    return x + y + z


def _convert_quaternion(quaternion: Float[Array, "4"]) -> Float[Array, "3 3"]:
    w, x, y, z = quaternion
    rows = [
        [-y * y - z * z, x * y - w * z, x * z + w * y],
        [x * y + w * z, -x * x - z * z, y * z - w * x],
        [x * z - w * y, y * z + w * x, -x * x - y * y],
    ]
    return jnp.eye(3) + 2 * jnp.array(rows) / (w * w + x * x + y * y + z * z)


class _Tree(NamedTuple):
    """A node for each joint, and for each body without one. Node 0 is the world."""

    offsets: Float[np.ndarray, "nodes 4 4"]  # to the parent node's frame, at `qpos0`
    linear_terms: Float[np.ndarray, "nodes 4 4"]
    quadratic_terms: Float[np.ndarray, "nodes 4 4"]
    twists: Float[np.ndarray, "nodes 2 3"]  # angular and linear velocity for a unit joint velocity
    is_hinge: Bool[np.ndarray, " nodes"]
    qpos_indices: Int[np.ndarray, " nodes"]
    qvel_indices: Int[np.ndarray, " nodes"]
    free_joints: list[tuple[int, int, int]]  # node, `qpos` index, `qvel` index
    ancestors: Int[np.ndarray, "rounds nodes"]  # each node's 1st, 2nd, 4th, 8th ... ancestor
    body_nodes: Int[np.ndarray, " bodies"]
    is_ancestor: Float[np.ndarray, "bodies nodes"]


@lru_cache(maxsize=16)
def _build_tree(source: Any) -> _Tree:
    require(_BALL not in source.jnt_type, "compute_kinematics does not support ball joints")
    parents, joints, offsets, body_nodes = [0], [-1], [np.eye(4)], [0]
    for body in range(1, source.nbody):
        parent, offset = body_nodes[source.body_parentid[body]], np.eye(4)
        offset[:3, :3] = Rotation.from_quat(source.body_quat[body], scalar_first=True).as_matrix()
        offset[:3, 3] = source.body_pos[body]
        for joint in np.flatnonzero(source.jnt_bodyid == body).tolist() or [-1]:
            parents.append(parent)
            joints.append(joint)
            offsets.append(offset)
            parent, offset = len(parents) - 1, np.eye(4)
        body_nodes.append(parent)

    types = np.array([*source.jnt_type, -1])[joints]
    axes, anchors = source.jnt_axis[joints], source.jnt_pos[joints]
    angular = axes * (types == _HINGE)[:, None]
    linear = np.cross(anchors, angular) + axes * (types == _SLIDE)[:, None]
    generators = np.zeros((len(joints), 4, 4))
    generators[:, :3, :3], generators[:, :3, 3] = np.cross(np.eye(3), angular[:, None]), linear

    is_ancestor = np.eye(len(parents))
    for node, parent in enumerate(parents[1:], 1):
        is_ancestor[node] += is_ancestor[parent]
    ancestors = [np.array(parents)]
    while ancestors[-1].any():
        ancestors.append(ancestors[-1][ancestors[-1]])
    qpos_indices, qvel_indices = source.jnt_qposadr[joints], source.jnt_dofadr[joints]
    free_nodes = np.flatnonzero(types == _FREE).tolist()
    return _Tree(
        offsets=np.array(offsets),
        linear_terms=offsets @ generators,
        quadratic_terms=offsets @ generators @ generators,
        twists=np.stack([angular, linear], axis=1),
        is_hinge=types == _HINGE,
        qpos_indices=qpos_indices,
        qvel_indices=qvel_indices,
        free_joints=[(i, int(qpos_indices[i]), int(qvel_indices[i])) for i in free_nodes],
        ancestors=np.array(ancestors)[:-1],
        body_nodes=np.array(body_nodes),
        is_ancestor=is_ancestor[body_nodes],
    )
