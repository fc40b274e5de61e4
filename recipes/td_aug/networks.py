"""From settings to networks and optimisers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree, ScalarLike

from recipes.configs.td_aug import TDAugConfig
from recipes.configs.td_aug_stages import (
    AutoencoderConfig,
    CloningConfig,
    CRLConfig,
    HorizonConfig,
    TrainingConfig,
)
from recipes.td_aug.components import BUILT_IN, Components, FrameEncoder
from toolkit.contrastive import ContrastiveActor, ContrastiveCritic
from toolkit.flow import AbstractField, AbstractIntegrator, Euler, FiLMField, Midpoint, MLPField
from toolkit.ghm import MC, MCHC, TD2, TDHC, AbstractObjective, DynamicsModel, HorizonModel
from toolkit.nn import Autoencoder, Encoder, Standardizer, with_precision
from toolkit.policies import ActionPrior, FlowPolicy
from toolkit.run import Optimizer
from toolkit.run.components import measure_output_size

HISTORY = 4  # states that Dyn-Aug's model sees


class NormalizedModel(eqx.Module):
    """What each stage before the policy's trains.

    Attributes:
        model: The network.
        normalizer: Maps a state to the network's input.
    """

    model: Any
    normalizer: Standardizer


class CRL(eqx.Module):
    """Contrastive RL's networks. The actor's encoder of frames is in the policy's codec."""

    critic: ContrastiveCritic
    actor: ContrastiveActor
    critic_encoder: FrameEncoder | None

    def __call__(
        self, state: Float[Array, " state_size"], goal: Float[Array, " goal_size"], *, key: Any
    ) -> Float[Array, " action_size"]:
        """Compute the actor's action for `state` and `goal`. `key` is unused."""
        return self.actor(state, goal)


class EncodedField(AbstractField):
    """A policy's field, behind the user's observation encoder.

    Attributes:
        encoder: It maps the state, and also the goal if that is as long as a state.
        field: Its condition is `FlowPolicy`'s [state, goal, flag], after encoding.
    """

    encoder: Callable[[Array], Array]
    field: AbstractField
    state_size: int = eqx.field(static=True)
    size: int = eqx.field(static=True)

    def encode(self, condition: Array) -> PyTree:
        """Apply `encoder` to the condition's state and goal, then the inner field's `encode`."""
        state, goal, flag = jnp.split(condition, [self.state_size, len(condition) - 1])
        if len(goal) == len(state):
            goal = flag * self.encoder(goal)
        return self.field.encode(jnp.concatenate([self.encoder(state), goal, flag]))

    def velocity(self, x: Array, time: ScalarLike, encoded: PyTree) -> Array:
        """Compute the inner field's velocity."""
        return self.field.velocity(x, time, encoded)

    def error_scale(self, time: ScalarLike) -> ScalarLike:
        """Get the inner field's error scale."""
        return self.field.error_scale(time)


@eqx.filter_jit
def make_horizon_model(
    config: TDAugConfig,
    state_size: int,
    action_size: int,
    components: Components = BUILT_IN,
    *,
    key: PRNGKeyArray,
) -> HorizonModel:
    """Build an untrained horizon model.

    Args:
        config: The method's settings.
        state_size: Length of a state.
        action_size: Length of a flattened chunk of actions.
        components: Factories that replace the built-in parts.
        key: Random key.

    Returns:
        A flow over `config.imagined_columns`, given a state, an action and, for TD-HC, a discount.
    """
    size = len(config.imagined_columns or ()) or state_size
    condition_size = state_size + action_size + (config.augment == "tdhc")
    return HorizonModel(*_make_state_flow(config.horizon, size, condition_size, components, key))


