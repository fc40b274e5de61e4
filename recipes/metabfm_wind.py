"""Train a MetaBFM agent to find hidden goals in hidden winds, even where it was never rewarded."""

from typing import Any

from recipes.configs.wind import PRESETS, WindConfig
from toolkit.cli import launch


def main(config: WindConfig) -> dict[str, Any]:
    """Train or resume MetaBFM on Wind, then evaluate it on the train, test and ood splits.

    Args:
        config: The recipe's settings.

    Returns:
        The contents of results.json.
    """
    # These take seconds to import, so they are imported after argument validation.
    from recipes.metabfm import run_experiment
    from toolkit.envs import Wind

    env = Wind()
    splits = {split: env.tasks(split, config.pool) for split in ("train", "test", "ood")}
    return run_experiment(config, config.get_run_directory("wind"), env, splits, draw_task)


def draw_task(axes: Any, params: Any) -> None:
    """Draw the goal, and the wind's displacement over ten steps.

    Args:
        axes: The Matplotlib axes to draw on.
        params: The task's parameters.
    """
    axes.plot(*params.goal, "*", color="gold", markeredgecolor="black", markersize=15, zorder=1)
    axes.arrow(0, 0, *(10 * params.wind), color="C0", alpha=0.5, width=0.03, linewidth=0)
    axes.set(xlim=(-2, 2), ylim=(-2, 2))


if __name__ == "__main__":
    launch(main, PRESETS, __doc__)
