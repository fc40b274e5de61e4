"""Cluster-Aug (Ghugare et al., 2024): goals from one stitch between nearby states."""

from typing import override

import jax
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray
from scipy.cluster.vq import kmeans, vq

from toolkit.data import Trajectories
from toolkit.errors import require
from toolkit.goals.sources import AbstractGoals, Goals, Indices, nearest
from toolkit.nn import Standardizer
from toolkit.samplers import UniformFuture

FIT_SAMPLE_COUNT = 20_000
MEMBERS_PER_CLUSTER = 8192


class ClusterGoals(AbstractGoals):
    """Goals from one stitch through a k-means cluster (Ghugare et al., 2024).

    It samples a later state of the episode, then any state in the same cluster, then a state later
    in that one's episode. Create one with `fit`.

    >>> data = Trajectories.from_episodes([([0, 5], [1]), ([5.1, 9], [1])])
    >>> key = jax.random.key(0)
    >>> goals = ClusterGoals.fit(data, 3, key=key)(jax.numpy.zeros(100, int), key=key)
    >>> sorted(set(goals[:, 0].tolist()))
    [5.0, 9.0]

    Attributes:
        data: The dataset.
        units: The normaliser applied before clustering.
        centres: The cluster centres, normalised.
        members: For each cluster, dataset indices sampled from it with replacement.
    """

    data: Trajectories
    units: Standardizer
    centres: Float[Array, "clusters state_size"]
    members: Int[Array, "clusters members"]

    @staticmethod
    def fit(data: Trajectories, clusters: int, *, key: PRNGKeyArray) -> "ClusterGoals":
        """Cluster the standardised states. It runs on the host, so it cannot be jitted.

        Args:
            data: The dataset.
            clusters: Number of k-means clusters, from 1 to 20,000.
            key: Random key.

        Returns:
            The goal source.
        """
        require(
            1 <= clusters <= FIT_SAMPLE_COUNT,
            f"clusters must be from 1 to {FIT_SAMPLE_COUNT:,}; got {clusters}",
        )
        rng, normalizer = np.random.default_rng(int(jax.random.bits(key))), data.fit_normalizer()
        states = np.asarray(jax.vmap(normalizer)(data.observations))
        sample = np.unique(rng.choice(states, FIT_SAMPLE_COUNT), axis=0)
        initial_centres = rng.permutation(sample)[:clusters]
        centres = kmeans(sample, initial_centres)[0]  # empty clusters are dropped
        labels = vq(states, centres)[0]
        groups = np.split(np.argsort(labels, kind="stable"), np.bincount(labels).cumsum()[:-1])
        nonempty_clusters = np.resize(
            [index for index, indices in enumerate(groups) if len(indices)], clusters
        )
        members = np.stack(
            [rng.choice(groups[index], MEMBERS_PER_CLUSTER) for index in nonempty_clusters]
        )
        return ClusterGoals(
            data, normalizer, *jax.device_put((centres[nonempty_clusters], members))
        )

    @override
    def __call__(self, rows: Indices, *, key: PRNGKeyArray) -> Goals:
        waypoint_key, member_key, key = jax.random.split(key, 3)
        states, last, sample_future = self.data.observations, self.data.last, UniformFuture()
        waypoints = jax.vmap(self.units)(states[sample_future(rows, last[rows], key=waypoint_key)])
        member_indices = jax.random.randint(member_key, rows.shape, 0, self.members.shape[1])
        rows = self.members[nearest(self.centres, waypoints), member_indices]
        return states[sample_future(rows, last[rows], key=key)]