@eqx.filter_jit
def make_dynamics_model(
    config: HorizonConfig,
    state_size: int,
    action_size: int,
    components: Components = BUILT_IN,
    *,
    key: PRNGKeyArray,
) -> DynamicsModel:
    """Build Dyn-Aug's untrained one-step model.

    Args:
        config: The horizon stage's settings.
        state_size: Length of a state.
        action_size: Length of a flattened chunk of actions.
        components: Factories that replace the built-in parts.
        key: Random key.

    Returns:
        A model that is conditioned on the last `HISTORY` states and an action.
    """
    condition_size = HISTORY * state_size + action_size + 1
    return DynamicsModel(*_make_state_flow(config, state_size, condition_size, components, key))


@eqx.filter_jit
def make_prior(
    config: CloningConfig,
    state_size: int,
    action_size: int,
    components: Components = BUILT_IN,
    *,
    key: PRNGKeyArray,
) -> ActionPrior:
    """Build an untrained action prior.

    Args:
        config: The prior stage's settings.
        state_size: Length of a state.
        action_size: Length of a flattened chunk of actions.
        components: Factories that replace the built-in parts.
        key: Random key.

    Returns:
        A flow over actions, given a state.
    """
    make_field = components.prior_field or partial(_make_action_field, config)
    integrator = (components.prior_integrator or Euler)(config.flow_steps)
    return ActionPrior(make_field(action_size, state_size, key=key), integrator)


@eqx.filter_jit
def make_policy(
    config: TDAugConfig,
    state_size: int,
    goal_size: int,
    action_size: int,
    components: Components = BUILT_IN,
    *,
    key: PRNGKeyArray,
) -> FlowPolicy:
    """Build an untrained flow policy.

    Args:
        config: The method's settings.
        state_size: Length of the state input, from `Preprocessor.get_input_sizes`.
        goal_size: Length of the goal input, from `Preprocessor.get_input_sizes`.
        action_size: Length of a flattened chunk of actions.
        components: Factories that replace the built-in parts.
        key: Random key.

    Returns:
        A flow over actions, given a state and a goal.
    """
    make_field = components.policy_field or partial(_make_action_field, config.policy)
    if components.observation_encoder is None:
        field = make_field(action_size, state_size + goal_size + 1, key=key)
    else:
        encoder_key, key = jax.random.split(key)
        encoder = components.observation_encoder(state_size, key=encoder_key)
        encoded_size = measure_output_size(encoder, state_size)
        goal_size = encoded_size if goal_size == state_size else goal_size
        field = make_field(action_size, encoded_size + goal_size + 1, key=key)
        field = EncodedField(encoder=encoder, field=field, state_size=state_size, size=action_size)
    integrator = (components.policy_integrator or Euler)(config.policy.flow_steps)
    guidance, unguided_radius = map(config.get_policy_setting, ("guidance", "unguided_radius"))
    return FlowPolicy(field, integrator, guidance, config.policy.goal_dropout, unguided_radius)


@eqx.filter_jit
def make_crl(
    config: CRLConfig,
    state_size: int,
    goal_size: int,
    action_size: int,
    critic_encoder: FrameEncoder | None,
    *,
    key: PRNGKeyArray,
) -> CRL:
    """Build Contrastive RL's untrained networks.

    Args:
        config: The stage's settings.
        state_size: Length of a state.
        goal_size: Length of a goal.
        action_size: Length of a flattened chunk of actions.
        critic_encoder: The critic's frame encoder, or None for vector observations.
        key: Random key.

    Returns:
        The critic, the actor and `critic_encoder`.
    """
    critic_key, actor_key = jax.random.split(key)
    sizes = state_size, action_size, goal_size, config.hidden
    critic = ContrastiveCritic(*sizes, config.features, key=critic_key)
    actor = ContrastiveActor(*sizes, key=actor_key)
    return CRL(_set_precision(critic, config), _set_precision(actor, config), critic_encoder)


def make_encoder(
    config: AutoencoderConfig, components: Components = BUILT_IN, *, key: PRNGKeyArray
) -> FrameEncoder:
    """Build an untrained frame encoder.

    Args:
        config: The autoencoder's settings.
        components: Factories that replace the built-in parts.
        key: Random key.

    Returns:
        A map from a uint8 frame to a latent state of length `config.size`.
    """
    if components.frame_encoder is not None:
        return components.frame_encoder(config.size, key=key)
    return Encoder(config.size, config.channels, key=key)


