"""The losses. Each trains only the corresponding network."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, Float, PRNGKeyArray

from recipes.zero_shot.agent import Agent
from recipes.zero_shot.networks import Networks
from recipes.zero_shot.replay import Batch, Motions, ReplayStep
from toolkit.policies import add_clipped_noise, greedy_action_loss, list_action_codes
from toolkit.run.components import measure_output_size
from toolkit.sf import TDJEPA, ForwardBackward, Transitions, compute_second_moment, sample_tasks

MAX_LOGIT = 8.0
# Steps with a squared error under SMALL_ERROR, as in free fall, get up to MAX_EXTRA_WEIGHT more
# weight.
SMALL_ERROR, MAX_EXTRA_WEIGHT = 0.01, 20
POSE_LEAD_FRAMES = 4  # frames by which a joint lags its PD target


class TrainingBatch(NamedTuple):
    """The inputs of one update.

    Attributes:
        batch: The sampled transitions.
        trials: Whole trials that train the context, or None without one.
        motions: The motions to imitate, or None.
        tracking: The task z for each motion frame, or None without motions.
    """

    batch: Batch
    trials: ReplayStep | None
    motions: Motions | None
    tracking: Float[Array, "frames task_size"] | None


def draw_tasks(agent: Agent, observations: Array, *, key: PRNGKeyArray) -> Array:
    """Sample training tasks: goals among `observations`, and random directions.

    Args:
        agent: The agent.
        observations: Shaped (count, observation_size).
        key: Random key.

    Returns:
        As many tasks as observations. An explorer's are zero.
    """
    if agent.networks.bfm is None:
        return jnp.zeros((len(observations), agent.config.task_size))
    return sample_tasks(jax.vmap(agent.features)(observations), agent.config.goal_fraction, key=key)


def total_loss(
    networks: Networks,
    agent: Agent,
    target: Networks,
    training_batch: TrainingBatch,
    key: PRNGKeyArray,
) -> tuple[Array, tuple[dict[str, Array], Array | None]]:
    """Sum the losses of all the networks.

    Args:
        networks: The networks to differentiate.
        agent: The agent, whose copy of the weights receives no gradients.
        target: The target networks.
        training_batch: The inputs of this update.
        key: Random key.

    Returns:
        The loss, and a pair of the metrics and the trials' contexts (None without a context).
    """
    config, batch, keys = agent.config, training_batch.batch, jax.random.split(key, 4)
    tasks, is_tracking = _sample_batch_tasks(agent, training_batch, keys[0])
    trained = replace(agent, networks=networks)  # the critics' losses train any encoder
    before, after, motions = batch.before, batch.after, training_batch.motions
    state = jax.vmap(trained.build_state)(before.observations[:, 0], before.context)
    next_state = jax.vmap(trained.build_state)(after.observations[:, 0], after.context)
    inputs = jax.vmap(agent.build_inputs)(before, tasks)
    next_inputs = jax.vmap(agent.build_inputs)(after, tasks)
    next_action = jax.vmap(agent.select_normalized_action)(next_inputs)
    if agent.first_action is None:
        next_action = add_clipped_noise(next_action, config.smoothing, key=keys[1])
    discount, action = config.discount * ~batch.terminated, batch.after.actions[:, 0]
    # The rows are independent. A user's learner gets an array, in case it indexes it.
    trial = None if type(networks.bfm) in (TDJEPA, ForwardBackward) else jnp.arange(len(state))
    steps = Transitions(state, action, next_state, next_action, tasks, discount, trial)

    losses, metrics, contexts = {}, {}, None
    if networks.bfm is not None and target.bfm is not None:
        losses["successor_loss"] = networks.bfm.loss(target.bfm, steps)
    if config.reward_weight and batch.rewards is not None:
        features = jax.vmap(trained.features)(after.observations[:, 0])
        unexplained = _compute_unexplained_fraction(features, batch.rewards)
        losses["reward_loss"] = config.reward_weight * unexplained
    if networks.bonus_critic is not None and target.bonus_critic is not None:
        losses["bonus_loss"], bonus = _compute_bonus(
            networks, agent, training_batch, stop_gradient(steps), keys[2]
        )
        next_value = jax.vmap(target.bonus_critic)(next_state, next_action, tasks).min(axis=1)
        td_target = stop_gradient(bonus)[:, None] + discount[:, None] * jnp.maximum(next_value, 0)
        values = jax.vmap(networks.bonus_critic)(state, action, tasks)[..., 0]
        losses["guide_loss"] = jnp.square(values - td_target).mean()
        metrics |= {"bonus": bonus.mean(), "guide_value": values.mean()}
    if networks.context is not None and target.context is not None and training_batch.trials:
        moves = jax.vmap(agent.build_moves)(training_batch.trials)
        context_outputs = jax.vmap(networks.context)(moves)
        compute_errors = partial(
            networks.context.errors, target.context, forward_trains_context=True
        )
        errors, contexts = jax.vmap(compute_errors)(moves, context_outputs), context_outputs.latent
        if config.context_objective == "forward":
            log_error = MAX_EXTRA_WEIGHT * SMALL_ERROR * jnp.log1p(errors.forward / SMALL_ERROR)
            losses["context_loss"] = (errors.forward + log_error).mean()
        else:
            losses["context_loss"] = (errors.latent + errors.inverse).mean()
    pre_tanh = jax.vmap(networks.actor.compute_pre_tanh)(inputs)
    losses["actor_loss"] = _actor_loss(agent, pre_tanh, stop_gradient(steps), keys[3])
    if motions is not None:
        poses = motions.poses[motions.advance(batch.frame, POSE_LEAD_FRAMES)]
        pose_error = jnp.tanh(pre_tanh) - poses
        losses["pose_loss"] = config.pose_weight * (is_tracking * jnp.square(pose_error)).mean()
    return jnp.asarray(sum(losses.values())), (losses | metrics, contexts)


def _sample_batch_tasks(
    agent: Agent, training_batch: TrainingBatch, key: PRNGKeyArray
) -> tuple[Array, Array]:
    """Tasks that are drawn, inferred from a reward or track their step's frame, and which track."""
    config, batch, keys = agent.config, training_batch.batch, jax.random.split(key, 4)
    next_observations = batch.after.observations[:, 0]
    tasks, shape = draw_tasks(agent, next_observations, key=keys[0]), (len(next_observations), 1)
    if config.reward_fraction and batch.rewards is not None:
        inferred = jax.vmap(agent.fit, (None, 1))(next_observations, batch.rewards)
        inferred = jax.random.choice(keys[1], inferred, shape[:1])
        tasks = jnp.where(
            jax.random.bernoulli(keys[2], config.reward_fraction, shape), inferred, tasks
        )
    is_tracking = jax.random.bernoulli(keys[3], config.motion_fraction, shape)
    if training_batch.tracking is not None:
        tasks = jnp.where(is_tracking, training_batch.tracking[batch.frame], tasks)
    return tasks, is_tracking


