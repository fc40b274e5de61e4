"""A sequence model for quantities that are constant over a sequence."""

from typing import override

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from toolkit.nn.layers import MLP
from toolkit.nn.sequence import AbstractSequenceModel


class Pooling(AbstractSequenceModel):
    """The running mean of an MLP's outputs on each `span` consecutive inputs.

    A single step has little effect on the mean. So it estimates constants, such as a wind, where a
    GRU or attention would fit the last few steps. Training is parallel over time.

    >>> Pooling(width=8, key=jax.random.key(0))(jnp.ones((5, 8))).shape
    (5, 8)

    Args:
        width: Length of each input and output vector.
        span: Number of consecutive inputs that the MLP reads, zero-padded at the start.
        key: Random key for the initial weights.
    """

    evidence: MLP
    width: int = eqx.field(static=True)
    span: int = eqx.field(static=True)

    def __init__(self, width: int, span: int = 3, *, key: PRNGKeyArray) -> None:
        self.evidence = MLP([span * width, width, width, width], key=key)
        self.width = width
        self.span = span

    @override
    def start(self) -> tuple[Array, Array, Array]:
        return jnp.zeros((self.span, self.width)), jnp.zeros(self.width), jnp.zeros(())

    @override
    def step(self, carry: tuple, x: Float[Array, " width"]) -> tuple[tuple, Float[Array, " width"]]:
        recent, total, count = carry
        recent = jnp.vstack([recent[1:], x])
        total += self.evidence(recent.ravel())
        return (recent, total, count + 1), total / (count + 1)

    @override
    def __call__(self, xs: Float[Array, "time width"]) -> Float[Array, "time width"]:
        padded = jnp.pad(xs, ((self.span - 1, 0), (0, 0)))
        spans = jnp.hstack([padded[lag : lag + len(xs)] for lag in range(self.span)])
        totals = jax.lax.associative_scan(jnp.add, jax.vmap(self.evidence)(spans))
        return totals / jnp.arange(1, len(xs) + 1)[:, None]
