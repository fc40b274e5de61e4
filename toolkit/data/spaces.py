"""Conversions between an environment's observations and actions, and the agent's flat vectors."""

from collections.abc import Mapping
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Float

from toolkit.data.spec import ObservationPart
from toolkit.errors import InputError, require

MAX_DISCRETE_ACTIONS = 256  # an update evaluates the critics on every action


def make_one_hot_bounds(action_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower and upper bounds of a one-hot vector over `action_count` actions."""
    require(
        2 <= action_count <= MAX_DISCRETE_ACTIONS,
        f"a Discrete space must have 2 to {MAX_DISCRETE_ACTIONS} actions; got {action_count}",
    )
    return np.zeros(action_count, np.float32), np.ones(action_count, np.float32)


def decode_action(vector: Float[Array, " size"], first_action: int | None) -> Array:
    """Convert a flat action to the environment's.

    Args:
        vector: A continuous action, or a score for each discrete one.
        first_action: `EnvironmentSpec.first_action`.

    Returns:
        `vector` if actions are continuous, and otherwise the integer of its highest entry.
    """
    return vector if first_action is None else first_action + vector.argmax()


def encode_action(action: Any, size: int, first_action: int | None) -> Any:
    """Convert an environment's action to a flat one.

    Args:
        action: The action. A vector of length `size` is returned unchanged.
        size: `EnvironmentSpec.action_size`.
        first_action: `EnvironmentSpec.first_action`.

    Returns:
        `action` if it is continuous, and otherwise its one-hot vector.

    Raises:
        InputError: Outside `jit`, a discrete action is not one of the environment's.
    """
    if first_action is None or np.shape(action) == (size,):
        return action
    return _encode_one_hot("action", action, size, first_action)


def flatten_observation(observation: Any, parts: tuple[ObservationPart, ...] | None) -> Any:
    """Flatten a dictionary, a tuple or a discrete observation, as training did.

    Args:
        observation: As the environment gives it. One that is already flat is returned unchanged.
        parts: `EnvironmentSpec.observation_parts`.

    Returns:
        The concatenated parts, with discrete ones as one-hot vectors.

    Raises:
        InputError: A part is missing, has the wrong size or, outside `jit`, is out of range.
    """
    if parts is None:
        return observation
    size = sum(part.size for part in parts)
    shapes = [np.shape(leaf) for leaf in jax.tree.leaves(observation)]
    is_sequence = isinstance(observation, list | tuple)
    if getattr(observation, "shape", None) == (size,) or (is_sequence and shapes == [()] * size):
        return observation
    return jnp.concatenate([_flatten_part(observation, part) for part in parts])


def _flatten_part(observation: Any, part: ObservationPart) -> Array:
    name = "observation" + "".join(f"[{key!r}]" for key in part.path)
    try:
        value = reduce(_get_child, part.path, observation)
    except (LookupError, AttributeError, TypeError):
        raise InputError(f"the observation has no part {name}") from None
    if part.first_value is not None:
        return _encode_one_hot(name, value, part.size, part.first_value)
    vector = jnp.asarray(value, float).ravel()
    require(len(vector) == part.size, f"{name} must have {part.size} values, not {len(vector)}")
    return vector


def _get_child(node: Any, key: str | int) -> Any:
    return node[key] if isinstance(node, Mapping) or isinstance(key, int) else getattr(node, key)


def _encode_one_hot(name: str, value: Any, size: int, first: int) -> Array:
    require(
        np.size(value) == 1
        and (isinstance(value, Tracer) or np.asarray(value).item() in range(first, first + size)),
        f"the {name} must be one integer from {first} to {first + size - 1}; got {value}",
    )
    return jax.nn.one_hot(jnp.asarray(value, int).reshape(()) - first, size)
