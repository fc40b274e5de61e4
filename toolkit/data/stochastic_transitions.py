"""Find large state changes that the state and action do not determine, such as teleports."""

import numpy as np
from jaxtyping import Float, Int
from scipy.spatial import KDTree

from toolkit.data.trajectories import Trajectories
from toolkit.nn import Standardizer

JUMP_STEPS = 10  # mean steps
NEIGHBOUR_COUNT = 16
MAX_REFERENCES = 4096  # jumps that serve as neighbours, so that the time stays linear


def find_gambles(data: Trajectories) -> Int[np.ndarray, " count"]:
    """Find the jumps whose outcome is stochastic: a similar jump has a different successor.

    Hindsight relabelling treats such a jump as a short cut. A policy that learns from
    `data.cut(indices)` keeps to routes that it controls.

    With states in units of ten mean nonzero steps, and actions in standard deviations, a jump is
    longer than 1. It is divergent if one of its 16 nearest neighbours, in state and action, is
    within 1 of it but has a successor over 2 from its successor. It is stochastic if most of the 16
    nearest that start within 1 of it are divergent. So deterministic jumps are kept.

    It runs on the host, so it cannot be jitted.

    Args:
        data: Trajectories with vector observations.

    Returns:
        Indices of the rows at which to split episodes.
    """
    steps = np.asarray(data.step_lengths())
    threshold = JUMP_STEPS * steps.sum() / max(np.count_nonzero(steps), 1)
    jumps = np.asarray(data.sources)[steps > threshold]
    if len(jumps) < 2:
        return jumps[:0]
    state_scale = threshold * np.asarray(data.fit_normalizer().scale)
    starts, ends = (
        np.asarray(data.observations)[indices] / state_scale for indices in (jumps, jumps + 1)
    )
    action_scale = Standardizer.fit(data.actions, ~data.terminals).scale
    references = np.random.default_rng(0).permutation(len(jumps))[:MAX_REFERENCES]
    actions = np.asarray(data.actions)[jumps[references]] / np.asarray(action_scale)

    state_actions, ends = np.hstack([starts[references], actions]), ends[references]
    neighbours = _find_neighbours(state_actions, state_actions)
    is_far = np.linalg.norm(ends[neighbours] - ends[:, None], axis=2) > 2
    is_divergent = (is_far & (neighbours >= 0)).any(axis=1)
    nearby = _find_neighbours(starts, starts[references])
    divergent_count = np.count_nonzero(is_divergent[nearby] & (nearby >= 0), axis=1)
    return jumps[2 * divergent_count > np.count_nonzero(nearby >= 0, axis=1)]


def _find_neighbours(
    points: Float[np.ndarray, "points size"], references: Float[np.ndarray, "references size"]
) -> Int[np.ndarray, "points neighbours"]:
    """Return the indices of each point's nearest `references` within distance 1, padded with −1."""
    distances, indices = KDTree(references).query(
        points, 1 + NEIGHBOUR_COUNT, distance_upper_bound=1
    )
    return np.where(np.isfinite(distances), indices, -1)
