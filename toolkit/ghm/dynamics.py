"""The one-step model that horizon models are compared with (TD-Aug's Appendix B.3)."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, ScalarLike

from toolkit.flow import AbstractField, AbstractIntegrator, Midpoint, flow_matching_loss

History = Float[Array, "history state_size"]
Scale = Float[Array, " state_size"]


class DynamicsModel(eqx.Module):
    """A flow over the next state, given recent states and optionally the action (Equation 17).

    >>> from toolkit.flow import MLPField
    >>> key = jax.random.key(0)
    >>> model = DynamicsModel(MLPField(size=3, condition_size=4 * 3 + 2 + 1, key=key))
    >>> model.roll_out(jnp.zeros((4, 3)), jnp.ones(2), jnp.ones(3), steps=7, key=key).shape
    (7, 3)

    Attributes:
        field: Generates the change of state, divided by `step_scale`. Its condition is [state,
            earlier changes, action, flag], of length history × state size + action size + 1. When
            the action is masked, it and the flag are zero.
        integrator: The ODE solver. The default is `Midpoint` with 10 steps.
    """

    field: AbstractField
    integrator: AbstractIntegrator = eqx.field(default_factory=Midpoint)

    def loss(
        self,
        recent_states: History,
        action: Float[Array, " action_size"],
        next_state: Float[Array, " state_size"],
        step_scale: Scale,
        *,
        key: PRNGKeyArray,
    ) -> Float[Array, ""]:
        """Compute one transition's flow matching loss, masking the action with probability ½.

        Args:
            recent_states: The most recent states, oldest first, ending with the current state.
            action: Action taken in the current state.
            next_state: The state that followed.
            step_scale: Typical one-step change of each state column.
            key: Random key.

        Returns:
            The scalar loss.
        """
        mask_key, key = jax.random.split(key)
        condition = _build_condition(
            recent_states, action, jax.random.bernoulli(mask_key), step_scale
        )
        change = (next_state - recent_states[-1]) / step_scale
        return flow_matching_loss(self.field, change, condition, key=key)

    def roll_out(
        self,
        recent_states: History,
        action: Float[Array, " action_size"],
        step_scale: Scale,
        steps: int,
        bounds: Float[Array, "2 state_size"] | None = None,
        *,
        key: PRNGKeyArray,
    ) -> Float[Array, "{steps} state_size"]:
        """Sample a trajectory, conditioned on `action` at the first step and on no action after.

        Args:
            recent_states: The most recent states, oldest first, ending with the current state.
            action: Action taken in the current state.
            step_scale: Typical one-step change of each state column.
            steps: Number of states to generate.
            bounds: Minimum and maximum to clip each state to, or None for no clipping.
            key: Random key.

        Returns:
            The generated states, in time order, without the current state.
        """

        def step(recent_states: History, index: Array) -> tuple[History, Array]:
            encoded = self.field.encode(
                _build_condition(recent_states, action, index == 0, step_scale)
            )
            noise = jax.random.normal(jax.random.fold_in(key, index), step_scale.shape)
            change = self.integrator(partial(self.field.velocity, encoded=encoded), noise)
            state = recent_states[-1] + step_scale * change
            state = state if bounds is None else jnp.clip(state, *bounds)
            return jnp.concatenate([recent_states[1:], state[None]]), state

        return jax.lax.scan(step, recent_states, jnp.arange(steps))[1]


def _build_condition(
    recent_states: History, action: Array, action_mask: ScalarLike, step_scale: Scale
) -> Array:
    changes = jnp.diff(recent_states, axis=0) / step_scale[None]
    return jnp.concatenate(
        [recent_states[-1], changes.ravel(), jnp.append(action, 1.0) * action_mask]
    )
