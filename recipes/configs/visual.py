"""Settings of recipes/td_aug_visual.py."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from recipes.configs import td_aug
from recipes.configs.dataset import ExperimentConfig
from toolkit.config import (
    Range,
)
from toolkit.errors import require


@dataclass(frozen=True, kw_only=True)
class VisualConfig(ExperimentConfig):
    """TD-Aug from pixels."""

    maze: str = "large"
    """medium, large, giant, teleport, or the path of a text map. It is rendered in JAX."""
    rows: Annotated[int, Range(1, 1_300_000)] = 300_000
    """Frames to collect in that maze. Each takes 12 KiB."""
    data: str | None = None
    """A file of frames, or an OGBench dataset's name, to use instead of that maze."""
    observation_parts: tuple[str, ...] | None = None
    """The keys to keep of a Minari dataset's Dict observations. None: all but desired_goal."""
    env: str | None = None
    """With `data`, an OGBench environment to evaluate in, such as visual-antmaze-medium-v0."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.env is None or self.data, "env needs data: a file of its frames")

    @property
    def name(self) -> str:
        """The stem of the dataset's path, or "visual-" and the maze's name."""
        return Path(self.data).resolve().stem if self.data else f"visual-{Path(self.maze).stem}"


PRESETS = {
    name: VisualConfig(preset=name, autoencoder=td_aug.AUTOENCODERS[name], **sizes)
    for name, sizes in td_aug.PRESETS.items()
}
PRESETS["smoke"] = replace(PRESETS["smoke"], rows=2000, episodes=1)
PRESETS["full"] = PRESETS["full"].with_defaults(td_aug.FULL_MAZE_SETTINGS)
PRESETS["paper"] = replace(
    PRESETS["paper"],
    rows=1_000_000,
    horizon=replace(PRESETS["paper"].horizon, long_discount=0.995),
    policy=replace(PRESETS["paper"].policy, steps=500_000, batch_size=256),
    crl=replace(PRESETS["paper"].crl, steps=500_000, batch_size=256, cloning=0.1),
)
