"""TD-HC (Farebrother et al., 2026): one model for a range of discounts."""

from dataclasses import replace
from typing import override

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, ScalarLike

from toolkit.errors import require
from toolkit.ghm.objectives import (
    MAX_BOOTSTRAP_FRACTION,
    AbstractObjective,
    Indices,
    Sampler,
    Targets,
    Weights,
    sample_each,
)


class AtDiscount(eqx.Module):
    """A model trained with `TDHC`, as a sampler of future states at one discount.

    Attributes:
        model: The trained `HorizonModel`.
        discount: γ to sample at, within the range that it was trained on.
    """

    model: Sampler
    discount: float = eqx.field(static=True)

    def __call__(
        self,
        state: Float[Array, " state_size"],
        action: Float[Array, " action_size"],
        *,
        key: PRNGKeyArray,
    ) -> Float[Array, " state_size"]:
        """Sample one future state.

        Args:
            state: State, in the model's units.
            action: Action, without the entry for the discount.
            key: Random key.

        Returns:
            A future state, in the model's units.
        """
        return self.model(state, _append_discount(action, self.discount), key=key)


class TDHC(AbstractObjective):
    """TD-Aug's Equation 14: one model for a range of discounts.

    The model's action has one extra entry, which encodes the discount. Each transition samples γ
    uniformly from `least_discount` to `discount`, and ω from `least_discount` to γ. The next state
    has weight 1 − γ, and a bootstrap from it at ω has γ(1 − γ)/(1 − ω). The remainder goes to a
    bootstrap at γ, from a future that the target network samples at ω.

    Call `complete` after `draw`, with a prior: it supplies every action after the first.

    Attributes:
        discount: The maximum γ, in (0, 1).
        least_discount: The minimum γ, from 0 to `discount`.
    """

    least_discount: float = eqx.field(static=True)

    def __check_init__(self) -> None:
        require(
            0 <= self.least_discount <= self.discount,
            f"least_discount ({self.least_discount}) must lie between 0 and "
            f"discount ({self.discount})",
        )

    @property
    @override
    def bootstrap_share(self) -> float:
        return min((self.least_discount + self.discount) / 2, MAX_BOOTSTRAP_FRACTION)

    @override
    def pair(
        self, rows: Indices, last: Indices, *, key: PRNGKeyArray
    ) -> tuple[tuple[Indices, Weights], tuple[Indices, Weights]]:
        step = rows + 1, jnp.ones(rows.shape)  # `complete` draws the weights
        return step, step

    @override
    def complete(
        self, targets: Targets, target: Sampler, prior: Sampler | None, *, key: PRNGKeyArray
    ) -> Targets:
        direct, term = targets.direct, targets.bootstrap
        require(prior is not None, "TDHC requires a prior to sample actions; got prior=None")
        require(term is not None, f"TDHC requires discount > 0; got {self.discount}")
        assert prior is not None and term is not None
        keys, append_discount = jax.random.split(key, 7), jax.vmap(_append_discount)

        def sample_discounts(
            key: PRNGKeyArray, template: Weights, max_discount: ScalarLike | Weights
        ) -> Weights:
            return jax.random.uniform(
                key, template.shape, minval=self.least_discount, maxval=max_discount
            )

        gamma = sample_discounts(keys[0], direct.weight, self.discount)
        direct = replace(direct, action=append_discount(direct.action, gamma), weight=1 - gamma)

        gamma = sample_discounts(keys[1], term.weight, self.discount)
        omega = sample_discounts(keys[2], term.weight, gamma)
        near_state = term.future_state
        near_action = append_discount(sample_each(prior, near_state, key=keys[6]), omega)
        far_state = sample_each(target, near_state, near_action, key=keys[3])
        far_action = append_discount(sample_each(prior, far_state, key=keys[4]), gamma)
        use_near_state = jax.random.bernoulli(keys[5], (1 - gamma) / (1 - omega))[:, None]
        term = replace(
            term,
            action=append_discount(term.action, gamma),
            future_state=jnp.where(use_near_state, near_state, far_state),
            future_action=jnp.where(use_near_state, near_action, far_action),
            weight=gamma,
        )
        return Targets(direct, term)


def _append_discount(
    action: Float[Array, " size"], discount: ScalarLike
) -> Float[Array, " size+1"]:
    """Return `action` with log₁₀(horizon) − 2 appended: −2, 0 and 2 for 1, 100 and 10,000 steps."""
    return jnp.append(action, -jnp.log10(1 - discount) - 2)
