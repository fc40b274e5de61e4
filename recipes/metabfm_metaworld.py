"""Train a MetaBFM agent on MetaWorld's arm, and test it on goals or skills that are held out."""

from functools import cache
from typing import Any

from recipes.configs.metaworld import PRESETS, MetaWorldConfig
from toolkit.cli import launch


def main(config: MetaWorldConfig) -> dict[str, Any]:
    """Train or resume MetaBFM on a MetaWorld benchmark, then evaluate it on each split.

    Args:
        config: The recipe's settings.

    Returns:
        The contents of results.json.
    """
    # These take seconds to import, so they are imported after argument validation.
    from recipes.metabfm import run_experiment
    from toolkit.data import TimeStep, split_into_trials
    from toolkit.hosted import metaworld

    splits, episodes = metaworld.benchmark(config.task), config.trial_episodes

    @cache  # they are reproducible, so checking that need not generate them again
    def demonstrate(seed: int) -> TimeStep:
        demonstrations = metaworld.demonstrate(
            splits["train"], config.scripted, episodes, config.action_noise, seed
        )
        return split_into_trials(demonstrations, episodes * metaworld.EPISODE_STEPS)

    return run_experiment(
        config,
        config.get_run_directory(f"metaworld-{config.task}"),
        metaworld.make,
        splits,
        demonstrate=demonstrate if config.scripted else None,
    )


if __name__ == "__main__":
    launch(main, PRESETS, __doc__)
