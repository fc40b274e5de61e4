"""A coarse Markov model of a dataset: its goal space, split into regions. It runs on the host."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np
from jaxtyping import Float, Int
from scipy.cluster.vq import kmeans, vq
from scipy.sparse.csgraph import shortest_path

from toolkit.data import Trajectories

MAX_SAMPLE_COUNT = 200_000
_FIT_SAMPLE_COUNT = 8192
_MIN_TRANSITIONS_PER_REGION = 50
_DECAYED_EIGENVALUE = 0.5
_NOVELTY_RATIO = 10

Matrix = Float[np.ndarray, "regions regions"]


@dataclass(frozen=True)
class RegionModel:
    """K-means clusters of the standardised goal columns, and the data's moves between them.

    Create one with `fit`.

    Attributes:
        points: Each row's goal columns, standardised.
        centres: The regions' centres, standardised.
        labels: Each row's region.
        sources: A sample of the rows that have a successor.
        remaining_steps: For each of `sources`, the number of later rows in its episode.
    """

    points: Float[np.ndarray, "rows goal_size"]
    centres: Float[np.ndarray, "regions goal_size"]
    labels: Int[np.ndarray, " rows"]
    sources: Int[np.ndarray, " samples"]
    remaining_steps: Int[np.ndarray, " samples"]

    @staticmethod
    def fit(
        data: Trajectories, columns: Sequence[int] | None = None, region_count: int = 64
    ) -> "RegionModel":
        """Cluster a dataset. The result depends on no random key.

        Args:
            data: Trajectories with vector observations.
            columns: Indices of the state columns that make up a goal, or None for all.
            region_count: The maximum number of regions. A small dataset gets fewer.

        Returns:
            The model.
        """
        rng, columns = np.random.default_rng(0), list(columns or range(data.sizes[0]))
        normalizer = jax.tree.map(lambda x: np.asarray(x)[columns], data.fit_normalizer())
        points = (np.asarray(data.observations)[:, columns] - normalizer.mean) / normalizer.scale
        sources = rng.permutation(np.asarray(data.sources))[:MAX_SAMPLE_COUNT]
        region_count = min(region_count, max(len(sources) // _MIN_TRANSITIONS_PER_REGION, 2))
        sample = rng.choice(points, _FIT_SAMPLE_COUNT)
        centres = rng.permutation(np.unique(sample, axis=0))[:region_count]
        if len(centres) > 1:  # SciPy would read one number as a count
            centres = kmeans(sample, centres, thresh=1e-3)[0]  # empty clusters are dropped
        remaining_steps = np.asarray(data.last)[sources] - sources
        labels = vq(points, centres)[0]
        return RegionModel(points, centres, labels, sources, remaining_steps)

    @property
    def episode_length(self) -> float:
        """The typical number of transitions in an episode: twice the median that remain."""
        return 2 * float(np.median(self.remaining_steps)) - 1

    def sample_offsets(self, discount: float | None = None) -> Int[np.ndarray, " samples"]:
        """Sample the number of steps from each of `sources` to a hindsight goal.

        Args:
            discount: That of geometric offsets, which are clipped to the end of the episode. With
                None, offsets are uniform over the rest of the episode.

        Returns:
            The offsets, from 1 to `remaining_steps`.
        """
        rng = np.random.default_rng(0)
        if discount is None:
            return rng.integers(1, self.remaining_steps + 1)
        return np.minimum(rng.geometric(1 - discount, len(self.sources)), self.remaining_steps)

    def count_transitions(self, lags: int | Int[np.ndarray, " samples"]) -> Matrix:
        """Count the moves between each pair of regions.

        Args:
            lags: The duration of a move in steps, for all of `sources` or for each. Moves that
                would pass the end of their episode are omitted.

        Returns:
            The counts, by start region and end region.
        """
        is_complete, size = lags <= self.remaining_steps, len(self.centres)
        starts, ends = self.sources[is_complete], (self.sources + lags)[is_complete]
        pairs = size * self.labels[starts] + self.labels[ends]
        return np.bincount(pairs, minlength=size**2).reshape(size, size).astype(float)

    def estimate_relaxation_time(self) -> float:
        """Estimate the number of steps over which the data's process forgets its region.

        It is −lag / ln λ₂, where λ₂ is the second eigenvalue of the symmetrised transition matrix.
        The lag doubles until λ₂ is below 0.5, or until it is half of `episode_length`.

        Returns:
            The time in steps. It is very large if some regions are not connected.
        """
        lag, max_lag = 1, max(int(self.episode_length / 2), 1)
        while (value := self._compute_second_eigenvalue(lag)) > _DECAYED_EIGENVALUE:
            if lag == max_lag:
                break
            lag = min(2 * lag, max_lag)
        return float(-lag / np.log(np.clip(value, 1e-3, 1 - 1e-6)))

    def estimate_stitched_fraction(self) -> float:
        """Estimate the fraction of reachable goals that only stitched episodes lead to.

        A pair of different regions counts if a chain of episodes connects it, and single episodes
        connect it less than a tenth as often as they would if start and goal were independent.

        Returns:
            The fraction of the reachable pairs, each weighted by its regions' shares of the data.
        """
        counts = self.count_transitions(self.sample_offsets())
        expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()
        expected *= np.isfinite(shortest_path(counts, unweighted=True))
        np.fill_diagonal(expected, 0)
        missing = np.maximum(expected - _NOVELTY_RATIO * counts, 0)
        return float(missing.sum() / max(expected.sum(), 1e-9))

    def estimate_explained_variance(
        self, actions: Float[np.ndarray, "rows action_size"], discount: float | None = None
    ) -> float:
        """Estimate the fraction of the actions' variance that a hindsight goal explains.

        Within each region, the standardised action is regressed on the direction to the goal.

        Args:
            actions: Each row's action.
            discount: See `sample_offsets`.

        Returns:
            The regressions' adjusted R², from 0 to 1. It is 1 if there is no variance to explain.
        """
        starts, actions = self.sources, actions[self.sources].astype(float)
        directions = self.points[starts + self.sample_offsets(discount)] - self.points[starts]
        directions /= np.linalg.norm(directions, axis=1, keepdims=True) + 1e-9
        actions /= actions.std(axis=0) + 1e-9
        features, labels = np.insert(directions, 0, 1, axis=1), self.labels[starts]
        residual = total = 0.0
        for label in np.flatnonzero(np.bincount(labels) > features.shape[1]):
            x, y = features[labels == label], actions[labels == label]
            weights, _, rank, _ = np.linalg.lstsq(x, y)
            residual += np.square(y - x @ weights).sum() * len(y) / (len(y) - rank)
            total += len(y) * y.var(axis=0, ddof=1).sum()
        return float(np.clip(1 - residual / total, 0, 1)) if total > 1e-6 else 1.0

    def _compute_second_eigenvalue(self, lag: int) -> float:
        counts = self.count_transitions(lag)
        counts = counts + counts.T
        scales = np.sqrt(np.maximum(counts.sum(axis=1), 1))
        eigenvalues = np.linalg.eigvalsh(counts / np.outer(scales, scales))
        return eigenvalues[-2] if len(eigenvalues) > 1 else 0.0
