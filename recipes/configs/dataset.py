"""Settings of recipes/td_aug_dataset.py, and those it shares with manipulation and pixels."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import tyro

from recipes.configs import td_aug
from toolkit.config import (
    LaunchOptions,
    Range,
)

# A run identifies its data by their contents, and its goals by their columns, so these may change.
FREE = ("data", "observation_parts", "goal_keys", "mask", "env", "episodes", *td_aug.FREE)

ObservationKeys = Annotated[tuple[str, ...] | None, tyro.conf.arg(aliases=["--observation-keys"])]
"""The type of `observation_parts`, which the command line also accepts as --observation-keys."""


@dataclass(frozen=True, kw_only=True)
class ExperimentConfig(LaunchOptions, td_aug.PixelsConfig, ABC):
    """TD-Aug on one dataset, which all the seeds share."""

    preset: Annotated[str, tyro.conf.Suppress] = "quick"
    held_out: Annotated[float, Range(0, 1, excludes="high")] = 0.05
    """The fraction of episodes kept for held-out losses, unless NAME-val.npz is beside the data."""
    episodes: Annotated[int, Range(1, 10_000)] = 50
    """Evaluation episodes. In OGBench and in the mazes, that many for each of five tasks."""

    @property
    @abstractmethod
    def name(self) -> str:
        """The prefix of the default run directory's name."""

    @property
    def directory(self) -> Path:
        """The run directory."""
        parts = [self.name, self.learner, self.augment, self.preset]
        return self.get_directory(parts, ("gcfbc", "mchc", "quick"))


@dataclass(frozen=True, kw_only=True)
class DatasetConfig(ExperimentConfig):
    """TD-Aug on your own trajectories."""

    data: str = ""
    """An .npz or HDF5 file, a directory of episode files, a robomimic, LeRobot or Minari dataset,
    or the name of an OGBench dataset."""
    observation_parts: ObservationKeys = None
    """The named arrays that make up an observation. None: all stored observations but images."""
    goal_keys: tuple[str, ...] | None = None
    """The named parts of an observation that make up a goal. They set goal_columns."""
    mask: str | None = None
    """The name of a robomimic file's list of episodes to use. None means all."""
    env: str | None = None
    """Evaluate in a Gymnasium goal environment's ID, module:function, or an OGBench name."""

    @property
    def name(self) -> str:
        """The stem of the dataset's path."""
        return Path(self.data).resolve().stem


PRESETS = {
    name: DatasetConfig(preset=name, autoencoder=td_aug.AUTOENCODERS[name], **sizes)
    for name, sizes in td_aug.PRESETS.items()
}
PRESETS["smoke"] = replace(PRESETS["smoke"], episodes=1)
