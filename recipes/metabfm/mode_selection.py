"""The `auto` mode, which picks α and β between episodes from the rewards seen so far.

It uses whichever of `supervised` and `zero_shot` has the higher recent return, and the other after
3, 9, 27, … episodes. Only the order of returns matters, so it has nothing to tune.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from toolkit.data import TimeStep

SUPERVISED, ZERO_SHOT, EXPLORE = range(3)
RETRIES = tuple(3**power for power in range(1, 12))


class ModeSelectorState(NamedTuple):
    """The state of the `auto` mode within one trial.

    Attributes:
        mode: The mode of the current episode.
        episode: Number of episodes that have ended since `is_informed` became true.
        episode_return: The current episode's return so far.
        scores: Each mode's return: a moving mean over its latest consecutive episodes.
        previous: The mode of the previous episode.
        is_informed: Whether rewards have varied or an episode has terminated. Until then, every
            other episode explores.
        has_supervision: Whether the agent trained with rewards. If not, it explores instead of
            using `supervised` until `is_informed`, and then always uses `zero_shot`.
    """

    mode: Int[Array, ""]
    episode: Int[Array, ""]
    episode_return: Float[Array, ""]
    scores: Float[Array, "3"]
    previous: Int[Array, ""]
    is_informed: Bool[Array, ""]
    has_supervision: Bool[Array, ""]

    @staticmethod
    def start(has_supervision: Bool[Array, ""]) -> "ModeSelectorState":
        """Create the initial state.

        Args:
            has_supervision: Whether the agent trained with rewards.

        Returns:
            A state in the `supervised` mode if `has_supervision`, and otherwise in `explore`.
        """
        zero, initial_scores = jnp.zeros((), int), jnp.full(3, -jnp.inf, jnp.float32)
        mode = zero + jnp.where(has_supervision, SUPERVISED, EXPLORE)
        return ModeSelectorState(
            mode, zero, jnp.zeros(()), initial_scores, zero - 1, zero > 0, has_supervision
        )

    @property
    def mix(self) -> Float[Array, "2"]:
        """α and β."""
        return jnp.array([self.mode != ZERO_SHOT, self.mode == SUPERVISED], float)

    def update(self, step: TimeStep, has_varied: Bool[Array, ""]) -> "ModeSelectorState":
        """Accumulate a step's reward, and select the next mode if the episode ended.

        Args:
            step: The latest step.
            has_varied: Whether the trial's rewards have varied.

        Returns:
            The updated state.
        """
        episode_return = self.episode_return + step.reward
        is_informed = self.is_informed | has_varied | step.terminated
        score = jnp.where(
            self.mode == self.previous,
            (self.scores[self.mode] + episode_return) / 2,
            episode_return,
        )
        scores, episode = self.scores.at[self.mode].set(score), self.episode + is_informed

        is_retry = (episode == jnp.array(RETRIES)).any()
        mode = jnp.where(self.has_supervision, scores[:EXPLORE].argmax() ^ is_retry, ZERO_SHOT)
        uninformed_mode = jnp.where(
            self.has_supervision & (self.mode == EXPLORE), SUPERVISED, EXPLORE
        )
        ended = jnp.where(is_informed, mode, uninformed_mode), episode, 0.0, scores, self.mode
        continuing = self._replace(episode_return=episode_return)
        fields = [jnp.where(step.reset, *pair) for pair in zip(ended, continuing, strict=False)]
        return ModeSelectorState(
            *fields, is_informed=is_informed, has_supervision=self.has_supervision
        )
