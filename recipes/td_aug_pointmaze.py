"""Learn to cross a maze from episodes that are only four cells long, with TD-Aug."""

from functools import cache
from typing import Any

from recipes.configs.pointmaze import FREE, PRESETS, PointMazeConfig
from toolkit.cli import launch

REFERENCE_ROWS = 500_000


def main(config: PointMazeConfig) -> dict[str, Any]:
    """Collect a point maze dataset, train or resume TD-Aug, and evaluate its goal reaching.

    Args:
        config: The recipe's settings.

    Returns:
        The contents of results.json.
    """
    # These take seconds to import, so they are imported after argument validation.
    import jax

    from recipes import td_aug
    from toolkit import envs
    from toolkit.data import Trajectories
    from toolkit.run import Run, print_on_primary, run_algorithm
    from toolkit.run.maze_plots import plot_overview, plot_paths

    maze = envs.Maze.load(config.maze)
    env = envs.PointMaze(maze)
    simulators: dict[str, Any] = {"jax": envs.reach_goals}
    if config.simulator == "ogbench":
        envs.require_ogbench(env)
        simulators["ogbench"] = envs.reach_goals_in_ogbench

    @cache
    def collect_reference_data() -> Trajectories:  # so that every seed gets the same defaults
        return envs.collect_stitch(env, min(config.rows, REFERENCE_ROWS), key=jax.random.key(0))

    def make_algorithm(run: Run, seed: int) -> td_aug.TDAug:
        data_key, held_out_key, key, evaluation_key = jax.random.split(jax.random.key(seed), 4)
        held_out_size = max(config.rows // 10, 1)  # OGBench's loader expects this second file
        run.dataset(
            "dataset-val", lambda: envs.collect_stitch(env, held_out_size, key=held_out_key)
        )
        data = run.dataset("dataset", lambda: envs.collect_stitch(env, config.rows, key=data_key))
        print_on_primary(f"{data.num_episodes:,} episodes, {data.num_transitions:,} transitions")
        return td_aug.TDAug(
            run,
            seed,
            config=config,
            source=data,
            data_identity="seed",
            keys=(key, evaluation_key),
            make_reference_data=collect_reference_data,
        )

    def validate(agent: td_aug.Agent, key: jax.Array) -> dict[str, float]:
        episodes = envs.reach_goals(env, agent.policy, maze.far_tasks("validation"), 1, key=key)
        return {"validation_success": episodes.success_rate}

    def report(run: Run, agent: td_aug.Agent, key: jax.Array) -> dict[str, Any]:
        seed, (policy, goals, data, _) = run.config["seed"], agent
        results: dict[str, Any] = {"simulator": config.simulator}
        for name, reach in simulators.items():
            episodes = reach(env, policy, maze.tasks, config.episodes, key=key)
            far = reach(env, policy, maze.far_tasks("test", 5 * config.episodes), 1, key=key)
            results["success"] = episodes.success_rate
            results[name] = envs.scores(episodes.success) | {"far_success": far.success_rate}
            plot_paths(run.directory / "paths.png", maze, episodes)
            print(
                f"seed {seed}, {name}: {episodes.success_rate:.1%} success on the evaluation "
                f"tasks, {far.success_rate:.1%} on {len(far.goals)} other far pairs"
            )
        plot_overview(run.directory / "overview.png", maze, data, goals, key=key)
        return results

    # The run records the map, not its file's name.
    run_config = config.get_run_config(config.directory, FREE, maze=maze.name or maze.rows)
    _, results = run_algorithm(make_algorithm, run_config, evaluate_fn=validate, report_fn=report)
    if "margin" in results:
        print(f"Mean success: {results['success']:.1%} ± {results['margin']['success']:.1%}")
    return results


if __name__ == "__main__":
    launch(main, PRESETS, __doc__)
