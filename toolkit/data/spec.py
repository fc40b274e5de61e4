"""The sizes that an agent is built for."""

from dataclasses import dataclass
from typing import Any, NamedTuple


class ObservationPart(NamedTuple):
    """One array of a structured observation, as a segment of the flat observation.

    Attributes:
        path: The keys and indices that lead to it.
        size: Length of its segment.
        first_value: If it is an integer that becomes a one-hot vector, its lowest value.
    """

    path: tuple[str | int, ...]
    size: int
    first_value: int | None = None


@dataclass(frozen=True)
class EnvironmentSpec:
    """What an agent is built for. config.json records it, so that a loader need not guess sizes.

    `Trajectories` and task distributions have one as `spec`.

    Attributes:
        observation_shape: The shape of one observation.
        action_size: The length of one action, or the number of discrete actions.
        max_episode_steps: The time limit, if there is an environment.
        has_origin: Whether observations are relative to `Trajectories.origin`.
        first_action: The lowest action if actions are discrete, and otherwise None. Rollouts hold
            discrete actions as one-hot vectors.
        observation_parts: The `ObservationPart`s, unless an observation is one array of numbers.
    """

    observation_shape: tuple[int, ...]
    action_size: int
    max_episode_steps: int | None = None
    has_origin: bool = False
    first_action: int | None = None
    observation_parts: Any = None

    def __post_init__(self) -> None:
        if self.observation_parts is not None:  # JSON holds them as lists
            parts = (ObservationPart(tuple(path), *rest) for path, *rest in self.observation_parts)
            object.__setattr__(self, "observation_parts", tuple(parts))
