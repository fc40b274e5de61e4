"""Train a goal-reaching policy on your own trajectories, with TD-Aug. No simulator is needed."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from recipes.configs.dataset import PRESETS, DatasetConfig
from toolkit.cli import launch
from toolkit.errors import require


def main(config: DatasetConfig) -> dict[str, Any]:
    """Train or resume TD-Aug on `config.data`, and evaluate it in `config.env` if that is set.

    Args:
        config: The recipe's settings.

    Returns:
        The contents of results.json.
    """
    require(config.data, "pass --data: a file, a directory, or an OGBench dataset's name")
    # These take seconds to import, so they are imported after argument validation.
    from recipes.td_aug.experiment import run_experiment
    from toolkit.run import enable_compilation_cache
    from toolkit.run.datasets import find_dataset, load_with_held_out
    from toolkit.run.migrations import split_as_saved

    enable_compilation_cache()
    path = find_dataset(config.data, config.held_out > 0)
    config = resolve_keys(config, path)
    split = partial(split_as_saved, config.directory)
    data, held_out = load_with_held_out(
        path, config.held_out, None, config.observation_parts, split, config.mask
    )
    if config.env is None:
        return run_experiment(config, data, held_out)
    from toolkit.envs import make_goal_scorer

    score = make_goal_scorer(
        config.env, data, config.episodes, config.goal_columns, config.observation_parts
    )
    return run_experiment(config, data, held_out, score)


def resolve_keys(config: DatasetConfig, path: Path) -> DatasetConfig:
    """Look up the named parts of a dataset's observations, and print their columns.

    Args:
        config: The recipe's settings.
        path: The dataset.

    Returns:
        `config` with the full key of each observation part, and the columns of any `goal_keys`.
    """
    from toolkit.data import find_observation_layout
    from toolkit.run import print_on_primary

    layout = find_observation_layout(path, config.observation_parts, config.mask)
    if layout is None:
        require(
            config.goal_keys is None,
            f"the observations of {path} are one array: pass --goal-columns instead of "
            "--goal-keys, or select named arrays with --observation-keys",
        )
        return config
    print_on_primary(f"Observation: {layout}")
    config = replace(config, observation_parts=tuple(layout.parts))
    if config.goal_keys is None:
        return config
    require(config.goal_keys, "--goal-keys requires at least one key")
    columns = layout.find_columns(config.goal_keys)
    if len(columns) == layout.shape[0]:  # a policy reads a goal of this size as an observation
        columns = tuple(sorted(columns))
    require(config.goal_columns in (None, columns), "pass --goal-keys or --goal-columns, not both")
    print_on_primary(f"Goal: {', '.join(config.goal_keys)}, in columns {list(columns)}")
    return replace(config, goal_columns=columns)


if __name__ == "__main__":
    launch(main, PRESETS, __doc__)