def _compute_unexplained_fraction(features: Array, rewards: Array) -> Array:
    """The fraction of the rewards' mean square that the best linear fit leaves."""
    rewards /= jnp.sqrt(jnp.square(rewards).mean(axis=0, keepdims=True) + 1e-8)
    gram = len(features) * compute_second_moment(features) + jnp.eye(features.shape[1])
    weights = stop_gradient(jnp.linalg.solve(gram, features.T @ rewards))
    return jnp.square(features @ weights - rewards).mean()


def _compute_bonus(
    networks: Networks,
    agent: Agent,
    training_batch: TrainingBatch,
    steps: Transitions,
    key: PRNGKeyArray,
) -> tuple[Array, Array]:
    """Compute the bonus model's loss and its rewards, which are ≥ 0 so that a fall is worst."""
    described_size = measure_output_size(agent.encode, agent.layout.described_size)
    next_observations = steps.next_state[:, :described_size]
    if networks.rnd is not None:
        errors = jax.vmap(networks.rnd)(
            3 * jnp.tanh(next_observations)
        )  # or only extremes would be novel
        return errors.mean(), errors / (errors.mean() + 1e-12)
    discriminator, motions, tracking = (
        networks.discriminator,
        training_batch.motions,
        training_batch.tracking,
    )
    assert discriminator is not None and motions is not None and tracking is not None
    frame_key, key = jax.random.split(key)
    frames = jax.random.randint(frame_key, (len(next_observations),), 0, len(tracking))
    expert = jax.vmap(agent.build_state)(
        motions.states[motions.advance(frames, 1)], tracking[frames]
    )
    policy_samples = jnp.hstack([next_observations, steps.task])
    logits = jnp.clip(jax.vmap(discriminator)(policy_samples), -MAX_LOGIT, MAX_LOGIT)
    return discriminator.loss(expert, policy_samples, key=key), 1 + logits / MAX_LOGIT


def _actor_loss(agent: Agent, pre_tanh: Array, steps: Transitions, key: PRNGKeyArray) -> Array:
    """Equation 1. With discrete actions, `pre_tanh` are logits, which learn the best action."""
    if agent.first_action is not None:
        codes = jnp.tile(list_action_codes(pre_tanh.shape[1]), (len(pre_tanh), 1, 1))
        return greedy_action_loss(pre_tanh, _compute_actor_objective(agent, steps, codes))
    actions = add_clipped_noise(jnp.tanh(pre_tanh), agent.config.smoothing, key=key)
    objective = _compute_actor_objective(agent, steps, actions[:, None])
    return agent.config.saturation * jnp.square(pre_tanh).mean() - objective.mean()


def _compute_actor_objective(
    agent: Agent, steps: Transitions, actions: Float[Array, "batch candidates action_size"]
) -> Float[Array, "batch candidates"]:
    """The weighted sum of the Qs, each divided by its mean size."""
    objective, bfm = jnp.zeros(actions.shape[:2]), agent.networks.bfm
    for critic, weight in (
        (bfm and bfm.value, 1),
        (agent.networks.bonus_critic, agent.config.bonus_weight),
    ):
        if critic is not None:
            evaluate = jax.vmap(jax.vmap(critic), (None, 1, None), 1)
            values = (
                evaluate(steps.state, actions, steps.task).reshape(*objective.shape, -1).min(axis=2)
            )
            objective += weight * values / stop_gradient(abs(values).mean() + 1e-8)
    return objective
