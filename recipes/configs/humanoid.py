"""Settings of recipes/bfm_humanoid.py."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

import tyro

from recipes.configs.zero_shot import ContextConfig, ZeroShotConfig
from toolkit.config import (
    LaunchOptions,
    Range,
)
from toolkit.errors import require

FREE = ("model", "motions", "episodes")


@dataclass(frozen=True, kw_only=True)
class HumanoidConfig(LaunchOptions, ZeroShotConfig):
    """FB-CPR on a humanoid, in winds and gravities that it must infer."""

    preset: Annotated[str, tyro.conf.Suppress] = "quick"
    variant: Literal["single", "multi", "forward", "latent"] = "forward"
    """Train without wind and gravity changes, with them, or with them and this kind of context."""
    context_objective: Annotated[Literal["forward", "latent"] | None, tyro.conf.Suppress] = None
    model: str = "g1"
    """g1, from MuJoCo Menagerie; humanoid, from Brax; or the path of an XML file."""
    motions: str | None = None
    """A CSV file of LAFAN1 for the G1, or a directory of them. Default: a swaying motion."""
    motion_rate: Annotated[float, Range(1, 10**4)] = 30.0
    """Frames per second in those files. LAFAN1 has 30, and some of Unitree's other clips 60."""
    all_bodies: bool = False
    """Describe every body in the privileged state, not only the root and the end effectors."""
    episode_steps: Annotated[int, Range(3, 10**4)] = 250
    """An episode's time limit, at 50 steps per second."""
    episodes: Annotated[int, Range(4, 10**5)] = 64
    """Evaluation episodes for each split and policy. The probe gets four times as many."""

    def __post_init__(self) -> None:
        objective = self.variant if self.variant in ("forward", "latent") else None
        object.__setattr__(self, "context_objective", objective)
        super().__post_init__()
        require(self.bfm, "bfm must be fb or td_jepa")

    @property
    def directory(self) -> Path:
        """The run directory."""
        parts = ["humanoid", self.variant, str(self.bfm), self.preset]
        return self.get_directory(parts, ("forward", "fb", "quick"))


_QUICK = HumanoidConfig(
    steps=2500,
    discount=0.97,
    target_rate=0.04,
    saturation=1e-3,
    smoothing=0.05,
    landmarks=1000,
    collect_trials=4,
    trial_steps=250,
    collect_every=25,
    replay_trials=2048,
    action_noise=0.15,
    imitation=3.0,
    pose_weight=1.0,
    motion_fraction=0.8,
    history=1,
    context=ContextConfig(batch_trials=3),
)

PRESETS = {
    "smoke": replace(
        _QUICK,
        preset="smoke",
        model="humanoid",
        steps=20,
        optimizer="adamw",  # it compiles faster
        batch_size=16,
        width=32,
        encoder_width=32,
        task_size=8,
        landmarks=16,
        collect_trials=2,
        trial_steps=30,
        collect_every=10,
        replay_trials=4,
        context=ContextConfig(size=2, width=8, hidden=16, batch_trials=2),
        episode_steps=40,
        episodes=4,
    ),
    "quick": _QUICK,
    "full": replace(_QUICK, preset="full", steps=15_000, context=ContextConfig(batch_trials=10)),
    "paper": replace(
        _QUICK,
        preset="paper",
        all_bodies=True,
        steps=6_000_000,
        batch_size=1024,
        task_size=256,
        width=2048,
        encoder_width=256,
        discount=0.98,
        optimizer="adamw",
        learning_rate=3e-4,
        anneal=False,
        target_rate=0.01,
        landmarks=10_000,
        collect_trials=1024,
        collect_every=4000,
        replay_trials=20_480,
        motion_fraction=0.6,
        pose_weight=0.0,
        history=4,
        context=ContextConfig(size=12, width=256, hidden=512, batch_trials=32),
        episodes=1024,
    ),
}
