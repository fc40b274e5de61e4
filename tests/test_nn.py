import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from toolkit.nn import LayerNorm, Linear, Standardizer, embed_sinusoidal, fourier_features, mish


def test_mish_and_its_gradient_match_the_definition():
    x = jnp.concatenate([jnp.linspace(-30, 30, 601), jnp.array([-1e4, 1e4])])
    for transform in (lambda f: f, lambda f: jax.vmap(jax.grad(f))):
        np.testing.assert_allclose(transform(mish)(x), transform(jax.nn.mish)(x), 1e-5, 2e-5)


def test_fourier_features_and_their_gradient_match_sines_and_cosines():
    x = np.linspace(-4, 4, 1001, dtype=np.float32)
    angles = np.outer([0.5, 3.0], x.astype(float)).ravel()
    features, derivatives = jax.jvp(
        lambda x: fourier_features(x, [0.5, 3.0]), (jnp.asarray(x),), (jnp.ones(1001),)
    )
    np.testing.assert_allclose(features, np.r_[x, np.sin(angles), np.cos(angles)], atol=5e-6)
    frequencies = np.repeat([0.5, 3.0], 1001)
    expected = np.r_[np.ones(1001), frequencies * np.cos(angles), -frequencies * np.sin(angles)]
    np.testing.assert_allclose(derivatives, expected, atol=1e-4)


def test_embed_sinusoidal_matches_formula():
    expected = [np.cos(2), np.cos(0.02), np.sin(2), np.sin(0.02)]
    np.testing.assert_allclose(embed_sinusoidal(2.0, 4), expected, atol=1e-6)


def test_layer_norm_starts_as_standardisation():
    np.testing.assert_allclose(LayerNorm(2)(jnp.array([1.0, 5.0])), [-1, 1], atol=1e-5)


def test_standardizer_handles_offsets_and_constant_columns():
    samples = np.random.default_rng(0).normal([1e4, 0.1], [2, 0], (100_000, 2)).astype(np.float32)
    normalizer = Standardizer.fit(jnp.asarray(samples))
    scaled = jax.vmap(normalizer)(jnp.asarray(samples))
    np.testing.assert_allclose(scaled.mean(axis=0), [0, 0], atol=1e-3)
    np.testing.assert_allclose(scaled.std(axis=0), [1, 0], atol=1e-3)
    np.testing.assert_allclose(jax.vmap(normalizer.invert)(scaled), samples, rtol=1e-6)


@pytest.mark.parametrize("shape", [(3, 5), (200, 130)])
def test_linear_starts_with_glorot_uniform_weights(shape, key):
    expected = jax.nn.initializers.glorot_uniform()(key, shape)
    np.testing.assert_allclose(Linear(*shape, key=key).weight, expected, rtol=1e-6)


def test_apply_to_halves_matches_call_on_concatenation(key):
    layer = eqx.tree_at(lambda layer: layer.bias, Linear(6, 4, key=key), jnp.arange(4.0))
    x = jax.random.normal(key, (6,))
    np.testing.assert_allclose(layer.apply_to_halves(x[:3], x[3:]), layer(x), atol=1e-6)
