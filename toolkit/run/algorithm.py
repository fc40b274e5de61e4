"""The one driver of every method: seeds, input checks, stages, evaluation and results.json."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import asdict
from functools import partial
from typing import Any, ClassVar

import jax
from jaxtyping import PRNGKeyArray, PyTree

from toolkit.config import RunConfig, restore_config
from toolkit.data import EnvironmentSpec, Trajectories
from toolkit.run.chunks import Stage, time_update
from toolkit.run.compilation import announce_compilations
from toolkit.run.components import AbstractComponents
from toolkit.run.files import enable_compilation_cache
from toolkit.run.fingerprints import Fingerprint, fingerprint_arrays
from toolkit.run.processes import print_on_primary
from toolkit.run.runner import Job, Run, train_together
from toolkit.run.seeds import Seeds

EvaluateFn = Callable[[Any, PRNGKeyArray], Mapping[str, Any]]
"""From an agent and a random key to scores by name."""
ReportFn = Callable[[Run, Any, PRNGKeyArray], Mapping[str, Any]]
"""From a finished run, its agent and a random key to more entries of results.json."""


class AbstractAlgorithm[Agent](ABC):
    """One seed's training by a method: its stages in order, and the agent that they give.

    A subclass sets `name` and `config_type`, and implements `init_agent` and `build_stage`.

    Args:
        run: The seed's open run.
        seed: The seed.
        config: The method's settings, a `toolkit.config.Config`.
        source: What it learns from: `Trajectories`, or an `AbstractTaskDistribution`.
        components: The user's custom components, if the method takes any.

    Attributes:
        name: Identifies the method in config.json.
        config_type: The class of `config`, from whose defaults a saved config is rebuilt.
        stage_names: The stages, in the order that they train.
        spec: The sizes of `source`.
        key: Seeds the weights and the training.
        evaluation_key: What every evaluation of this seed gets, so that scores are comparable.
        trained: The final state of each stage that has finished, by name.
        scores: The result of the latest call of `evaluate_fn`, or None.
    """

    name: ClassVar[str]
    config_type: ClassVar[type]
    stage_names: Sequence[str] = ("agent",)

    def __init__(
        self,
        run: Run,
        seed: int,
        *,
        config: Any,
        source: Any,
        components: AbstractComponents | None = None,
    ) -> None:
        self.run, self.seed, self.config, self.source = run, seed, config, source
        self.components: Any = components or AbstractComponents()
        self.spec: EnvironmentSpec = source.spec
        self.key, self.evaluation_key = jax.random.split(jax.random.key(seed))
        self.trained: dict[str, PyTree] = {}
        self.scores: dict[str, Any] | None = None

    @staticmethod
    @abstractmethod
    def init_agent(config: Any, spec: Any, components: Any, *, key: PRNGKeyArray) -> Agent:
        """Build an untrained agent. `load_agent` fills it with a checkpoint's arrays.

        Args:
            config: The method's settings.
            spec: The `EnvironmentSpec` of the data or the environment.
            components: The user's custom components, or None.
            key: Random key.

        Returns:
            A PyTree with the structure and shapes of the last stage's `TrainState.model`.
        """

    @abstractmethod
    def build_stage(self, name: str) -> Stage:
        """Build a stage. The final states of earlier stages are in `trained`.

        Args:
            name: One of `stage_names`.

        Returns:
            The stage, before its first update. The last one's state is a `TrainState`.
        """

    @classmethod
    def restore_config(cls, settings: Mapping[str, Any]) -> Any:
        """Rebuild the config that `init_agent` takes.

        Args:
            settings: A run's config.json.

        Returns:
            A `config_type`.
        """
        return restore_config(cls.config_type(), settings)

    def build_agent(self, state: PyTree) -> Any:
        """Build what is evaluated and returned to the user.

        Args:
            state: A training state of the last stage.

        Returns:
            By default, the state's `model`.
        """
        return state.model

    def fingerprint_inputs(self) -> Mapping[str, Fingerprint]:
        """Return the fingerprints, by name, of the inputs that must not change on resuming.

        By default they are those of a dataset. A method on an environment overrides this, with
        `toolkit.run.environment_fingerprints.fingerprint_environment(self.source)`.
        """
        data = self.source
        if not isinstance(data, Trajectories):
            raise NotImplementedError(f"{type(self).__name__} must implement fingerprint_inputs")
        return {
            "data": fingerprint_arrays((data.observations, data.actions, data.last, data.origin)),
            "data's rewards": fingerprint_arrays(data.rewards),
            "data's terminations": fingerprint_arrays(data.terminated),
        }

    def evaluate_stage(self, name: str, state: PyTree) -> Mapping[str, float]:
        """Compute metrics to log, such as held-out losses.

        Args:
            name: Name of the stage.
            state: Its current training state.

        Returns:
            Scalars by name. There are none by default.
        """
        return {}

    def estimate_seconds(self, seed_count: int) -> float:
        """Estimate the training time on this machine by timing a few updates of each stage.

        Args:
            seed_count: Number of seeds that train together.

        Returns:
            The total time of all updates, in seconds.
        """
        untrained, seconds = copy(self), 0.0
        untrained.trained = {}
        for name in self.stage_names:
            stage = untrained.build_stage(name)
            seconds += time_update(stage, 2, seed_count).seconds * stage.steps
            untrained.trained[name] = stage.state
        return seconds


def run_algorithm(
    make_algorithm: Callable[[Run, int], AbstractAlgorithm],
    run_config: RunConfig,
    *,
    evaluate_fn: EvaluateFn | None = None,
    report_fn: ReportFn | None = None,
) -> tuple[dict[int, Any], dict[str, Any]]:
    """Train or resume a method on every device, for one seed or several, and write results.json.

    Args:
        make_algorithm: Builds a seed's algorithm, from its open run and the seed, such as
            `partial(MyAlgorithm, config=config, source=data)`.
        run_config: The directory, the settings and the seeds.
        evaluate_fn: `(agent, key)` returns scores by name. Those that are numbers are logged five
            times in the last stage, and all the final ones go in results.json.
        report_fn: `(run, agent, key)` is called once at the end, and may draw in the run's
            directory. What it returns goes in results.json too.

    Returns:
        The agents by seed, and the results, which are means if there are several seeds.

    Raises:
        InputError: The directory holds a run with other settings, inputs or components.
    """
    enable_compilation_cache()
    with Seeds(
        run_config.directory,
        run_config.settings,
        run_config.free,
        run_config.count,
        evaluate_only=run_config.evaluate_only,
        tracker=run_config.tracker,
    ) as seeds:
        algorithms = {seed: make_algorithm(run, seed) for seed, run in seeds.runs.items()}
        is_long = run_config.settings.get("preset") == "paper" and not run_config.evaluate_only
        trained = train_algorithms([*algorithms.values()], evaluate_fn, prints_estimate=is_long)
        agents = dict(zip(algorithms, trained, strict=True))

        def report(seed: int) -> dict[str, Any]:
            algorithm, agent = algorithms[seed], agents[seed]
            scores, key = algorithm.scores, algorithm.evaluation_key
            if scores is None and evaluate_fn:  # this start made no update
                scores = _convert_scores(evaluate_fn(agent, key))
            return {**(scores or {}), **(report_fn(algorithm.run, agent, key) if report_fn else {})}

        with announce_compilations():
            return agents, seeds.report(report)


def train_algorithms(
    algorithms: Sequence[AbstractAlgorithm],
    evaluate_fn: EvaluateFn | None = None,
    prints_estimate: bool = False,
) -> list[Any]:
    """Train or resume each stage in turn, with all the seeds in one compiled program.

    Args:
        algorithms: One for each seed. They differ only in their arrays.
        evaluate_fn: `(agent, key)` returns scores to log, five times in the last stage.
        prints_estimate: Print an estimate of the training time first.

    Returns:
        Each seed's agent.
    """
    stage_names = algorithms[0].stage_names
    for algorithm in algorithms:
        spec = {"method": algorithm.name, "stage": stage_names[-1], **asdict(algorithm.spec)}
        algorithm.run.check_inputs(algorithm.fingerprint_inputs, algorithm.components, spec)
    if prints_estimate:
        print_on_primary("The paper preset is for an accelerator: a CPU needs days.")
        print_on_primary(
            f"Here: about {algorithms[0].estimate_seconds(len(algorithms)) / 3600:,.1f} hours."
        )

    def evaluate(algorithm: AbstractAlgorithm, name: str, state: PyTree) -> dict[str, float]:
        scores = _convert_scores(algorithm.evaluate_stage(name, state))
        if evaluate_fn and name == stage_names[-1]:
            agent = algorithm.build_agent(state)
            algorithm.scores = _convert_scores(evaluate_fn(agent, algorithm.evaluation_key))
            scores |= algorithm.scores
        return {name: value for name, value in scores.items() if isinstance(value, int | float)}

    for name in stage_names:
        jobs = [
            Job(algorithm.run, algorithm.build_stage(name), partial(evaluate, algorithm, name))
            for algorithm in algorithms
        ]
        for algorithm, state in zip(algorithms, train_together(name, jobs), strict=True):
            algorithm.trained[name] = state
    return [algorithm.build_agent(algorithm.trained[stage_names[-1]]) for algorithm in algorithms]


def _convert_scores(scores: Mapping[str, Any]) -> dict[str, Any]:
    """JSON cannot hold JAX's or NumPy's scalars."""
    return {name: x.tolist() if hasattr(x, "tolist") else x for name, x in scores.items()}
