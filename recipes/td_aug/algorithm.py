"""The paper's Algorithm 1: learn a horizon model, then clone behaviour on the goals it imagines."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, override

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree

from recipes.configs.td_aug import PixelsConfig, TDAugConfig
from recipes.td_aug.agent import Policy
from recipes.td_aug.baselines.stage import make_baseline, make_baseline_stage
from recipes.td_aug.cloning import make_hindsight_goals, policy_stage
from recipes.td_aug.components import BUILT_IN, Components
from recipes.td_aug.crl import crl_stage
from recipes.td_aug.defaults import TDAugSpec, resolve_defaults
from recipes.td_aug.horizon_training import (
    horizon_stage,
    make_imagined_goals,
    prior_stage,
    select_goal_columns,
)
from recipes.td_aug.networks import make_crl, make_encoder, make_policy
from recipes.td_aug.pixels import Pixels, autoencoder_stage, encode_frames
from recipes.td_aug.preprocessor import Preprocessor, make_preprocessor
from recipes.td_aug.validation import check_components, check_data, repair_data
from toolkit.config import restore_config
from toolkit.data import EnvironmentSpec, Trajectories, find_gambles
from toolkit.goals import AbstractGoals, ClusterGoals
from toolkit.nn import Standardizer
from toolkit.run import (
    AbstractAlgorithm,
    Run,
    Stage,
    TrainState,
    print_on_primary,
    train_algorithms,
)
from toolkit.run.fingerprints import (
    Fingerprint,
    fingerprint_arrays,
    identify_generators,
    mark_per_seed,
)

HELD_OUT_BATCHES = 16


class Agent(NamedTuple):
    """The result of training.

    Attributes:
        policy: The goal-conditioned policy.
        goals: The source of the policy's imagined goals, or else of its real ones.
        data: The preprocessed dataset, which `goals` indexes.
        pixels: The frames behind `data`, and their decoder, if it began as frames.
    """

    policy: Policy
    goals: AbstractGoals
    data: Trajectories
    pixels: Pixels | None = None


class _EncodedData(NamedTuple):
    """The preprocessed datasets: states for frames, and scaled chunks of actions."""

    preprocessor: Preprocessor
    data: Trajectories
    held_out: Trajectories | None
    pixels: Pixels | None


class TDAug(AbstractAlgorithm[Policy]):
    """One seed's TD-Aug, for `toolkit.run.run_algorithm`.

    Args:
        run: The seed's open run.
        seed: The seed.
        config: The method's settings.
        source: The dataset, which is the stages' only input.
        held_out: Data on which each stage's loss is logged.
        components: Factories that replace the built-in parts.
        data_identity: What identifies the data when the run resumes or is compared: its
            "fingerprint", the run's "config", or a fingerprint that depends on the "seed".
        keys: The keys of training and of evaluation, instead of those that `seed` gives.
        make_reference_data: Returns the dataset that unset settings are computed from, instead of
            `source`. Seeds that train together on different data need the same one.
    """

    name = "td_aug"
    config_type = PixelsConfig

    def __init__(
        self,
        run: Run,
        seed: int,
        *,
        config: TDAugConfig,
        source: Trajectories,
        held_out: Trajectories | None = None,
        components: Components = BUILT_IN,
        data_identity: Literal["fingerprint", "config", "seed"] = "fingerprint",
        keys: tuple[PRNGKeyArray, PRNGKeyArray] | None = None,
        make_reference_data: Callable[[], Trajectories] | None = None,
    ) -> None:
        check_data(config, source, components)
        check_components(config, source, components)
        super().__init__(run, seed, config=config, source=source, components=components)
        self.key, self.evaluation_key = keys or (self.key, self.evaluation_key)
        is_trained = {
            "autoencoder": source.has_frames,
            "prior": config.needs_prior,
            "horizon": config.augment not in ("cluster", "none"),
            config.last_stage: True,
        }
        self.stage_names, self.data_identity = [*filter(is_trained.get, is_trained)], data_identity
        is_usable = held_out is not None and held_out.longest >= config.chunk
        self.held_out = held_out.with_origin(source.origin) if held_out and is_usable else None
        self._held_out_stages: dict[str, Stage] = {}
        get_data = make_reference_data or (lambda: self._repaired[0])
        if components.goal_source:  # the data cannot tell how useful a custom source is
            fraction = config.get_policy_setting("imagined_fraction")
            config = config.with_defaults({"policy": {"imagined_fraction": fraction}})
        defaults = resolve_defaults(run, config, None if source.has_frames else get_data)
        self.config = restore_config(config, defaults)
        self.spec = TDAugSpec(**asdict(self.spec), defaults=defaults)

    @classmethod
    @override
    def restore_config(cls, settings: Mapping[str, Any]) -> PixelsConfig:
        defaults = settings.get("spec", {}).get("defaults", {})
        return restore_config(super().restore_config(settings), defaults)

    @staticmethod
    @override
    def init_agent(
        config: PixelsConfig, spec: EnvironmentSpec, components: Components, *, key: PRNGKeyArray
    ) -> Policy:
        state_size, encoder = spec.observation_shape[0], None
        if len(spec.observation_shape) > 1:
            state_size = config.autoencoder.size
            encoder = make_encoder(config.autoencoder, components, key=key)
        preprocessor = make_preprocessor(config, spec, encoder, components)
        sizes = *preprocessor.get_input_sizes(state_size), config.chunk * spec.action_size
        if config.learner == "crl":
            model = make_crl(config.crl, *sizes, encoder, key=key)
        elif config.last_stage == "baseline":
            model = make_baseline(config, *sizes, key=key)
        else:
            model = make_policy(config, *sizes, components, key=key)
        return Policy(model, Standardizer.identity(state_size), preprocessor)

    @override
    def fingerprint_inputs(self) -> dict[str, Fingerprint]:
        key = fingerprint_arrays(self.key) | {"generator": identify_generators()}
        if self.data_identity == "config":
            return {"key": mark_per_seed(key)}
        data = super().fingerprint_inputs()["data"]
        data = mark_per_seed(data) if self.data_identity == "seed" else data
        return {"key": mark_per_seed(key), "data": data}

    @override
    def build_stage(self, name: str) -> Stage:
        config, components, key = self.config, self.components, self._get_key(name)
        if name == "autoencoder":
            assert isinstance(config, PixelsConfig)
            frames, held_out = self._repaired
            stage = autoencoder_stage(config.autoencoder, frames, components=components, key=key)
            self._held_out_stages[name] = replace(stage, inputs=held_out)
            return stage

        preprocessor, data, held_out, pixels = self._encoded

        def build(goals: AbstractGoals | None) -> Stage:
            if name == "prior":  # Equation 15's β
                return prior_stage(config, data, components=components, key=key)
            if name == "horizon":  # Equation 9
                return horizon_stage(config, data, self._prior, components=components, key=key)
            if name == "policy":  # Equation 11
                return policy_stage(
                    config, data, goals, preprocessor, components=components, key=key
                )
            if name == "baseline":
                return make_baseline_stage(config, data, goals, preprocessor, key=key)
            return crl_stage(
                config, data, goals, preprocessor, pixels, components=components, key=key
            )

        goals = self._imagined_goals if name == config.last_stage else None
        stage = build(goals)
        if held_out is not None:  # its losses are on real goals alone
            if name == "crl" and pixels and (frames := self._repaired[1]):
                held_out = preprocessor.encode_actions(frames)
            self._held_out_stages[name] = replace(build(None) if goals else stage, inputs=held_out)
        return stage

    @override
    def build_agent(self, state: TrainState) -> Agent:
        _, data, _, pixels = self._encoded
        goals = self._imagined_goals or make_hindsight_goals(self.config, data, None)
        return Agent(state.model, goals, data, pixels)

    @override
    def evaluate_stage(self, name: str, state: TrainState) -> dict[str, float]:
        """The metrics of updates on the held-out data, which are then discarded."""
        if self.held_out is None:
            return {}
        stage = self._held_out_stages[name]
        losses = _compute_mean_metrics(stage.update, state, stage.prepare(stage.inputs), stage.key)
        return {f"held_out_{metric}": float(value) for metric, value in losses.items()}

    @cached_property
    def _repaired(self) -> tuple[Trajectories, Trajectories | None]:
        if not self.run.repairs_data:  # its checkpoints have the scales of the unrepaired data
            return self.source, self.held_out
        return repair_data(self.config, self.source, self.held_out)

    @cached_property
    def _encoded(self) -> _EncodedData:
        config, (data, held_out), pixels = self.config, self._repaired, None
        autoencoder = self.trained["autoencoder"].model.model if data.has_frames else None
        if autoencoder:
            print_on_primary(f"Encoding {len(data.last):,} frames")
            data = encode_frames(autoencoder.encoder, data)
            held_out = held_out and encode_frames(autoencoder.encoder, held_out)
        preprocessor = make_preprocessor(
            config, self.spec, autoencoder and autoencoder.encoder, self.components
        ).fit(data)
        stochastic_indices = find_gambles(data) if config.cut_gambles else np.zeros(0, int)
        if len(stochastic_indices):
            print_on_primary(
                f"Split episodes at {len(stochastic_indices):,} stochastic transitions"
            )
        if autoencoder and isinstance(config, PixelsConfig):
            frames = preprocessor.encode_actions(self._repaired[0].cut(stochastic_indices))
            pixels = Pixels(config.autoencoder, frames, autoencoder.decoder)
        data = preprocessor.encode_actions(data.cut(stochastic_indices))
        return _EncodedData(
            preprocessor, data, held_out and preprocessor.encode_actions(held_out), pixels
        )

    @property
    def _prior(self) -> PyTree:
        return self.trained["prior"].model.model if self.config.needs_prior else None

    @cached_property
    def _imagined_goals(self) -> AbstractGoals | None:
        config, data, goals = self.config, self._encoded.data, None
        if config.augment == "cluster":
            clusters = ClusterGoals.fit(data, config.clusters, key=self._get_key("horizon"))
            goals = select_goal_columns(config, clusters)
        elif config.augment != "none":
            goals = make_imagined_goals(config, data, self.trained["horizon"], self._prior)
        if self.components.goal_source is None:
            return goals
        goals = goals or make_hindsight_goals(config, data, None)
        return self.components.goal_source(data, goals, key=jax.random.fold_in(self.key, 3))

    def _get_key(self, name: str) -> PRNGKeyArray:
        horizon_key, policy_key = jax.random.split(self.key)
        autoencoder_key, prior_key = jax.random.split(jax.random.fold_in(self.key, 2))
        keys = {"autoencoder": autoencoder_key, "prior": prior_key, "horizon": horizon_key}
        return keys.get(name, policy_key)


def train(
    run: Run,
    config: TDAugConfig,
    data: Trajectories,
    evaluate: Callable[[Policy], Mapping[str, float]] = lambda policy: {},
    held_out: Trajectories | None = None,
    *,
    components: Components = BUILT_IN,
    key: PRNGKeyArray,
) -> Agent:
    """Run or resume every stage of TD-Aug.

    Args:
        run: The open run, whose config is `config.settings()`.
        config: The method's settings.
        data: The dataset, which is the stages' only input.
        evaluate: Scores the policy for the log, five times in the last stage.
        held_out: Data on which each stage's loss is logged.
        components: Factories that replace the built-in parts.
        key: Seeds the weights and the training.

    Returns:
        The policy, its source of goals, and the preprocessed dataset.

    Raises:
        InputError: The data cannot be used, or `run` has other `data`, `components` or `key`.
    """
    algorithm = TDAug(
        run,
        config.seed,
        config=config,
        source=data,
        held_out=held_out,
        components=components,
        keys=(key, key),
    )
    return train_algorithms([algorithm], lambda agent, key: evaluate(agent.policy))[0]


@eqx.filter_jit
def _compute_mean_metrics(
    update: Callable, state: TrainState, inputs: PyTree, key: PRNGKeyArray
) -> dict:
    keys = jax.random.split(key, HELD_OUT_BATCHES)
    metrics = jax.lax.map(lambda key: update(state, inputs, key)[1], keys)
    return {name: values.mean() for name, values in metrics.items()}
