"""Learn to reach goals and solve rewards from a dataset, with HILP's features.

HILP (Park et al., 2024) learns features φ whose distances count the steps between two states. It
then learns the successor features of φ(s′) − φ(s), and a policy for each direction z.
"""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, override

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray
from numpy.typing import ArrayLike

from toolkit.cli import launch
from toolkit.config import BatchSize, Count, Discount, Fraction, LaunchOptions, Positive
from toolkit.data import EnvironmentSpec, Trajectories, fit_action_normalizer
from toolkit.errors import require
from toolkit.nn import MLP, Standardizer, to_sphere
from toolkit.policies import DeterministicPolicy, add_clipped_noise
from toolkit.run import (
    AbstractAlgorithm,
    Optimizer,
    Stage,
    TrainState,
    init_train_state,
    minimize_loss,
    run_algorithm,
    spread,
)
from toolkit.samplers import GeometricFuture
from toolkit.sf import SuccessorHead, infer_task


@dataclass(frozen=True, kw_only=True)
class HILPConfig(LaunchOptions):
    """HILP on a dataset of vectors."""

    data: str = ""
    """Any dataset that `Trajectories.load` reads."""
    goal_columns: tuple[int, ...] | None = None
    """The entries of an observation that goals and rewards depend on. None means all."""
    steps: Count = 5000
    """Updates of each of the two stages."""
    batch_size: BatchSize = 256
    """Transitions in each update."""
    width: Count = 128
    """Width of the networks."""
    task_size: Count = 16
    """Length of φ and of z."""
    discount: Discount = 0.95
    """γ of the temporal distances and of the successor features."""
    expectile: Fraction = 0.9
    """τ. Near 1, distances are those of the shortest paths in the data."""
    learning_rate: Positive = 3e-3
    """The peak learning rate."""


class Agent(eqx.Module):
    """HILP's networks. Observations, goals and actions are in the data's units."""

    encoder: MLP
    successor: SuccessorHead
    actor: DeterministicPolicy
    normalizer: Standardizer
    action_normalizer: Standardizer
    goal_columns: tuple[int, ...] = eqx.field(static=True)

    def encode(self, goal: ArrayLike) -> Array:
        """Compute φ of `goal`, which is an observation or only its goal columns."""
        goal = jnp.asarray(goal, float)
        if len(goal) == len(self.normalizer.mean):
            goal = goal[jnp.array(self.goal_columns)]
        return self.encoder(self.normalizer.select(self.goal_columns)(goal))

    def infer(self, observations: Array, next_observations: Array, rewards: Array) -> Array:
        """Fit the task z to the `rewards` of steps from `observations` to `next_observations`."""
        encode = jax.vmap(self.encode)
        return infer_task(encode(next_observations) - encode(observations), rewards)

    @eqx.filter_jit
    def act(self, observation: ArrayLike, task: Array) -> Array:
        """Return the action in `observation` that moves φ in the direction `task`."""
        inputs = jnp.append(self.normalizer(jnp.asarray(observation, float)), to_sphere(task))
        return self.action_normalizer.invert(self.actor(inputs))

    @eqx.filter_jit
    def reach(self, observation: ArrayLike, goal: ArrayLike) -> Array:
        """Return the action in `observation` that leads towards `goal`."""
        return self.act(observation, self.encode(goal) - self.encode(observation))


def compute_distance_loss(
    config: HILPConfig, agent: Agent, target: Agent, data: Trajectories, index: Array, key: Array
) -> Array:
    """Compute the expectile TD loss of V(s, g) = −‖φ(s) − φ(g)‖ on the transition at `index`."""
    future_key, random_key, choice_key = jax.random.split(key, 3)
    future = GeometricFuture(config.discount)(index, data.last[index], key=future_key)
    random = data.sample_rows(1, key=random_key)[0]
    goal = jnp.where(jax.random.bernoulli(choice_key, 0.625), future, random)

    def compute_value(agent: Agent, index: Array) -> Array:
        offset = agent.encode(data.observations[index]) - agent.encode(data.observations[goal])
        return -jnp.sqrt(jnp.square(offset).sum() + 1e-6)

    td_target = -1 + config.discount * compute_value(target, index + 1)
    is_better = td_target > compute_value(target, index)
    weight = jnp.where(is_better, config.expectile, 1 - config.expectile)
    return weight * jnp.square(td_target - compute_value(agent, index))


