"""Attention that retrieves the steps around earlier occurrences of a similar input."""

from typing import override

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from toolkit.errors import require
from toolkit.nn.embeddings import to_sphere
from toolkit.nn.layers import MLP, Linear
from toolkit.nn.sequence import AbstractSequenceModel, split_window_blocks

STEPS_BEFORE, STEPS_AFTER = 1, 2  # an entry describes this many steps before and after its address
ADDRESS_SIZE = 16
INVERSE_TEMPERATURE = 8.0


class Entries(eqx.Module):
    """The carry of a `Lookup`.

    Attributes:
        recent: Addresses and summaries of the last four inputs, oldest first.
        addresses: Ring buffer of the attention keys of the last `window` entries.
        values: Ring buffer of their values: a weight, then the content times that weight.
        position: Number of steps so far.
    """

    recent: tuple[Float[Array, "*batch span address"], Float[Array, "*batch span gist"]]
    addresses: Float[Array, "*batch window address"]
    values: Float[Array, "*batch window value"]
    position: Int[Array, "*batch"]


class Lookup(AbstractSequenceModel):
    """One attention head over entries that each summarise four consecutive steps.

    An entry's key is the address of one step, and its value covers the step before, that step and
    the two after. Queries and keys come from one network, so it retrieves from the first update on.
    A Transformer has to learn that circuit, which takes far longer.

    >>> Lookup(width=8, window=4, key=jax.random.key(0))(jnp.ones((9, 8))).shape
    (9, 8)

    Args:
        width: Length of each input and output vector, at least 2.
        window: Number of most recent entries that a step attends to.
        key: Random key for the initial weights.
    """

    address: Linear
    gist: Linear
    write: MLP
    read: MLP
    width: int = eqx.field(static=True)
    window: int = eqx.field(static=True)

    def __init__(self, width: int, window: int = 256, *, key: PRNGKeyArray) -> None:
        require(
            width >= 2 and window >= 1,
            f"width must be at least 2 and window at least 1; got {width=}, {window=}",
        )
        keys, span = jax.random.split(key, 4), STEPS_BEFORE + 1 + STEPS_AFTER
        self.address = Linear(width, ADDRESS_SIZE, key=keys[0])
        self.gist = Linear(width, width // 2, key=keys[1])
        self.write = MLP([span * (width // 2), 2 * width, 2 * width, width + 1], key=keys[2])
        self.read = MLP([width + width // 2, 2 * width, width], key=keys[3])
        self.width = width
        self.window = window

    @override
    def start(self) -> Entries:
        span = STEPS_BEFORE + 1 + STEPS_AFTER
        recent = jnp.zeros((span, ADDRESS_SIZE)), jnp.zeros((span, self.width // 2))
        ring_buffers = (
            jnp.zeros((self.window, ADDRESS_SIZE)),
            jnp.zeros((self.window, self.width + 1)),
        )
        return Entries(recent, *ring_buffers, jnp.zeros((), int))

    @override
    def step(
        self, carry: Entries, x: Float[Array, " width"]
    ) -> tuple[Entries, Float[Array, " width"]]:
        encoded = self._encode(x)
        recent = jax.tree.map(
            lambda history, latest: jnp.vstack([history[1:], latest]), carry.recent, encoded
        )
        write_index = carry.position % self.window
        addresses = carry.addresses.at[write_index].set(recent[0][STEPS_BEFORE])
        values = carry.values.at[write_index].set(self._compute_value(recent[1].ravel()))
        is_filled = jnp.arange(self.window) <= carry.position
        output = self._attend(*encoded, is_filled, addresses, values)
        return Entries(recent, addresses, values, carry.position + 1), output

    @override
    def __call__(self, xs: Float[Array, "time width"]) -> Float[Array, "time width"]:
        def delay_sequence(sequence: Array, steps: int) -> Array:
            return jnp.pad(sequence, ((steps, 0), (0, 0)))[: len(sequence)]

        addresses, summaries = jax.vmap(self._encode)(xs)
        neighbourhoods = jnp.hstack(
            [
                delay_sequence(summaries, steps)
                for steps in range(STEPS_BEFORE + STEPS_AFTER, -1, -1)
            ]
        )
        query_indices, key_indices, attention_mask = split_window_blocks(len(xs), self.window)
        entries = (
            delay_sequence(addresses, STEPS_AFTER)[key_indices],
            jax.vmap(self._compute_value)(neighbourhoods)[key_indices],
        )
        attend_blocks = jax.vmap(jax.vmap(self._attend, (0, 0, 0, None, None)))
        outputs = attend_blocks(
            addresses[query_indices],
            summaries[query_indices],
            jnp.asarray(attention_mask),
            *entries,
        )
        return outputs.reshape(-1, self.width)[: len(xs)]

    def _encode(self, x: Array) -> tuple[Array, Array]:
        return to_sphere(self.address(x)), self.gist(x)

    def _compute_value(self, summaries: Array) -> Array:
        """Return a learned positive weight, then the entry's content times that weight."""
        entry = self.write(summaries)
        return jax.nn.softplus(entry[0]) * entry.at[0].set(1)

    def _attend(
        self, address: Array, summary: Array, attention_mask: Array, addresses: Array, values: Array
    ) -> Array:
        """Return the output, from a weighted mean of the values that is zero if no key matches."""
        similarity = jnp.exp(INVERSE_TEMPERATURE * (addresses @ address / ADDRESS_SIZE - 1))
        total = jnp.where(attention_mask, similarity, 0) @ values
        return self.read(jnp.concatenate([total[1:] / (1 + total[0]), summary]))
