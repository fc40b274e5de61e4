"""A trained agent: it turns a reward, a goal or a motion into a task z, and acts on it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Bool, Float, PRNGKeyArray
from numpy.typing import ArrayLike

from recipes.configs.zero_shot import ZeroShotConfig
from recipes.zero_shot.components import BUILT_IN, Components
from recipes.zero_shot.networks import Layout, Networks, make_networks
from recipes.zero_shot.replay import ActorInput, Motions, ReplayStep
from toolkit.context import ContextInput
from toolkit.data import EnvironmentSpec, TimeStep
from toolkit.data.spaces import decode_action, encode_action, flatten_observation
from toolkit.errors import require
from toolkit.nn import Standardizer, to_sphere
from toolkit.policies import select_greedy_code
from toolkit.sf import AbstractBFM, compute_second_moment, infer_task

CLIP = 10.0  # standard deviations
LOOKAHEAD = 8  # frames
AgentState = tuple[ActorInput, tuple | None]
"""The actor's input, and the context model's recurrent state."""


class Agent(eqx.Module):
    """A zero-shot agent. Observations and actions are in the environment's units.

    `solve`, `reach` and `policy` return a `Policy`. An agent with a history or a context is
    stateful: call `start`, then alternate `act` and `observe`.

    Attributes:
        networks: The trained networks.
        normalizer: The observation normaliser.
        change_normalizer: The normaliser of the observation differences that the context predicts.
        action_normalizer: Maps actions onto [−1, 1].
        landmarks: Observations sampled from the training data.
        is_continuing: Whether no episode has terminated, so that a constant reward offset has no
            effect.
        config: The method's settings.
        layout: The sizes of an observation's parts, and of an action.
        first_action: The lowest action if actions are discrete, and otherwise None.
        observation_parts: How a structured observation is flattened, as in `EnvironmentSpec`.
    """

    networks: Networks
    normalizer: Standardizer
    change_normalizer: Standardizer
    action_normalizer: Standardizer
    landmarks: Float[Array, "landmarks observation_size"]
    is_continuing: Bool[Array, ""]
    config: ZeroShotConfig = eqx.field(static=True)
    layout: Layout = eqx.field(static=True)
    first_action: int | None = eqx.field(static=True, default=None)
    observation_parts: Any = eqx.field(static=True, default=None)

    @property
    def bfm(self) -> AbstractBFM:
        """The behaviour foundation model. An explorer has none."""
        assert self.networks.bfm is not None, "an explorer has no tasks"
        return self.networks.bfm

    def solve(self, reward: Callable[[Array], ArrayLike]) -> "Policy":
        """Build the policy for a reward function, by evaluating it on `landmarks`.

        Args:
            reward: A JAX function from the flat observation reached to a scalar reward.

        Returns:
            The policy for the inferred task.

        Raises:
            InputError: The reward is constant or non-finite, or the agent is stateful.
        """
        return self.policy(self.infer(self.landmarks, jax.jit(jax.vmap(reward))(self.landmarks)))

    def reach(self, goal: Any) -> "Policy":
        """Build the policy that reaches a goal.

        Args:
            goal: A whole observation.

        Returns:
            The policy whose task is the goal's `features`.
        """
        goal = self.flatten_observation(goal)
        return self.policy(self.features(self._convert_observations("goal", goal)))

    def policy(self, task: Float[Array, " task_size"]) -> "Policy":
        """Build the policy for a task.

        Args:
            task: The task z, such as `infer` returns.

        Returns:
            A function from an observation to an action.

        Raises:
            InputError: `task` is not finite, or the agent has a history or a context.
        """
        require(
            not (self.config.history or self.config.context_objective),
            "this agent has a memory: act with its `start`, `observe` and `act`",
        )
        _require_finite("task", task)
        return Policy(self, task)

    def infer(self, observations: Any, rewards: ArrayLike) -> Float[Array, " task_size"]:
        """Infer the task that best explains labelled observations. It cannot be jitted; `fit` can.

        Args:
            observations: Shaped (count, observation_size), or a list of structured observations.
            rewards: The reward for reaching each observation, shaped (count,).

        Returns:
            The task z, to pass to `policy` or `act`.

        Raises:
            InputError: A shape is wrong, a value is not finite, or all the rewards are equal.
        """
        rewards = jnp.asarray(rewards, float)
        require(rewards.ndim == 1, f"a reward is one number, not shaped {rewards.shape[1:]}")
        if self.observation_parts and isinstance(observations, list):
            observations = [self.flatten_observation(observation) for observation in observations]
        observations = self._convert_observations("observations", observations, len(rewards))
        require(jnp.isfinite(rewards).all(), "a reward is not finite")
        require(
            rewards.min() < rewards.max(),
            f"the reward is {rewards[0]:g} in all {len(rewards):,} observations, which says "
            "nothing of the task: make it denser, or `reach` a goal",
        )
        return _fit(self, observations, rewards)

    def track(self, motions: Motions) -> Float[Array, "frames task_size"]:
        """Compute the tasks that track motions.

        Args:
            motions: The motion capture clips.

        Returns:
            For each frame, the mean features of the next `LOOKAHEAD` frames, projected on the
            sphere.
        """
        features, frames = jax.vmap(self.features)(motions.states), jnp.arange(len(motions.last))
        total = sum(features[motions.advance(frames, 1 + lag)] for lag in range(LOOKAHEAD))
        return jax.vmap(to_sphere)(jnp.asarray(total))

    def start(self, observation: Any) -> AgentState:
        """Start a trial.

        Args:
            observation: The first observation, as the environment gives it.

        Returns:
            The initial state, to pass to `act` and `observe`.
        """
        observation = self.flatten_observation(observation)
        window, context = self.config.history + 1, self.networks.context
        actions = jnp.zeros((window, self.layout.action_size))
        actor_input = ActorInput(jnp.tile(observation, (window, 1)), actions, None)
        carry = None if context is None else context.start()
        return self.observe((actor_input, carry), actions[0], observation, jnp.array(True))

    def observe(
        self,
        agent_state: AgentState,
        action: Any,
        observation: Any,
        reset: Array | bool,
    ) -> AgentState:
        """Update the agent's state with one transition.

        Args:
            agent_state: The agent's state, from `start` or `observe`.
            action: The action taken. It is ignored on a reset.
            observation: The observation that `action` or the reset led to.
            reset: Whether `observation` begins an episode. The context persists across episodes.

        Returns:
            The updated state.
        """
        observation = self.flatten_observation(observation)
        action = encode_action(action, self.layout.action_size, self.first_action)
        _require_finite("observation", observation)
        _require_finite("action", action)
        (actor_input, carry), context = agent_state, None
        action = jnp.where(reset, 0, self.action_normalizer(action))
        if self.networks.context is not None and carry is not None:
            move = self.build_move(
                actor_input.observations[0], action, observation, jnp.asarray(reset)
            )
            carry, (_, context, _) = self.networks.context.step(carry, move)
        observations, actions = (
            jnp.where(reset, new[None], jnp.vstack([new, old[:-1]]))
            for new, old in ((observation, actor_input.observations), (action, actor_input.actions))
        )
        return ActorInput(observations, actions, context), carry

    def advance(self, agent_state: AgentState, step: TimeStep) -> AgentState:
        """Update the agent's state with a transition, and with the reset that may follow it.

        Args:
            agent_state: The agent's state, from `start`, `observe` or `advance`.
            step: One step, such as `toolkit.envs.Trials` returns.

        Returns:
            The updated state.
        """
        agent_state = self.observe(agent_state, step.action, step.final_observation, False)
        restarted = self.observe(agent_state, step.action, step.observation, True)
        return jax.tree.map(partial(jnp.where, step.reset), restarted, agent_state)

    def act(self, agent_state: AgentState, task: Array) -> Array:
        """Compute the actor's deterministic action.

        Args:
            agent_state: The agent's state, from `start` or `observe`.
            task: The task z.

        Returns:
            The action, in the environment's units. A discrete one is an integer.
        """
        action = self.select_normalized_action(self.build_inputs(agent_state[0], task))
        return decode_action(self.action_normalizer.invert(action), self.first_action)

    def select_normalized_action(self, inputs: Array) -> Float[Array, " action_size"]:
        """Compute the action in [−1, 1] for the actor's `inputs`, or a discrete action's code."""
        if self.first_action is None:
            return self.networks.actor(inputs)
        return select_greedy_code(self.networks.actor.compute_pre_tanh(inputs))

    def flatten_observation(self, observation: Any) -> Array:
        """Convert an environment's `observation` to a vector, unless its size is wrong."""
        array = jnp.asarray(flatten_observation(observation, self.observation_parts), float)
        return array.ravel() if array.size == self.layout.observation_size else array

    def normalize(self, observation: Array) -> Array:
        """Standardise an observation, or its leading columns, and clip it to ±`CLIP`."""
        return jnp.clip(
            jax.tree.map(lambda leaf: leaf[: len(observation)], self.normalizer)(observation),
            -CLIP,
            CLIP,
        )

    def encode(self, observation: Array) -> Array:
        """Apply `normalize` to `observation`, then the observation encoder if there is one."""
        encoder, scaled = self.networks.observation_encoder, self.normalize(observation)
        return scaled if encoder is None else encoder(scaled)

    def build_state(self, observation: Array, context: Array | None = None) -> Array:
        """Build the critics' input.

        Args:
            observation: One observation, in the environment's units.
            context: The latent context to append, or None.

        Returns:
            The encoding of the first `layout.state_size` columns, followed by `context`.
        """
        return _concatenate(self.encode(observation[: self.layout.state_size]), context)

    def build_inputs(self, actor_input: ActorInput, task: Array) -> Array:
        """Build the actor's input.

        Args:
            actor_input: The recent observations and actions, and the context.
            task: The task z.

        Returns:
            The encoded non-privileged columns, any history of actions, the context and `task`.
        """
        encoded = jax.vmap(self.encode)(actor_input.observations)[:, self.layout.privileged :]
        return _concatenate(encoded, actor_input.actions[:-1], actor_input.context, task)

    def features(self, observation: Array) -> Float[Array, " task_size"]:
        """Compute the BFM's task features of `observation`."""
        return self.bfm.features(self.build_state(observation))

    def compute_covariance(self, observations: Array) -> Float[Array, "task_size task_size"]:
        """Compute the uncentred second moment of `features` over a batch of `observations`."""
        return compute_second_moment(jax.vmap(self.features)(observations))

    def reward_features(self, observation: Array, covariance: Array) -> Float[Array, " task_size"]:
        """Compute the features in which a reward is linear, with z as the weights.

        Args:
            observation: One observation, in the environment's units.
            covariance: The result of `compute_covariance`, usually for `landmarks`.

        Returns:
            The features.
        """
        return self.bfm.reward_features(self.build_state(observation), covariance)

    def fit(self, observations: Array, rewards: Array) -> Float[Array, " task_size"]:
        """Infer a task as `infer` does, without validation, so that it can be jitted.

        Args:
            observations: Shaped (count, observation_size).
            rewards: The reward for reaching each observation. They are centred if `is_continuing`.

        Returns:
            The task z.
        """
        features = jax.vmap(self.reward_features, (0, None))
        rewards -= self.is_continuing * rewards.mean()  # features fit a constant only roughly
        return infer_task(features(observations, self.compute_covariance(observations)), rewards)

    def build_move(self, before: Array, action: Array, after: Array, reset: Array) -> ContextInput:
        """Build the context model's input for one transition.

        Args:
            before: The observation before the step.
            action: The action taken.
            after: The observation after the step.
            reset: Whether `after` begins an episode, in which case the change is zero.

        Returns:
            The action, the normalised change, the encoded state and `reset`.
        """
        change = self.change_normalizer((after - before)[self.layout.change_columns])
        return ContextInput(
            action,
            jnp.where(reset, 0, jnp.clip(change, -CLIP, CLIP)),
            self.build_state(after),
            reset,
        )

    def build_moves(self, steps: ReplayStep) -> ContextInput:
        """Apply `build_move` to each step of the trial `steps`."""
        before = jnp.roll(steps.observation, 1, axis=0)
        return jax.vmap(self.build_move)(
            before, steps.action, steps.observation, steps.episode_step == 0
        )

    def _convert_observations(self, name: str, values: ArrayLike, *batch_shape: int) -> Array:
        array, shape = jnp.asarray(values, float), (*batch_shape, self.layout.observation_size)
        require(array.shape == shape, f"the {name} must be shaped {shape}, not {array.shape}")
        require(jnp.isfinite(array).all(), f"the {name} must be finite")
        return array


