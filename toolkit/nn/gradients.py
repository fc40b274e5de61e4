"""Gradient control for whole modules."""

import equinox as eqx
import jax
from jaxtyping import PyTree


def stop_gradient(tree: PyTree) -> PyTree:
    """Stop gradients at every array leaf of a PyTree.

    Unlike `jax.lax.stop_gradient`, it accepts leaves that are not arrays, such as the activation
    function of an `eqx.nn.MLP`.

    >>> jax.grad(lambda x: x * stop_gradient((x, jax.nn.relu))[0])(3.0).item()
    3.0

    Args:
        tree: Any PyTree, such as a target network.

    Returns:
        A PyTree with the same structure and values. Leaves that are not arrays are unchanged.
    """
    return jax.tree.map(
        lambda leaf: jax.lax.stop_gradient(leaf) if eqx.is_array(leaf) else leaf, tree
    )
