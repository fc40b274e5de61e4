"""Train one MetaBFM agent to find the best cell of shuffled grids that it has never seen."""

from dataclasses import replace
from typing import Any

from recipes.configs.colorgrid import PRESETS, ColorGridConfig
from toolkit.cli import launch


def main(config: ColorGridConfig) -> dict[str, Any]:
    """Train or resume MetaBFM on ColorGrid, then evaluate it on the train and test splits.

    Args:
        config: The recipe's settings.

    Returns:
        The contents of results.json.
    """
    # These take seconds to import, so they are imported after argument validation.
    from recipes.metabfm import run_experiment
    from toolkit.envs import ColorGrid

    if config.tile_cells:
        config = replace(config, tiles=config.tiles or config.size)
    env = ColorGrid(config.size)
    splits = {
        "train": env.tasks("train", config.layouts, config.rewards, config.sparse),
        "test": env.tasks("test", sparse=config.sparse),
    }
    run_directory = config.get_run_directory("colorgrid-sparse" if config.sparse else "colorgrid")
    return run_experiment(config, run_directory, env, splits, draw_task)


def draw_task(axes: Any, params: Any) -> None:
    """Draw each cell's reward at the position where the agent observes that cell.

    Args:
        axes: The Matplotlib axes to draw on.
        params: The task's parameters.
    """
    size = round(len(params.layout) ** 0.5)
    observed_rewards = params.rewards[params.layout.argsort()].reshape(size, size)
    limit = abs(observed_rewards).max()
    axes.imshow(
        observed_rewards,
        "RdYlGn",
        vmin=-limit,
        vmax=limit,
        origin="lower",
        extent=(0, size, 0, size),
    )


if __name__ == "__main__":
    launch(main, PRESETS, __doc__)