_fit = eqx.filter_jit(Agent.fit)


class Policy(eqx.Module):
    """A deterministic map from an observation to an action, in the environment's units.

    Attributes:
        agent: The trained agent.
        task: The task z.
    """

    agent: Agent
    task: Float[Array, " task_size"]

    def __call__(self, observation: Any) -> Array:
        """Choose an action.

        Args:
            observation: In the environment's units. Outside `jit`, it must be finite.

        Returns:
            The action.
        """
        observation, shape = (
            self.agent.flatten_observation(observation),
            (self.agent.layout.observation_size,),
        )
        require(
            observation.shape == shape, f"an observation is shaped {shape}, not {observation.shape}"
        )
        _require_finite("observation", observation)
        return _select_action(self, observation)


@eqx.filter_jit
def _select_action(policy: Policy, observation: Array) -> Array:
    return policy.agent.act(policy.agent.start(observation), policy.task)


def _require_finite(name: str, values: Array) -> None:
    """A traced value cannot be checked."""
    if not isinstance(values, Tracer):
        require(np.isfinite(np.asarray(values)).all(), f"the {name} must be finite")


def init_agent(
    config: ZeroShotConfig,
    layout: Layout,
    components: Components = BUILT_IN,
    *,
    spec: EnvironmentSpec | None = None,
    key: PRNGKeyArray,
) -> Agent:
    """Build an untrained agent with identity normalisers.

    Args:
        config: The method's settings.
        layout: The sizes of an observation's parts, and of an action.
        components: Factories that replace the built-in parts.
        spec: The environment's, if its actions are discrete or its observations are structured.
        key: Random key.

    Returns:
        The agent, whose landmarks are zeros.
    """
    normalizer, change_normalizer = map(
        Standardizer.identity, (layout.observation_size, layout.change_size)
    )
    landmarks = jnp.zeros((config.landmarks, layout.observation_size))
    return Agent(
        make_networks(config, layout, key, components),
        normalizer,
        change_normalizer,
        Standardizer.identity(layout.action_size),
        landmarks,
        jnp.array(True),
        config,
        layout,
        None if spec is None else spec.first_action,
        None if spec is None else spec.observation_parts,
    )


def _concatenate(*parts: Array | None) -> Array:
    return jnp.concatenate([part.ravel() for part in parts if part is not None])
