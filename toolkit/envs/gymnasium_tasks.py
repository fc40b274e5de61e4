"""Gymnasium task distributions: the host steps a vector environment, and acting is compiled."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing
from copy import deepcopy
from functools import partial
from typing import Any, ClassVar
from unittest.mock import patch

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Env, spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from jaxtyping import Array, PRNGKeyArray

from toolkit.data import TimeStep
from toolkit.data.spaces import make_one_hot_bounds
from toolkit.data.spec import ObservationPart
from toolkit.envs.rollouts import AbstractActor, RolloutBatch
from toolkit.envs.task_distribution import (
    AbstractTaskDistribution,
    Bounds,
    GymnaxTaskDistribution,
    Keys,
)
from toolkit.envs.trials import TaskPool
from toolkit.errors import SimulatorError, require
from toolkit.hosted.task_env import MakeEnv, SampleTask, TaskEnv, describe_env, draw_task
from toolkit.hosted.worker import WorkerEnv, serialize_environment
from toolkit.scripted_policies import seeded_numpy

MAX_LOCAL_ENVS = 64  # environments in this process
_OPTIONS: dict[str, Any] = {"autoreset_mode": AutoresetMode.SAME_STEP}


class GymnasiumTaskDistribution(AbstractTaskDistribution):
    """A task distribution over Gymnasium environments, which are stepped on the host.

    Args:
        make_env: `make_env(task)` returns a new Gymnasium environment with a time limit.
        sample_task: `sample_task(rng)` samples a task from a NumPy generator.
        workers: Number of worker processes, with one environment each. With 0, the environments run
            in this process.
    """

    make_task_env: Callable[[], TaskEnv] = eqx.field(static=True)
    sample_task: SampleTask = eqx.field(static=True)
    workers: int = eqx.field(static=True)
    name: str = eqx.field(static=True)
    max_episode_steps: int = eqx.field(static=True)
    observation_size: int = eqx.field(static=True)
    action_bounds: Bounds
    _observation_bounds: Bounds
    _vector_envs: list[AsyncVectorEnv]
    is_jittable: ClassVar[bool] = False

    def __init__(self, make_env: MakeEnv, sample_task: SampleTask, workers: int = 0) -> None:
        with seeded_numpy(0):
            env = make_env(draw_task(sample_task, 0))
            observation_space, actions, self.max_episode_steps = env_spec = describe_env(env)
            self.name = type(env.unwrapped).__name__
            parts = tuple(_list_observation_parts(env.observation_space))
            is_structured = any(part.path or part.first_value is not None for part in parts)
            is_complete = sum(part.size for part in parts) == len(observation_space.low)
            self.observation_parts = parts if is_structured and is_complete else None
            env.close()
        self.make_task_env, self.workers, self._vector_envs = (
            partial(TaskEnv, make_env, sample_task, env_spec),
            workers,
            [],
        )
        self.sample_task = sample_task
        if isinstance(actions, spaces.Discrete):
            self.first_action = int(actions.start)
            self.action_bounds = make_one_hot_bounds(int(actions.n))
        else:
            self.action_bounds = actions.low.astype("f4").ravel(), actions.high.astype("f4").ravel()
        self._observation_bounds = observation_space.low, observation_space.high
        self.observation_size = len(observation_space.low)

    def __exit__(self, *exception: object) -> None:
        if any(exception):  # a signal may have stopped the workers too
            self._kill_workers()
        while self._vector_envs:
            self._vector_envs.pop().close()

    @property
    def observation_bounds(self) -> Bounds:
        """The bounds of the flattened observation space."""
        return self._observation_bounds

    def collect_rollouts(
        self, actor: AbstractActor, step_count: int, keys: Keys, rewarded: Any = True
    ) -> RolloutBatch:
        """Roll out the trials in batches on the host. The base class documents the arguments."""
        count, rewarded = len(keys), np.broadcast_to(rewarded, len(keys))
        batch_count = -(-count // (self.workers or MAX_LOCAL_ENVS))
        batch_size = self.workers or -(-count // batch_count)
        # The last batch is padded with repeated trials.
        trial_indices = np.arange(batch_count * batch_size).reshape(batch_count, batch_size) % count

        def run(vector: Any) -> list[RolloutBatch]:
            return [
                _collect_batch(vector, actor, step_count, keys[part], rewarded[part])
                for part in trial_indices
            ]

        if self.workers:
            batches = self._run_in_workers(run)
        else:
            with (
                seeded_numpy(0),
                closing(SyncVectorEnv([self.make_task_env] * batch_size, **_OPTIONS)) as vector,
            ):
                batches = run(vector)
        names = {name for part in batches for name in part.info}
        default_info = dict.fromkeys(names, np.zeros(batches[0].steps.reward[:, 1:].shape))
        parts = [(part.steps, default_info | part.info, part.rewarded) for part in batches]
        joined = jax.tree.map(lambda *leaves: _to_device(np.concatenate(leaves)[:count]), *parts)
        seeds = [seed for part in batches for seed in part.params]
        with seeded_numpy(0):
            return RolloutBatch(
                *joined, params=[draw_task(self.sample_task, seed) for seed in seeds[:count]]
            )

    def _run_in_workers(self, run: Callable[[Any], list[RolloutBatch]]) -> list[RolloutBatch]:
        """Call `run` on the workers, which persist for the next call unless this one fails."""
        try:
            if not self._vector_envs:  # a fork would copy JAX's threads' locks
                example, serialized = (
                    self.make_task_env(),
                    serialize_environment(self.make_task_env),
                )
                example_spaces = example.observation_space, example.action_space
                constructors = [partial(WorkerEnv, serialized, *example_spaces)] * self.workers
                with patch.dict(os.environ, JAX_PLATFORMS="cpu"):  # they import the user's script
                    self._vector_envs.append(
                        AsyncVectorEnv(constructors, context="spawn", **_OPTIONS)
                    )
            with warnings.catch_warnings():  # Gymnasium logs a worker's traceback before raising
                warnings.filterwarnings("ignore", ".*ERROR: ", module="gymnasium")
                return run(self._vector_envs[0])
        except BaseException as error:
            self._kill_workers()
            if isinstance(error, EOFError | ConnectionError):
                raise SimulatorError(
                    "an environment's worker has died. The same command resumes from the last "
                    'checkpoint. A script with workers needs `if __name__ == "__main__":`'
                ) from error
            raise

    def _kill_workers(self) -> None:
        for vector in self._vector_envs:
            vector.closed = True  # its `close` would wait for the step that failed
            for process in vector.processes:
                process.kill()
        self._vector_envs.clear()


def make_family(env: Any, tasks: Any = None, workers: int = 0) -> AbstractTaskDistribution:
    """Build the task distribution for a gymnax or Gymnasium environment.

    Args:
        env: A gymnax environment, a Gymnasium environment to copy, or a function from a task to a
            new Gymnasium environment.
        tasks: Samples a task: `tasks(key=key)` for gymnax, or `tasks(rng)` for Gymnasium. With
            None, the only task is gymnax's `default_params`, or None for Gymnasium.
        workers: Number of worker processes. Only Gymnasium uses them.

    Returns:
        A `GymnaxTaskDistribution` or a `GymnasiumTaskDistribution`.
    """
    require(
        tasks is None or callable(tasks),
        f"tasks must be a function that draws a task, not {tasks!r}",
    )
    if is_gymnax(env):
        return GymnaxTaskDistribution(env, tasks or TaskPool(env.default_params, {}))
    make_env: Any = (lambda task: deepcopy(env)) if isinstance(env, Env) and tasks is None else env
    require(
        callable(make_env),
        f"{env} must be a gymnax environment, or a function from a task to a Gymnasium one",
    )
    return GymnasiumTaskDistribution(make_env, tasks or (lambda rng: None), workers)


def is_gymnax(env: Any) -> bool:
    """Check whether `env` is a gymnax environment or wrapper."""
    return hasattr(env, "step_env") or hasattr(env, "default_params")


def _list_observation_parts(space: Any, path: tuple = ()) -> Iterator[ObservationPart]:
    """Yield the segments of `spaces.flatten`'s result. Spaces of other kinds are left out."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        children = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        for key, child in children:
            yield from _list_observation_parts(child, (*path, key))
    elif isinstance(space, spaces.MultiDiscrete):
        for index, count in np.ndenumerate(space.nvec):
            yield ObservationPart((*path, *index), int(count), int(space.start[index]))
    elif isinstance(space, spaces.Discrete):
        yield ObservationPart(path, int(space.n), int(space.start))
    elif isinstance(space, spaces.Box | spaces.MultiBinary):
        yield ObservationPart(path, spaces.flatdim(space))


