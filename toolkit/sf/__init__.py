"""Successor features, and the behaviour foundation models (BFMs) that learn them reward-free."""

from toolkit.sf.head import SuccessorHead
from toolkit.sf.models import TDJEPA, AbstractBFM, ForwardBackward, Transitions, orthonormality_loss
from toolkit.sf.tasks import compute_second_moment, infer_task, sample_tasks

__all__ = [
    "TDJEPA",
    "AbstractBFM",
    "ForwardBackward",
    "SuccessorHead",
    "Transitions",
    "compute_second_moment",
    "infer_task",
    "orthonormality_loss",
    "sample_tasks",
]
