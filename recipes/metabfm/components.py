"""The parts of MetaBFM that a user can replace."""

from collections.abc import Callable
from dataclasses import dataclass

from jaxtyping import Array

from toolkit.features import AbstractFeatures
from toolkit.nn import AbstractSequenceModel
from toolkit.run import AbstractComponents
from toolkit.sf import AbstractBFM


@dataclass(frozen=True, kw_only=True)
class Components(AbstractComponents):
    """Factories that replace MetaBFM's built-in parts. Pass the same ones to train and to load.

    A factory is usually a class. Bind any further arguments with `functools.partial`.

    Attributes:
        context_sequence: `(width, *, key)` builds the sequence model that infers the dynamics.
        policy_memory: The same for the memory of the trial's states and actions.
        reward_memory: The same for the memory of its rewards.
        bfm: `(state_size, action_size, task_size, *, task_inputs, key)` builds the learner of
            successor features. Its `features` read only a state's first `task_inputs` entries.
        observation_features: `()` builds a fixed `AbstractFeatures` map of a normalised
            observation.
        observation_encoder: `(size, *, key)` builds a map from a standardised observation, or its
            features, to a vector of any length, which all the networks read. The losses of the
            context, the critic and the BFM train it.
    """

    context_sequence: Callable[..., AbstractSequenceModel] | None = None
    policy_memory: Callable[..., AbstractSequenceModel] | None = None
    reward_memory: Callable[..., AbstractSequenceModel] | None = None
    bfm: Callable[..., AbstractBFM] | None = None
    observation_features: Callable[[], AbstractFeatures] | None = None
    observation_encoder: Callable[..., Callable[[Array], Array]] | None = None


BUILT_IN = Components()