def _convert_actions(actions: np.ndarray, space: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return a batch of flat actions as they are recorded, and as the vector `space` takes them."""
    if isinstance(space, spaces.MultiDiscrete):
        indices = actions.argmax(axis=1)
        return np.eye(actions.shape[1], dtype=actions.dtype)[indices], space.start + indices
    env_actions = np.nan_to_num(actions).reshape(space.shape).astype(space.dtype)
    return actions, env_actions.clip(space.low, space.high)  # rounding can put them just outside


def _to_device(array: np.ndarray) -> Array:
    """Floats get JAX's default type, as gymnax's do, also under `jax_enable_x64`."""
    return jnp.asarray(array, float if array.dtype.kind == "f" else None)


def _collect_batch(
    vector: Any, actor: AbstractActor, count: int, keys: Keys, rewarded: np.ndarray
) -> RolloutBatch:
    """`count` steps of as many trials as the vector environment holds. Its `params` are seeds."""
    seeds, keys = _split_seeds(keys)
    seeds, space = np.asarray(seeds).tolist(), vector.action_space
    observation = vector.reset(seed=seeds)[0].astype(np.float32)
    rewarded = rewarded & np.array(vector.get_attr("rewarded"))
    shape = len(seeds), count
    flags = {"success": np.full(shape, np.nan), "diverged": np.zeros(shape, bool)}
    first, state, action = _start_trials(
        actor, spaces.flatdim(vector.single_action_space), observation, rewarded, keys
    )

    # Flattening the trees once makes each call several times cheaper.
    leaves, actor_structure = jax.tree.flatten(actor)
    arrays, static = eqx.partition(tuple(leaves), eqx.is_array)
    arrays = jax.device_put(arrays)
    state, state_structure = jax.tree.flatten(state)
    trees, steps = (actor_structure, state_structure, static), [jax.tree.leaves(first)]
    for time in range(count):
        action, env_action = _convert_actions(np.asarray(action), space)
        observation, reward, terminated, truncated, info = vector.step(env_action)
        reset, observation = terminated | truncated, observation.astype(np.float32)
        next_observation = observation.copy()
        if reset.any():
            next_observation[reset] = np.stack(info["final_obs"][reset])
        for step_info in (info, info.get("final_info", {})):
            for name in flags.keys() & step_info.keys():
                is_reported = step_info[f"_{name}"]
                flags[name][is_reported, time] = step_info[name][is_reported]
        reward = np.where(rewarded, reward, 0).astype(np.float32)
        steps.append([action, reward, next_observation, observation, reset, terminated])
        state, action = _step_actors(trees, arrays, state, steps[-1])
    info: Any = {
        name: np.nan_to_num(values) for name, values in flags.items() if not np.isnan(values).all()
    }
    columns = [np.stack(column, axis=1) for column in zip(*steps, strict=True)]
    return RolloutBatch(
        jax.tree.structure(first).unflatten(columns), info, jnp.asarray(rewarded), seeds
    )


@jax.jit
@jax.vmap
def _split_seeds(key: PRNGKeyArray) -> tuple[Array, PRNGKeyArray]:
    seed_key, key = jax.random.split(key)
    return jax.random.bits(seed_key, dtype="uint32"), key


def _select_action(
    actor: AbstractActor, actor_state: Any, episode: Array, key: PRNGKeyArray
) -> tuple:
    act_key, key = jax.random.split(key)
    return (actor_state, episode, key), actor.select_action(actor_state, episode, act_key)


@eqx.filter_jit
@eqx.filter_vmap(in_axes=(None, None, 0, 0, 0))
def _start_trials(
    actor: AbstractActor, action_size: int, observation: Array, rewarded: Array, key: PRNGKeyArray
) -> tuple:
    start_key, key = jax.random.split(key)
    first = TimeStep.first(observation, action_size)
    actor_state = jax.tree.map(jnp.asarray, actor.init_state(first, rewarded, start_key))
    state, action = _select_action(actor, actor_state, jnp.zeros((), int), key)
    return first, state, action


@partial(jax.jit, static_argnums=0, donate_argnums=2)
def _step_actors(trees: tuple, arrays: tuple, state: list, step: list) -> tuple[list, Array]:
    actor, state_structure = trees[0].unflatten(eqx.combine(arrays, trees[2])), trees[1]

    def step_actor(state: tuple, step: list) -> tuple:
        (actor_state, episode, key), current_step = state, TimeStep(*step)
        return _select_action(
            actor, actor.update_state(actor_state, current_step), episode + current_step.reset, key
        )

    next_state, action = jax.vmap(step_actor)(state_structure.unflatten(state), step)
    return jax.tree.leaves(next_state), action
