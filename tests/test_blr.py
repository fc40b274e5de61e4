import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import draw
from hypothesis import given, settings
from hypothesis import strategies as st

from toolkit.blr import Posterior


@jax.jit
def update_sequentially(posterior, features, rewards):
    return jax.lax.scan(lambda b, row: (b.update(*row), None), posterior, (features, rewards))[0]


def make_regression_data(row_count, size, spread):
    rng = np.random.default_rng(0)
    features = (rng.normal(size=size) + spread * rng.normal(size=(row_count, size))).astype(
        np.float32
    )
    rewards = features @ rng.normal(size=size) + 0.1 * rng.normal(size=row_count)
    return features, rewards.astype(np.float32)


def compute_reference_posterior(features, rewards, precision, noise, decay):
    """Return the mean and precision in float64."""
    x, weights = features.astype(float), decay ** np.arange(len(rewards))[::-1] / noise**2
    matrix = precision * decay ** len(x) * np.eye(x.shape[1]) + x.T @ (weights[:, None] * x)
    return np.linalg.solve(matrix, x.T @ (weights * rewards)), matrix


@pytest.mark.parametrize(
    ("row_count", "size", "spread", "decay"),
    [(200, 8, 1.0, 1.0), (200, 8, 1.0, 0.9), (5000, 50, 1e-3, 1.0), (3, 50, 1.0, 1.0)],
    ids=["plain", "decay", "collinear", "few"],
)
def test_posterior_mean_and_samples_match_float64(row_count, size, spread, decay, key):
    features, rewards = make_regression_data(row_count, size, spread)
    mean, precision = compute_reference_posterior(features, rewards, 2.0, 0.1, decay)
    posterior = update_sequentially(Posterior.prior(size, 2.0, 0.1, decay), features, rewards)
    np.testing.assert_allclose(posterior.mean, mean, atol=2e-3)
    whitened = (draw(posterior.sample, 20_000, key) - mean) @ np.linalg.cholesky(precision)
    np.testing.assert_allclose(np.cov(whitened.T), np.eye(size), atol=0.05)
    np.testing.assert_allclose(whitened.mean(axis=0), 0, atol=0.05)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.integers(0, 2**31), st.floats(0.01, 100), st.floats(0.01, 100))
def test_update_matches_float64_in_any_order(seed, scale, precision):
    rng = np.random.default_rng(seed)
    features, rewards = rng.standard_normal((12, 4), "f4") * scale, rng.standard_normal(12, "f4")
    mean, matrix = compute_reference_posterior(features, rewards, precision, 0.5, 1.0)
    order = rng.permutation(12)
    posterior = update_sequentially(
        Posterior.prior(4, precision, 0.5), features[order], rewards[order]
    )
    np.testing.assert_allclose(posterior.mean, mean, atol=1e-4 * abs(mean).max())
    np.testing.assert_allclose(
        posterior.factor.T @ posterior.factor, matrix, atol=1e-5 * matrix.max()
    )


def test_update_with_decay_keeps_unobserved_directions_finite(key):
    features = jnp.tile(jnp.array([1.0, 0.0]), (5000, 1))
    posterior = update_sequentially(Posterior.prior(2, decay=0.9), features, jnp.full(5000, 3.0))
    np.testing.assert_allclose(posterior.mean, [3, 0], atol=1e-4)
    assert np.isfinite(jnp.square(posterior.sample(key=key))).all()


def test_update_with_gate_skips_uninformative_observations():
    # After n ones, xᵀΛ⁻¹x = 1 / (1 + n), which is under 0.22 from n = 4.
    posterior = update_sequentially(
        Posterior.prior(1, gate=math.log(1.22)), jnp.ones((50, 1)), jnp.ones(50)
    )
    assert posterior.mean[0] == pytest.approx(4 / 5)


def test_posterior_mean_is_differentiable_in_reward():
    derivative = jax.grad(
        lambda r: Posterior.prior(1, 1.0, 0.5).update(jnp.array([2.0]), r).mean[0]
    )
    assert derivative(3.0) == pytest.approx(8 / 17)


@pytest.mark.parametrize(("optimism", "expected_arm"), [(0.5, 0), (3.0, 1)])
def test_optimistic_selects_untried_arm_only_at_high_optimism(optimism, expected_arm, key):
    """Arm 0 has a known reward of 1, and arm 1 is untried. The policy for z pulls its best arm."""
    posterior = update_sequentially(
        Posterior.prior(2), jnp.tile(jnp.array([1.0, 0.0]), (400, 1)), jnp.ones(400)
    )
    task = posterior.select_ucb_task(
        lambda z: jax.nn.one_hot(z.argmax(), 2)[None], optimism, key=key
    )
    assert task.argmax() == expected_arm
    assert np.linalg.norm(posterior.factor @ (task - posterior.mean)) <= 2 * optimism + 1e-4


def test_subtract_baseline_matches_shifted_rewards():
    features, rewards = make_regression_data(20, 4, 1.0)
    shifted = update_sequentially(
        Posterior.prior(4, decay=0.9), features, rewards
    ).subtract_baseline(1.5)
    np.testing.assert_allclose(
        shifted.mean, compute_reference_posterior(features, rewards - 1.5, 1, 1, 0.9)[0], atol=1e-4
    )
