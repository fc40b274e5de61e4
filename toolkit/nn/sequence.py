"""The interface of a causal sequence model, and the two simplest."""

from abc import abstractmethod
from typing import override

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from toolkit.nn.layers import MLP, Linear

Gates = tuple[Array, ...]  # a GRU's update, reset and new gates


class AbstractStream(eqx.Module):
    """A causal map between sequences, with a whole-sequence form and an incremental form.

    Training calls it on a whole sequence, and acting calls `start` and then `step`. A subclass must
    give the same outputs in both forms.
    """

    @abstractmethod
    def start(self) -> PyTree:
        """Create the recurrent state for a new sequence.

        Returns:
            The carry for the first `step`: a PyTree of arrays whose shapes `step` preserves.
        """

    @abstractmethod
    def step(self, carry: PyTree, x: PyTree) -> tuple[PyTree, PyTree]:
        """Process one time step.

        Args:
            carry: Result of `start`, or of the previous `step`.
            x: Input at this time step.

        Returns:
            The next carry, and the output at this time step.
        """

    @abstractmethod
    def __call__(self, xs: PyTree) -> PyTree:
        """Process a whole sequence, from the initial carry.

        Args:
            xs: Inputs, with time as the first axis of each array.

        Returns:
            The outputs, with time as the first axis of each array.
        """


class AbstractSequenceModel(AbstractStream):
    """A trainable `AbstractStream` from vectors to vectors of the same length.

    A subclass declares `width` as a static field, and implements `start`, `step` and `__call__`.

    Attributes:
        width: Length of each input and output vector.
    """

    width: eqx.AbstractVar[int]


class FeedForward(AbstractSequenceModel):
    """A two-layer MLP applied to each step, with no memory: for ablations and Markov tasks.

    >>> FeedForward(width=8, key=jax.random.key(0))(jnp.ones((5, 8))).shape
    (5, 8)

    Args:
        width: Length of each input and output vector.
        key: Random key for the initial weights.
    """

    network: MLP
    width: int = eqx.field(static=True)

    def __init__(self, width: int, *, key: PRNGKeyArray) -> None:
        self.network = MLP([width] * 3, key=key)
        self.width = width

    @override
    def start(self) -> None:
        return None

    @override
    def step(self, carry: None, x: Float[Array, " width"]) -> tuple[None, Float[Array, " width"]]:
        return None, self.network(x)

    @override
    def __call__(self, xs: Float[Array, "time width"]) -> Float[Array, "time width"]:
        return jax.vmap(self.network)(xs)


def split_window_blocks(length: int, window: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Split causal sliding-window attention into blocks, so that its cost is linear in `length`.

    Args:
        length: Number of time steps.
        window: Number of steps that each query attends to, its own included.

    Returns:
        Query indices of shape `(blocks, queries)`, key indices of shape `(blocks, keys)`, and the
        attention mask of shape `(blocks, queries, keys)`. Indices are clipped to the sequence, so
        discard flattened outputs beyond `length`.
    """
    block, lookback = (length, 0) if length <= 2 * window else (window, window)
    starts = np.arange(0, length, block)[:, None]
    query_indices, key_indices = starts + np.arange(block), starts + np.arange(-lookback, block)
    lag = query_indices[:, :, None] - key_indices[:, None]
    attention_mask = (lag >= 0) & (lag < window) & (key_indices[:, None] >= 0)
    return query_indices.clip(0, length - 1), key_indices.clip(0, length - 1), attention_mask


class GRU(AbstractSequenceModel):
    """A gated recurrent unit (Cho et al., 2014).

    The update gates' biases start evenly spaced from 0 to 4, which gives a range of time scales.

    >>> GRU(width=8, key=jax.random.key(0))(jnp.ones((5, 8))).shape
    (5, 8)

    Args:
        width: Length of the input and of the hidden state, which is also the output.
        key: Random key for the initial weights.
    """

    from_input: Linear
    from_state: Float[Array, "width gates"]
    width: int = eqx.field(static=True)

    def __init__(self, width: int, *, key: PRNGKeyArray) -> None:
        input_key, state_key = jax.random.split(key)
        bias = jnp.zeros(3 * width).at[:width].set(jnp.linspace(0, 4, width))
        self.from_input = eqx.tree_at(
            lambda m: m.bias, Linear(width, 3 * width, key=input_key), bias
        )
        self.from_state = Linear(width, 3 * width, key=state_key).weight
        self.width = width

    @override
    def start(self) -> Float[Array, " width"]:
        return jnp.zeros(self.width)

    @override
    def step(
        self, carry: Float[Array, " width"], x: Float[Array, " width"]
    ) -> tuple[Float[Array, " width"], Float[Array, " width"]]:
        input_gates = _split_gates(self.from_input(x))
        state = _update_state(carry, _split_gates(carry @ self.from_state), input_gates)
        return state, state

    @override
    def __call__(self, xs: Float[Array, "time width"]) -> Float[Array, "time width"]:
        return _unroll(self.from_state, _split_gates(jax.vmap(self.from_input)(xs)))


def _split_gates(gates: Array) -> Gates:
    """Split the last axis. A loop over the unsplit array is not vectorised, and 3× slower."""
    return tuple(jnp.split(gates, 3, axis=-1))


def _update_state(state: Array, state_gates: Gates, input_gates: Gates) -> Array:
    """Return the next hidden state, from the state's and the input's gate pre-activations."""
    (update, reset, new), (state_update, state_reset, state_new) = input_gates, state_gates
    candidate = jnp.tanh(new + jax.nn.sigmoid(reset + state_reset) * state_new)
    return candidate + jax.nn.sigmoid(update + state_update) * (state - candidate)


def _sum_gates(coefficients: Gates, gates: Gates) -> Array:
    update, reset, new = map(jnp.multiply, coefficients, gates)
    return update + reset + new


@jax.custom_jvp
def _unroll(weight: Array, input_gates: Gates) -> Array:
    def step(state: Array, input_gates: Gates) -> tuple[Array, Array]:
        state = _update_state(state, _split_gates(state @ weight), input_gates)
        return state, state

    return jax.lax.scan(step, jnp.zeros(len(weight), input_gates[0].dtype), input_gates)[1]


@_unroll.defjvp
def _unroll_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """Return the states and their tangents, with only one small sequential product per step."""
    (weight, input_gates), states = primals, _unroll(*primals)
    previous_states = jnp.pad(states[:-1], ((1, 0), (0, 0)))

    def project_states(weight: Array) -> Gates:
        return tuple(previous_states @ gate_weight for gate_weight in _split_gates(weight))

    _, vjp_fn = jax.vjp(_update_state, previous_states, project_states(weight), input_gates)
    # Each unit depends only on its three gates, so one VJP gives all the partial derivatives.
    d_state, d_state_gates, d_input_gates = vjp_fn(jnp.ones_like(states))
    forcing = _sum_gates(d_state_gates, project_states(tangents[0]))
    forcing += _sum_gates(d_input_gates, tangents[1])

    def step(tangent: Array, coefficients: tuple[Array, Gates, Array]) -> tuple[Array, Array]:
        d_state, d_state_gates, forcing = coefficients
        recurrent = _sum_gates(d_state_gates, _split_gates(tangent @ weight))
        tangent = d_state * tangent + recurrent + forcing
        return tangent, tangent

    coefficients = d_state, d_state_gates, forcing
    _, state_tangents = jax.lax.scan(step, jnp.zeros_like(states[0]), coefficients)
    return states, state_tangents
