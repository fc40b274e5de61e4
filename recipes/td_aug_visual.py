"""Learn to cross a maze from 64 × 64 frames alone, with TD-Aug in an autoencoder's latent space."""

from dataclasses import replace
from functools import partial
from typing import Any

from recipes.configs.visual import PRESETS, VisualConfig
from toolkit.cli import launch
from toolkit.errors import require


def main(config: VisualConfig) -> dict[str, Any]:
    """Load or render a dataset of frames, train or resume TD-Aug, and evaluate it if possible.

    Args:
        config: The recipe's settings.

    Returns:
        The contents of results.json.
    """
    # These take seconds to import, so they are imported after argument validation.
    import jax

    from recipes import td_aug
    from recipes.td_aug.experiment import run_experiment
    from toolkit import envs
    from toolkit.run import enable_compilation_cache
    from toolkit.run.datasets import find_dataset, load_with_held_out
    from toolkit.run.migrations import split_as_saved

    enable_compilation_cache()
    if config.data:
        path, parts = find_dataset(config.data, config.held_out > 0), config.observation_parts
        split = partial(split_as_saved, config.directory)
        data, held_out = load_with_held_out(path, config.held_out, None, parts, split)
        require(data.has_frames, f"{config.data} holds vectors: use td_aug_dataset.py")
        score = envs.ogbench_scorer(config.env, data, config.episodes) if config.env else None
        return run_experiment(config, data, held_out, score)

    maze = envs.Maze.load(config.maze)
    env, render = envs.PointMaze(maze), partial(envs.render_maze, maze)
    render_frames = jax.jit(partial(jax.lax.map, render, batch_size=64))
    subsets = envs.collect_stitch(env, config.rows, key=jax.random.key(0)).split(config.held_out)
    data, held_out = (
        subset and replace(subset, observations=render_frames(subset.observations))
        for subset in subsets
    )

    def score_in_jax(policy: td_aug.Policy, key: jax.Array) -> dict[str, Any]:
        def encode_position(position: jax.Array) -> jax.Array:
            return policy.preprocessor.encode_observation(render(position))

        reach = partial(envs.reach_goals, env, policy.on_states(), sensor=encode_position, key=key)
        episodes = reach(maze.tasks, config.episodes)
        far = reach(maze.far_tasks("test", 5 * config.episodes), 1)
        return envs.scores(episodes.success) | {"far_success": far.success_rate}

    assert data is not None
    return run_experiment(config, data, held_out, score_in_jax, origin=maze.rows)


if __name__ == "__main__":
    launch(main, PRESETS, __doc__)
