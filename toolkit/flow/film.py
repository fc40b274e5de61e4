"""The FiLM residual velocity field of TD-Flows (Farebrother et al., 2025)."""

from typing import override

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, ScalarLike

from toolkit.flow.fields import AbstractField
from toolkit.nn import MLP, LayerNorm, Linear, embed_sinusoidal, mish, normalize


class _Block(eqx.Module):
    """Three layers and a skip connection. The condition and the time modulate the first layer."""

    layers: tuple[Linear, ...]
    norms: tuple[LayerNorm, ...]
    skip: Linear | None
    from_condition: Linear
    from_time: Linear

    def __init__(self, in_size: int, width: int, time_size: int, *, key: PRNGKeyArray) -> None:
        key, skip_key = jax.random.split(key)
        self.layers = MLP([in_size, width, width, width], key=key).layers
        self.norms = (LayerNorm(width), LayerNorm(width))
        self.skip = None if in_size == width else Linear(in_size, width, key=skip_key)
        self.from_condition = Linear(width, 2 * width, key=None)
        self.from_time = Linear(time_size, 2 * width, bias=False, key=None)

    def __call__(
        self,
        x: Float[Array, " in_size"],
        time: Float[Array, " time_size"],
        film: Float[Array, " film"],
    ) -> Float[Array, " width"]:
        gain, shift = jnp.split(film + self.from_time(time), 2)
        h = mish((1 + gain) * normalize(self.layers[0](x)) + shift)
        for layer, norm in zip(self.layers[1:], self.norms, strict=True):
            h = mish(norm(layer(h)))
        return h + (x if self.skip is None else self.skip(x))


class FiLMField(AbstractField):
    """Three FiLM-modulated residual blocks with a U-Net skip connection, as in the TD-Aug paper.

    The initial velocity is zero everywhere.

    >>> field = FiLMField(2, 4, width=32, time_size=16, key=jax.random.key(0))
    >>> field(jnp.ones(2), 0.5, jnp.ones(4)).tolist()
    [0.0, 0.0]

    Args:
        size: Length of x, the generated vector.
        condition_size: Length of the condition.
        width: Width of the residual blocks and of the condition encoder.
        time_size: Length of the embedding of τ. It must be even.
        key: Random key for the initial weights.
    """

    encoder: MLP
    time_encoder: MLP
    blocks: tuple[_Block, ...]
    head: Linear
    norm: LayerNorm
    output: Linear
    size: int = eqx.field(static=True)
    time_size: int = eqx.field(static=True)

    def __init__(
        self,
        size: int,
        condition_size: int,
        width: int = 512,
        time_size: int = 256,
        *,
        key: PRNGKeyArray,
    ) -> None:
        encoder_key, time_key, head_key, *block_keys = jax.random.split(key, 6)
        self.encoder = MLP([condition_size, width, width, width], mish, key=encoder_key)
        self.time_encoder = MLP([time_size] * 3, mish, key=time_key)
        self.blocks = tuple(
            _Block(in_size, width, time_size, key=k)
            for in_size, k in zip([size, width, 2 * width], block_keys, strict=True)
        )
        self.head = Linear(width, width, key=head_key)
        self.norm = LayerNorm(width)
        self.output = Linear(width, size, key=None)
        self.size = size
        self.time_size = time_size

    @override
    def encode(
        self, condition: Float[Array, " condition_size"]
    ) -> tuple[Float[Array, " film"], ...]:
        embedding = self.encoder(condition)
        return tuple(block.from_condition(embedding) for block in self.blocks)

    @override
    def velocity(
        self, x: Float[Array, " size"], time: ScalarLike, encoded: tuple[Float[Array, " film"], ...]
    ) -> Float[Array, " size"]:
        embedding = self.time_encoder(embed_sinusoidal(1000 * time, self.time_size))
        down = self.blocks[0](x, embedding, encoded[0])
        middle = self.blocks[1](down, embedding, encoded[1])
        up = self.blocks[2](jnp.concatenate([middle, down]), embedding, encoded[2])
        return self.output(mish(self.norm(self.head(up))))
