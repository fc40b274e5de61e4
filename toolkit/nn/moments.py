"""Running statistics of a scalar."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float


class RunningMoments(eqx.Module):
    """A bias-corrected exponential moving mean and variance. Create one with `start`.

    >>> moments = RunningMoments.start().update(jnp.array([1.0, 5.0]), rate=0.01)
    >>> round(float(moments.mean), 4), round(float(moments.std), 4)
    (3.0, 2.0)

    Attributes:
        mean: The moving mean.
        variance: The moving variance.
        weight: Total weight of the updates so far, from 0 to 1, used for bias correction.
    """

    mean: Float[Array, ""]
    variance: Float[Array, ""]
    weight: Float[Array, ""]

    @staticmethod
    def start() -> "RunningMoments":
        """Create the initial statistics.

        Returns:
            Mean 0 and variance 1, which the first `update` replaces entirely.
        """
        return RunningMoments(jnp.zeros(()), jnp.ones(()), jnp.zeros(()))

    @property
    def std(self) -> Float[Array, ""]:
        """The standard deviation, √(variance + 1e-8)."""
        return jnp.sqrt(self.variance + 1e-8)

    def update(self, values: Float[Array, "*batch"], rate: float) -> "RunningMoments":
        """Add a batch to the statistics.

        Args:
            values: Samples of the scalar, in any shape.
            rate: Weight of this batch, in (0, 1]. Earlier batches decay by 1 − rate.

        Returns:
            The updated statistics.
        """
        weight = self.weight + rate * (1 - self.weight)
        fraction, shift = rate / weight, values.mean() - self.mean
        variance = (1 - fraction) * (self.variance + fraction * shift**2) + fraction * values.var()
        return RunningMoments(self.mean + fraction * shift, variance, weight)

    def __call__(self, values: Float[Array, "*batch"]) -> Float[Array, "*batch"]:
        """Standardise values with the current statistics.

        Args:
            values: Array of any shape.

        Returns:
            (values − mean) / std.
        """
        return (values - self.mean) / self.std
