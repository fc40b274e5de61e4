"""Settings of recipes/td_aug_pointmaze.py."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

import tyro

from recipes.configs import td_aug
from toolkit.config import (
    LaunchOptions,
    Range,
)
from toolkit.errors import require

FREE = ("simulator", "episodes", *td_aug.FREE)


@dataclass(frozen=True, kw_only=True)
class PointMazeConfig(LaunchOptions, td_aug.TDAugConfig):
    """TD-Aug on a point maze."""

    preset: Annotated[str, tyro.conf.Suppress] = "quick"
    maze: str = "large"
    """medium, large, giant, teleport, or the path of a text map (# is wall, . is floor)."""
    rows: Annotated[int, Range(1, 10**8)] = 1_000_000
    """Size of the dataset."""
    simulator: Literal["jax", "ogbench"] = "jax"
    """Where `success` is measured. ogbench, the real simulator, needs the extra of that name."""
    episodes: Annotated[int, Range(1, 10_000)] = 50
    """Evaluation episodes for each of the five tasks."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.goal_columns is None, "a point maze's goal is its whole observation")

    @property
    def directory(self) -> Path:
        """The run directory."""
        parts = [Path(self.maze).stem, self.learner, self.augment, self.preset]
        return self.get_directory(parts, ("gcfbc", "mchc", "quick"))


PRESETS = {name: PointMazeConfig(preset=name, **sizes) for name, sizes in td_aug.PRESETS.items()}
PRESETS["smoke"] = replace(PRESETS["smoke"], rows=20_000, episodes=2)
PRESETS["full"] = replace(PRESETS["full"], data_defaults=False).with_defaults(
    td_aug.FULL_MAZE_SETTINGS
)
