"""Settings of recipes/td_aug_manipulation.py."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from recipes.configs import td_aug
from recipes.configs.dataset import ExperimentConfig
from toolkit.config import (
    Range,
)

# OGBench's oracle goal representations, as entries of an observation.
GOAL_COLUMNS = {
    "cube-double": tuple(19 + 9 * cube + axis for cube in range(2) for axis in range(3)),
    "cube-triple": tuple(19 + 9 * cube + axis for cube in range(3) for axis in range(3)),
    "puzzle-4x4": tuple(20 + 4 * button for button in range(16)),
}


@dataclass(frozen=True, kw_only=True)
class ManipulationConfig(ExperimentConfig):
    """TD-Aug on OGBench's manipulation tasks."""

    task: Literal["cube-double", "cube-triple", "puzzle-4x4"] = "cube-double"
    """The environment."""
    kind: Literal["stitch", "play"] = "stitch"
    """play has long episodes. stitch is the same data, cut after each subtask."""
    collect: Annotated[int, Range(1, 50_000)] = 1000
    """Episodes of 1,001 rows to collect. They are cached, and shared between runs."""
    data: str | None = None
    """A file, or an OGBench dataset's name, to use instead of collecting."""
    chunk: Annotated[int, Range(1, 1000)] = 10
    """h. The policy and the models take this many actions as one. Discounts stay per step."""
    cut_gambles: bool = False
    """Split episodes at stochastic transitions, so the policy does not rely on their outcome."""

    @property
    def name(self) -> str:
        """The task and the kind of dataset, such as cube-double-stitch."""
        return f"{self.task}-{self.kind}"

    def resolve_for_task(self) -> "ManipulationConfig":
        """Resolve the settings that depend on `task`.

        Returns:
            A copy whose goals are the cubes' positions or the buttons' states, unless
            `goal_columns` is set. `cube_features` is disabled for puzzles and for Contrastive RL.
        """
        puzzle = self.task.startswith("puzzle")
        usable = not puzzle and self.learner == "gcfbc"
        config = replace(self, cube_features=self.cube_features and usable)
        if self.goal_columns is not None:
            return config
        return replace(config, goal_columns=GOAL_COLUMNS[self.task], binary_goals=puzzle)


def _make_preset(name: str, **changes: Any) -> ManipulationConfig:
    """Build a preset. A dictionary in `changes` overrides the named stage's settings."""
    base = ManipulationConfig(preset=name, **td_aug.PRESETS[name])
    base = replace(
        base,
        data_defaults=False,
        horizon=replace(base.horizon, long_discount=0.99, jump_discount=0.98, frequencies=()),
        policy=replace(base.policy, goal_discount=0.99, blur=0.0, unguided_radius=0.0),
    )
    stages = {k: replace(getattr(base, k), **v) for k, v in changes.items() if isinstance(v, dict)}
    return replace(base, **changes | stages)


def _make_small_preset(
    name: str, collect: int, horizon_steps: int, policy_steps: int
) -> ManipulationConfig:
    flow = {"denoise": True, "encoder": (128, 128, 128), "hidden": (128, 128), "flow_steps": 5}
    policy = {"weight_decay": 0.1, "imagined_fraction": 0.6, "guidance": 1.5}
    policy |= {"pool": 1_500_000, "favour_rare": False}
    horizon = {"long_discount": 0.993, "hidden": (96, 96, 96), "flow_steps": 6}
    return _make_preset(
        name,
        collect=collect,
        execute=5,
        cube_features=True,
        prior=flow | {"steps": 2000, "batch_size": 512, "hidden": (64, 64)},
        horizon=horizon | {"steps": horizon_steps},
        policy=flow | policy | {"steps": policy_steps},
    )


PRESETS: dict[str, ManipulationConfig] = {
    "smoke": _make_preset(
        "smoke", collect=2, episodes=1, cube_features=True, policy={"denoise": True}
    ),
    "quick": _make_small_preset("quick", 200, 8000, 8000),
    "full": _make_small_preset("full", 500, 14_000, 12_000),
    "paper": _make_preset("paper", policy={"steps": 2_000_000, "learning_rate": 3e-5}),
}
