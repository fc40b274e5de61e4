"""`GoalPool` balances goal frequencies without changing the optimal policy."""

import jax.numpy as jnp
import numpy as np
import pytest

from toolkit.data import Trajectories
from toolkit.goals import GoalPool, HindsightGoals, MixedGoals
from toolkit.goals.pool import CANDIDATE_COUNT

# From state 0, 95% of the episodes reach 1 and the rest 9. Action 1 is 20% and 80% of those.
# The last episode stays at 9.
GOALS = np.repeat([1.0, 9.0], [950, 50])
ACTIONS = np.repeat([1.0, -1.0, 1.0, -1.0], [190, 760, 40, 10])
STATES = np.append(np.stack([0 * GOALS, GOALS], axis=1), [9, 9])
DATA = Trajectories.from_arrays(STATES, np.append(ACTIONS, 0).repeat(2), np.arange(2002) % 2)


def test_relabel_oversamples_rare_goals_and_preserves_action_distribution(key):
    pool = GoalPool.fill(HindsightGoals(DATA), DATA, 100_000, key=key)
    indices, goals = pool.relabel(jnp.zeros(20_000, int), key=key)
    np.testing.assert_array_equal(goals, DATA.observations[indices + 1])
    indices, goals = indices[indices < 2000], goals[indices < 2000]
    is_far, actions = np.asarray(goals[:, 0] == 9), np.asarray(DATA.actions[indices, 0])
    far_candidate_counts = np.random.default_rng(0).binomial(CANDIDATE_COUNT, 0.05, 100_000)
    expected = np.mean(
        19
        * far_candidate_counts
        / (19 * far_candidate_counts + CANDIDATE_COUNT - far_candidate_counts)
    )
    assert is_far.mean() == pytest.approx(expected, abs=0.015) and expected > 0.3
    assert (actions[is_far] == 1).mean() == pytest.approx(0.8, abs=0.025)
    assert (actions[~is_far] == 1).mean() == pytest.approx(0.2, abs=0.025)


def test_relabel_without_favour_rare_preserves_goal_distribution(key):
    pool = GoalPool.fill(HindsightGoals(DATA), DATA, 100_000, favour_rare=False, key=key)
    goals = pool.relabel(jnp.zeros(20_000, int), key=key)[1]
    assert (goals == 9).mean() == pytest.approx(0.05, abs=0.01)


def test_mixed_goals_relabel_keeps_real_indices_and_aligns_goals(key):
    real = HindsightGoals(DATA)
    mixed = MixedGoals(real, GoalPool.fill(real, DATA, 1000, key=key), 0.75)
    input_indices = jnp.full(100, 1998)
    indices, goals = mixed.relabel(input_indices, key=key)
    assert (indices[75:] == 1998).all() and len(np.unique(indices[:75])) > 40
    np.testing.assert_array_equal(goals, DATA.observations[indices + 1])
    np.testing.assert_array_equal(mixed(input_indices, key=key), 9)
