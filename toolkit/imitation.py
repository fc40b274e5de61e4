"""An adversarial reward for imitating motion capture."""

from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from toolkit.nn import MLP


class Discriminator(eqx.Module):
    """Classifies samples as an expert's or a policy's, as in FB-CPR (Tirinzoni et al., 2025).

    Its output is log D − log(1 − D), which estimates log p_expert(x) − log p_policy(x).

    >>> Discriminator(size=3, key=jax.random.key(0))(jnp.ones(3)).shape
    ()

    Args:
        size: Length of a sample.
        hidden: Widths of the hidden layers.
        key: Random key for the initial weights.
    """

    network: MLP

    def __init__(self, size: int, hidden: Sequence[int] = (256, 256), *, key: PRNGKeyArray) -> None:
        self.network = MLP([size, *hidden, 1], jax.nn.relu, key=key)

    def __call__(self, x: Float[Array, " size"]) -> Float[Array, ""]:
        """Compute the logit of one sample, which serves as the imitation reward.

        Args:
            x: The sample.

        Returns:
            log D − log(1 − D), which is higher for samples like the expert's.
        """
        return self.network(x)[0]

    def loss(
        self,
        expert: Float[Array, "batch size"],
        policy: Float[Array, "batch size"],
        penalty: float = 10.0,
        *,
        key: PRNGKeyArray,
    ) -> Float[Array, ""]:
        """Compute the cross-entropy, plus a gradient penalty that keeps the logit from saturating.

        Args:
            expert: A batch of the expert's samples.
            policy: As many of the policy's samples.
            penalty: Weight of (‖∇ logit‖ − 1)², at random points between paired samples.
            key: Random key for those points.

        Returns:
            The scalar loss, averaged over the batch.
        """
        expert_logits, policy_logits = jnp.split(jax.vmap(self)(jnp.vstack([expert, policy])), 2)
        interpolated = policy + jax.random.uniform(key, (len(policy), 1)) * (expert - policy)
        gradients = jax.vmap(jax.grad(self))(interpolated)
        gradient_norms = jnp.sqrt(jnp.square(gradients).sum(axis=1) + 1e-12)
        cross_entropy = jax.nn.softplus(-expert_logits) + jax.nn.softplus(policy_logits)
        return (cross_entropy + penalty * jnp.square(gradient_norms - 1)).mean()
