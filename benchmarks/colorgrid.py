"""The MetaBFM paper's ColorGrid studies. It is resumable.

Every line of every figure is one configuration of MetaBFM. Figures reuse runs with equal settings.
"""

import json
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np
import tyro

from recipes import metabfm
from recipes.configs.colorgrid import PRESETS, ColorGridConfig
from recipes.configs.metabfm import SequenceConfig
from toolkit.envs import ColorGrid, TaskPool
from toolkit.run import write_json
from toolkit.run.adaptation_plots import plot_adaptation

FEW, MANY = 4, 10_000
SPLITS = ("train", "test")
SCHEDULES = {
    "α = 0": (0,),
    "α = 0.5": (0.5,),
    "α = 1": (1,),
    "α: 1 → 0 after 1": (1, 0),
    "α: 1 → 0 after 3": (1, 1, 1, 0),
}


@dataclass(frozen=True)
class Setting:
    """One run. `objective` and `context_size` are the preset's unless given.

    Attributes:
        context, memory: "mlp" makes the context, or the policy, feed-forward.
        pretrained: The context is frozen, from an offline run on this many layouts.
        rewards: With 1, the test has that reward too, so only the dynamics are new.
    """

    method: Any
    offline: bool = True
    layouts: int = MANY
    rewards: int = MANY
    sparse: bool = False
    objective: Literal["latent", "latent+reg", "forward"] | None = None
    context_size: int | None = None
    context: Literal["mlp"] | None = None
    memory: Literal["mlp"] | None = None
    pretrained: int | None = None

    @property
    def name(self) -> str:
        defaults = vars(Setting(self.method))
        changes = [
            f"{name}={value}" for name, value in vars(self).items() if value != defaults[name]
        ]
        return "-".join([self.method, *changes])

    def make_config(self, base: ColorGridConfig, source: Path | None) -> ColorGridConfig:
        context = replace(
            base.context, size=self.context_size or base.context.size, source=source and str(source)
        )
        if self.objective:
            forward, regularizer = self.objective == "forward", float("reg" in self.objective)
            context = replace(context, forward_trains_context=forward, regularizer=regularizer)
            context = replace(context, latent_trains_context=not forward)
        if self.context:
            context = replace(context, sequence=replace(context.sequence, model="mlp"))
        if self.memory:
            memory = SequenceConfig(model="mlp")
            base = replace(base, policy_memory=memory, reward_memory=memory)
        overrides = {name: vars(self)[name] for name in ("method", "offline", "layouts", "rewards")}
        return replace(
            base,
            **overrides,
            sparse=self.sparse,
            context=context,
            tiles=base.size * base.tile_cells,
        )


Line = tuple[Setting, str, str]  # a run, a split and a mode
Figure = dict[str, dict[str, Line]]  # by panel, then by label


def define_figures() -> dict[str, Figure]:
    """Return the figures, keyed by their number in the paper."""

    def make_line(setting: Setting, split: str = "test", mode: str | None = None) -> Line:
        return (
            setting,
            split,
            mode or ("supervised" if "meta_rl" in setting.method else "zero_shot"),
        )

    def make_split_lines(settings: dict[str, Setting]) -> dict[str, Line]:
        return {
            f"{name}, {split}": make_line(setting, split)
            for name, setting in settings.items()
            for split in SPLITS
        }

    def make_online_lines(rewards: int) -> dict[str, Line]:
        full_method, baseline = (
            Setting(name, False, rewards=rewards) for name in ("metabfm", "meta_rl")
        )
        modes = ("supervised", "zero_shot", "explore_then_exploit", "auto")
        return {"meta_rl": make_line(baseline)} | {
            mode: make_line(full_method, mode=mode) for mode in modes
        }

    def make_context_lines(layouts: int) -> dict[str, Line]:
        joint = Setting("bfm_lcl", layouts=layouts)
        return {
            "no context": make_line(Setting("bfm", layouts=layouts)),
            "joint": make_line(joint),
            "pretrained on the same": make_line(replace(joint, pretrained=layouts)),
            f"pretrained on {MANY:,}": make_line(replace(joint, pretrained=MANY)),
        }

    model_types: dict[str, Any] = {"feed-forward": "mlp", "sequence": None}
    objectives: Any = ("latent", "latent+reg", "forward")
    return {
        "1": {
            f"layouts: {layouts:,}, rewards: {rewards:,}": make_split_lines(
                {
                    "meta_rl": Setting("meta_rl", layouts=layouts, rewards=rewards),
                    "bfm": Setting("bfm", layouts=layouts),  # offline, it never sees a reward
                }
            )
            for layouts, rewards in product((1, MANY), (FEW, MANY))
        },
        "2": {
            f"{policy} policy": {
                f"{name} context": make_line(
                    Setting("meta_rl_lcl", rewards=1, context=context, memory=memory)
                )
                for name, context in model_types.items()
            }
            for policy, memory in model_types.items()
        },
        "3": {
            f"context of size {size}": {"no context": make_line(Setting("bfm"))}
            | {n: make_line(Setting("bfm_lcl", objective=n, context_size=size)) for n in objectives}
            for size in (2, 32)
        },
        "4": {f"{layouts:,} layouts": make_context_lines(layouts) for layouts in (FEW, MANY)},
        "5": {
            name: {
                schedule: make_line(Setting("metabfm", False, sparse=sparse), mode=schedule)
                for schedule in SCHEDULES
            }
            for name, sparse in (("dense", False), ("sparse", True))
        },
        "7": {f"{rewards:,} rewards": make_online_lines(rewards) for rewards in (FEW, MANY)},
        "15": {
            f"{MANY:,} layouts and rewards": make_split_lines(
                {"offline": Setting("meta_rl"), "online": Setting("meta_rl", False)}
            )
        },
    }


