"""Humanoid models, configured for PD control."""

from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from toolkit.data.motion import Motion
from toolkit.envs.physics import from_mjx_extra
from toolkit.errors import InputError, require
from toolkit.paths import expand_path

TIMESTEP = 0.005
CORNER_RADIUS = 0.001


def load_robot(name: str | Path = "g1") -> Any:
    """Load a humanoid model and configure it for PD control.

    It needs a free root, then hinges with one actuator each. The result has:

    - position servos for any motors, which give their full torque at an error of one radian;
    - steps of 5 ms, implicit in the damping, and a solver that runs long enough to converge;
    - every friction coefficient 1, so that `PhysicsParams.friction` is the coefficient;
    - no box in an explicit contact pair. MJX would keep only its deepest corners, and jitter.

    Args:
        name: "g1" from MuJoCo Menagerie, Brax's "humanoid", or the path of an XML file.

    Returns:
        The `mujoco.MjModel`.
    """
    mujoco, path = from_mjx_extra("mujoco"), _find_model_path(str(name))
    try:
        spec = mujoco.MjSpec.from_file(str(path))
        _replace_boxes(mujoco, spec)
        model = spec.compile()
    except ValueError as error:
        raise InputError(f"cannot read {path}: {' '.join(str(error).split())}") from error
    enum_type, actuated_joints = mujoco.mjtJoint, sorted(model.actuator_trnid[:, 0])
    require(
        [*model.jnt_type] == [enum_type.mjJNT_FREE.value, *[enum_type.mjJNT_HINGE.value] * model.nu]
        and actuated_joints == [*range(1, model.njnt)]
        and model.jnt_limited[1:].all(),
        f"{path} must have a free root, then hinges with a range and one actuator each",
    )
    for index in np.flatnonzero(model.actuator_biastype == mujoco.mjtBias.mjBIAS_NONE.value):
        _make_servo(mujoco, model, int(index))
    model.opt.timestep, model.opt.integrator = TIMESTEP, mujoco.mjtIntegrator.mjINT_IMPLICITFAST
    model.opt.iterations, model.opt.ls_iterations, model.opt.tolerance = 8, 10, 1e-5
    model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_SENSOR.value
    model.geom_friction[:, 0] = model.pair_friction[:, :2] = 1
    return model


def default_pose(model: Any) -> np.ndarray:
    """Get a robot's default pose.

    Args:
        model: A `mujoco.MjModel` from `load_robot`.

    Returns:
        The `qpos` of the keyframe `home`, or else `qpos0`, clipped to the joints' ranges.
    """
    keyframe_names = [model.key(index).name for index in range(model.nkey)]
    pose = model.key("home").qpos if "home" in keyframe_names else model.qpos0
    return np.append(pose[:7], pose[7:].clip(*model.jnt_range[1:].T))


def sway(model: Any, seconds: float = 20.0, rate: float = 30.0) -> Motion:
    """Generate a standing motion in which each joint above the legs oscillates.

    Args:
        model: A `mujoco.MjModel` from `load_robot`.
        seconds: Duration of the clip.
        rate: Frames per second.

    Returns:
        The clip.
    """
    mujoco, pose = from_mjx_extra("mujoco"), default_pose(model)
    data = mujoco.MjData(model)
    data.qpos = pose
    mujoco.mj_kinematics(model, data)
    heights, legs = data.xpos[1:, 2], set()
    for body in 1 + np.flatnonzero(heights < heights.min() + 0.1):
        while body:
            legs.add(body)
            body = model.body_parentid[body]
    low, high = model.jnt_range[1:].T
    amplitudes = np.minimum((high - low) / 6, 0.6) * ~np.isin(model.jnt_bodyid[1:], [*legs])
    times, frequencies = (
        np.arange(seconds * rate) / rate,
        np.random.default_rng(0).uniform(1, 3, model.nu),
    )
    joints = (pose[7:] + amplitudes * np.sin(np.outer(times, frequencies))).clip(low, high)
    return Motion(np.hstack([np.tile(pose[:7], (len(times), 1)), joints]), rate)


