"""A model of the dataset's behaviour policy, with no goal conditioning."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from toolkit.flow import AbstractField, AbstractIntegrator, Euler, flow_matching_loss


class ActionPrior(eqx.Module):
    """A flow over actions in [−1, 1], conditioned on the state: β in TD-Aug's Equation 15.

    >>> from toolkit.flow import MLPField
    >>> key = jax.random.key(0)
    >>> ActionPrior(MLPField(size=2, condition_size=3, key=key))(jnp.zeros(3), key=key).shape
    (2,)

    Attributes:
        field: Generates an action, conditioned on the state.
        integrator: The ODE solver. The default is `Euler` with 10 steps.
    """

    field: AbstractField
    integrator: AbstractIntegrator = eqx.field(default_factory=Euler)

    def __call__(
        self, state: Float[Array, " state_size"], *, key: PRNGKeyArray
    ) -> Float[Array, " action_size"]:
        """Sample an action.

        Args:
            state: The current state.
            key: Random key.

        Returns:
            An action, clipped to [−1, 1].
        """
        velocity = partial(self.field.velocity, encoded=self.field.encode(state))
        noise = jax.random.normal(key, (self.field.size,))
        return jnp.clip(self.integrator(velocity, noise), -1, 1)

    def loss(
        self,
        state: Float[Array, " state_size"],
        action: Float[Array, " action_size"],
        *,
        key: PRNGKeyArray,
    ) -> Float[Array, ""]:
        """Compute one example's behaviour cloning loss by flow matching.

        Args:
            state: The current state.
            action: The action to imitate.
            key: Random key.

        Returns:
            The scalar loss, averaged over action dimensions.
        """
        return flow_matching_loss(self.field, action, state, key=key) / self.field.size
