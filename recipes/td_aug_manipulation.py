"""Learn tasks of several steps from episodes of one pick or press each, with TD-Aug."""

from functools import partial
from typing import Any

from recipes.configs.manipulation import PRESETS, ManipulationConfig
from toolkit.cli import launch
from toolkit.errors import InputError, MissingCutsError


def main(config: ManipulationConfig) -> dict[str, Any]:
    """Load or collect a manipulation dataset, train or resume TD-Aug, and evaluate it in OGBench.

    Args:
        config: The recipe's settings.

    Returns:
        The contents of results.json.
    """
    # These take seconds to import, so they are imported after argument validation.
    from recipes.td_aug.experiment import run_experiment
    from toolkit.envs import ogbench_scorer
    from toolkit.run import enable_compilation_cache
    from toolkit.run.datasets import collect_play, find_dataset, load_with_held_out
    from toolkit.run.migrations import split_as_saved

    enable_compilation_cache()
    if config.data:
        path = find_dataset(config.data, config.held_out > 0)
    else:
        path = collect_play(config.task, config.collect)
    cut_at = "subtask_terminals" if config.kind == "stitch" else None
    split = partial(split_as_saved, config.directory)
    try:
        data, held_out = load_with_held_out(path, config.held_out, cut_at, split=split)
    except InputError as error:
        if isinstance(error.__cause__, MissingCutsError):
            raise InputError(f"{error}: pass --kind play, or drop --data to collect") from error
        raise
    # The oracle goal is the cubes' positions or the buttons' states. Other columns need it whole.
    env = f"{config.task}-play{'-oraclerep' * (config.goal_columns is None)}-v0"
    config = config.resolve_for_task()
    score = ogbench_scorer(env, data, config.episodes, config.goal_columns)
    return run_experiment(config, data, held_out, score)


if __name__ == "__main__":
    launch(main, PRESETS, __doc__)
