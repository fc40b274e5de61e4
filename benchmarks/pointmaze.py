"""The point-maze score table. It is resumable."""

import json
import statistics
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Literal

import jax
import tyro

from recipes import td_aug, td_aug_pointmaze
from recipes.configs.pointmaze import PRESETS, PointMazeConfig
from recipes.configs.td_aug import Augment, Learner
from toolkit import envs
from toolkit.metrics import margin
from toolkit.run import write_json

COLUMNS = {
    "success": "Five tasks",
    "unguided_success": "Five tasks, guidance 1",
    "far_success": "Other far pairs",
}


def train_and_evaluate(config: PointMazeConfig) -> dict:
    """Train, or resume, and evaluate in OGBench's simulator."""
    scores = td_aug_pointmaze.main(config)["ogbench"]
    env = envs.PointMaze(envs.Maze.load(config.maze))
    policy, key = td_aug.load_policy(config.directory).with_guidance(1), jax.random.key(config.seed)
    unguided = envs.reach_goals_in_ogbench(env, policy, env.maze.tasks, config.episodes, key=key)
    return scores | {"unguided_success": unguided.success_rate}


def format_cell(values: list[float]) -> str:
    """Format the mean percentage, its 95% interval, and the per-seed values."""
    per_seed = ", ".join(f"{100 * value:.1f}" for value in values)
    interval = f" ± {100 * margin(values):.1f}" if len(values) > 1 else ""
    return f"{100 * statistics.mean(values):.1f}{interval} ({per_seed})"


def main(
    preset: Literal["smoke", "quick", "full", "paper"] = "quick",
    mazes: tuple[str, ...] = ("large",),
    augments: tuple[Augment, ...] = ("mchc", "none"),
    learner: Learner = "gcfbc",
    seeds: tuple[int, ...] = (0, 1, 2),
    out: Path = Path("runs/scores"),
) -> None:
    """Score TD-Aug in OGBench's simulator, and print a Markdown table.

    Args:
        preset: The recipe's preset.
        mazes: OGBench mazes, by name.
        augments: The sources of imagined goals to compare.
        learner: The policy learning algorithm.
        seeds: One run each.
        out: Directory with one JSON file per run. A run whose file exists is skipped.
    """
    out.mkdir(parents=True, exist_ok=True)
    table = [["Maze", "Augment", *COLUMNS.values()], ["---"] * (2 + len(COLUMNS))]
    for maze, augment in product(mazes, augments):
        runs, method = [], augment if learner == "gcfbc" else f"{learner}-{augment}"
        for seed in seeds:
            path = out / f"{preset}-{maze}-{method}-seed{seed}.json"
            if not path.exists():
                config = replace(PRESETS[preset], maze=maze, augment=augment, seed=seed)
                write_json(
                    path, train_and_evaluate(replace(config, learner=learner, simulator="ogbench"))
                )
            runs.append(json.loads(path.read_text()))
        table.append(
            [maze, method, *(format_cell([run[name] for run in runs]) for name in COLUMNS)]
        )
    for row in table:
        print("|", " | ".join(row), "|")


if __name__ == "__main__":
    tyro.cli(main)
