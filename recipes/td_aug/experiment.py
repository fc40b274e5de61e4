"""Train on one given dataset, then draw and report. The recipes supply only data and a score."""

from collections.abc import Callable, Mapping
from typing import Any

from jaxtyping import PRNGKeyArray

from recipes.configs.dataset import FREE, DatasetConfig, ExperimentConfig
from recipes.td_aug.agent import Policy
from recipes.td_aug.algorithm import Agent, TDAug
from recipes.td_aug.evaluation import MODEL_STEPS, measure_goal_following
from recipes.td_aug.validation import check_data
from toolkit.data import Trajectories
from toolkit.run import Run, print_on_primary, run_algorithm
from toolkit.run.future_plots import plot_frames, plot_futures


def run_experiment(
    config: ExperimentConfig,
    data: Trajectories,
    held_out: Trajectories | None,
    score: Callable[[Policy, PRNGKeyArray], Mapping[str, Any]] | None = None,
    origin: Any = None,
) -> dict[str, Any]:
    """Train TD-Aug for each of `config`'s seeds, draw its imagined goals, and score it.

    Args:
        config: The recipe's settings.
        data: The dataset.
        held_out: Data on which each stage's loss is logged.
        score: `(policy, key)` is called once for each seed, and returns at least `success`.
        origin: What identifies `data` instead of its checksum, if it is computed and other
            hardware may round it differently.

    Returns:
        The contents of results.json.
    """

    def make_algorithm(run: Run, seed: int) -> TDAug:
        if seed == config.seed:
            print_on_primary(
                f"{data.num_episodes:,} episodes, {data.num_transitions:,} transitions"
            )
            print_on_primary(
                f"Held out: {held_out.num_transitions if held_out else 0:,} more transitions"
            )
        return TDAug(
            run, seed, config=config, source=data, held_out=held_out, data_identity="config"
        )

    def report(run: Run, agent: Agent, key: PRNGKeyArray) -> dict[str, Any]:
        seed = run.config["seed"]
        records, plot_path = run.log.read(), run.directory / "futures.png"
        if agent.pixels is None:
            plot_futures(plot_path, agent.data, agent.goals, config.goal_columns, key=key)
        else:
            plot_frames(plot_path, agent.pixels.data, agent.goals, agent.pixels.decode, key=key)
        losses = {
            f"{record['stage']}_{name.removeprefix('held_out_')}": value
            for record in records
            for name, value in record.items()
            if name.startswith("held_out_")
        }
        if losses:
            print(f"seed {seed}, held out:", ", ".join(f"{k} {v:.4g}" for k, v in losses.items()))
        results: dict[str, Any] = {"held_out": losses}
        if isinstance(config, DatasetConfig) and agent.pixels is None:
            model_steps = min(MODEL_STEPS, getattr(config, config.last_stage).steps)
            goal_following = measure_goal_following(agent.policy, agent.data, model_steps, key=key)
            print(f"seed {seed}: goal following {goal_following:.2f}, in a model of the data")
            results["goal_following"] = goal_following
        if score:
            results |= score(agent.policy, key)
            print(f"seed {seed}: {results['success']:.1%} success on the evaluation tasks")
        return results

    check_data(config, data)
    run_config = config.get_run_config(config.directory, FREE, dataset=origin or data.fingerprint())
    return run_algorithm(make_algorithm, run_config, report_fn=report)[1]
