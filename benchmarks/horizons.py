"""The TD-Aug paper's Figure 3: how far imagined futures are from real ones, as the horizon grows.

Models train on the stitch dataset's short episodes. The real futures are those of long routes,
which no training episode covers. It is resumable.
"""

import json
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import mean
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import tyro
from matplotlib.figure import Figure

from recipes import td_aug
from recipes.configs.pointmaze import FREE, PRESETS, PointMazeConfig
from toolkit import envs
from toolkit.goals import HindsightGoals
from toolkit.metrics import earth_movers_distance
from toolkit.run import Run, enable_compilation_cache, write_json
from toolkit.run.plots import save_figure
from toolkit.samplers import GeometricFuture

MODELS = {"mc": "MC", "td2": "TD²", "mchc": "MCHC", "dynamics": "One-step"}
START_COUNT = SAMPLE_COUNT = 128


def measure_distance(config: PointMazeConfig, runs_directory: Path) -> float:
    """Return the mean earth mover's distance between real and imagined futures per route."""
    env, keys = (
        envs.PointMaze(envs.Maze.load(config.maze)),
        jax.random.split(jax.random.key(config.seed), 5),
    )
    data = envs.collect_stitch(env, config.rows, key=keys[0])
    # The one-step model is shared by all horizons.
    training_config = (
        replace(config, horizon=replace(config.horizon, discount=None))
        if config.augment == "dynamics"
        else config
    )
    objective = f"{config.augment}-{training_config.discount:g}"
    name = f"{config.preset}-{config.maze}-{objective}-seed{config.seed}"
    with Run(runs_directory / name, training_config.settings(), FREE) as run:
        model = run.train("horizon", td_aug.horizon_stage(training_config, data, key=keys[1]))
    routes = envs.collect_routes(env, np.resize(env.maze.tasks, (START_COUNT, 2, 2)), key=keys[2])
    start_indices = jnp.repeat(np.unique(routes.last, return_index=True)[1], SAMPLE_COUNT)
    real = HindsightGoals(routes, GeometricFuture(config.discount))(start_indices, key=keys[3])
    source: Any = td_aug.make_imagined_goals(config, data, model)
    source = replace(source, data=routes)
    imagined = jax.jit(lambda source: source(start_indices, key=keys[4]))(source)
    samples = (x.reshape(START_COUNT, SAMPLE_COUNT, 2) for x in (real, imagined))
    return mean(earth_movers_distance(*pair) for pair in zip(*samples, strict=True))


def main(
    preset: Literal["smoke", "quick", "full", "paper"] = "quick",
    maze: str = "large",
    horizons: tuple[int, ...] = (100, 250, 500),
    seeds: tuple[int, ...] = (0,),
    out: Path = Path("runs/horizons"),
    runs: Path = Path("runs/horizon-models"),
) -> None:
    """Print a Markdown table of earth mover's distances, and draw it.

    Args:
        preset: The point-maze recipe's preset.
        maze: An OGBench maze, by name.
        horizons: 1 / (1 − γ), from 100 up.
        seeds: One model each, for each objective and horizon.
        out: Directory for the plot and one JSON file per distance. Saved distances are reused.
        runs: Parent directory of the run directories.
    """
    enable_compilation_cache()
    out.mkdir(parents=True, exist_ok=True)
    base, distances = PRESETS[preset], {}
    base = replace(base, maze=maze, policy=replace(base.policy, jump_first=False))
    for augment, horizon, seed in product(MODELS, horizons, seeds):
        path = out / f"{preset}-{maze}-{augment}-{horizon}-seed{seed}.json"
        if not path.exists():
            settings = replace(base.horizon, discount=1 - 1 / horizon)
            config = replace(base, augment=augment, horizon=settings, seed=seed)
            write_json(path, {"emd": measure_distance(config, runs)})
        distances.setdefault((augment, horizon), []).append(json.loads(path.read_text())["emd"])

    figure = Figure((5, 3.6), layout="constrained")
    axes = figure.add_subplot(xlabel="Horizon, 1 / (1 − γ)", ylabel="Earth mover's distance")
    print("| Model |", " | ".join(map(str, horizons)), "|\n" + "|---" * (1 + len(horizons)) + "|")
    for augment, label in MODELS.items():
        means = [mean(distances[augment, horizon]) for horizon in horizons]
        axes.plot(horizons, means, marker="o", label=label)
        print(f"| {label} |", " | ".join(f"{value:.1f}" for value in means), "|")
    axes.set_ylim(bottom=0)
    axes.legend()
    save_figure(figure, out / f"{preset}-{maze}.png")


if __name__ == "__main__":
    tyro.cli(main)
