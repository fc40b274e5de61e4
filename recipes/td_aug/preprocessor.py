"""Conversion between raw observations, goals and actions, and the networks' inputs and outputs."""

from dataclasses import replace
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Real

from recipes.configs.td_aug import TDAugConfig
from recipes.domain_features import select_policy_features
from recipes.td_aug.components import BUILT_IN, Components, FrameEncoder, PolicyFeatures
from toolkit.data import EnvironmentSpec, Trajectories
from toolkit.data.scales import fit_action_normalizer
from toolkit.nn import Standardizer


class Preprocessor(eqx.Module):
    """The preprocessing between raw data and the networks. The default is the identity.

    Attributes:
        encoder: From frames to states.
        action_normalizer: Maps the data's actions onto [−1, 1].
        origin: The dataset's, which the policy subtracts from observations and goals.
        chunk: How many actions the networks take as one.
        goal_columns: The entries of a state that make up a goal.
        binary_goals: Whether a goal's entries are all 0 or 1.
        features: Computes more inputs for the policy. See `Components.policy_features`.
        execute: How many of a chunk's actions to give, if not all.
    """

    encoder: FrameEncoder | None = None
    action_normalizer: Standardizer | None = None
    chunk: int = eqx.field(static=True, default=1)
    goal_columns: tuple[int, ...] | None = eqx.field(static=True, default=None)
    binary_goals: bool = eqx.field(static=True, default=False)
    features: PolicyFeatures | None = None
    execute: int | None = eqx.field(static=True, default=None)
    origin: Float[Array, " state_size"] | None = None

    def fit(self, data: Trajectories) -> "Preprocessor":
        """Return a copy with the range of actions and the `origin` of `data`."""
        return replace(
            self, action_normalizer=fit_action_normalizer(data.actions), origin=data.origin
        )

    def encode_observation(
        self, observation: Real[Array, "*observation"]
    ) -> Float[Array, " state_size"]:
        """Convert an observation to a state: encode a frame, or cast a vector to float."""
        return observation.astype(float) if self.encoder is None else self.encoder(observation)

    def select_goal(self, state: Real[Array, "*state"]) -> Real[Array, "*goal"]:
        """Select the `goal_columns` of `state`, or all of it if there are none."""
        return state if self.goal_columns is None else state[jnp.array(self.goal_columns)]

    def build_inputs(
        self,
        normalizer: Standardizer,
        state: Float[Array, " state_size"],
        goal: Float[Array, " goal_size"],
        shift: Float[Array, " state_size"] | None = None,
    ) -> tuple[Float[Array, " input_size"], Float[Array, " goal_input_size"]]:
        """Build a policy's state and goal inputs.

        Args:
            normalizer: The state normaliser.
            state: An unnormalised state.
            goal: An unnormalised goal, with any `goal_columns` alone.
            shift: An offset added to both after normalisation, or None.

        Returns:
            The two inputs. With `goal_columns`, the state input begins with a copy of those
            columns.
        """
        goal = jnp.rint(jnp.clip(goal, 0, 1)) if self.binary_goals else goal
        state_input, goal_input = normalizer(state), normalizer.select(self.goal_columns)(goal)
        if shift is not None:
            state_input, goal_input = state_input + shift, goal_input + self.select_goal(shift)
        achieved_goal = self.select_goal(state_input)
        if self.features is not None:
            state_features, goal_features = self.features(state, goal - self.select_goal(state))
            state_input = jnp.append(state_input, state_features)
            goal_input = jnp.append(goal_input, goal_features)
        if self.goal_columns is not None:
            state_input = jnp.append(achieved_goal, state_input)
        return state_input, goal_input

    def get_input_sizes(self, state_size: int) -> tuple[int, int]:
        """Compute the lengths of the two results of `build_inputs`, for a state of `state_size`."""
        normalizer = Standardizer.identity(state_size)
        state, goal = eqx.filter_eval_shape(
            self.build_inputs, normalizer, normalizer.mean, self.select_goal(normalizer.mean)
        )
        return state.size, goal.size

    def encode_actions(self, data: Trajectories) -> Trajectories:
        """Return `data` with its actions scaled to [−1, 1] and chunked."""
        if self.action_normalizer is not None:
            actions = jax.vmap(self.action_normalizer)(data.actions)
            data = replace(data, actions=actions.clip(-1, 1))  # held-out data may range further
        return data.chunked(self.chunk)

    def decode_action(self, coded: Float[Array, " size"]) -> Float[Array, "*chunk action_size"]:
        """Invert `encode_actions` for one output of the policy.

        Args:
            coded: A flattened chunk of actions in [−1, 1].

        Returns:
            The first `execute` actions in the data's units, with no chunk axis if `chunk` is 1.
        """
        actions = coded.reshape(self.chunk, -1)[: self.execute]
        if self.action_normalizer is not None:
            actions = jax.vmap(self.action_normalizer.invert)(actions)
        return actions[0] if self.chunk == 1 else actions


def make_preprocessor(
    config: TDAugConfig,
    spec: EnvironmentSpec,
    encoder: FrameEncoder | None = None,
    components: Components = BUILT_IN,
) -> Preprocessor:
    """Build the preprocessing that the settings describe. `Preprocessor.fit` adapts it to data.

    Args:
        config: The method's settings.
        spec: The sizes of the data.
        encoder: The map from a frame to a state, or None for vector observations.
        components: Factories that replace the built-in parts.

    Returns:
        A preprocessor that leaves actions unscaled, with any origin at zero.
    """
    make_features = components.policy_features or partial(select_policy_features, config)
    return Preprocessor(
        encoder=encoder,
        action_normalizer=Standardizer.identity(spec.action_size),
        chunk=config.chunk,
        goal_columns=config.goal_columns,
        binary_goals=config.binary_goals,
        features=make_features(),
        execute=config.execute,
        origin=jnp.zeros(spec.observation_shape) if spec.has_origin else None,
    )
