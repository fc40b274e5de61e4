"""The state of a simulated world, which is the same on every physics backend."""

from typing import Any

from flax import struct

INTEGRATED_FIELDS = ("qpos", "qvel", "act", "qacc_warmstart")  # a step leaves the others unchanged


class SimulationState(struct.PyTreeNode):
    """All that determines a world's next step, besides its model. The names are `MjData`'s.

    Attributes:
        qpos: Positions.
        qvel: Velocities.
        act: Actuator activations.
        qacc_warmstart: The acceleration that the constraint solver starts from.
        ctrl: Actuator controls.
        xfrc_applied: The external force and torque on each body.
    """

    qpos: Any
    qvel: Any
    act: Any
    qacc_warmstart: Any
    ctrl: Any
    xfrc_applied: Any
