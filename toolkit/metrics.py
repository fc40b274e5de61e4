"""Statistics over seeds, distances between samples and motions, and a linear probe."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from scipy.special import stdtrit

from toolkit.errors import require


def margin(values: ArrayLike, confidence: float = 0.95) -> np.ndarray:
    """Compute the half-width of Student's t confidence interval for the mean.

    >>> round(float(margin([1.0, 2.0, 3.0])), 3)
    2.484

    Args:
        values: At least two independent measurements along the first axis, such as one per seed.
        confidence: The confidence level, between 0 and 1.

    Returns:
        The half-width, in the shape of `values` without its first axis.
    """
    samples = np.asarray(values, float)
    require(
        samples.ndim and len(samples) >= 2,
        f"a confidence interval requires at least two values; got values of shape {samples.shape}",
    )
    standard_error = samples.std(axis=0, ddof=1) / np.sqrt(len(samples))
    return np.asarray(stdtrit(len(samples) - 1, (1 + confidence) / 2) * standard_error)


def earth_movers_distance(left: ArrayLike, right: ArrayLike) -> float:
    """Compute the 1-Wasserstein distance between two samples of equal size.

    >>> earth_movers_distance([[0.0], [10.0]], [[13.0], [1.0]])
    2.0

    Args:
        left: Points, of shape `(count, size)`.
        right: Points, of the same shape.

    Returns:
        The mean Euclidean distance in the optimal one-to-one matching.
    """
    costs = cdist(np.asarray(left), np.asarray(right))
    require(
        costs.shape[0] == costs.shape[1],
        f"left and right must be equally large; got {costs.shape[0]} and {costs.shape[1]} points",
    )
    return float(costs[linear_sum_assignment(costs)].mean())


def tracking_errors(joints: ArrayLike, reference: ArrayLike) -> dict[str, float]:
    """Compute BFM-Zero's four motion tracking errors.

    >>> tracking_errors([[0.0], [1.0], [2.0]], [[2.0], [1.0], [0.0]])["velocity"]
    2000.0

    Args:
        joints: Joint angles, of shape `(frames, joints)`, with at least three frames.
        reference: The reference motion's joint angles, of the same shape.

    Returns:
        A dictionary. `mpjpe` is 1000 × the mean Euclidean distance between poses, `velocity` the
        same between their first differences over time, and `acceleration` 100 × that between second
        differences. `emd` is the `earth_movers_distance`, which ignores order.
    """
    difference = np.asarray(joints, float) - np.asarray(reference)
    scales = {"mpjpe": 1000, "velocity": 1000, "acceleration": 100}
    errors = {
        name: scale * float(np.linalg.norm(np.diff(difference, order, axis=0), axis=1).mean())
        for order, (name, scale) in enumerate(scales.items())
    }
    return errors | {"emd": earth_movers_distance(joints, reference)}


def probe(inputs: ArrayLike, targets: ArrayLike) -> np.ndarray:
    """Fit a linear probe to the first half of the samples, and score it on the second half.

    >>> probe([[0.0], [1.0], [2.0], [5.0]], [[1.0], [3.0], [5.0], [11.0]]).round(3).tolist()
    [1.0]

    Args:
        inputs: Features, of shape `(count, size)`. An intercept is added.
        targets: Values to predict, of shape `(count, targets)`.

    Returns:
        Each target's R² on the second half.
    """
    x, y = np.asarray(inputs, float), np.asarray(targets, float)
    x, half = np.column_stack([x, np.ones(len(x))]), len(x) // 2
    residuals = x[half:] @ np.linalg.lstsq(x[:half], y[:half], rcond=1e-5)[0] - y[half:]
    return 1 - np.square(residuals).mean(axis=0) / y[half:].var(axis=0)
