"""A causal Transformer with rotary positions and a sliding window."""

from typing import override

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from toolkit.errors import require
from toolkit.nn.embeddings import embed_sinusoidal
from toolkit.nn.layers import MLP, LayerNorm, Linear
from toolkit.nn.sequence import AbstractSequenceModel, split_window_blocks


class Cache(eqx.Module):
    """The carry of a `Transformer`: ring buffers in which step t has index t mod window.

    Attributes:
        keys: Each layer's attention keys for the last `window` steps.
        values: Each layer's attention values for the same steps.
        position: Number of steps so far.
    """

    keys: tuple[Float[Array, "*batch window heads size"], ...]
    values: tuple[Float[Array, "*batch window heads size"], ...]
    position: Int[Array, "*batch"]


class _Layer(eqx.Module):
    """The per-token computations of one layer, before and after attention."""

    attention_norm: LayerNorm
    projection: Linear
    output: Linear
    mlp_norm: LayerNorm
    mlp: MLP
    heads: int = eqx.field(static=True)

    def __init__(self, width: int, heads: int, *, key: PRNGKeyArray) -> None:
        projection_key, output_key, mlp_key = jax.random.split(key, 3)
        self.attention_norm = LayerNorm(width)
        self.mlp_norm = LayerNorm(width)
        self.projection = Linear(width, 3 * width, key=projection_key)
        self.output = Linear(width, width, key=output_key)
        self.mlp = MLP([width, 4 * width, width], key=mlp_key)
        self.heads = heads

    def project_qkv(self, x: Array, position: Array) -> tuple[Array, Array, Array]:
        query, key, value = self.projection(self.attention_norm(x)).reshape(3, self.heads, -1)
        cos, sin = jnp.split(embed_sinusoidal(position, query.shape[1])[None], 2, axis=1)

        def rotate(vectors: Array) -> Array:
            left, right = jnp.split(vectors, 2, axis=1)
            return jnp.concatenate([left * cos - right * sin, right * cos + left * sin], axis=1)

        return rotate(query), rotate(key), value

    def apply_residuals(self, x: Array, attended: Array) -> Array:
        x = x + self.output(attended.ravel())
        return x + self.mlp(self.mlp_norm(x))


class Transformer(AbstractSequenceModel):
    """A causal pre-norm Transformer with rotary positions and sliding-window attention.

    Its cost is linear in the sequence length.

    >>> model = Transformer(width=16, layers=2, heads=2, window=4, key=jax.random.key(0))
    >>> model(jnp.ones((9, 16))).shape
    (9, 16)

    Args:
        width: Length of each input and output vector. It must be a multiple of 2 × `heads`.
        layers: Number of layers, each attention followed by an MLP.
        heads: Number of attention heads.
        window: In each layer, a step attends to itself and the `window` − 1 steps before it.
        key: Random key for the initial weights.
    """

    layers: tuple[_Layer, ...]
    norm: LayerNorm
    width: int = eqx.field(static=True)
    window: int = eqx.field(static=True)

    def __init__(
        self, width: int, layers: int = 2, heads: int = 4, window: int = 64, *, key: PRNGKeyArray
    ) -> None:
        require(
            min(layers, heads, window) >= 1,
            f"layers, heads and window must be at least 1; got {layers=}, {heads=}, {window=}",
        )
        require(width % (2 * heads) == 0, f"width {width} must be a multiple of 2 × {heads} heads")
        self.layers = tuple(_Layer(width, heads, key=k) for k in jax.random.split(key, layers))
        self.norm = LayerNorm(width)
        self.width = width
        self.window = window

    @override
    def start(self) -> Cache:
        shapes = [(self.window, layer.heads, self.width // layer.heads) for layer in self.layers]
        empty = tuple(jnp.zeros(shape) for shape in shapes)
        return Cache(empty, empty, jnp.zeros((), int))

    @override
    def step(self, carry: Cache, x: Float[Array, " width"]) -> tuple[Cache, Float[Array, " width"]]:
        write_index = carry.position % self.window
        is_filled = (jnp.arange(self.window) <= carry.position)[None, None]
        keys, values = [], []
        for layer, old_keys, old_values in zip(self.layers, carry.keys, carry.values, strict=True):
            query, key, value = layer.project_qkv(x, carry.position)
            keys.append(old_keys.at[write_index].set(key))
            values.append(old_values.at[write_index].set(value))
            attended = jax.nn.dot_product_attention(
                query[None], keys[-1], values[-1], mask=is_filled
            )
            x = layer.apply_residuals(x, attended)
        return Cache(tuple(keys), tuple(values), carry.position + 1), self.norm(x)

    @override
    def __call__(self, xs: Float[Array, "time width"]) -> Float[Array, "time width"]:
        for layer in self.layers:
            attended = _attend(*jax.vmap(layer.project_qkv)(xs, jnp.arange(len(xs))), self.window)
            xs = jax.vmap(layer.apply_residuals)(xs, attended)
        return jax.vmap(self.norm)(xs)


def _attend(query: Array, key: Array, value: Array, window: int) -> Array:
    query_indices, key_indices, mask = split_window_blocks(len(query), window)
    attended = jax.nn.dot_product_attention(
        query[query_indices], key[key_indices], value[key_indices], mask=jnp.asarray(mask[:, None])
    )
    return attended.reshape(-1, *query.shape[1:])[: len(query)]
