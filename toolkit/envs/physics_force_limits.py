"""Force limits for C MuJoCo's damped servos, with the same integration as in MJX.

The implicit integrators use each actuator's derivative with respect to velocity. C MuJoCo drops it
while the force is clamped, and MJX keeps it, which can change a joint's velocity by over 1 rad/s
in one step. So the limit is removed from the model, and an applied force cancels the excess.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from toolkit.envs.physics_mjx import from_mjx_extra


class ServoForceLimits:
    """The force limits of damped servos that each drive a hinge or slide joint alone.

    Args:
        model: A `mujoco.MjModel`. These limits are disabled in it, in place.

    Attributes:
        actuators: The servos' indices. It is empty unless the integrator is `implicitfast`.
    """

    def __init__(self, model: Any) -> None:
        mujoco = from_mjx_extra("mujoco")
        drives_joint = model.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT.value
        actuators = np.flatnonzero(
            drives_joint
            & (model.opt.integrator == mujoco.mjtIntegrator.mjINT_IMPLICITFAST.value)
            & (model.actuator_dyntype == mujoco.mjtDyn.mjDYN_NONE.value)
            & (model.actuator_gaintype == mujoco.mjtGain.mjGAIN_FIXED.value)
            & (model.actuator_biastype == mujoco.mjtBias.mjBIAS_AFFINE.value)
            & (model.actuator_biasprm[:, 2] != 0)
        )
        joints = model.actuator_trnid[actuators, 0]
        is_selected = (
            (model.jnt_type[joints] >= mujoco.mjtJoint.mjJNT_SLIDE.value)  # or a hinge
            & (np.bincount(model.actuator_trnid[drives_joint, 0])[joints] == 1)
            & ~model.jnt_actgravcomp[joints].astype(bool)
            & (model.actuator_forcelimited[actuators] | model.jnt_actfrclimited[joints]).astype(
                bool
            )
        )
        self.actuators, joints = actuators[is_selected], joints[is_selected]

        def get_range(is_limited: np.ndarray, ranges: np.ndarray) -> np.ndarray:
            return np.where(is_limited[:, None], ranges, [-np.inf, np.inf]).T

        control_range = get_range(model.actuator_ctrllimited, model.actuator_ctrlrange)
        force_range = get_range(model.actuator_forcelimited, model.actuator_forcerange)
        joint_range = get_range(model.jnt_actfrclimited, model.jnt_actfrcrange)[:, joints]
        gear, bias = model.actuator_gear[self.actuators, 0], model.actuator_biasprm[self.actuators]
        self._control_range = control_range[:, self.actuators]
        # From here on, forces are the joints', after the gear.
        self._force_range = np.sort(gear * force_range[:, self.actuators], 0).clip(*joint_range)
        self._gain, self._bias = gear * model.actuator_gainprm[self.actuators, 0], gear * bias[:, 0]
        self._position_gain, self._velocity_gain = gear**2 * bias[:, 1], gear**2 * bias[:, 2]
        self._qpos_indices, self._qvel_indices = model.jnt_qposadr[joints], model.jnt_dofadr[joints]
        model.actuator_forcelimited[self.actuators] = model.jnt_actfrclimited[joints] = False

    def cancel_excess(self, fields: Mapping[str, np.ndarray]) -> None:
        """Set `qfrc_applied` so that the limits hold during the next physics step.

        Args:
            fields: A `mujoco.batch.Batch`'s live `ctrl`, `qpos`, `qvel` and `qfrc_applied`.
        """
        forces = (
            self._gain * fields["ctrl"][:, self.actuators].clip(*self._control_range)
            + self._bias
            + self._position_gain * fields["qpos"][:, self._qpos_indices]
            + self._velocity_gain * fields["qvel"][:, self._qvel_indices]
        )
        fields["qfrc_applied"][:, self._qvel_indices] = forces.clip(*self._force_range) - forces
