"""The replay buffer's data structures, and batch sampling."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from toolkit.data import Trajectories
from toolkit.nn import Standardizer


class ReplayStep(NamedTuple):
    """An observation, and the step that led to it.

    Attributes:
        action: In [−1, 1].
        diverged: The last step gave a NaN, so a new episode begins here.
        episode_step: Steps since the episode began. At 0, no step led here, and the action is zero.
        frame: The frame of the motions that the episode has reached, if there are any.
    """

    observation: Float[Array, "*batch observation_size"]
    action: Float[Array, "*batch action_size"]
    terminated: Bool[Array, "*batch"]
    diverged: Bool[Array, "*batch"]
    episode_step: Int[Array, "*batch"]
    frame: Int[Array, "*batch"]
    context: Float[Array, "*batch context_size"] | None = None


class ActorInput(NamedTuple):
    """The actor's input: the latest observations and actions, newest first, and the context."""

    observations: Float[Array, "*batch window observation_size"]
    actions: Float[Array, "*batch window action_size"]
    context: Float[Array, "*batch context_size"] | None


class Trial(NamedTuple):
    """Consecutive episodes under the same dynamics.

    Attributes:
        steps: The observations, and the steps that led to them.
        transition_indices: Indices of the steps whose `episode_step` is above 0, followed by
            padding.
        transition_count: Number of valid entries in `transition_indices`.
        rewards: The training rewards for reaching each step, or None.
    """

    steps: ReplayStep
    transition_indices: Int[Array, "*trials time"]
    transition_count: Int[Array, "*trials"]
    rewards: Float[Array, "*trials time rewards"] | None

    @staticmethod
    def of(steps: ReplayStep, rewards: Array | None) -> "Trial":
        """Build a trial from `steps` and their `rewards`, and index its transitions."""
        transition_indices = jnp.flatnonzero(
            steps.episode_step, size=len(steps.episode_step), fill_value=1
        )
        return Trial(steps, transition_indices, jnp.count_nonzero(steps.episode_step), rewards)


class Motions(NamedTuple):
    """Motion capture clips, concatenated.

    Attributes:
        states: Each frame's state, which corresponds to an observation's leading columns.
        poses: The action that targets each frame's pose.
        last: For each frame, the index of its clip's last frame.
    """

    states: Float[Array, "frames size"]
    poses: Float[Array, "frames action_size"]
    last: Int[Array, " frames"]

    def advance(self, frames: Int[Array, "*batch"], steps: int) -> Int[Array, "*batch"]:
        """Advance frame indices, stopping at the end of each one's clip.

        Args:
            frames: Frame indices.
            steps: Number of frames to advance.

        Returns:
            The new indices.
        """
        return jnp.minimum(frames + steps, self.last[frames])


class Batch(NamedTuple):
    """Transitions. The action is the newest in `after`, and `frame` is that of `before`."""

    before: ActorInput
    after: ActorInput
    terminated: Bool[Array, " batch"]
    frame: Int[Array, " batch"]
    rewards: Float[Array, "batch rewards"] | None


def convert_dataset(data: Trajectories) -> ReplayStep:
    """Convert the dataset `data` to the steps of one trial."""
    index, is_first = jnp.arange(len(data.last)), jnp.roll(data.terminals, 1)
    episode_step = index - jax.lax.cummax(index * is_first)
    actions = jnp.where(is_first[:, None], 0, jnp.roll(data.actions, 1, axis=0))
    all_false = jnp.zeros_like(is_first)
    terminated = all_false if data.terminated is None else data.terminated
    return ReplayStep(
        data.observations,
        actions,
        terminated,
        all_false,
        episode_step,
        jnp.zeros_like(episode_step),
    )


def convert_to_dataset(steps: ReplayStep, action_normalizer: Standardizer) -> Trajectories:
    """Convert a replay's trials to a dataset.

    Args:
        steps: Shaped (trials, time).
        action_normalizer: The map of the environment's actions onto [−1, 1].

    Returns:
        The dataset, with actions in the environment's units.
    """
    steps = jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), steps)
    actions = jax.vmap(action_normalizer.invert)(jnp.roll(steps.action, -1, axis=0))
    ends = jnp.roll(steps.episode_step == 0, -1)
    return Trajectories.from_arrays(steps.observation, actions, ends, terminated=steps.terminated)


def sample_batch(
    trials: Trial, size: Array, count: int, history: int, *, key: PRNGKeyArray
) -> Batch:
    """Sample transitions: a trial uniformly, then one of its transitions uniformly.

    Args:
        trials: The replay buffer's contents.
        size: Number of leading trials to sample from.
        count: Number of transitions.
        history: Earlier steps in each view. An episode's first step is repeated as padding.
        key: Random key.

    Returns:
        The batch.
    """
    trial_key, key = jax.random.split(key)
    steps, trial = trials.steps, jax.random.randint(trial_key, (count,), 0, size)
    step = trials.transition_indices[
        trial, jax.random.randint(key, (count,), 0, trials.transition_count[trial])
    ]

    def gather_input(step: Array) -> ActorInput:
        lags = jnp.minimum(jnp.arange(history + 1)[None], steps.episode_step[trial, step][:, None])
        window = trial[:, None], step[:, None] - lags
        context = None if steps.context is None else steps.context[trial, step]
        return ActorInput(steps.observation[window], steps.action[window], context)

    rewards = None if trials.rewards is None else trials.rewards[trial, step]
    terminated, frame = steps.terminated[trial, step], steps.frame[trial, step - 1]
    return Batch(gather_input(step - 1), gather_input(step), terminated, frame, rewards)
