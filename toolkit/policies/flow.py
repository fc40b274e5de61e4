"""A goal-conditioned policy trained by flow matching."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree, ScalarLike

from toolkit.errors import require
from toolkit.flow import AbstractField, AbstractIntegrator, Euler, flow_matching_loss


class FlowPolicy(eqx.Module):
    """A goal-conditioned flow over actions in [−1, 1] (GCFBC), with classifier-free guidance.

    >>> from toolkit.flow import MLPField
    >>> key = jax.random.key(0)
    >>> policy = FlowPolicy(MLPField(size=2, condition_size=3 + 3 + 1, key=key))
    >>> policy(jnp.zeros(3), jnp.ones(3), key=key).shape
    (2,)

    Attributes:
        field: Generates an action. Its condition is [state, goal, flag]; when the goal is masked,
            the goal and the flag are zero.
        integrator: The ODE solver. The default is `Euler` with 10 steps.
        guidance: w in v = v(s) + w·(v(s, g) − v(s)) (Ho and Salimans, 2022). 1 samples the cloned
            policy. Larger values favour the actions that the goal makes more likely.
        goal_dropout: Probability that `loss` masks the goal, so that v(s) is learned.
        unguided_radius: If above 0, w is 1 for a goal within this distance of the state, and rises
            to `guidance` at twice the distance. A shorter goal is compared with the state's first
            entries.
    """

    field: AbstractField
    integrator: AbstractIntegrator = eqx.field(default_factory=Euler)
    guidance: float = eqx.field(static=True, default=1.0)
    goal_dropout: float = eqx.field(static=True, default=0.1)
    unguided_radius: float = eqx.field(static=True, default=0.0)

    def __check_init__(self) -> None:
        require(
            0 <= self.goal_dropout < 1, f"goal_dropout must be in [0, 1); got {self.goal_dropout}"
        )
        require(
            self.guidance == 1 or self.goal_dropout > 0,
            f"guidance={self.guidance} requires a policy trained with goal_dropout > 0; "
            f"got goal_dropout={self.goal_dropout}",
        )

    def __call__(
        self,
        state: Float[Array, " state_size"],
        goal: Float[Array, " goal_size"],
        *,
        key: PRNGKeyArray,
    ) -> Float[Array, " action_size"]:
        """Sample an action.

        Args:
            state: The current state.
            goal: The goal.
            key: Random key.

        Returns:
            An action, clipped to [−1, 1].
        """
        goal_masks = jnp.array([1.0] if self.guidance == 1 else [1.0, 0.0])
        extra_guidance = self.guidance - 1
        if self.unguided_radius:
            distance = jnp.linalg.norm(goal - state[: len(goal)])
            extra_guidance *= jnp.clip(distance / self.unguided_radius - 1, 0, 1)
        weights = jnp.array([1 + extra_guidance, -extra_guidance])[: len(goal_masks), None]

        def encode_condition(goal_mask: Array) -> PyTree:
            return self.field.encode(_build_condition(state, goal, goal_mask))

        encoded = jax.vmap(encode_condition)(goal_masks)

        def velocity(x: Array, time: ScalarLike) -> Array:
            velocities = jax.vmap(self.field.velocity, (None, None, 0))(x, time, encoded)
            return (weights * velocities).sum(axis=0)

        action = self.integrator(velocity, jax.random.normal(key, (self.field.size,)))
        return jnp.clip(action, -1, 1)

    def loss(
        self,
        state: Float[Array, " state_size"],
        goal: Float[Array, " goal_size"],
        action: Float[Array, " action_size"],
        *,
        key: PRNGKeyArray,
    ) -> Float[Array, ""]:
        """Compute one example's behaviour cloning loss by flow matching (TD-Aug's Equation 3).

        Args:
            state: The current state.
            goal: The goal.
            action: The action to imitate.
            key: Random key.

        Returns:
            The scalar loss, averaged over action dimensions.
        """
        drop_key, key = jax.random.split(key)
        goal_mask = jax.random.bernoulli(drop_key, 1.0 - self.goal_dropout).astype(goal.dtype)
        condition = _build_condition(state, goal, goal_mask)
        return flow_matching_loss(self.field, action, condition, key=key) / self.field.size


def _build_condition(state: Array, goal: Array, goal_mask: Float[Array, ""]) -> Array:
    return jnp.concatenate([state, goal * goal_mask, goal_mask[None]])
