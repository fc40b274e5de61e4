"""Goals to train a goal-conditioned policy on: hindsight, generated, mixed or pooled."""

from toolkit.goals.clusters import ClusterGoals
from toolkit.goals.following import OfflineSimulator
from toolkit.goals.mixture import sample_goal_indices
from toolkit.goals.pool import GoalPool
from toolkit.goals.regions import RegionModel
from toolkit.goals.rollouts import RolloutGoals
from toolkit.goals.sources import (
    AbstractGoals,
    HindsightGoals,
    ImaginedGoals,
    MappedGoals,
    MixedGoals,
)

__all__ = [
    "AbstractGoals",
    "ClusterGoals",
    "GoalPool",
    "HindsightGoals",
    "ImaginedGoals",
    "MappedGoals",
    "MixedGoals",
    "OfflineSimulator",
    "RegionModel",
    "RolloutGoals",
    "sample_goal_indices",
]
