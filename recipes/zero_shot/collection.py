"""Act on tasks, convert the trials for the replay, and store them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from recipes.zero_shot.agent import Agent
from recipes.zero_shot.losses import draw_tasks
from recipes.zero_shot.replay import Motions, ReplayStep, Trial, convert_dataset, sample_batch
from recipes.zero_shot.simulator import Simulator
from toolkit.data import Replay, TimeStep, Trajectories
from toolkit.envs import AbstractActor
from toolkit.nn import Standardizer
from toolkit.policies import add_clipped_noise, randomize_code
from toolkit.run import TrainState, spread

Rewards = Callable[[Array], Float[Array, " rewards"]]


class Buffers(NamedTuple):
    """The part of the training state that an agent does not need.

    Attributes:
        replay: The replay buffer of trials, or None when training from a dataset.
        tracking: The task z for each motion frame, or None without motions.
        diverged: Cumulative number of collected episodes that diverged.
    """

    replay: Replay | None
    tracking: Array | None
    diverged: Array


class Behaviour(NamedTuple):
    """How an agent acts in one trial.

    Attributes:
        tasks: The tasks z, of which each is followed for `config.task_steps` steps, cyclically.
        noise: The standard deviation of the noise on actions.
        is_tracking: Whether to follow the motion frame's task instead, if there are motions.
        is_random: Whether actions are uniformly random instead.
    """

    tasks: Float[Array, "count task_size"]
    noise: Any = 0.0
    is_tracking: Any = False
    is_random: Any = False


class TaskActor(AbstractActor):
    """The policy that acts on given tasks, in collection and in evaluation.

    Attributes:
        agent: The agent.
        behaviour: That of every trial. With None, each trial samples one for collection.
        tracking: The task z for each motion frame, or None.
    """

    agent: Agent
    behaviour: Behaviour | None = None
    tracking: Array | None = None

    def init_state(self, step: TimeStep, rewarded: Array, key: PRNGKeyArray) -> tuple:
        """Start a trial."""
        behaviour = self.behaviour or _sample_behaviour(self.agent, key)
        return self.agent.start(step.observation), behaviour, jnp.zeros((), int), step.extras

    def select_action(self, state: tuple, episode: Array, key: PRNGKeyArray) -> Array:
        """Select the action for the current task, and add the trial's noise."""
        (agent_state, behaviour, time, frame), agent = state, self.agent
        task = behaviour.tasks[time // agent.config.task_steps % len(behaviour.tasks)]
        if self.tracking is not None:
            task = jnp.where(behaviour.is_tracking, self.tracking[frame], task)
        noise_key, key = jax.random.split(key)
        action = agent.select_normalized_action(agent.build_inputs(agent_state[0], task))
        add_noise = add_clipped_noise if agent.first_action is None else randomize_code
        action = add_noise(action, behaviour.noise, key=noise_key)
        random_action = jax.random.uniform(key, action.shape, minval=-1)
        return agent.action_normalizer.invert(jnp.where(behaviour.is_random, random_action, action))

    def update_state(self, state: tuple, step: TimeStep) -> tuple:
        """Update the agent's state with `step`."""
        agent_state, behaviour, time, _ = state
        return self.agent.advance(agent_state, step), behaviour, time + 1, step.extras


def get_collection_actor(state: TrainState) -> Agent:
    """Return the agent of a training `state`, which is all that `collect_trials` needs."""
    return state.model


def collect_trials(
    rewards: Rewards | None, simulator: Simulator, agent: Agent, key: PRNGKeyArray
) -> Trial:
    """Collect `config.collect_trials` trials, under tasks that are sampled for each.

    Args:
        rewards: Training rewards as a function of an observation, or None.
        simulator: The environment.
        agent: The agent.
        key: Random key.

    Returns:
        The trials.
    """
    config, motions = agent.config, simulator.motions
    actor = TaskActor(agent, None, motions and agent.track(motions))
    keys = spread(jax.random.split(key, config.collect_trials))
    rollouts = simulator.distribution.collect_rollouts(actor, config.trial_steps, keys)
    return _label_trials(convert_rollouts(agent, rollouts.steps, rollouts.info, motions), rewards)


@eqx.filter_jit
def convert_rollouts(
    agent: Agent, steps: TimeStep, info: dict[str, Array], motions: Motions | None = None
) -> ReplayStep:
    """Convert trials to the replay's layout, where a reset is a step too. The length is kept.

    A step that diverged is left out, and the reset after it is marked instead.

    Args:
        agent: The agent, which scales the actions and computes any contexts.
        steps: Trials, shaped (trials, time).
        info: `RolloutBatch.info`.
        motions: The motions whose frame `steps.extras` holds, if any.

    Returns:
        The steps, shaped (trials, time).
    """

    def convert_trial(steps: TimeStep, diverged: Array) -> ReplayStep:
        length, diverged = len(steps.reset), jnp.append(False, diverged)
        is_transition = ~diverged.at[0].set(True)
        # Each time step gives a transition, then a reset. `order` selects those that happened.
        order = jnp.flatnonzero(jnp.stack([is_transition, steps.reset], 1).ravel(), size=length)
        time, is_reset = order // 2, order % 2 == 1
        frames = jnp.zeros(length, int) if steps.extras is None else steps.extras
        final_frames = frames if motions is None else motions.advance(jnp.roll(frames, 1), 1)
        is_final = steps.reset[time] & ~is_reset
        converted = ReplayStep(
            jnp.where(is_final[:, None], steps.final_observation[time], steps.observation[time]),
            jnp.where(is_reset[:, None], 0, jax.vmap(agent.action_normalizer)(steps.action[time])),
            steps.terminated[time] & ~is_reset,
            diverged[time],
            jnp.arange(length) - jax.lax.cummax(jnp.arange(length) * is_reset),
            jnp.where(is_final, final_frames[time], frames[time]),
        )
        if agent.networks.context is None:
            return converted
        return converted._replace(
            context=agent.networks.context(agent.build_moves(converted)).latent
        )

    return jax.vmap(convert_trial)(steps, info["diverged"])


def store_trials(state: TrainState, inputs: tuple, trials: Trial, key: PRNGKeyArray) -> TrainState:
    """Add trials to the replay, and update the normalisers, landmarks and tracking tasks.

    Args:
        state: The training state.
        inputs: The stage's inputs, of which the second is the motions to imitate, or None.
        trials: The result of `collect_trials`.
        key: Random key.

    Returns:
        The updated state.
    """
    replay, motions = state.buffers.replay.add(trials), inputs[1]
    fraction = 1 / (1 + state.step // state.model.config.collect_every)
    agent = _update_statistics(state.model, trials.steps, fraction, replay, key)
    diverged = state.buffers.diverged + trials.steps.diverged.sum()
    buffers = Buffers(replay, motions and agent.track(motions), diverged)
    return replace(state, model=agent, buffers=buffers)


@eqx.filter_jit
def store_dataset(
    agent: Agent, data: Trajectories, rewards: Rewards | None, key: PRNGKeyArray
) -> tuple[Agent, Replay]:
    """Hold a dataset as a replay of one trial, and fit the agent's statistics to it.

    Args:
        agent: The untrained agent.
        data: The dataset, with actions in its own units.
        rewards: Training rewards as a function of an observation, or None.
        key: Random key.

    Returns:
        The fitted agent, and the replay.
    """
    data = replace(data, actions=jax.vmap(agent.action_normalizer)(data.actions))
    trials = _label_trials(jax.tree.map(lambda leaf: leaf[None], convert_dataset(data)), rewards)
    replay = Replay(trials, jnp.ones((), int), jnp.zeros((), int))
    return _update_statistics(agent, trials.steps, jnp.ones(()), replay, key), replay


def init_replay(agent: Agent, rewards: Rewards | None) -> Replay:
    """Allocate an empty replay for the trials of `agent`, with their training `rewards`."""

    def make_trial() -> Trial:
        first = TimeStep.first(agent.landmarks[0], agent.layout.action_size)
        length = agent.config.trial_steps + 1
        steps = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (1, length, *leaf.shape)), first)
        trials = _label_trials(
            convert_rollouts(agent, steps, {"diverged": steps.reset[:, 1:]}), rewards
        )
        return jax.tree.map(lambda leaf: leaf[0], trials)

    return Replay.empty(jax.eval_shape(make_trial), agent.config.replay_trials)