@eqx.filter_jit
def make_autoencoder(
    config: AutoencoderConfig, components: Components = BUILT_IN, *, key: PRNGKeyArray
) -> Autoencoder:
    """Build an untrained autoencoder of frames.

    Args:
        config: The autoencoder's settings.
        components: Factories that replace the built-in parts.
        key: Random key.

    Returns:
        The autoencoder, whose encoder is from `components.frame_encoder` if that is set.
    """
    model = Autoencoder(config.size, config.channels, key=key)
    if components.frame_encoder is None:
        return model
    encoder = make_encoder(config, components, key=jax.random.split(key)[0])
    return eqx.tree_at(lambda model: model.encoder, model, encoder)


def make_objective(config: TDAugConfig, components: Components = BUILT_IN) -> AbstractObjective:
    """Build the horizon model's objective, with discounts converted by `config.get_chunk_discount`.

    Args:
        config: The method's settings, with an `augment` of mchc, tdhc, td2 or mc.
        components: Factories that replace the built-in parts.

    Returns:
        The objective from `components.horizon_objective`, or else the one that `augment` names.
    """
    discount, jump_discount = map(
        config.get_chunk_discount, (config.discount, config.jump_discount)
    )
    if components.horizon_objective is not None:
        return components.horizon_objective(discount)
    if config.augment == "mchc":
        return MCHC(discount, jump_discount, config.horizon.exact_ends)
    if config.augment == "tdhc":
        return TDHC(discount, jump_discount)
    return {"td2": TD2, "mc": MC}[config.augment](discount)


def make_optimizer(config: TrainingConfig, frozen: tuple[str, ...] = ("normalizer",)) -> Optimizer:
    """Build a stage's optimiser.

    Args:
        config: The stage's settings.
        frozen: The parts of the stage's model that are not trained.

    Returns:
        The optimiser. With `config.anneal`, it warms up for 2% of the steps, then decays to zero.
    """
    return Optimizer(
        kind=config.optimizer,
        learning_rate=config.learning_rate,
        warmup_steps=config.steps // 50 if config.anneal else 0,
        decay_steps=config.steps if config.anneal else None,
        weight_decay=config.weight_decay,
        adam_epsilon=config.adam_epsilon,
        frozen=frozen,
    )


def _make_state_flow(
    config: HorizonConfig, size: int, condition_size: int, components: Components, key: PRNGKeyArray
) -> tuple[AbstractField, AbstractIntegrator]:
    make_field = components.horizon_field or partial(_make_state_field, config)
    integrator = (components.horizon_integrator or Midpoint)(config.flow_steps)
    return make_field(size, condition_size, key=key), integrator


def _make_state_field(
    config: HorizonConfig, size: int, condition_size: int, *, key: PRNGKeyArray
) -> AbstractField:
    if config.network == "film":
        return _set_precision(FiLMField(size, condition_size, config.hidden[0], key=key), config)
    field = MLPField(
        size,
        condition_size,
        config.hidden,
        encoder=config.encoder,
        frequencies=config.frequencies,
        condition_frequencies=config.frequencies,
        key=key,
    )
    return _set_precision(field, config)


def _make_action_field(
    config: CloningConfig, size: int, condition_size: int, *, key: PRNGKeyArray
) -> AbstractField:
    field = MLPField(
        size,
        condition_size,
        config.hidden,
        encoder=config.encoder,
        activation=getattr(jax.nn, config.activation),
        layer_norm=config.layer_norm,
        denoise=config.denoise,
        key=key,
    )
    return _set_precision(field, config)


def _set_precision(network: Any, config: HorizonConfig | CloningConfig | CRLConfig) -> Any:
    """Batches here have hundreds of rows, so bfloat16 is faster from a width of 64."""
    return with_precision(network, config.precision, wide=64)
