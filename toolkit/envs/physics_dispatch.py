"""Selecting a function by the platform that a program is compiled for.

`jax.lax.platform_dependent` traces every branch, and tracing MJX takes seconds. The primitive here
traces a branch only when it is lowered for that branch's platform.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jaxtyping import PyTree


def update_by_platform[State](
    state: State,
    inputs: PyTree,
    *,
    cpu: Callable[[State, PyTree], State],
    default: Callable[[State, PyTree], State],
) -> State:
    """Apply `cpu` on a CPU and `default` on any other platform. Gradients are stopped.

    Args:
        state: A PyTree of arrays.
        inputs: A PyTree of arrays. The functions must not close over traced values.
        cpu: `cpu(state, inputs)` returns a state with the same shapes and dtypes.
        default: Likewise.

    Returns:
        The new state.
    """
    leaves, structure = jax.tree.flatten(jax.lax.stop_gradient((state, inputs)))
    state_structure = jax.tree.structure(state)

    def call_flat(function: Callable[[State, PyTree], State], *leaves: Any) -> list[Any]:
        return jax.tree.leaves(function(*structure.unflatten(leaves)))

    results = _PRIMITIVE.bind(
        *leaves,
        state_count=state_structure.num_leaves,
        cpu=partial(call_flat, cpu),
        default=partial(call_flat, default),
    )
    return state_structure.unflatten(results)


def _infer_types(*types: Any, state_count: int, **_: Any) -> Sequence[Any]:
    return types[:state_count]


def _apply_vmap(
    axis_data: Any, leaves: Sequence[Any], axes: Sequence[Any], *, state_count: int, **branches: Any
) -> tuple[Sequence[Any], Sequence[Any]]:
    """The state gains a leading axis. Inputs that the batch shares stay unbatched."""
    if all(axis is None for axis in axes):
        return _PRIMITIVE.bind(*leaves, state_count=state_count, **branches), [None] * state_count
    state = [
        batching.bdim_at_front(leaf, axis, axis_data.size, axis_data.explicit_mesh_axis)
        for leaf, axis in zip(leaves[:state_count], axes, strict=False)
    ]
    in_axes = (*[0] * state_count, *axes[state_count:])
    branches = {name: jax.vmap(branch, in_axes) for name, branch in branches.items()}
    results = _PRIMITIVE.bind(*state, *leaves[state_count:], state_count=state_count, **branches)
    return results, [0] * state_count


def _lower_branch(name: str, context: Any, *operands: Any, **parameters: Any) -> Any:
    return mlir.lower_fun(parameters[name], multiple_results=True)(context, *operands)


def _run_eagerly(*leaves: Any, **parameters: Any) -> Any:
    with jax.disable_jit(False):
        return jax.jit(partial(_PRIMITIVE.bind, **parameters))(*leaves)


_PRIMITIVE = Primitive("update_by_platform")
_PRIMITIVE.multiple_results = True
_PRIMITIVE.def_impl(_run_eagerly)
_PRIMITIVE.def_abstract_eval(_infer_types)
batching.fancy_primitive_batchers[_PRIMITIVE] = _apply_vmap
mlir.register_lowering(_PRIMITIVE, partial(_lower_branch, "cpu"), platform="cpu")
mlir.register_lowering(_PRIMITIVE, partial(_lower_branch, "default"))
