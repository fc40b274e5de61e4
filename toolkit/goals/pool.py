"""A buffer of precomputed goals, replayed with priority for rare ones."""

from typing import override

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from toolkit.data import Trajectories
from toolkit.errors import require
from toolkit.goals.sources import AbstractGoals, Goals, Indices, nearest

REGION_COUNT = 128
CANDIDATE_COUNT = 16
_FILL_BATCH_SIZE = 1024
_WEIGHT_SAMPLE_COUNT = 1024


class GoalPool(AbstractGoals):
    """A buffer of transitions with goals from an expensive source. Create one with `fill`.

    `relabel` ignores the indices that it is given, and returns as many entries of the pool. The
    dataset's states are split into 128 regions. Samples are distributed as if each were chosen
    among 16 random entries, in inverse proportion to the number of entries with the same start and
    goal regions. Distant goals are thus trained on more often. The choice ignores the action, so
    the optimal policy is unchanged.

    >>> from toolkit.goals import HindsightGoals
    >>> data, key = Trajectories.from_arrays([0.0, 7.0], [1.0, 1.0], [0, 1]), jax.random.key(0)
    >>> pool = GoalPool.fill(HindsightGoals(data), data, 100, key=key)
    >>> pool.relabel(jnp.array([0]), key=key)[1].tolist()
    [[7.0]]

    Attributes:
        source: The source that filled the pool.
        rows: Each entry's dataset index. Entries with the same pair of regions are contiguous.
        goals: Each entry's goal.
        offsets: The index of each pair of regions' first entry, and then the number of entries.
        cumulative_weights: The cumulative sum of the pairs' unnormalised probabilities.
    """

    source: AbstractGoals
    rows: Int[Array, " size"]
    goals: Float[Array, "size goal_size"]
    offsets: Int[Array, " offsets"]
    cumulative_weights: Float[Array, " pairs"]

    @staticmethod
    @eqx.filter_jit
    def fill(
        source: AbstractGoals,
        data: Trajectories,
        size: int,
        columns: tuple[int, ...] | None = None,
        favour_rare: bool = True,
        *,
        key: PRNGKeyArray,
    ) -> "GoalPool":
        """Create a pool by sampling from a source.

        Args:
            source: The source of the goals.
            data: The dataset that `source` indexes.
            size: Number of entries, rounded up to a multiple of 1,024.
            columns: Indices of the state columns that make up a goal, or None for all.
            favour_rare: Whether to prioritise rare pairs of regions. If false, sampling is uniform.
            key: Random key.

        Returns:
            The filled pool.
        """
        require(size >= 1, f"the goal pool's size must be at least 1; got {size}")
        centre_key, key = jax.random.split(key)
        normalize = jax.vmap(data.fit_normalizer().select(columns))
        states = data.observations if columns is None else data.observations[:, jnp.array(columns)]
        starts = data.sample_rows(4096, key=centre_key)
        centres = _select_farthest_points(normalize(states[jnp.append(starts, data.last[starts])]))

        def assign_regions(states: Goals) -> Indices:
            return nearest(centres, normalize(states))

        def sample_batch(key: PRNGKeyArray) -> tuple[Indices, Goals, Indices]:
            index_key, key = jax.random.split(key)
            indices = data.sample_rows(_FILL_BATCH_SIZE, key=index_key)
            indices, goals = source.relabel(indices, key=key)
            return (
                indices,
                goals,
                REGION_COUNT * assign_regions(states[indices]) + assign_regions(goals),
            )

        batches = jax.lax.map(sample_batch, jax.random.split(key, -(-size // _FILL_BATCH_SIZE)))
        indices, goals, region_pairs = (jax.lax.collapse(part, 0, 2) for part in batches)
        if not favour_rare:
            return GoalPool(source, indices, goals, jnp.array([0, len(indices)]), jnp.ones(1))
        counts, order = jnp.bincount(region_pairs, length=REGION_COUNT**2), region_pairs.argsort()
        weights = _estimate_pair_weights(counts, region_pairs, jax.random.fold_in(centre_key, 1))
        offsets = jnp.cumulative_sum(counts, include_initial=True)
        return GoalPool(source, indices[order], goals[order], offsets, weights.cumsum())

    @override
    def __call__(self, rows: Indices, *, key: PRNGKeyArray) -> Goals:
        """Sample new goals from `source`, since the pool may hold none for these transitions.

        Args:
            rows: Dataset indices of the transitions.
            key: Random key.

        Returns:
            One goal for each index.
        """
        return self.source(rows, key=key)

    @override
    def relabel(self, rows: Indices, *, key: PRNGKeyArray) -> tuple[Indices, Goals]:
        pair_key, entry_key = jax.random.split(key)
        thresholds = (1 - jax.random.uniform(pair_key, rows.shape)) * self.cumulative_weights[-1]
        pairs = jnp.searchsorted(self.cumulative_weights, thresholds)
        entries = jax.random.randint(
            entry_key, rows.shape, self.offsets[pairs], self.offsets[pairs + 1]
        )
        return self.rows[entries], self.goals[entries]


def _estimate_pair_weights(
    counts: Int[Array, " pairs"], region_pairs: Int[Array, " size"], key: PRNGKeyArray
) -> Float[Array, " pairs"]:
    """Return each pair's unnormalised probability of being chosen among `CANDIDATE_COUNT` entries.

    An entry of weight w = 1 / count is chosen with probability E[w / (w + S)], where S is the total
    weight of the other candidates.
    """
    other_pairs = jax.random.choice(key, region_pairs, (_WEIGHT_SAMPLE_COUNT, CANDIDATE_COUNT - 1))
    other_weights = (1 / counts[other_pairs]).sum(axis=1)
    return counts * (1 / (1 + jnp.outer(counts, other_weights))).mean(axis=1)


def _select_farthest_points(points: Float[Array, "points size"]) -> Float[Array, "regions size"]:
    """Return `REGION_COUNT` points, each the farthest from those before it (Gonzalez, 1985)."""

    def select_point(min_distances: Array, _: None) -> tuple[Array, Array]:
        point = points[min_distances.argmax()]
        return jnp.minimum(min_distances, jnp.square(points - point[None]).sum(axis=1)), point

    return jax.lax.scan(select_point, jnp.full(len(points), jnp.inf), length=REGION_COUNT)[1]