def _sample_behaviour(agent: Agent, key: PRNGKeyArray) -> Behaviour:
    config, (goal_key, task_key, noise_key, tracking_key) = agent.config, jax.random.split(key, 4)
    task_count = config.trial_steps // config.task_steps + 1
    goals = jax.random.choice(goal_key, agent.landmarks, (task_count,))
    return Behaviour(
        draw_tasks(agent, goals, key=task_key),
        config.action_noise * jax.random.uniform(noise_key),
        jax.random.bernoulli(tracking_key, config.motion_fraction),
        jnp.array(False),
    )


def _update_statistics(
    agent: Agent, steps: ReplayStep, fraction: Array, replay: Replay, key: PRNGKeyArray
) -> Agent:
    """Pool the statistics of `steps`, which are `fraction` of all so far, and sample landmarks."""
    observations = jax.lax.collapse(steps.observation, 0, 2)
    changes = jnp.diff(observations[:, agent.layout.change_columns], axis=0)
    fitted_changes = Standardizer.fit(changes, steps.episode_step.ravel()[1:] > 0)
    batch = sample_batch(replay.items, replay.size, len(agent.landmarks), 0, key=key)
    return replace(
        agent,
        normalizer=agent.normalizer.pooled(Standardizer.fit(observations), fraction),
        change_normalizer=agent.change_normalizer.pooled(fitted_changes, fraction),
        landmarks=batch.after.observations[:, 0],
        is_continuing=agent.is_continuing & ~steps.terminated.any(),
    )


@eqx.filter_jit
def _label_trials(steps: ReplayStep, rewards: Rewards | None) -> Trial:
    def label_trial(steps: ReplayStep) -> Trial:
        return Trial.of(
            steps, rewards and jax.lax.map(rewards, steps.observation, batch_size=2**14)
        )

    return jax.vmap(label_trial)(steps)
