from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import draw, fit_model
from hypothesis import given, settings
from hypothesis import strategies as st

from toolkit.critics import EnsembleCritic, TwoHot
from toolkit.policies import TanhGaussianPolicy

BINS = TwoHot(low=-400.0, high=600.0, size=64)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.floats(-2000, 2000, width=32))
def test_two_hot_round_trips_and_clips(value):
    code = BINS.encode(value)
    assert code.min() >= 0 and code.sum() == pytest.approx(1) and np.count_nonzero(code) <= 2
    assert BINS.decode(code) == pytest.approx(np.clip(value, -400, 600), abs=1e-3)


def test_two_hot_decode_is_linear():
    assert BINS.decode((BINS.encode(0.0) + BINS.encode(100.0)) / 2) == pytest.approx(50, abs=1e-3)


def test_ensemble_critic_starts_near_zero_and_learns_mean_target(key):
    def compute_loss(critic, _, key):
        action_key, key = jax.random.split(key)
        actions = jax.random.uniform(action_key, (128, 1), minval=-1, maxval=1)
        noisy = 100 * actions + 100 * jax.random.bernoulli(key, 0.5, (128, 1))
        targets = jnp.concatenate([noisy, -noisy], axis=1)
        return jax.vmap(partial(critic.loss, jnp.ones(1)))(actions, targets).mean()

    critic = EnsembleCritic(1, 1, BINS, [32, 32], heads=2, key=key)
    assert np.abs(critic(jnp.ones(1), jnp.zeros(1))).max() < 20
    values = fit_model(compute_loss, critic, 1500, key)(jnp.ones(1), jnp.array([0.5]))
    np.testing.assert_allclose(values, [[100, -100]] * 2, atol=5)


def make_constant_policy(mean, raw_log_std, key):
    policy = jax.tree.map(jnp.zeros_like, TanhGaussianPolicy(1, 1, [], key=key))
    return eqx.tree_at(lambda p: p.network.layers[0].bias, policy, jnp.array([mean, raw_log_std]))


def test_tanh_gaussian_matches_closed_form_density(key):
    policy, std = make_constant_policy(0.3, 0.0, key), np.exp(-1.5)
    pre_tanh = np.arctanh(draw(partial(policy, jnp.ones(1)), 20_000, key))
    np.testing.assert_allclose([pre_tanh.mean(), pre_tanh.std()], [0.3, std], atol=0.01)
    expected = jax.scipy.stats.norm.logpdf(np.arctanh(0.5), 0.3, std) - np.log(1 - 0.5**2)
    assert policy.log_prob(jnp.ones(1), jnp.array([0.5])) == pytest.approx(
        float(expected), abs=1e-4
    )


@pytest.mark.parametrize(("mean", "raw_log_std"), [(0.0, 10.0), (30.0, -10.0)])
def test_tanh_gaussian_is_finite_when_saturated(mean, raw_log_std, key):
    def sum_log_probs(policy):
        recorded = sum(policy.log_prob(jnp.ones(1), jnp.array([a])) for a in (-1.0, 1.0))
        return recorded + policy.sample(jnp.ones(1), key=key)[1]

    outputs = jax.jit(jax.value_and_grad(sum_log_probs))(
        make_constant_policy(mean, raw_log_std, key)
    )
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(outputs))
