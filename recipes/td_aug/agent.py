"""A trained policy, from raw observations and goals to actions."""

from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Float, PRNGKeyArray
from numpy.typing import ArrayLike

from recipes.td_aug.baselines.learner import AbstractGoalLearner
from recipes.td_aug.networks import CRL
from recipes.td_aug.preprocessor import Preprocessor
from toolkit.errors import InputError, require
from toolkit.nn import FRAME_SHAPE, Standardizer
from toolkit.policies import FlowPolicy
from toolkit.run.jit import jit_arrays


class Policy(eqx.Module):
    """A goal-conditioned policy that takes and returns the data's units. `vmap` it over a batch.

    Call it as `policy(observation, goal, key=key)`. The goal is an observation or, with goal
    columns, may be those alone. With action chunks it returns that many actions, or the first
    `execute`, shaped (count, action_size), to execute in order.

    Attributes:
        model: The network, which works on normalised states and on actions in [−1, 1].
        normalizer: The state normaliser.
        preprocessor: The preprocessing of observations, goals and actions.
    """

    model: FlowPolicy | CRL | AbstractGoalLearner
    normalizer: Standardizer
    preprocessor: Preprocessor = eqx.field(default_factory=Preprocessor)

    def __call__(
        self, observation: ArrayLike, goal: ArrayLike, *, key: PRNGKeyArray
    ) -> Float[Array, "*chunk action_size"]:
        """Sample an action that leads towards a goal.

        Args:
            observation: A vector, or a uint8 frame.
            goal: An observation, or only its goal columns.
            key: Random key.

        Returns:
            One action, or a chunk of actions. Under `jit`, a non-finite input gives NaN.

        Raises:
            InputError: An input has the wrong shape or dtype or, outside `jit`, is not finite.
        """
        observation, goal = (
            as_finite_array("observation", observation),
            as_finite_array("goal", goal),
        )
        shape = self.normalizer.mean.shape if self.preprocessor.encoder is None else FRAME_SHAPE
        goal_shape = (
            shape
            if self.preprocessor.goal_columns is None
            else (len(self.preprocessor.goal_columns),)
        )
        require(
            observation.shape == shape and goal.shape in (shape, goal_shape),
            f"the observation and the goal must be shaped {shape} and {goal_shape}, "
            f"not {observation.shape} and {goal.shape}",
        )
        require(
            self.preprocessor.encoder is None or observation.dtype == goal.dtype == jnp.uint8,
            f"frames must be uint8, not {observation.dtype} and {goal.dtype}",
        )
        origin = goal_origin = self.preprocessor.origin
        if origin is not None and goal.shape != shape:
            goal_origin = self.preprocessor.select_goal(origin)
        inputs = subtract_origin(observation, origin), subtract_origin(goal, goal_origin)
        return _select_action(self, *inputs, key)

    def with_guidance(self, guidance: float) -> "Policy":
        """Copy the policy with another classifier-free guidance weight.

        Args:
            guidance: The weight. 1 disables guidance, and is the only one unless the learner is
                gcfbc.

        Returns:
            A policy with the same network weights.
        """
        if not isinstance(self.model, FlowPolicy):
            require(guidance == 1, f"{type(self.model).__name__} has no guidance")
            return self
        return replace(self, model=replace(self.model, guidance=guidance))

    def on_states(self) -> "Policy":
        """Return a copy that takes latent states instead of frames."""
        return replace(self, preprocessor=replace(self.preprocessor, encoder=None))


def subtract_origin(values: Array | np.ndarray, origin: Array | None) -> Any:
    """Subtract a dataset's origin. On the host, float64 keeps its precision.

    Args:
        values: Observations or goals.
        origin: The offset, or None for no offset.

    Returns:
        `values` relative to `origin`.
    """
    return values if origin is None else values - as_finite_array("origin", origin)


def as_finite_array(name: str, values: ArrayLike) -> Array | np.ndarray:
    """Convert an input to an array, and check it unless it is traced.

    Args:
        name: The input's name, for the error message.
        values: The input.

    Returns:
        A JAX array for traced values, and otherwise a NumPy array.

    Raises:
        InputError: A concrete value is not finite in float32.
    """
    if any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(values)):
        return jnp.asarray(values)
    array = np.asarray(values)
    if not (abs(array) <= np.finfo(np.float32).max).all():
        raise InputError(f"the {name} must be finite, not {array}")
    return array


@jit_arrays
def _select_action(policy: Policy, observation: Array, goal: Array, key: PRNGKeyArray) -> Array:
    preprocessor = policy.preprocessor
    state, goal = (
        preprocessor.encode_observation(observation),
        preprocessor.encode_observation(goal),
    )
    goal = preprocessor.select_goal(goal) if goal.shape == state.shape else goal
    action = preprocessor.decode_action(
        policy.model(*preprocessor.build_inputs(policy.normalizer, state, goal), key=key)
    )
    # A traced input cannot raise an error, so it must not give an action that looks valid.
    return jnp.where(jnp.isfinite(state).all() & jnp.isfinite(goal).all(), action, jnp.nan)