def evaluate_setting(
    setting: Setting, base: ColorGridConfig, runs_directory: Path
) -> dict[str, Any]:
    """Train or resume, and return the curves as `[split][mode][metric]`."""
    source = None
    if setting.pretrained:
        pretraining = Setting("bfm_lcl", layouts=setting.pretrained)
        source = runs_directory / pretraining.name
        if not (source / "results.json").exists():
            evaluate_setting(pretraining, base, runs_directory)
    config, env = setting.make_config(base, source), ColorGrid(base.size)
    train = env.tasks("train", config.layouts, config.rewards, config.sparse)
    test = env.tasks("test", sparse=config.sparse)
    if config.rewards == 1:
        test = TaskPool(test.params, test.choices | {"rewards": train.choices["rewards"]})
    run_directory = runs_directory / setting.name
    results = metabfm.run_experiment(config, run_directory, env, {"train": train, "test": test})
    curves = results["curves"]
    if config.method == "metabfm":
        agent, key = metabfm.load_agent(run_directory), jax.random.key(config.seed)
        for name, alphas in SCHEDULES.items():
            alphas = np.take(alphas, np.arange(config.episodes), mode="clip")
            trials = metabfm.adapt(agent, env, test, alphas, count=config.tasks, key=key)
            curves["test"][name] = trials.curves | {
                "cells_visited": _compute_cell_coverage(trials, env.size)
            }
    for split, errors in results.get("dynamics_error", {}).items():
        for metrics in curves[split].values():
            metrics["dynamics_error"] = errors
    return curves


def _compute_cell_coverage(trials: metabfm.Adaptation, size: int) -> list[float]:
    """Return the mean fraction of cells visited by the end of each episode."""
    cells = np.asarray(trials.steps.final_observation).astype(int) @ [1, size]
    visited = np.logical_or.accumulate(cells[..., None] == np.arange(size**2), axis=1)
    return visited.mean(axis=(0, 2))[np.flatnonzero(trials.steps.reset[0])[1:]].tolist()


def main(
    preset: Literal["smoke", "quick", "full", "paper"] = "quick",
    only: tuple[Literal["1", "2", "3", "4", "5", "7", "15"], ...] = (),
    steps: int | None = None,
    seeds: tuple[int, ...] = (0,),
    out: Path = Path("runs/colorgrid-studies"),
    runs: Path = Path("runs/colorgrid-studies/models"),
) -> None:
    """Draw each figure, and print a Markdown row for each line: its first and last episode.

    Args:
        preset: The ColorGrid recipe's preset, which sets the grid's size.
        only: The figures to make. By default, all.
        steps: Updates in each run, overriding the preset's.
        seeds: Each line is the mean of a run with each.
        out: Directory for the figures and one JSON file per run. A run with a file is skipped.
        runs: Parent directory of the run directories.
    """
    out.mkdir(parents=True, exist_ok=True)
    base = replace(PRESETS[preset], steps=steps or PRESETS[preset].steps)

    def load_or_compute_scores(setting: Setting, seed: int) -> dict[str, Any]:
        group = f"{preset}-{base.steps}-seed{seed}"
        if not (path := out / f"{group}-{setting.name}.json").exists():
            curves = json.dumps(evaluate_setting(setting, replace(base, seed=seed), runs / group))
            write_json(path, json.loads(curves, parse_float=lambda x: round(float(x), 3)))
        return json.loads(path.read_text())

    def compute_mean_curves(setting: Setting, split: str, mode: str) -> dict[str, list[float]]:
        per_seed = [load_or_compute_scores(setting, seed)[split][mode] for seed in seeds]
        metric_names = [
            name for name in ("normalized_return", "cells_visited") if name in per_seed[0]
        ]
        return {
            name: np.array([values[name] for values in per_seed]).mean(axis=0).tolist()
            for name in metric_names
        }

    rows = []
    for number, figure in define_figures().items():
        if not only or number in only:
            curves = {
                panel: {label: compute_mean_curves(*line) for label, line in lines.items()}
                for panel, lines in figure.items()
            }
            plot_adaptation(out / f"{preset}-figure-{number}.png", curves)
            rows += [
                f"| {number} | {panel} | {label} | "
                + " | ".join(f"{values[0]:.2f} → {values[-1]:.2f}" for values in metrics.values())
                + " |"
                for panel, lines in curves.items()
                for label, metrics in lines.items()
            ]
    print("\n".join(rows))


if __name__ == "__main__":
    tyro.cli(main)
