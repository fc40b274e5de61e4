"""Bayesian linear regression, for inferring a task online (OptiBFM; Rupf et al., 2025)."""

import math
from collections.abc import Callable
from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float, PRNGKeyArray, ScalarLike

from toolkit.errors import require


class Posterior(eqx.Module):
    """A Gaussian posterior over z, where reward = features·z + noise. Create one with `prior`.

    It stores the precision as Λ = RᵀR and the mean as Rμ, and updates both by Givens rotations.
    That needs half the digits of Λ itself, so float32 is enough.

    >>> posterior = Posterior.prior(size=2, precision=1.0, noise=1.0)
    >>> posterior.update(jnp.array([1.0, 0.0]), 4.0).mean.round(4).tolist()
    [2.0, 0.0]

    Attributes:
        factor: The upper-triangular R.
        rotated_mean: Rμ.
        rotated_ones: Rμ if every reward had been 1.
        noise: σ, the standard deviation of a reward.
        decay: ρ, the forgetting factor of each update.
        gate: κ, the information threshold of an update. See `prior`.
    """

    factor: Float[Array, "*batch size size"]
    rotated_mean: Float[Array, "*batch size"]
    rotated_ones: Float[Array, "*batch size"]
    noise: float = eqx.field(static=True)
    decay: float = eqx.field(static=True)
    gate: float = eqx.field(static=True)

    @staticmethod
    def prior(
        size: int, precision: float = 1.0, noise: float = 1.0, decay: float = 1.0, gate: float = 0.0
    ) -> "Posterior":
        """Create the prior N(0, I / precision).

        Args:
            size: Number of features.
            precision: λ, the prior's inverse variance.
            noise: σ, the standard deviation of a reward.
            decay: ρ, in (0, 1]. Each update first scales the precision, the prior's included, by
                it.
            gate: κ. An update is skipped unless xᵀΛ⁻¹x/σ² ≥ exp(κ) − 1.

        Returns:
            The posterior before any observation.
        """
        require(
            precision > 0 and noise > 0,
            f"precision and noise must be positive; got {precision=}, {noise=}",
        )
        require(
            0 < decay <= 1 and gate >= 0,
            f"decay must be in (0, 1] and gate at least 0; got {decay=}, {gate=}",
        )
        factor = math.sqrt(precision) * jnp.eye(size)
        return Posterior(factor, jnp.zeros(size), jnp.zeros(size), noise, decay, gate)

    def update(self, features: Float[Array, " size"], reward: ScalarLike) -> "Posterior":
        """Condition on one observation: Λ ← ρΛ + xxᵀ/σ², and Λμ ← ρΛμ + x·r/σ².

        Args:
            features: The feature vector x.
            reward: The observed reward r.

        Returns:
            The updated posterior, or an unchanged one if `gate` skips the observation.
        """

        def rotate_row(observation: Array, indexed_row: tuple[Array, Array]) -> tuple[Array, Array]:
            """Return both rows after the Givens rotation that zeroes `observation[index]`."""
            index, row = indexed_row
            pivot = jnp.maximum(row[index], 1e-9)  # decay must not make the factor singular
            cos, sin = jnp.stack([pivot, observation[index]]) / jnp.hypot(pivot, observation[index])
            row = row.at[index].set(pivot)
            return (cos * observation - sin * row).at[index].set(0), cos * row + sin * observation

        augmented = jnp.column_stack([self.factor, self.rotated_mean, self.rotated_ones])
        observation = jnp.hstack([features, reward, 1.0]) / self.noise
        _, rows = jax.lax.scan(
            rotate_row, observation, (jnp.arange(len(augmented)), math.sqrt(self.decay) * augmented)
        )
        if self.gate:
            informative = self.variance(features) / self.noise**2 >= math.expm1(self.gate)
            rows = jnp.where(informative, rows, augmented)
        return replace(
            self, factor=rows[:, :-2], rotated_mean=rows[:, -2], rotated_ones=rows[:, -1]
        )

    def subtract_baseline(self, baseline: ScalarLike) -> "Posterior":
        """Subtract a baseline from every reward observed so far.

        The prior mean is zero, so when all rewards are positive, unvisited states have
        below-average predictions. Relative to the mean reward, their predictions are average.

        Args:
            baseline: The value to subtract.

        Returns:
            The posterior for the shifted rewards.
        """
        return replace(self, rotated_mean=self.rotated_mean - baseline * self.rotated_ones)

    def scale_rewards(self, factor: ScalarLike) -> "Posterior":
        """Multiply every reward observed so far by a factor.

        Args:
            factor: The multiplier.

        Returns:
            The posterior for the scaled rewards. Its precision is unchanged.
        """
        return replace(self, rotated_mean=factor * self.rotated_mean)

    @property
    def mean(self) -> Float[Array, " size"]:
        """The posterior mean μ."""
        return self._unwhiten(jnp.zeros_like(self.rotated_mean))

    def variance(self, features: Float[Array, " size"]) -> Float[Array, ""]:
        """Compute the posterior variance of features·z, without the reward noise.

        Args:
            features: The feature vector x.

        Returns:
            xᵀΛ⁻¹x.
        """
        return jnp.square(solve_triangular(self.factor, features, trans="T")).sum()

    def sample(self, *, key: PRNGKeyArray) -> Float[Array, " size"]:
        """Sample z from the posterior, as in Thompson sampling.

        Args:
            key: Random key.

        Returns:
            μ + R⁻¹ε, with ε standard normal.
        """
        return self._unwhiten(jax.random.normal(key, self.rotated_mean.shape))

    def select_ucb_task(
        self,
        successor_features: Callable[[Array], Float[Array, "ensemble size"]],
        optimism: float = 1.0,
        candidates: int = 128,
        *,
        key: PRNGKeyArray,
    ) -> Float[Array, " size"]:
        """Select the z whose policy has the highest upper confidence bound (UCB).

        The bound is the minimum of S·μ + b·√(SᵀΛ⁻¹S) over the ensemble's estimates S. Candidates
        are uniform in ‖z − μ‖_Λ ≤ 2b.

        Args:
            successor_features: Function from a task z to an ensemble's estimates S for its policy.
            optimism: b, the width of the bound in standard deviations.
            candidates: Number of tasks to compare.
            key: Random key.

        Returns:
            The best candidate.
        """
        mean = self.mean

        def compute_upper_bound(task: Array) -> Array:
            estimates = successor_features(task)
            std = jnp.sqrt(jax.vmap(self.variance)(estimates))
            return ((estimates * mean[None]).sum(axis=1) + optimism * std).min()

        unit_ball_samples = jax.random.ball(key, len(mean), shape=(candidates,))
        tasks = jax.vmap(self._unwhiten)(2 * optimism * unit_ball_samples)
        return tasks[jax.vmap(compute_upper_bound)(tasks).argmax()]

    def _unwhiten(self, offset: Float[Array, " size"]) -> Float[Array, " size"]:
        return solve_triangular(self.factor, self.rotated_mean + offset)
