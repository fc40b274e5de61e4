from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import fit_model, perturb_weights, run_stepwise

from toolkit.errors import InputError
from toolkit.nn import GRU, MLP, Lookup, Pooling, RunningMoments, Transformer, symlog, to_sphere

MODELS = {
    "gru": partial(GRU, 8),
    "transformer": partial(Transformer, 8, 2, 2, window=4),
    "lookup": partial(Lookup, 8, window=4),
    "pooling": partial(Pooling, 8),
}


@pytest.mark.parametrize("length", [3, 8, 23])
@pytest.mark.parametrize("make_model", MODELS.values(), ids=MODELS)
def test_step_matches_whole_sequence(make_model, length, key):
    model = perturb_weights(jax.jit(lambda: make_model(key=key))(), key)
    batch = jax.random.normal(key, (3, length, 8))
    sequence_outputs, step_outputs = (
        jax.jit(jax.vmap(f))(batch) for f in (model, partial(run_stepwise, model))
    )
    np.testing.assert_allclose(step_outputs, sequence_outputs, atol=2e-5)


@pytest.mark.parametrize(
    ("name", "first_input_index"), [("gru", 0), ("transformer", 12 - 2 * 3), ("lookup", 12 - 3 - 3)]
)
def test_output_depends_only_on_past_inputs_in_window(name, first_input_index, key):
    model = perturb_weights(jax.jit(lambda: MODELS[name](key=key))(), key)
    gradient = jax.jit(jax.grad(lambda xs: model(xs)[12, 0]))(jax.random.normal(key, (20, 8)))
    assert np.flatnonzero(np.any(gradient, axis=1)).tolist() == list(range(first_input_index, 13))


def test_gru_custom_jvp_matches_autodiff(key):
    model, xs = perturb_weights(GRU(8, key=key), key), jax.random.normal(key, (9, 8))

    def compute_derivatives(apply_model):
        def compute_loss(model, xs):
            return jnp.sin(apply_model(model, xs)).sum()

        gradients = jax.grad(compute_loss, (0, 1))(model, xs)
        return gradients, jax.jvp(compute_loss, (model, xs), (model, xs))

    custom, automatic = (
        jax.jit(partial(compute_derivatives, apply_model))()
        for apply_model in (GRU.__call__, run_stepwise)
    )
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-4), custom, automatic)


def test_lookup_retrieves_successor_of_repeated_symbol(key):
    def compute_errors(networks, key):
        """Return the prediction errors on a random permutation of six symbols, repeated twice."""
        embed, lookup, predict = networks
        symbols = jax.nn.one_hot(jnp.tile(jax.random.permutation(key, 6), 2), 6)
        predictions = jax.vmap(predict)(lookup(jax.vmap(embed)(symbols[:-1])))
        return jnp.square(predictions - symbols[1:]).sum(axis=1)

    def compute_mean_errors(networks, key):
        return jax.vmap(compute_errors, (None, 0))(networks, jax.random.split(key, 16)).mean(axis=0)

    networks = MLP([6, 16], key=key), Lookup(16, key=key), MLP([16, 6], key=key)
    networks = fit_model(
        lambda networks, _, key: compute_mean_errors(networks, key).mean(), networks, 500, key
    )
    final_errors = jax.jit(compute_mean_errors)(networks, jax.random.key(1))
    assert final_errors[0] > 0.7 and final_errors[6:].max() < 0.05  # chance level is 0.8


def test_transformer_positions_are_relative_and_ordered(key):
    model = eqx.filter_jit(jax.jit(lambda: Transformer(8, 1, 2, window=4, key=key))())
    xs = jax.random.normal(key, (4, 8))
    np.testing.assert_allclose(model(jnp.tile(xs, (50, 1)))[-1], model(xs)[-1], atol=1e-4)
    assert np.abs(model(xs[jnp.array([1, 0, 2, 3])])[-1] - model(xs)[-1]).max() > 1e-3


def test_transformer_rejects_width_not_divisible_by_heads(key):
    with pytest.raises(InputError, match="width 10"):
        Transformer(10, heads=4, key=key)


def test_running_moments_match_exponentially_weighted_moments():
    batches = np.random.default_rng(0).normal(1000, 2, (30, 5)) + np.arange(30)[:, None]
    moments = RunningMoments.start()
    for batch in batches:
        moments = moments.update(jnp.asarray(batch), 0.1)
    weights = np.repeat(0.9 ** np.arange(30)[::-1], 5)
    assert moments.mean == pytest.approx(np.average(batches.ravel(), weights=weights), rel=1e-6)
    assert moments.variance == pytest.approx(
        np.cov(batches.ravel(), aweights=weights, ddof=0), 1e-3
    )


def test_symlog_and_to_sphere_match_formulas_and_are_differentiable_at_zero():
    np.testing.assert_allclose(symlog(jnp.array([1 - np.e, 0.0])), [-1, 0], atol=1e-6)
    assert jax.grad(symlog)(jnp.array(0.0)) == 1
    np.testing.assert_allclose(to_sphere(jnp.array([0.0, 0.0, 0.0, -7.0])), [0, 0, 0, -2], 1e-6)
    assert np.isfinite(jax.jacobian(to_sphere)(jnp.zeros(2))).all()
