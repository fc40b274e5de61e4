"""What a worker process needs from its parent, and how it reports an error."""

import multiprocessing
import pickle
import signal
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import copy
from typing import Any

import gymnasium as gym
from gymnasium import spaces
from gymnasium.envs.registration import load_env_creator
from gymnasium.vector.utils import CloudpickleWrapper

from toolkit.errors import InputError, SimulatorError, ToolkitError


def serialize_environment(make_env: Any) -> tuple[bytes, list[bytes]]:
    """Pickle an environment's constructor, and Gymnasium's registry, for `WorkerEnv`.

    A spawned process starts with the default registry, without the parent's `gymnasium.register`.

    Args:
        make_env: A function with no arguments that returns the environment.

    Returns:
        The pickled function, and each registry entry that can be pickled.
    """
    try:
        constructor = pickle.dumps(CloudpickleWrapper(make_env))
    except Exception as error:
        raise InputError(
            f"workers > 0 requires env and tasks that can be pickled: {_format_error(error)}"
        ) from error
    specs = []
    for registered_spec in gym.registry.values():
        spec: Any = copy(registered_spec)
        with suppress(Exception):  # if the entry is needed, the worker reports its ID as missing
            if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
                spec.entry_point = load_env_creator(spec.entry_point)  # pickled by value
            specs.append(pickle.dumps(CloudpickleWrapper(spec)))
    return constructor, specs


class WorkerEnv(gym.Env):
    """Builds an environment at its first reset, and turns its exceptions into one-line errors.

    Args:
        serialized: What `serialize_environment` returned in the parent.
        observation_space: The environment's observation space.
        action_space: The environment's action space.
    """

    def __init__(
        self,
        serialized: tuple[bytes, list[bytes]],
        observation_space: spaces.Space,
        action_space: spaces.Space,
    ) -> None:
        # A terminal's Ctrl-C reaches the workers too. They leave it to their parent, which saves.
        if multiprocessing.current_process().name.startswith("Worker<"):  # Gymnasium's name
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        self.observation_space, self.action_space = observation_space, action_space
        self._serialized = serialized
        self._env: Any = None

    @property
    def rewarded(self) -> bool:
        """Whether the current task has a reward."""
        return self._env.rewarded

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        """Reset the environment, which the first call constructs."""
        with _convert_errors():
            if self._env is None:
                self._env = _deserialize_environment(*self._serialized)
            return self._env.reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        """Step the environment, and convert its exceptions to `SimulatorError`."""
        with _convert_errors():
            return self._env.step(action)

    def close(self) -> None:
        """Close the environment, if it has been constructed."""
        if self._env is not None:
            self._env.close()


def _deserialize_environment(constructor: bytes, specs: list[bytes]) -> gym.Env:
    make_env = pickle.loads(constructor)
    for serialized_spec in specs:
        with suppress(Exception):  # as in `serialize_environment`
            spec = pickle.loads(serialized_spec).fn
            gym.registry[spec.id] = spec
    return make_env()


@contextmanager
def _convert_errors() -> Iterator[None]:
    """Gymnasium pickles a worker's exception and rebuilds it, which not every class survives."""
    try:
        yield
    except ToolkitError:
        raise
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        raise SimulatorError(
            f"the environment failed in a worker, in {frame.name} at {frame.filename}:"
            f"{frame.lineno}, with {_format_error(error)} (workers=0 shows the traceback)"
        ) from None


def _format_error(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"