def compute_policy_loss(
    config: HILPConfig, agent: Agent, target: Agent, data: Trajectories, index: Array, key: Array
) -> Array:
    """Compute the successor features' TD loss and the actor's loss, for one random direction z."""
    task_key, noise_key = jax.random.split(key)
    task = to_sphere(jax.random.normal(task_key, (config.task_size,)))
    observation, next_observation = data.observations[index], data.observations[index + 1]
    state, next_state = agent.normalizer(observation), agent.normalizer(next_observation)
    next_action = add_clipped_noise(target.actor(jnp.append(next_state, task)), 0.2, key=noise_key)
    next_features = target.successor(next_state, next_action, task)
    next_features = next_features[(next_features @ task).argmin()]
    change = agent.encode(next_observation) - agent.encode(observation)
    features = agent.successor(state, agent.action_normalizer(data.actions[index]), task)
    td_loss = jnp.square(features - (change + config.discount * next_features)[None]).sum()
    action = agent.actor(jnp.append(state, task))
    return td_loss - (target.successor(state, action, task) @ task).min()


class HILP(AbstractAlgorithm[Agent]):
    """One seed's HILP. `toolkit.run.load_agent(HILP, directory)` opens its agent."""

    name, config_type, stage_names = "hilp", HILPConfig, ("features", "agent")

    @staticmethod
    @override
    def init_agent(
        config: HILPConfig, spec: EnvironmentSpec, components: Any, *, key: Any
    ) -> Agent:
        keys, hidden = jax.random.split(key, 3), (config.width, config.width)
        size, action_size, task_size = spec.observation_shape[0], spec.action_size, config.task_size
        columns = config.goal_columns or tuple(range(size))
        return Agent(
            MLP([len(columns), *hidden, task_size], key=keys[0]),
            SuccessorHead(size, action_size, task_size, width=config.width, key=keys[1]),
            DeterministicPolicy(size + task_size, action_size, hidden, key=keys[2]),
            Standardizer.identity(size),
            Standardizer.identity(action_size),
            columns,
        )

    @override
    def build_stage(self, name: str) -> Stage:
        config, data = self.config, self.source
        init_key, features_key, key = jax.random.split(self.key, 3)
        if name == "features":
            agent = replace(
                self.init_agent(config, self.spec, None, key=init_key),
                normalizer=data.fit_normalizer(),
                action_normalizer=fit_action_normalizer(data.actions),
            )
            loss_fn, frozen, key = compute_distance_loss, ("successor", "actor"), features_key
        else:
            agent, loss_fn, frozen = (
                self.trained["features"].model,
                compute_policy_loss,
                ("encoder",),
            )
        optimizer = Optimizer(
            kind="muon",
            learning_rate=config.learning_rate,
            decay_steps=config.steps,
            frozen=("normalizer", "action_normalizer", *frozen),
            target_update_rate=0.02,
        )

        def update(state: TrainState, data: Trajectories, key: PRNGKeyArray) -> tuple:
            keys = jax.random.split(key, 1 + config.batch_size)
            batch = spread((data.sample_rows(config.batch_size, key=keys[0]), keys[1:]))

            def compute_mean_loss(agent: Agent) -> Array:
                return jax.vmap(partial(loss_fn, config, agent, state.target, data))(*batch).mean()

            return minimize_loss(state, compute_mean_loss, optimizer)

        return Stage(update, init_train_state(agent, optimizer), data, config.steps, key)


@eqx.filter_jit
def score_agent(data: Trajectories, agent: Agent, key: PRNGKeyArray) -> dict[str, Array]:
    """Return how often the action towards an episode's end is nearer the data's than a random one.

    An agent that ignores its goal gets about 0.5.
    """
    indices, others = data.sample_rows(2048, key=key).reshape(2, -1)
    actions = jax.vmap(agent.reach)(
        data.observations[indices], data.observations[data.last[indices]]
    )
    errors = [jnp.square(actions - data.actions[rows]).sum(axis=1) for rows in (indices, others)]
    return {"action_accuracy": (errors[0] < errors[1]).mean()}


def main(config: HILPConfig) -> dict[str, Any]:
    """Train or resume HILP with `config`, and return the contents of results.json."""
    require(config.data, "pass --data: a file or a directory of trajectories")
    data = Trajectories.load(config.data)
    directory = config.get_directory([f"{Path(config.data).stem}-hilp"])
    algorithm = partial(HILP, config=config, source=data)
    run_config = config.get_run_config(directory, free=["data"])
    return run_algorithm(algorithm, run_config, evaluate_fn=partial(score_agent, data))[1]


PRESETS = {
    "smoke": HILPConfig(steps=20, batch_size=32, width=16),
    "quick": HILPConfig(),
    "full": HILPConfig(steps=40_000, width=256),
    "paper": HILPConfig(steps=10**6, batch_size=1024, width=1024, task_size=50, learning_rate=1e-4),
}

if __name__ == "__main__":
    launch(main, PRESETS, __doc__)
