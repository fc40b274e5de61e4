"""An environment to collect from, with the layout of its observations and any motions."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from recipes.zero_shot.networks import Layout
from recipes.zero_shot.replay import Motions
from toolkit.data import EnvironmentSpec, Trajectories
from toolkit.envs import AbstractTaskDistribution, GymnaxTaskDistribution, TaskPool, make_family
from toolkit.envs.gymnasium_tasks import is_gymnax
from toolkit.envs.stepping import find_state_fields, reset_episode
from toolkit.errors import require


class Simulator(eqx.Module):
    """An environment to collect from. Build it with `Simulator.of`.

    Attributes:
        distribution: The environment and the distribution of its dynamics.
        layout: The sizes of an observation's parts, and of an action.
        motions: The motions to imitate, or None.
    """

    distribution: AbstractTaskDistribution
    layout: Layout = eqx.field(static=True)
    motions: Motions | None

    @staticmethod
    def of(
        env: Any,
        dynamics: Callable[..., Any] | None = None,
        motions: Motions | None = None,
        *,
        workers: int = 0,
        **columns: int,
    ) -> "Simulator":
        """Check an environment, and describe it for training.

        Args:
            env: A gymnax environment or wrapper, a Gymnasium environment, or a function from a
                task to a new Gymnasium environment. Its actions are bounded, or discrete.
            dynamics: Samples a trial's parameters, as `dynamics(key=key)` for gymnax, or its task,
                as `dynamics(rng)` for Gymnasium. With None, every trial has the defaults.
            motions: What to imitate, in a gymnax environment. An observation then begins with a
                state like theirs, and the environment's state, or one that it wraps, has the
                current index as `frame`.
            workers: Number of processes that step Gymnasium environments. With 0, this one does.
            columns: The sizes of an observation's parts, as in `Layout`.

        Returns:
            The simulator.
        """
        if motions is None:
            distribution = make_family(env, dynamics, workers)
        else:
            require(is_gymnax(env), "motions require a gymnax environment")
            tasks = dynamics or TaskPool(env.default_params, {})
            distribution = GymnaxTaskDistribution(env, tasks, _get_frame)
            jax.eval_shape(
                lambda key: _get_frame(reset_episode(env, key, tasks(key=key))[1]),
                jax.random.key(0),
            )
            columns["described"] = motions.states.shape[1]
        layout = Layout(distribution.observation_size, distribution.spec.action_size, **columns)
        return Simulator(distribution, layout, motions)

    @property
    def spec(self) -> EnvironmentSpec:
        """The sizes of an observation and of an action, and the time limit."""
        return self.distribution.spec

    @property
    def is_jittable(self) -> bool:
        """Whether collection can be compiled with the updates."""
        return self.distribution.is_jittable


def get_layout(source: Simulator | Trajectories) -> Layout:
    """Get the layout of `source`. A dataset's has only the observation and action sizes."""
    return source.layout if isinstance(source, Simulator) else Layout(*source.sizes)


def _get_frame(state: PyTree) -> Array:
    """The motion frame's index, through any wrappers' states. A `Physics` task's comes first."""
    fields = find_state_fields(state, "frame")
    paths = [path for path, value in fields.items() if getattr(value, "shape", ()) == ()]
    paths = [path for path in paths if path.endswith(".inner.frame")] or paths
    require(
        len(paths) == 1,
        "motions require one scalar field `frame` in the environment's state, the index of the "
        f"current motion frame; {type(state).__name__} has {' and '.join(paths) or 'none'}",
    )
    return jnp.asarray(fields[paths[0]], int)
