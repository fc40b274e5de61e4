"""Samplers of a later time step in the same trajectory."""

from abc import abstractmethod
from typing import override

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.core import Tracer
from jaxtyping import Array, Int, PRNGKeyArray

from toolkit.errors import require

MAX_OFFSET = 2**30


def geometric(
    discount: float, shape: tuple[int, ...] = (), *, key: PRNGKeyArray
) -> Int[Array, "..."]:
    """Draw offsets k ≥ 1 with P(k) = (1 − discount)·discount^(k−1), capped at 2³⁰ to fit an index.

    Args:
        discount: From 0, where every offset is 1, to 1, where every offset is the cap.
        shape: Shape of the result.
        key: Random key.

    Returns:
        The offsets.
    """
    if not isinstance(discount, Tracer):
        require(0 <= discount <= 1, f"discount must be in [0, 1]; got {discount}")
    rate = -jnp.log1p(discount - 1.0)  # infinite at discount 0, and −0.0 at discount 1
    offsets = jnp.where(rate > 0, jax.random.exponential(key, shape) / rate, jnp.inf)
    return 1 + jnp.minimum(jnp.minimum(offsets, MAX_OFFSET).astype(int), MAX_OFFSET - 1)


class AbstractFutureSampler(eqx.Module):
    """Samples a later time step of the same trajectory. A subclass implements `__call__`."""

    @abstractmethod
    def __call__(
        self, rows: Int[Array, "*batch"], last: Int[Array, "*batch"], *, key: PRNGKeyArray
    ) -> Int[Array, "*batch"]:
        """Sample a later index for each index.

        Args:
            rows: Dataset indices, of any shape.
            last: For each, the index of its trajectory's last state: `data.last[rows]`.
            key: Random key.

        Returns:
            Indices from `rows + 1` to `last`, or `last` where `rows` equals it.
        """


class UniformFuture(AbstractFutureSampler):
    """Samples uniformly among the later time steps of the trajectory.

    >>> int(UniformFuture()(jnp.array(4), jnp.array(5), key=jax.random.key(0)))
    5
    """

    @override
    def __call__(
        self, rows: Int[Array, "*batch"], last: Int[Array, "*batch"], *, key: PRNGKeyArray
    ) -> Int[Array, "*batch"]:
        return jnp.minimum(jax.random.randint(key, rows.shape, rows + 1, last + 1), last)


class GeometricFuture(AbstractFutureSampler):
    """Samples a time step at a `geometric` offset.

    Offsets past the trajectory's end are clipped to it: rejecting them would favour short ones.

    >>> int(GeometricFuture(0.0)(jnp.array(4), jnp.array(9), key=jax.random.key(0)))
    5

    Attributes:
        discount: γ, in [0, 1). The mean offset before clipping is 1 / (1 − γ).
    """

    discount: float = eqx.field(static=True)

    def __check_init__(self) -> None:
        require(0 <= self.discount < 1, f"discount must be in [0, 1); got {self.discount}")

    @override
    def __call__(
        self, rows: Int[Array, "*batch"], last: Int[Array, "*batch"], *, key: PRNGKeyArray
    ) -> Int[Array, "*batch"]:
        return jnp.minimum(rows + geometric(self.discount, rows.shape, key=key), last)
