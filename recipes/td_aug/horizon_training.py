"""The stages that train the generative models, and the goal sources built from them."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, PRNGKeyArray

from recipes.configs.td_aug import TDAugConfig
from recipes.td_aug.components import BUILT_IN, Components
from recipes.td_aug.losses import make_mean_loss
from recipes.td_aug.networks import (
    HISTORY,
    NormalizedModel,
    make_dynamics_model,
    make_horizon_model,
    make_objective,
    make_optimizer,
    make_prior,
)
from recipes.td_aug.preprocessor import Preprocessor
from toolkit.data import Trajectories
from toolkit.ghm import AtDiscount, horizon_loss
from toolkit.goals import AbstractGoals, ImaginedGoals, MappedGoals, RolloutGoals
from toolkit.policies import ActionPrior
from toolkit.run import Stage, TrainState, init_train_state, minimize_loss, spread
from toolkit.samplers import GeometricFuture


def prior_stage(
    config: TDAugConfig, data: Trajectories, *, components: Components = BUILT_IN, key: PRNGKeyArray
) -> Stage:
    """Build the stage that clones actions from the state alone (Equation 15's β).

    Args:
        config: The method's settings.
        data: The dataset, with vector states and with actions scaled to [−1, 1] and chunked.
        components: Factories that replace the built-in parts.
        key: Random key.

    Returns:
        A stage whose state's `model` is a `NormalizedModel` of an `ActionPrior`.
    """
    settings = config.prior
    optimizer = make_optimizer(settings)

    def update(state: TrainState, data: Trajectories, key: PRNGKeyArray) -> tuple[TrainState, dict]:
        index_key, key = jax.random.split(key)
        indices = spread(data.sample_rows(settings.batch_size, key=index_key))
        states = jax.vmap(state.model.normalizer)(data.observations[indices])
        return minimize_loss(
            state, make_mean_loss(states, data.actions[indices], key=key), optimizer
        )

    init_key, key = jax.random.split(key)
    model = make_prior(settings, *data.sizes, components, key=init_key)
    state = init_train_state(NormalizedModel(model, data.fit_normalizer()), optimizer)
    return Stage(update, state, data, settings.steps, key)


def horizon_stage(
    config: TDAugConfig,
    data: Trajectories,
    prior: ActionPrior | None = None,
    *,
    components: Components = BUILT_IN,
    key: PRNGKeyArray,
) -> Stage:
    """Build the stage that fits a horizon model to the data's successor measure (Equation 9).

    With `augment="dynamics"`, it fits a one-step model instead (Equation 17).

    Args:
        config: The method's settings.
        data: The dataset, with vector states and with actions scaled to [−1, 1] and chunked.
        prior: The trained action prior, if `config.needs_prior`.
        components: Factories that replace the built-in parts.
        key: Random key.

    Returns:
        A stage whose state is a `TrainState`, to pass to `make_imagined_goals`.
    """
    if config.augment == "dynamics":
        return _make_dynamics_stage(config, data, components, key)
    settings = config.horizon
    objective = make_objective(config, components)
    optimizer = replace(make_optimizer(settings), target_update_rate=settings.target_rate)

    def update(state: TrainState, inputs: tuple, key: PRNGKeyArray) -> tuple[TrainState, dict]:
        (data, prior), (sample_key, loss_key) = inputs, jax.random.split(key)
        targets = spread(objective.draw(data, settings.batch_size, key=sample_key))
        targets = targets.normalize(state.model.normalizer, config.imagined_columns)
        target = state.target.model
        targets = objective.complete(targets, target, prior, key=jax.random.fold_in(key, 2))
        loss_fn = partial(horizon_loss, target=target, targets=targets, key=loss_key)
        return minimize_loss(state, lambda trained: loss_fn(trained.model), optimizer)

    init_key, key = jax.random.split(key)
    model = make_horizon_model(config, *data.sizes, components, key=init_key)
    state = init_train_state(NormalizedModel(model, data.fit_normalizer()), optimizer)
    return Stage(update, state, data, settings.steps, key, lambda data: (data, prior))


def make_imagined_goals(
    config: TDAugConfig, data: Trajectories, horizon: TrainState, prior: ActionPrior | None = None
) -> AbstractGoals:
    """Build a source of goals that are sampled from a trained horizon or one-step model.

    `policy.jump_first` applies only to MCHC: with MC, the jump would itself stitch once.

    Args:
        config: The method's settings.
        data: The dataset, with vector states and with actions scaled to [−1, 1] and chunked.
        horizon: The final state of `horizon_stage`.
        prior: The trained action prior, if `config.needs_prior`.

    Returns:
        The goal source, restricted to any `config.goal_columns`.
    """
    model, normalizer = horizon.model.model, horizon.model.normalizer
    discount = config.get_chunk_discount(config.discount)
    if config.augment == "dynamics":
        bounds = jnp.stack([data.observations.min(axis=0), data.observations.max(axis=0)])
        source = RolloutGoals(
            data, model, normalizer, _measure_step_scale(data), bounds, discount, HISTORY
        )
        return select_goal_columns(config, source)
    if config.augment == "tdhc":
        return select_goal_columns(
            config, ImaginedGoals(data, AtDiscount(model, discount), normalizer)
        )
    jumps = config.augment == "mchc" and config.policy.jump_first
    jump = GeometricFuture(config.get_chunk_discount(config.jump_discount)) if jumps else None
    return ImaginedGoals(data, model, normalizer, jump, prior, config.imagined_columns)


def select_goal_columns(config: TDAugConfig, states: AbstractGoals) -> AbstractGoals:
    """Restrict a goal source to `config.goal_columns`.

    Args:
        config: The method's settings.
        states: A source of whole states.

    Returns:
        The restricted source, or `states` if there are no goal columns.
    """
    if config.goal_columns is None:
        return states
    return MappedGoals(
        states, Partial(Preprocessor.select_goal, Preprocessor(goal_columns=config.goal_columns))
    )


def _make_dynamics_stage(
    config: TDAugConfig, data: Trajectories, components: Components, key: PRNGKeyArray
) -> Stage:
    """Fit Dyn-Aug's one-step model (Equation 17)."""
    settings, step_scale = config.horizon, _measure_step_scale(data)
    optimizer = make_optimizer(settings)

    def update(state: TrainState, inputs: tuple, key: PRNGKeyArray) -> tuple[TrainState, dict]:
        (data, step_scale), (index_key, key) = inputs, jax.random.split(key)
        indices = spread(data.sample_rows(settings.batch_size, key=index_key))
        normalize = jax.vmap(state.model.normalizer)
        histories = jax.vmap(lambda index: data.history(index, HISTORY))(indices)
        recent = jax.vmap(normalize)(data.observations[histories])
        batch = recent, data.actions[indices], normalize(data.observations[indices + 1])
        scales = step_scale[None].repeat(len(indices), axis=0)
        return minimize_loss(state, make_mean_loss(*batch, scales, key=key), optimizer)

    init_key, key = jax.random.split(key)
    model = make_dynamics_model(settings, *data.sizes, components, key=init_key)
    state = init_train_state(NormalizedModel(model, data.fit_normalizer()), optimizer)
    return Stage(update, state, data, settings.steps, key, lambda data: (data, step_scale))


@jax.jit
def _measure_step_scale(data: Trajectories) -> Array:
    """How much each standardised column changes in a step."""
    changes = data.observations[data.sources + 1] - data.observations[data.sources]
    scale = jnp.sqrt(jnp.square(changes).mean(axis=0)) / data.fit_normalizer().scale
    return jnp.where(scale > 0, scale, 1e-6)
