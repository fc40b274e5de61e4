"""Fixed-step solvers of dx/dτ = v(x, τ)."""

from abc import abstractmethod
from collections.abc import Callable
from typing import override

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, ScalarLike

from toolkit.errors import require

Velocity = Callable[[Array, ScalarLike], Array]
"""A function `(x, time) -> dx/dτ`."""


class AbstractIntegrator(eqx.Module):
    """An ODE solver that takes equal steps from τ = 0. A subclass implements `step`.

    >>> Euler(steps=2)(lambda x, time: x, jnp.ones(1)).tolist()
    [2.25]

    Attributes:
        steps: Number of steps, at least 1.
    """

    steps: int = eqx.field(static=True, default=10)

    def __check_init__(self) -> None:
        require(
            self.steps >= 1, f"an integrator requires at least one step; got steps={self.steps}"
        )

    @abstractmethod
    def step(
        self, velocity: Velocity, x: Float[Array, " size"], time: ScalarLike, duration: ScalarLike
    ) -> Float[Array, " size"]:
        """Advance the solution by one step.

        Args:
            velocity: Function `(x, time) -> dx/dτ`.
            x: Position at `time`.
            time: τ at the start of the step.
            duration: Step size.

        Returns:
            The position at `time + duration`.
        """

    def __call__(
        self, velocity: Velocity, x: Float[Array, " size"], end: ScalarLike = 1.0
    ) -> Float[Array, " size"]:
        """Integrate from τ = 0 to `end`.

        Args:
            velocity: Function `(x, time) -> dx/dτ`.
            x: Position at τ = 0.
            end: Final τ.

        Returns:
            The position at τ = `end`.
        """
        duration = jnp.asarray(end / self.steps, x.dtype)
        return jax.lax.fori_loop(
            0, self.steps, lambda index, x: self.step(velocity, x, index * duration, duration), x
        )


class Euler(AbstractIntegrator):
    """Euler's method: first order, with one velocity evaluation per step.

    Attributes:
        steps: Number of steps, at least 1.
    """

    @override
    def step(
        self, velocity: Velocity, x: Float[Array, " size"], time: ScalarLike, duration: ScalarLike
    ) -> Float[Array, " size"]:
        return x + duration * velocity(x, time)


class Midpoint(AbstractIntegrator):
    """The explicit midpoint method: second order, with two velocity evaluations per step.

    Attributes:
        steps: Number of steps, at least 1.
    """

    @override
    def step(
        self, velocity: Velocity, x: Float[Array, " size"], time: ScalarLike, duration: ScalarLike
    ) -> Float[Array, " size"]:
        midpoint = x + duration / 2 * velocity(x, time)
        return x + duration * velocity(midpoint, time + duration / 2)
