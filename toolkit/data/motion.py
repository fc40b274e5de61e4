"""Motion capture for a robot with a floating base."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.interpolate import make_interp_spline
from scipy.spatial.transform import Rotation, Slerp

ROOT = 7  # columns: a position and a quaternion


class Motion(NamedTuple):
    """A motion capture clip.

    Attributes:
        qpos: One row per frame, in MuJoCo's order: x, y, z, the quaternion w, x, y, z, and joints.
        rate: Frames per second.
    """

    qpos: Float[np.ndarray, "frames columns"]
    rate: float

    @property
    def turns(self) -> Rotation:
        """The root's orientation."""
        return Rotation.from_quat(self.qpos[:, 3:ROOT], scalar_first=True)

    @property
    def qvel(self) -> Float[np.ndarray, "frames dofs"]:
        """MuJoCo's velocities, from each frame to the next. The last frame repeats them."""
        rotations, differences = self.turns, np.diff(self.qpos, axis=0)
        steps = np.hstack(
            [
                differences[:, :3],
                (rotations[:-1].inv() * rotations[1:]).as_rotvec(),
                differences[:, 7:],
            ]
        )
        return self.rate * np.vstack([steps, steps[-1:]])

    def resample(self, rate: float) -> "Motion":
        """Interpolate the clip to another frame rate.

        Args:
            rate: The new number of frames per second.

        Returns:
            The resampled clip.
        """
        source_times = np.arange(len(self.qpos))
        target_times = np.minimum(
            np.arange(max(source_times[-1] * rate // self.rate, 1) + 1) * self.rate / rate,
            source_times[-1],
        )
        qpos = make_interp_spline(source_times, self.qpos, k=1)(target_times)
        qpos[:, 3:ROOT] = Slerp(source_times, self.turns)(target_times).as_quat(scalar_first=True)
        return Motion(qpos, rate)
