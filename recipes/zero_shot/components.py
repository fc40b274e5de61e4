"""The parts of the zero-shot method that a user can replace."""

from collections.abc import Callable
from dataclasses import dataclass

from jaxtyping import Array

from toolkit.nn import AbstractSequenceModel
from toolkit.run import AbstractComponents
from toolkit.sf import AbstractBFM


@dataclass(frozen=True, kw_only=True)
class Components(AbstractComponents):
    """Factories that replace the method's built-in parts. Pass the same ones to train and to load.

    A factory is usually a class. Bind any further arguments with `functools.partial`.

    Attributes:
        bfm: `(state_size, action_size, task_size, *, task_inputs, key)` builds the learner of
            successor features. Its `features` read only a state's first `task_inputs` entries.
        context_sequence: `(width, *, key)` builds the sequence model that infers the dynamics.
        observation_encoder: `(size, *, key)` builds a map from a standardised observation to a
            vector of any length, which all the networks read. The critics' losses train it. It
            needs a `Layout` with no parts.
    """

    bfm: Callable[..., AbstractBFM] | None = None
    context_sequence: Callable[..., AbstractSequenceModel] | None = None
    observation_encoder: Callable[..., Callable[[Array], Array]] | None = None


BUILT_IN = Components()
