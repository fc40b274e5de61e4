"""The matrix product of a dense layer, with a fast backward pass on a CPU, and optional bfloat16.

On a CPU, XLA's fast kernels need a row-major left operand, which a weight's gradient xᵀ·g lacks.
And casting a layer's inputs to bfloat16 would also round its gradients. So the product is a
primitive, whose differentiation and batching rules bind the same primitive.
"""

import math
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.experimental.layout import Layout, with_layout_constraint
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Float

BFLOAT16 = "bfloat16_operands"  # a `precision` of the primitive, beside those of `jnp.matmul`
_product = Primitive("dense_product")  # (*stack, rows, inner) × (*stack, inner, columns)


def multiply(
    x: Float[Array, "*batch inner"],
    weight: Float[Array, "inner columns"],
    *,
    bfloat16: bool = False,
) -> Float[Array, "*batch columns"]:
    """Compute `x @ weight`. Under `vmap` and `grad`, each pass is one matrix product.

    >>> multiply(jnp.array([1.001, 256.0]), jnp.ones((2, 1)), bfloat16=True).tolist()
    [257.0]

    Args:
        x: Input vector, or a batch of them.
        weight: Matrix with one row per entry of `x`.
        bfloat16: Whether to round the operands to bfloat16. Sums are then in float32.

    Returns:
        The product.
    """
    dtype = jnp.float32 if bfloat16 else jnp.result_type(x, weight)
    factors = (
        jnp.asarray(x, dtype).reshape(math.prod(x.shape[:-1]), x.shape[-1]),
        jnp.asarray(weight, dtype),
    )
    precision = BFLOAT16 if bfloat16 else jax.config.values["jax_default_matmul_precision"]
    product = _product.bind(*factors, precision=precision, is_left_transposed=False)
    return product.reshape(*x.shape[:-1], weight.shape[-1])


def has_fast_bfloat16() -> bool:
    """Check whether the default JAX backend has bfloat16 instructions.

    Returns:
        True on an accelerator, or on a CPU whose `/proc/cpuinfo` lists bfloat16 instructions.
    """
    cpuinfo = Path("/proc/cpuinfo")
    return jax.default_backend() != "cpu" or (cpuinfo.exists() and "bf16" in cpuinfo.read_text())


def _multiply(left: Array, right: Array, *, precision: str | None, **_: Any) -> Array:
    if precision != BFLOAT16:
        return jnp.matmul(left, right, precision=precision)
    left, right = left.astype(jnp.bfloat16), right.astype(jnp.bfloat16)
    return jnp.matmul(left, right, preferred_element_type=jnp.float32)


def _multiply_on_cpu(
    left: Array, right: Array, *, precision: str | None, is_left_transposed: bool
) -> Array:
    """Keep XLA from fusing a transpose that its fast kernel for `precision` does not support."""
    row_major = partial(with_layout_constraint, layouts=Layout(tuple(range(left.ndim))))
    if precision == BFLOAT16:
        left, right = row_major(left.astype(jnp.bfloat16)), row_major(right.astype(jnp.bfloat16))
    elif is_left_transposed:
        # The barrier keeps the activations' kernel out of the transpose, where it is far slower.
        left = row_major(jax.lax.optimization_barrier(left.mT).mT)
    else:
        return _multiply(left, right, precision=precision)
    return row_major(_multiply(left, right, precision=precision))


def _infer_shape(left: ShapedArray, right: ShapedArray, **_: Any) -> ShapedArray:
    return left.update(shape=(*left.shape[:-1], right.shape[-1]), weak_type=False)


def _apply_batching_rule(factors: Any, axes: Any, **parameters: Any) -> tuple[Array, int]:
    (left, right), (left_axis, right_axis) = factors, axes
    bind = partial(_product.bind, **parameters)
    if right_axis is None:  # fold the batch axis into the rows
        left = jnp.moveaxis(left, left_axis, -3)
        result = bind(jax.lax.collapse(left, left.ndim - 3, left.ndim - 1), right)
        return result.reshape(*left.shape[:-1], right.shape[-1]), left.ndim - 3
    if left_axis is None:  # fold the batch axis into the rows of the transposed product
        right = jnp.moveaxis(right, right_axis, 0)
        result, axis = _apply_batching_rule((right.mT, left.mT), (0, None), **parameters)
        return result.mT, axis
    return bind(jnp.moveaxis(left, left_axis, 0), jnp.moveaxis(right, right_axis, 0)), 0


def _transpose_left(cotangent: Array, _: Any, right: Array, **parameters: Any) -> Array:
    return _product.bind(cotangent, right.mT, **parameters | {"is_left_transposed": False})


def _transpose_right(cotangent: Array, left: Array, _: Any, **parameters: Any) -> Array:
    return _product.bind(left.mT, cotangent, **parameters | {"is_left_transposed": True})


_product.def_impl(jax.jit(_multiply, static_argnames=("precision", "is_left_transposed")))
_product.def_abstract_eval(_infer_shape)
mlir.register_lowering(_product, mlir.lower_fun(_multiply, multiple_results=False))
mlir.register_lowering(_product, mlir.lower_fun(_multiply_on_cpu, multiple_results=False), "cpu")
batching.primitive_batchers[_product] = _apply_batching_rule
ad.defbilinear(_product, _transpose_left, _transpose_right)
