"""Compilation of functions that are called at every step of an environment."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, cast

import jax
import numpy as np

_ARRAY_TYPES = (jax.Array, np.ndarray, np.generic)


def jit_arrays[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """`equinox.filter_jit` with less overhead, for a function that returns only arrays.

    Args:
        function: Its arguments are any PyTrees. Leaves that are not arrays are static.

    Returns:
        The compiled function.
    """

    @partial(jax.jit, static_argnums=(0, 1))
    def call(structure: Any, static: tuple[tuple[int, Any], ...], leaves: list[Any]) -> Result:
        for index, leaf in static:
            leaves[index] = leaf
        args, kwargs = structure.unflatten(leaves)
        return cast(Any, function)(*args, **kwargs)

    @wraps(function)
    def wrapper(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        leaves, structure = jax.tree.flatten((args, kwargs))
        # `isinstance` is slow for `jax.Array`, so it is checked once for each type.
        examples = {type(leaf): leaf for leaf in leaves}
        static_types = {
            kind for kind, leaf in examples.items() if not isinstance(leaf, _ARRAY_TYPES)
        }
        static = tuple((i, leaf) for i, leaf in enumerate(leaves) if type(leaf) in static_types)
        for index, _ in static:
            leaves[index] = None
        return call(structure, static, leaves)

    return wrapper
