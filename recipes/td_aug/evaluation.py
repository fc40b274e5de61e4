"""Score a trained policy without an environment."""

import equinox as eqx
import jax
from jaxtyping import Array, PRNGKeyArray

from recipes.td_aug.agent import Policy
from toolkit.data import Trajectories
from toolkit.goals import OfflineSimulator, RegionModel

MODEL_STEPS = 4000
TIME_LIMITS = (50, 1000)  # in calls of the policy


def measure_goal_following(
    policy: Policy, data: Trajectories, model_steps: int = MODEL_STEPS, *, key: PRNGKeyArray
) -> float:
    """Score a policy in an `OfflineSimulator`, for episodes as long as the data's relaxation time.

    Args:
        policy: A policy that takes vectors.
        data: The preprocessed dataset, `Agent.data`.
        model_steps: Number of updates of the simulator's model.
        key: Random key.

    Returns:
        A score that is 1 if the policy reaches every goal, and near 0 if it ignores its goal.
    """
    columns, (fit_key, rollout_key) = policy.preprocessor.goal_columns, jax.random.split(key)
    relaxation_time = RegionModel.fit(data, columns).estimate_relaxation_time()
    time_limit = min(max(round(relaxation_time), TIME_LIMITS[0]), TIME_LIMITS[1])
    simulator = OfflineSimulator.fit(data, columns, model_steps, key=fit_key)
    sample_action = eqx.Partial(_sample_encoded_action, policy)
    return float(simulator.measure_goal_following(sample_action, time_limit, key=rollout_key))


def _sample_encoded_action(
    policy: Policy, state: Array, goal: Array, *, key: PRNGKeyArray
) -> Array:
    return policy.model(*policy.preprocessor.build_inputs(policy.normalizer, state, goal), key=key)
