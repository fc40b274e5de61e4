"""Critics that learn values by classification."""

from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, ScalarLike

from toolkit.errors import require
from toolkit.nn import MLP


class TwoHot(eqx.Module):
    """Encodes a scalar as weights on its two neighbours among evenly spaced bins.

    The code is linear between bins, so the mean of several codes decodes to their mean.

    >>> bins = TwoHot(low=0.0, high=4.0, size=3)
    >>> bins.encode(0.5).tolist(), float(bins.decode(bins.encode(0.5)))
    ([0.75, 0.25, 0.0], 0.5)

    Attributes:
        low: Centre of the first bin.
        high: Centre of the last bin, above `low`.
        size: Number of bins, at least 2.
    """

    low: float = eqx.field(static=True)
    high: float = eqx.field(static=True)
    size: int = eqx.field(static=True)

    def __check_init__(self) -> None:
        require(
            self.low < self.high and self.size >= 2,
            "TwoHot requires low < high and size >= 2; "
            f"got low={self.low}, high={self.high}, size={self.size}",
        )

    @property
    def centres(self) -> Float[Array, " size"]:
        """The value of each bin, from `low` to `high`."""
        return jnp.linspace(self.low, self.high, self.size)

    def encode(self, value: ScalarLike) -> Float[Array, " size"]:
        """Encode a scalar as a distribution over the bins.

        Args:
            value: The scalar. It is clipped to the range from `low` to `high`.

        Returns:
            Probabilities, of which at most two are nonzero.
        """
        position = jnp.clip((jnp.asarray(value) - self.low) / (self.high - self.low), 0, 1)
        return jnp.maximum(1 - jnp.abs(position * (self.size - 1) - jnp.arange(self.size)), 0)

    def decode(self, probabilities: Float[Array, " size"]) -> Float[Array, ""]:
        """Decode a distribution over the bins.

        Args:
            probabilities: One probability per bin.

        Returns:
            The expected value.
        """
        return (probabilities * self.centres).sum()  # no matrix product, which a GPU would round


class EnsembleCritic(eqx.Module):
    """Independent MLPs that each give a two-hot distribution over Q, for each of `heads` targets.

    >>> critic = EnsembleCritic(3, 2, TwoHot(-10.0, 10.0, 21), key=jax.random.key(0))
    >>> critic(jnp.ones(3), jnp.ones(2)).shape
    (2, 1)

    Args:
        input_size: Length of the input, without the action.
        action_size: Length of an action.
        bins: The bins of the distribution. They should span the range of Q.
        hidden: Widths of each member's hidden layers.
        ensemble: Number of independent members.
        heads: Number of values that each member predicts, such as one per reward function.
        key: Random key for the initial weights.
    """

    members: tuple[MLP, ...]
    bins: TwoHot

    def __init__(
        self,
        input_size: int,
        action_size: int,
        bins: TwoHot,
        hidden: Sequence[int] = (256, 256),
        ensemble: int = 2,
        heads: int = 1,
        *,
        key: PRNGKeyArray,
    ) -> None:
        sizes = [input_size + action_size, *hidden, heads * bins.size]
        self.members = tuple(MLP(sizes, key=k) for k in jax.random.split(key, ensemble))
        self.bins = bins

    def logits(
        self, inputs: Float[Array, " input_size"], action: Float[Array, " action_size"]
    ) -> Float[Array, "ensemble heads bins"]:
        """Compute the distributions over Q for one example.

        Args:
            inputs: The critic's input, such as a state.
            action: The action to evaluate.

        Returns:
            Unnormalised log-probabilities, for each member, head and bin.
        """
        x = jnp.concatenate([inputs, action])
        logits = jnp.stack([member(x).reshape(-1, self.bins.size) for member in self.members])
        # A fixed Gaussian prior, so that values start near zero and not in the middle of the range.
        bins_from_zero = jnp.arange(self.bins.size) - self.bins.encode(0.0).argmax()
        return logits + jnp.maximum(-jnp.square(bins_from_zero / 4) / 2, -6)[None, None]

    def __call__(
        self, inputs: Float[Array, " input_size"], action: Float[Array, " action_size"]
    ) -> Float[Array, "ensemble heads"]:
        """Compute Q for one example.

        Args:
            inputs: The critic's input, such as a state.
            action: The action to evaluate.

        Returns:
            The expected value, for each member and head.
        """
        return jax.vmap(jax.vmap(self.bins.decode))(jax.nn.softmax(self.logits(inputs, action)))

    def loss(
        self,
        inputs: Float[Array, " input_size"],
        action: Float[Array, " action_size"],
        targets: Float[Array, " heads"],
    ) -> Float[Array, ""]:
        """Compute the cross-entropy against the targets' two-hot codes, for one example.

        Args:
            inputs: The critic's input, such as a state.
            action: The action to evaluate.
            targets: The TD target of each head. They receive no gradient.

        Returns:
            The scalar loss, averaged over members and heads.
        """
        codes = jax.vmap(self.bins.encode)(jax.lax.stop_gradient(targets))
        return -(codes[None] * jax.nn.log_softmax(self.logits(inputs, action))).sum(axis=2).mean()
