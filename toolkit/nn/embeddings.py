"""Feature maps and normalisers with no trainable parameters."""

from collections.abc import Sequence
from functools import reduce

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, ScalarLike

# sin(2πu) / u as a polynomial in u², highest power first: a least-squares fit on |u| ≤ ½.
_SINE_COEFFICIENTS = (-12.2687614, 41.2036821, -76.579674, 81.5961374, -41.3414193, 6.28318279)


def _approximate_sine(turns: Array) -> Array:
    """Return sin(2π·turns) to 1e-6. XLA's sine is not vectorised on CPUs, and 20 times slower."""
    u = turns - jnp.rint(turns)
    return u * reduce(lambda total, term: total * (u * u) + term, _SINE_COEFFICIENTS)


def fourier_features(
    x: Float[Array, " size"], frequencies: Sequence[float]
) -> Float[Array, " size*(1+2*len({frequencies}))"]:
    """Append the sine and cosine of each coordinate at each frequency.

    They let a small network resolve detail in a few dimensions (Tancik et al., 2020).

    >>> fourier_features(jnp.zeros(1), [1.0, 2.0]).round(3).tolist()
    [0.0, 0.0, 0.0, 1.0, 1.0]

    Args:
        x: Input vector.
        frequencies: Angular frequencies, in radians per unit of `x`. May be empty.

    Returns:
        `x`, then the sines, then the cosines, both ordered by frequency and then by coordinate.
    """
    turns = jnp.outer(jnp.asarray(frequencies, x.dtype) / (2 * jnp.pi), x).ravel()
    return jnp.concatenate([x, _approximate_sine(jnp.concatenate([turns, turns + 0.25]))])


def embed_sinusoidal(position: ScalarLike, size: int) -> Float[Array, " {size}"]:
    """Embed a scalar at frequencies that fall from 1 towards 1/10,000 (Vaswani et al., 2017).

    Args:
        position: The scalar, such as a time step.
        size: Length of the embedding. It must be even.

    Returns:
        `size / 2` cosines, then as many sines.
    """
    half = size // 2
    angles = position * 10_000.0 ** (-jnp.arange(half) / half)
    return jnp.concatenate([jnp.cos(angles), jnp.sin(angles)])


class Standardizer(eqx.Module):
    """A per-column normaliser, (x − mean) / scale. Exclude its statistics from the optimiser.

    A scale of exactly 1 marks a column with no variance. `fit` and `pooled` store a measured
    deviation of 1 as the next smaller float, so that pooling can tell the two apart.

    >>> normalizer = Standardizer.fit(jnp.array([[0.0, 5.0], [4.0, 5.0]]))
    >>> normalizer(jnp.array([4.0, 5.0])).tolist()
    [1.0, 0.0]

    Attributes:
        mean: Mean of each column.
        scale: Standard deviation of each column, or exactly 1 for a constant column.
    """

    mean: Float[Array, " size"]
    scale: Float[Array, " size"]

    @staticmethod
    def fit(
        rows: Float[Array, "rows size"], where: Bool[Array, " rows"] | None = None
    ) -> "Standardizer":
        """Estimate each column's mean and standard deviation. A constant column gets scale 1.

        Args:
            rows: Samples, one per row.
            where: Mask of the rows to include, or None for all. If it selects none, the scale is 1.

        Returns:
            The fitted normaliser.
        """
        first, mask = (rows[0], None) if where is None else (rows[where.argmax()], where[:, None])
        shifted = rows - first[None]  # exact zeros in a constant column, and smaller sums elsewhere
        mean, deviation = shifted.mean(axis=0, where=mask), shifted.std(axis=0, where=mask)
        return Standardizer(first + jnp.nan_to_num(mean), _encode_scale(deviation))

    @staticmethod
    def identity(size: int) -> "Standardizer":
        """Create a normaliser that leaves its input unchanged.

        Args:
            size: Number of columns.

        Returns:
            A normaliser with mean 0 and scale 1.
        """
        return Standardizer(jnp.zeros(size), jnp.ones(size))

    def __call__(self, x: Float[Array, " size"]) -> Float[Array, " size"]:
        """Standardise one example.

        Args:
            x: Vector in raw units.

        Returns:
            (x − mean) / scale.
        """
        return (x - self.mean) / self.scale

    def pooled(self, other: "Standardizer", fraction: Float[Array, ""]) -> "Standardizer":
        """Combine the statistics of two sets of rows.

        Args:
            other: The `fit` to the second set.
            fraction: The second set's fraction of all the rows.

        Returns:
            The `fit` to both sets.
        """
        self_variance, other_variance = (
            jnp.where(part.scale == 1, 0, part.scale**2) for part in (self, other)
        )
        shift = other.mean - self.mean
        shifted_variance = self_variance + fraction * shift**2
        variance = (1 - fraction) * shifted_variance + fraction * other_variance
        return Standardizer(self.mean + fraction * shift, _encode_scale(jnp.sqrt(variance)))

    def select(self, columns: Sequence[int] | None) -> "Standardizer":
        """Restrict the normaliser to a subset of columns.

        Args:
            columns: Indices of the columns, or None for all.

        Returns:
            A normaliser for vectors that hold only those columns, in that order.
        """
        index = slice(None) if columns is None else jnp.asarray(columns)
        return Standardizer(self.mean[index], self.scale[index])

    def invert(self, x: Float[Array, " size"]) -> Float[Array, " size"]:
        """Convert one standardised example back to raw units.

        Args:
            x: Standardised vector.

        Returns:
            x·scale + mean.
        """
        return x * self.scale + self.mean


def _encode_scale(deviation: Float[Array, " size"]) -> Float[Array, " size"]:
    """Return a scale that is exactly 1 where `deviation` is zero or NaN, and nowhere else."""
    measured = jnp.where(deviation == 1, 1 - jnp.finfo(deviation.dtype).epsneg, deviation)
    return jnp.where(deviation > 0, measured, 1)


def tile_features(x: Float[Array, " size"], tiles: int) -> Float[Array, " size*({tiles}+1)"]:
    """Encode each coordinate as a one-hot unit interval and an offset within that interval.

    They suit dynamics with discontinuities at integers, which smooth features resolve slowly.

    >>> tile_features(jnp.array([2.5]), tiles=3).tolist()
    [0.0, 0.0, 2.0, 0.0]

    Args:
        x: Coordinates from 0 to `tiles`. Others are assigned to the nearest interval.
        tiles: Number of unit intervals per coordinate.

    Returns:
        Each coordinate's one-hot code times 2, then each coordinate's offset from the centre of its
        interval times √12.
    """
    tile = jnp.clip(jnp.floor(x), 0, tiles - 1)
    offset = 12**0.5 * (x - tile - 0.5)  # of unit variance, if it is uniform
    return jnp.concatenate([2 * jax.nn.one_hot(tile.astype(int), tiles).ravel(), offset])


def symlog(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Compress magnitudes elementwise: linear near zero, and logarithmic far from it.

    Args:
        x: Array of any shape.

    Returns:
        sign(x)·ln(1 + |x|).
    """
    sign = jnp.where(x < 0, -1.0, 1.0)  # not jnp.sign, which would flatten the slope at zero
    return sign * jnp.log1p(sign * x)


def to_sphere(x: Float[Array, " size"]) -> Float[Array, " size"]:
    """Scale a vector onto the sphere of radius √size, so that its entries have unit mean square.

    Args:
        x: Input vector.

    Returns:
        √size·x / ‖x‖. A zero vector stays zero.
    """
    return x / jnp.sqrt(jnp.square(x).mean() + 1e-12)
