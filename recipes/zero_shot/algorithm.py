"""The zero-shot method's training loop: collect or read transitions, and update every network."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, override

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from recipes.configs.zero_shot import ZeroShotConfig
from recipes.zero_shot.agent import Agent, init_agent
from recipes.zero_shot.collection import (
    Buffers,
    Rewards,
    collect_trials,
    get_collection_actor,
    init_replay,
    store_dataset,
    store_trials,
)
from recipes.zero_shot.components import BUILT_IN, Components
from recipes.zero_shot.losses import TrainingBatch, total_loss
from recipes.zero_shot.networks import Layout
from recipes.zero_shot.replay import convert_to_dataset, sample_batch
from recipes.zero_shot.simulator import Simulator, get_layout
from recipes.zero_shot.validation import check_inputs
from toolkit import run as host
from toolkit.config import restore_config
from toolkit.data import EnvironmentSpec, Replay, Trajectories
from toolkit.data.scales import fit_action_normalizer, remove_observation_spikes, repair_actions
from toolkit.envs.divergence import check_divergence_history
from toolkit.errors import require
from toolkit.nn import Standardizer
from toolkit.run import (
    AbstractAlgorithm,
    Optimizer,
    Run,
    Stage,
    TrainState,
    add_collection,
    apply_gradients,
    compute_gradients,
    init_train_state,
    scale_collection,
    spread,
    time_update,
)
from toolkit.run.fingerprints import Fingerprint
from toolkit.run.processes import run_on_primary


def make_stage(
    config: ZeroShotConfig,
    source: Simulator | Trajectories,
    rewards: Rewards | None = None,
    *,
    components: Components = BUILT_IN,
    action_normalizer: Standardizer | None = None,
    spec: EnvironmentSpec | None = None,
    key: PRNGKeyArray,
) -> Stage:
    """Build the stage that trains an agent online, or from a dataset.

    Args:
        config: The method's settings.
        source: A simulator to learn from online, or a dataset.
        rewards: Training rewards as a function of an observation (Appendix E.2), or None.
        components: Factories that replace the built-in parts.
        action_normalizer: Maps actions onto [−1, 1]. By default it follows the action space, or
            the range of the dataset's actions.
        spec: That of the environment that a dataset is from, or None for `source`'s.
        key: Random key.

    Returns:
        A stage of `config.steps` updates, whose state is a `TrainState` of an `Agent`.
    """
    check_inputs(config, source, rewards, components)
    if isinstance(source, Simulator):
        config = scale_collection(config, is_jittable=source.is_jittable)
    optimizer = Optimizer(
        kind=config.optimizer,
        learning_rate=config.learning_rate,
        warmup_steps=min(config.steps // 50, 200),
        decay_steps=config.steps if config.anneal else None,
        frozen=("normalizer", "change_normalizer", "action_normalizer", "landmarks"),
        target_update_rate=config.target_rate,
    )

    def update(state: TrainState, inputs: tuple, key: PRNGKeyArray) -> tuple[TrainState, dict]:
        (dataset, motions), buffers = inputs, state.buffers
        replay: Replay = dataset or buffers.replay
        batch_key, trial_key, loss_key = jax.random.split(key, 3)
        batch = sample_batch(
            replay.items, replay.size, config.batch_size, config.history, key=batch_key
        )
        indices = jax.random.randint(trial_key, (config.context.batch_trials,), 0, replay.size)
        trials = None
        if config.context_objective:
            trials = jax.tree.map(lambda leaf: leaf[indices], replay.items.steps)
        training_batch = TrainingBatch(spread(batch), spread(trials), motions, buffers.tracking)

        def compute_loss(agent: Agent) -> tuple[Array, tuple]:
            target = state.target.networks
            return total_loss(agent.networks, state.model, target, training_batch, loss_key)

        gradients, (metrics, contexts) = compute_gradients(state, compute_loss, optimizer)
        state = apply_gradients(state, gradients, optimizer)
        if contexts is not None:  # refresh the contexts stored in the replay
            contexts = replay.items.steps.context.at[indices].set(contexts)
            state = eqx.tree_at(lambda old: old.buffers.replay.items.steps.context, state, contexts)
        if dataset is None:
            transition_count = replay.items.transition_count.sum(dtype=float) / replay.size
            metrics["episodes_per_trial"] = config.trial_steps + 1 - transition_count
        metrics |= {"terminated": batch.terminated.mean(), "diverged": buffers.diverged * 1.0}
        return state, metrics

    agent_key, data_key, key = jax.random.split(key, 3)
    agent = init_agent(
        config, get_layout(source), components, spec=spec or source.spec, key=agent_key
    )
    agent = replace(agent, action_normalizer=action_normalizer or _fit_action_normalizer(source))
    if isinstance(source, Trajectories):
        agent, dataset = store_dataset(agent, source.with_origin(None), rewards, data_key)
        state = init_train_state(agent, optimizer, Buffers(None, None, jnp.zeros((), int)))
        return Stage(update, state, (dataset, None), config.steps, key)

    replay, motions = init_replay(agent, rewards), source.motions
    tracking = motions and jnp.zeros((len(motions.last), config.task_size))
    state = init_train_state(agent, optimizer, Buffers(replay, tracking, jnp.zeros((), int)))
    check_records = partial(_check_divergence, config)
    return add_collection(
        Stage(update, state, (None, motions), config.steps, key, check_records=check_records),
        source,
        get_actor=get_collection_actor,
        collect=partial(collect_trials, rewards),
        store=store_trials,
        placeholder=jax.tree.map(lambda leaf: leaf[: config.collect_trials], replay.items),
        period=config.collect_every,
    )


class ZeroShot(AbstractAlgorithm[Agent]):
    """One seed's zero-shot RL, for `toolkit.run.run_algorithm`: any explorer, then the agent.

    Args:
        run: The seed's open run.
        seed: The seed.
        config: The method's settings.
        source: A simulator to learn from online, or a dataset.
        explorer: With a simulator, the settings of an explorer that collects a dataset first.
        rewards: Training rewards, as a function of an observation.
        fingerprint_source: Returns the fingerprints of `source` and `rewards`, for all seeds.
        components: Factories that replace the built-in parts.
    """

    name = "zero_shot"
    config_type = ZeroShotConfig

    def __init__(
        self,
        run: Run,
        seed: int,
        *,
        config: ZeroShotConfig,
        source: Simulator | Trajectories,
        explorer: ZeroShotConfig | None,
        rewards: Rewards | None,
        fingerprint_source: Callable[[], Mapping[str, Fingerprint]],
        components: Components,
    ) -> None:
        super().__init__(run, seed, config=config, source=source, components=components)
        self.explorer_key, self.key, self.evaluation_key = jax.random.split(jax.random.key(seed), 3)
        self.explorer = explorer if isinstance(source, Simulator) else None
        self.stage_names = ("explorer", "agent") if self.explorer else ("agent",)
        self.rewards, self.fingerprint_source = rewards, fingerprint_source

    @classmethod
    @override
    def restore_config(cls, settings: Mapping[str, Any]) -> tuple[ZeroShotConfig, Layout]:
        return restore_config(ZeroShotConfig(), settings), Layout(**settings["layout"])

    @staticmethod
    @override
    def init_agent(config: tuple, spec: Any, components: Components, *, key: PRNGKeyArray) -> Agent:
        return init_agent(config[0], config[1], components, spec=spec, key=key)

    @override
    def fingerprint_inputs(self) -> Mapping[str, Fingerprint]:
        return self.fingerprint_source()

    @override
    def build_stage(self, name: str) -> Stage:
        run, source, explorer = self.run, self.source, self.explorer
        if explorer and name == "explorer":  # it trains online until its replay is full
            if run.evaluate_only:  # an unfinished explorer's replay must not become the dataset
                message = f"{run.directory} has no agent yet"
                run_on_primary(lambda: require(run.checkpoints("agent").steps, message))
            steps = -(-explorer.replay_trials // explorer.collect_trials) * explorer.collect_every
            return make_stage(replace(explorer, steps=steps), source, key=self.explorer_key)
        if explorer:
            # A change of `collection_scale` on resuming can leave the replay partly empty.
            replay = self.trained.pop("explorer").buffers.replay
            steps = jax.tree.map(lambda leaf: leaf[: int(replay.size)], replay.items.steps)
            normalizer = _fit_action_normalizer(source)
            data = run.dataset("dataset", lambda: convert_to_dataset(steps, normalizer))
            return self._make_agent_stage(data, normalizer)
        if isinstance(source, Simulator):
            return self._make_agent_stage(source)
        if not run.repairs_data:  # its checkpoints were trained on the data as it is
            identity = Standardizer.identity(self.spec.action_size)
            return self._make_agent_stage(replace(source, terminated=None), identity)
        return self._make_agent_stage(remove_observation_spikes(repair_actions(source)[0])[0])

    @override
    def estimate_seconds(self, seed_count: int) -> float:
        """For the agent alone: building its stage after an explorer would save a dataset."""
        stage = self._make_agent_stage(self.source)
        return time_update(stage, 2, seed_count).seconds * stage.steps

    def _make_agent_stage(self, source: Any, normalizer: Standardizer | None = None) -> Stage:
        options = {"components": self.components, "action_normalizer": normalizer, "key": self.key}
        return make_stage(self.config, source, self.rewards, spec=self.spec, **options)


def load_agent(folder: str | Path, components: Components = BUILT_IN) -> Agent:
    """Open the agent in a run's newest checkpoint.

    Args:
        folder: The directory of a run, or of an exported model.
        components: Those that the run was trained with.

    Returns:
        The agent.

    Raises:
        InputError: It is not a zero-shot run, has no checkpoint yet, or has other components.
    """
    return host.load_agent(ZeroShot, folder, components)


def _fit_action_normalizer(source: Simulator | Trajectories) -> Standardizer:
    if isinstance(source, Trajectories):
        return fit_action_normalizer(source.actions)
    return source.distribution.action_normalizer


def _check_divergence(config: ZeroShotConfig, records: Sequence[Mapping[str, Any]]) -> None:
    """Stop if too many episodes have diverged. A record's `diverged` is a cumulative count."""
    diverged_counts, episode_counts, episode_count, previous_trial_count = [], [], 0.0, 0
    for record in records:
        trial_count = -(-record["step"] // config.collect_every) * config.collect_trials
        episode_count += (trial_count - previous_trial_count) * record.get("episodes_per_trial", 1)
        previous_trial_count = trial_count
        diverged_counts.append(record["diverged"])
        episode_counts.append(episode_count)
    check_divergence_history(diverged_counts, episode_counts, "training episodes")
