"""TD-Aug's score table for manipulation or pixels. It is resumable."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tyro

from benchmarks.pointmaze import format_cell
from recipes import td_aug_manipulation, td_aug_visual
from recipes.configs.td_aug import Augment
from toolkit.run import write_json

RECIPES: dict[str, Any] = {"manipulation": td_aug_manipulation, "visual": td_aug_visual}


def main(
    domain: Literal["manipulation", "visual"] = "manipulation",
    preset: Literal["smoke", "quick", "full", "paper"] = "quick",
    augments: tuple[Augment, ...] = ("mchc", "none"),
    seeds: tuple[int, ...] = (0, 1, 2),
    out: Path = Path("runs/scores"),
) -> None:
    """Score a recipe on its default task, and print a Markdown table.

    Args:
        domain: Which recipe.
        preset: The recipe's preset.
        augments: The sources of imagined goals to compare.
        seeds: One run each.
        out: Directory with one JSON file per run. A run whose file exists is skipped.
    """
    out.mkdir(parents=True, exist_ok=True)
    recipe, table = RECIPES[domain], ["| Augment | Five tasks | Each task |", "|---|---|---|"]
    for augment in augments:
        runs = []
        for seed in seeds:
            config = replace(recipe.PRESETS[preset], augment=augment, seed=seed)
            path = out / f"{preset}-{config.name}-{augment}-seed{seed}.json"
            if not path.exists():
                write_json(path, {k: v for k, v in recipe.main(config).items() if "success" in k})
            runs.append(json.loads(path.read_text()))
        tasks = 100 * np.array([run["task_success"] for run in runs]).mean(axis=0)
        per_task = ", ".join(f"{value:.0f}" for value in tasks)
        table.append(
            f"| {augment} | {format_cell([run['success'] for run in runs])} | {per_task} |"
        )
    print(*table, sep="\n")


if __name__ == "__main__":
    tyro.cli(main)
