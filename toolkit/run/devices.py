"""Device placement: devices are partitioned by seed, and each seed's batches are sharded."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import AxisType, Mesh
from jaxtyping import Array, PRNGKeyArray, PyTree

from toolkit.data import Trajectories
from toolkit.errors import require

SEEDS, BATCH = "seeds", "batch"


def spread(batch: PyTree) -> PyTree:
    """Shard a batch, and so the computation on it, over a seed's devices.

    Outside an update, it does nothing.

    Args:
        batch: A PyTree of arrays, whose first axis is the batch.

    Returns:
        The same values, with a sharding constraint.
    """
    if jax.sharding.get_abstract_mesh().shape.get(BATCH, 1) == 1:
        return batch
    return jax.lax.with_sharding_constraint(batch, jax.P(BATCH))


@jax.custom_batching.custom_vmap
def in_step(count: Array) -> Array:
    """Mark a value, such as a count of updates, as equal for all the seeds that train together.

    A `jax.lax.cond` on it then stays a branch. Under `vmap` it would otherwise run both sides.

    Args:
        count: A value that is equal for all seeds.

    Returns:
        The same value. Under `vmap` it is the first seed's, unbatched.
    """
    return count


in_step.def_vmap(lambda size, batched, count: (count[0], False))


def when[State](
    due: Array, work: Callable[[State, PRNGKeyArray], State], state: State, *, key: PRNGKeyArray
) -> State:
    """Update a state conditionally, without copying its buffers.

    This is a loop of zero or one iterations, which updates a buffer in place where a branch would
    copy it. XLA hoists loop-invariant code, which would then run even if `due` is false. So the key
    formally depends on the iteration index.

    Args:
        due: A boolean scalar, equal for all seeds.
        work: `work(state, key)` returns a state of the same structure.
        state: Any PyTree.
        key: Random key for `work`.

    Returns:
        `work(state, key)` if `due` is true, and otherwise `state`.
    """

    arrays, static = eqx.partition(state, eqx.is_array)

    def run_iteration(index: Array, arrays: State) -> State:
        iteration_key = jax.lax.select(index == 0, key, jax.random.fold_in(key, index))
        return eqx.filter(work(eqx.combine(arrays, static), iteration_key), eqx.is_array)

    return eqx.combine(
        jax.lax.fori_loop(0, in_step(due).astype(int), run_iteration, arrays), static
    )


def make_mesh(seeds: int) -> Mesh:
    """Arrange the devices of all processes in a mesh.

    Args:
        seeds: Number of seeds that train together.

    Returns:
        A mesh with the axes `SEEDS`, of size gcd(`seeds`, device count), and `BATCH`.
    """
    groups = math.gcd(seeds, jax.device_count())
    devices = np.reshape(jax.devices(), (groups, -1))
    return Mesh(devices, (SEEDS, BATCH), axis_types=(AxisType.Auto,) * 2)


def get_seed_partition(seeds: int) -> jax.P:
    """Return the partition spec that `distribute` uses for `seeds` seeds."""
    return jax.P(SEEDS) if seeds > 1 else jax.P()


def distribute(trees: Sequence[PyTree], mesh: Mesh) -> PyTree:
    """Copy the seeds' trees to the devices.

    Args:
        trees: One PyTree for each seed. They may differ only in their arrays.
        mesh: Result of `make_mesh`.

    Returns:
        One seed's tree, replicated, or several seeds' trees, stacked and sharded by seed.
    """
    sharding = jax.NamedSharding(mesh, get_seed_partition(len(trees)))

    def put_on_devices(*leaves: Any) -> Any:
        if not eqx.is_array(leaves[0]):
            require(all(leaf == leaves[0] for leaf in leaves), "seeds may differ only in arrays")
            return leaves[0]
        require(len({leaf.shape for leaf in leaves}) == 1, "seeds' arrays must have equal shapes")
        stack = np.stack([to_data(leaf) for leaf in leaves])
        host_array = stack if len(trees) > 1 else stack[0, ...]
        return from_data(
            jax.make_array_from_callback(host_array.shape, sharding, host_array.__getitem__),
            leaves[0],
        )

    return jax.tree.map(put_on_devices, *_pad_datasets(trees))


def distribute_inputs(trees: Sequence[PyTree], mesh: Mesh) -> tuple[PyTree, PyTree]:
    """Apply `distribute` to read-only inputs.

    An array that all the seeds share, or that a tree holds twice, is not copied for each.

    Args:
        trees: One PyTree for each seed. They may differ only in their arrays.
        mesh: Result of `make_mesh`.

    Returns:
        The distributed tree, and its `vmap` axes: 0 for a stacked array, and otherwise None.
    """
    trees, distributed = _pad_datasets(trees), {}

    def get_distinct(leaves: Sequence[Any]) -> Sequence[Any]:
        return leaves[:1] if all(leaf is leaves[0] for leaf in leaves) else leaves

    def get_axis(*leaves: Any) -> int | None:
        return 0 if eqx.is_array(leaves[0]) and len(get_distinct(leaves)) > 1 else None

    def put_on_devices(*leaves: Any) -> Any:
        distinct_leaves = get_distinct(leaves)
        if (cache_key := tuple(map(id, distinct_leaves))) not in distributed:
            distributed[cache_key] = (
                distinct_leaves[0]
                if len(distinct_leaves) == mesh.size == 1
                else distribute(distinct_leaves, mesh)
            )
        return distributed[cache_key]

    return jax.tree.map(put_on_devices, *trees), jax.tree.map(get_axis, *trees)


def gather(tree: PyTree, seeds: int) -> list[PyTree]:
    """Invert `distribute`. Every process must call it.

    Args:
        tree: A distributed tree.
        seeds: Number of seeds that train together.

    Returns:
        A copy of each seed's tree, on this process's first device.
    """

    def copy_leaf(leaf: Array) -> list[Array]:
        data = to_data(leaf)
        if seeds == jax.device_count() == 1 and jax.default_backend() != "cpu":
            # Not by way of the host: a replay can be gigabytes.
            return [from_data(jnp.copy(data.addressable_data(0)), leaf)]
        host_array = np.array(
            data if data.is_fully_addressable else process_allgather(data, tiled=True)
        )
        return [from_data(part, leaf) for part in (host_array if seeds > 1 else [host_array])]

    leaves, structure = jax.tree.flatten(tree)
    columns = [copy_leaf(leaf) if eqx.is_array(leaf) else [leaf] * seeds for leaf in leaves]
    return [structure.unflatten([column[seed] for column in columns]) for seed in range(seeds)]


def to_data(leaf: Any) -> Any:
    """Convert a random key to its raw data, for NumPy. Any other array is returned unchanged."""
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf


def from_data(data: Any, like: Any) -> Array:
    """Invert `to_data`.

    Args:
        data: Result of `to_data`.
        like: The original array, which determines whether the result is a random key.

    Returns:
        A JAX array or a random key.
    """
    array = jnp.asarray(data)
    return jax.random.wrap_key_data(array, dtype=like.dtype) if _is_key(like) else array


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _pad_datasets(trees: Sequence[PyTree]) -> Sequence[PyTree]:
    """Pad each seed's datasets to the longest."""

    def is_data(node: Any) -> bool:
        return isinstance(node, Trajectories)

    if len(trees) == 1:
        return trees
    nodes = jax.tree.leaves(list(trees), is_data)
    rows = max((len(node.last) for node in nodes if is_data(node)), default=0)
    return jax.tree.map(lambda x: x.padded(rows) if is_data(x) else x, list(trees), is_leaf=is_data)