def _find_model_path(name: str) -> Path:
    if name == "humanoid":
        brax: Any = find_spec("brax")
        return Path(brax.origin).parent / "envs/assets/humanoid.xml"
    if name != "g1":
        return expand_path(name)
    menagerie = from_mjx_extra("mujoco_menagerie")
    try:
        return menagerie.get("unitree_g1").xml("scene_mjx")
    except menagerie.MenagerieError as error:
        raise InputError(
            "cannot download the G1 from MuJoCo Menagerie: give its XML file with --model PATH, "
            "or set MENAGERIE_ROOT to a copy of Menagerie"
        ) from error


def _replace_boxes(mujoco: Any, spec: Any) -> None:
    """Against the floor, a box becomes its four lower corners. Against a limb, a capsule."""
    enum_type = mujoco.mjtGeom
    for index, pair in enumerate(list(spec.pairs)):
        geoms = [spec.geom(pair.geomname1), spec.geom(pair.geomname2)]
        if all(geom.type != enum_type.mjGEOM_BOX for geom in geoms):
            continue
        has_floor = any(geom.type == enum_type.mjGEOM_PLANE for geom in geoms)
        sides = [
            _add_replacement_geoms(mujoco, geom, has_floor, f"{geom.name} in pair {index}")
            if geom.type == enum_type.mjGEOM_BOX
            else [geom.name]
            for geom in geoms
        ]
        fields = ("condim", "friction", "solref", "solreffriction", "solimp", "margin", "gap")
        settings = {field: getattr(pair, field) for field in fields}
        for first, second in product(*sides):
            spec.add_pair(geomname1=first, geomname2=second, **settings)
        spec.delete(pair)


def _add_replacement_geoms(mujoco: Any, box: Any, has_floor: bool, name: str) -> list[str]:
    def to_body_frame(offset: np.ndarray) -> np.ndarray:
        rotated = np.zeros(3)
        mujoco.mju_rotVecQuat(rotated, offset, box.quat / np.linalg.norm(box.quat))
        return box.pos + rotated

    if has_floor:
        inner = box.size - CORNER_RADIUS
        corners = [to_body_frame(inner * signs) for signs in product((-1, 1), (-1, 1), (-1,))]
        geom_type, radius, shapes = "SPHERE", CORNER_RADIUS, [{"pos": corner} for corner in corners]
    else:
        geom_type, radius = "CAPSULE", np.median(box.size)
        half = np.eye(3)[box.size.argmax()] * (box.size.max() - radius + CORNER_RADIUS)
        shapes = [{"fromto": np.append(to_body_frame(-half), to_body_frame(half))}]
    common = {"type": getattr(mujoco.mjtGeom, f"mjGEOM_{geom_type}"), "size": [radius, 0, 0]}
    no_physics = {"mass": 0, "contype": 0, "conaffinity": 0, "group": 5}
    return [
        box.parent.add_geom(name=f"{name} {index}", **common, **no_physics, **shape).name
        for index, shape in enumerate(shapes)
    ]


def _make_servo(mujoco: Any, model: Any, index: int) -> None:
    torque = abs(model.actuator_gear[index, 0]) * (model.actuator_ctrlrange[index, 1] or 1)
    model.actuator_gear[index, 0], model.actuator_gainprm[index, 0] = 1, torque
    model.actuator_biastype[index] = mujoco.mjtBias.mjBIAS_AFFINE.value
    model.actuator_biasprm[index, :3] = 0, -torque, -torque / 40
    model.actuator_ctrlrange[index] = model.jnt_range[model.actuator_trnid[index, 0]]
    model.actuator_forcerange[index], model.actuator_forcelimited[index] = (-torque, torque), True
