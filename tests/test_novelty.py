from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_identical, fit_model, run_stepwise

from toolkit.novelty import E3B, NGU, RND, prediction_error

POINTS = np.random.default_rng(0).normal(size=(40, 3)).astype(np.float32)


@pytest.mark.parametrize("capacity", [12, 64])
def test_ngu_matches_its_formula_stepwise_and_whole(capacity):
    expected = np.zeros(40)
    for t in range(4, 40):
        nearest = np.sort(np.square(POINTS[max(t - capacity, 0) : t] - POINTS[t]).sum(axis=1))[:4]
        similarity = (0.1 / (np.maximum(nearest / 2 - 8e-3, 0) + 0.1)).sum()
        expected[t] = (similarity + 1e-3) ** -0.5
    ngu = NGU(3, capacity, 4, mean_distance=2.0, epsilon=0.1)
    for compute_bonuses in (ngu, partial(run_stepwise, ngu)):
        np.testing.assert_allclose(jax.jit(compute_bonuses)(POINTS + 50), expected, rtol=1e-3)


def test_ngu_is_zero_for_repeated_states_or_too_few_neighbours():
    bonuses = NGU(1, 32)(jnp.zeros((20, 1)).at[-1].set(100.0))
    assert not bonuses[:-1].any() and bonuses[-1] == pytest.approx(1e-3**-0.5, rel=1e-3)
    assert not NGU(3, 32)(jnp.asarray(POINTS[:5])).any()


def test_e3b_matches_its_formula_stepwise_and_whole():
    x = POINTS.astype(float)
    expected = [x[t] @ np.linalg.solve(0.1 * np.eye(3) + x[:t].T @ x[:t], x[t]) for t in range(40)]
    for compute_bonuses in (E3B(3), partial(run_stepwise, E3B(3))):
        np.testing.assert_allclose(jax.jit(compute_bonuses)(POINTS), expected, rtol=1e-4)


@pytest.mark.parametrize("bonus", [NGU(3, 64), E3B(3)], ids=["ngu", "e3b"])
def test_bonuses_have_finite_gradients_under_vmap(bonus):
    gradient = jax.jit(jax.grad(lambda xs: jax.vmap(bonus)(xs).sum()))(POINTS.reshape(2, 20, 3))
    assert np.isfinite(gradient).all() and np.any(gradient)


def test_rnd_bonus_decreases_only_on_training_data(key):
    initial = RND(3, [32, 8], key=key)
    trained = fit_model(
        lambda rnd, *_: jax.vmap(rnd)(jnp.asarray(POINTS)).mean(), initial, 500, key
    )
    assert trained(jnp.asarray(POINTS[0])) < trained(jnp.full(3, 8.0)) / 100
    assert_identical(trained.teacher, initial.teacher)


def test_prediction_error_is_one_minus_the_cosine():
    error = prediction_error(jnp.array([3.0, 0.0]), jnp.array([1.0, 1.0]))
    assert error == pytest.approx(1 - 0.5**0.5, abs=1e-6)


@pytest.mark.parametrize("scale", [1e-2, 1e3, 1e6])
def test_ngu_sequence_matches_steps_at_any_scale(scale, key):
    centres = jnp.tile(scale * jax.random.normal(key, (4, 16)), (15, 1))
    embeddings = centres + 0.03 * jax.random.normal(jax.random.fold_in(key, 1), centres.shape)
    ngu = NGU(16, 64)
    step_bonuses = jax.lax.scan(lambda carry, x: ngu.step(carry, x), ngu.start(), embeddings)[1]
    np.testing.assert_allclose(ngu(embeddings), step_bonuses, rtol=1e-3)
