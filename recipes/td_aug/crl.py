"""The paper's Appendix E: Contrastive RL, whose critic learns from imagined goals too."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
from jaxtyping import Array, PRNGKeyArray

from recipes.configs.td_aug import TDAugConfig
from recipes.td_aug.agent import Policy
from recipes.td_aug.cloning import make_goal_pool, make_hindsight_goals
from recipes.td_aug.components import BUILT_IN, Components, FrameEncoder
from recipes.td_aug.networks import make_crl, make_encoder, make_optimizer
from recipes.td_aug.pixels import Pixels
from recipes.td_aug.preprocessor import Preprocessor, make_preprocessor
from toolkit.data import Trajectories
from toolkit.goals import AbstractGoals, MappedGoals, MixedGoals
from toolkit.nn import Standardizer
from toolkit.run import Stage, TrainState, init_train_state, minimize_loss, spread


def crl_stage(
    config: TDAugConfig,
    data: Trajectories,
    imagined: AbstractGoals | None,
    preprocessor: Preprocessor | None = None,
    pixels: Pixels | None = None,
    *,
    components: Components = BUILT_IN,
    key: PRNGKeyArray,
) -> Stage:
    """Build the Contrastive RL stage.

    The critic trains on real and imagined goals (Equation 21), and the actor on real ones (Equation
    22).

    Args:
        config: The method's settings.
        data: The dataset, with vector states and with actions scaled to [−1, 1] and chunked.
        imagined: The source of imagined goals, or None to use real goals alone.
        preprocessor: The preprocessing to save with the policy. None leaves actions unscaled.
        pixels: The frames that `data` encodes, or None. If given, the actor and the critic each
            train a frame encoder, and imagined goals are decoded.
        components: Factories that replace the built-in parts.
        key: Random key.

    Returns:
        A stage whose state is a `TrainState`, with the `Policy` as its `model`.
    """
    settings, preprocessor = config.crl, preprocessor or make_preprocessor(config, data.spec)
    frozen = "normalizer", "preprocessor.action_normalizer", "preprocessor.origin"
    optimizer = make_optimizer(settings, frozen)
    init_key, encoder_key, pool_key, key = jax.random.split(key, 4)

    def prepare(observed: Trajectories) -> tuple[Trajectories, AbstractGoals, AbstractGoals]:
        positives = make_hindsight_goals(config, observed, settings.discount)
        if imagined is not None and settings.imagined_fraction:
            imagined_source = make_goal_pool(config, settings, data, imagined, pool_key)
            imagined_source = (
                imagined_source if pixels is None else MappedGoals(imagined_source, pixels.decode)
            )
            positives = MixedGoals(positives, imagined_source, settings.imagined_fraction)
        return observed, positives, make_hindsight_goals(config, observed, None)

    def update(state: TrainState, inputs: tuple, key: PRNGKeyArray) -> tuple[TrainState, dict]:
        (data, positives, futures), keys = inputs, jax.random.split(key, 4)
        indices = spread(data.sample_rows(settings.batch_size, key=keys[0]))
        critic_indices, critic_goals = spread(positives.relabel(indices, key=keys[1]))
        random_states = data.observations[data.sample_rows(len(indices[::2]), key=keys[2])]
        actor_goals = (
            futures(indices, key=keys[3])
            .at[::2]
            .set(jax.vmap(state.model.preprocessor.select_goal)(random_states))
        )

        def build_inputs(
            encoder: FrameEncoder | None, indices: Array, goals: Array
        ) -> tuple[Array, Array]:
            preprocessor = replace(state.model.preprocessor, encoder=encoder)
            states, goals = map(
                jax.vmap(preprocessor.encode_observation), (data.observations[indices], goals)
            )
            return jax.vmap(partial(preprocessor.build_inputs, state.model.normalizer))(
                states, goals
            )

        def compute_values(actions: Array) -> Array:
            states, goals = build_inputs(state.model.model.critic_encoder, indices, actor_goals)
            return jax.vmap(state.model.model.critic)(states, actions, goals)

        def compute_losses(policy: Policy) -> dict[str, Array]:
            model: Any = policy.model
            states, goals = build_inputs(model.critic_encoder, critic_indices, critic_goals)
            critic_loss = model.critic.loss(states, data.actions[critic_indices], goals)
            states, goals = build_inputs(policy.preprocessor.encoder, indices, actor_goals)
            actor_loss = model.actor.loss(
                states, data.actions[indices], goals, compute_values, settings.cloning
            )
            return {"critic_loss": critic_loss, "actor_loss": actor_loss}

        return minimize_loss(state, compute_losses, optimizer)

    (state_size, action_size), normalizer, encoders = (
        data.sizes,
        data.fit_normalizer(),
        (None, None),
    )
    if pixels is not None:
        normalizer = Standardizer.identity(state_size)
        encoders = [
            make_encoder(pixels.config, components, key=k) for k in jax.random.split(encoder_key)
        ]
    sizes = *preprocessor.get_input_sizes(state_size), action_size
    model = make_crl(settings, *sizes, encoders[0], key=init_key)
    policy = Policy(model, normalizer, replace(preprocessor, encoder=encoders[1]))
    state = init_train_state(policy, optimizer)
    return Stage(
        update, state, data if pixels is None else pixels.data, settings.steps, key, prepare
    )
