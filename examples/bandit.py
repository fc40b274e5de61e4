"""Solve a contextual bandit by Thompson sampling from a Bayesian linear regression."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from toolkit.blr import Posterior

ARM_COUNT = 10
FEATURE_SIZE = 8
REWARD_NOISE = 0.5


def main(rounds: int = 1000, seed: int = 0) -> dict[str, float]:
    """Run Thompson sampling on a random linear bandit.

    Args:
        rounds: Number of arms to pull.
        seed: Random seed.

    Returns:
        The mean regret per round: `early` in the first ten rounds, `late` in the second half,
        and `random` for a uniformly random policy.
    """
    weights_key, key = jax.random.split(jax.random.key(seed))
    true_weights = jax.random.normal(weights_key, (FEATURE_SIZE,))  # hidden from the agent

    def run_round(posterior: Posterior, key: PRNGKeyArray) -> tuple[Posterior, tuple[Array, Array]]:
        features_key, sample_key, noise_key = jax.random.split(key, 3)
        arm_features = jax.random.normal(features_key, (ARM_COUNT, FEATURE_SIZE))
        sampled_weights = posterior.sample(key=sample_key)
        arm = jnp.argmax(arm_features @ sampled_weights)

        mean_rewards = arm_features @ true_weights
        reward = mean_rewards[arm] + REWARD_NOISE * jax.random.normal(noise_key)
        regret = mean_rewards.max() - mean_rewards[arm]
        random_regret = mean_rewards.max() - mean_rewards.mean()
        return posterior.update(arm_features[arm], reward), (regret, random_regret)

    prior = Posterior.prior(FEATURE_SIZE, noise=REWARD_NOISE)
    _, (regrets, random_regrets) = jax.lax.scan(run_round, prior, jax.random.split(key, rounds))
    return {
        "early": float(regrets[:10].mean()),
        "late": float(regrets[rounds // 2 :].mean()),
        "random": float(random_regrets.mean()),
    }


if __name__ == "__main__":
    print(main())
