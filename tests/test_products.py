from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from toolkit.nn import MLP, with_precision
from toolkit.nn.products import has_fast_bfloat16, multiply

multiply_bfloat16 = partial(multiply, bfloat16=True)


def multiply_float32(x, weight):
    return jnp.matmul(x, weight, precision="highest")


def sample_small_integers(key, *shapes):
    """Sample integers that bfloat16 represents exactly, so that both products are exact."""
    keys = jax.random.split(key, len(shapes))
    return [1.0 * jax.random.randint(k, s, -4, 5) for k, s in zip(keys, shapes, strict=True)]


@pytest.mark.parametrize("inner_axes", [(0, None), (None, 0), (0, 0), (1, 2)])
@pytest.mark.parametrize("outer_axes", [(0, None), (None, 0), (0, 0)])
@pytest.mark.parametrize("product", [multiply, multiply_bfloat16], ids=["float32", "bfloat16"])
def test_multiply_matches_matmul_under_nested_vmap(product, inner_axes, outer_axes, key):
    shapes = [[5], [5, 7]]
    for axes, size in ((inner_axes, 3), (outer_axes, 2)):
        for shape, axis in zip(shapes, axes, strict=True):
            if axis is not None:
                shape.insert(axis, size)
    x, weight, cotangent = sample_small_integers(key, *shapes, (2, 3, 7))

    def compute_value_and_vjp(product):
        value, vjp_fn = jax.vjp(jax.vmap(jax.vmap(product, inner_axes), outer_axes), x, weight)
        return value, *vjp_fn(cotangent)

    for actual, expected in zip(
        jax.jit(compute_value_and_vjp, static_argnums=0)(product),
        compute_value_and_vjp(multiply_float32),
        strict=True,
    ):
        np.testing.assert_array_equal(actual, expected)


def test_multiply_differentiates_a_batch_without_vmap():
    gradient = jax.grad(lambda weight: multiply(jnp.ones((4, 5, 2)), weight).sum())(
        jnp.ones((2, 3))
    )
    np.testing.assert_array_equal(gradient, np.full((2, 3), 20.0))


def test_multiply_keeps_precision_of_enclosing_context():
    def compute_gradient(weight):
        with jax.default_matmul_precision("highest"):
            return jax.grad(lambda weight: multiply(jnp.ones(2), weight).sum())(weight)

    assert "HIGHEST" in jax.jit(compute_gradient).lower(jnp.ones((2, 3))).as_text()


def test_multiply_bfloat16_accumulates_gradient_in_float32():
    def compute_loss(weight):
        return jax.vmap(multiply_bfloat16, (0, None))(jnp.ones((1001, 2)), weight).sum()

    np.testing.assert_array_equal(jax.grad(compute_loss)(jnp.ones((2, 3))), np.full((2, 3), 1001.0))


@pytest.mark.skipif(
    jax.default_backend() != "cpu" or not has_fast_bfloat16(),
    reason="requires a CPU with bfloat16 instructions",
)
def test_multiply_bfloat16_compiles_to_bfloat16_in_both_passes(key):
    def compute_loss(model, xs):
        return jnp.square(jax.vmap(model)(xs)).sum()

    model = with_precision(MLP([256, 256, 256], key=key), "bfloat16")
    program = jax.jit(jax.grad(compute_loss)).lower(model, jnp.ones((256, 256))).compile().as_text()
    products = [part for part in program.split("\n\n") if " dot(" in part]
    assert len(products) == 5 and all(part.count("= bf16[") == 2 for part in products)


@pytest.mark.parametrize(
    ("precision", "expected_flags"),
    [
        ("float32", [False, False, False, False]),
        ("bfloat16", [False, True, True, False]),
        ("auto", [False, False, has_fast_bfloat16(), False]),
    ],
)
def test_with_precision_converts_only_wide_layers(precision, expected_flags, key):
    model = MLP([3, 64, 256, 256, 2], key=key)
    converted = with_precision(with_precision(model, "bfloat16"), precision)
    assert [layer.bfloat16 for layer in converted.layers] == expected_flags
    assert not any(layer.bfloat16 for layer in model.layers)
    np.testing.assert_allclose(converted(jnp.ones(3)), model(jnp.ones(3)), atol=2e-3)
