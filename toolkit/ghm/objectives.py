"""Objectives that sample a horizon model's targets. Equation numbers are the TD-Aug paper's."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import override

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from toolkit.data import Trajectories
from toolkit.errors import require
from toolkit.samplers import GeometricFuture, geometric

Indices = Int[Array, " batch"]
Weights = Float[Array, " batch"]
Sampler = Callable[..., Array]  # sampler(*conditions, key=key), for one row

# The direct term holds the only real data and has the higher variance, so it keeps 20% of a batch.
MAX_BOOTSTRAP_FRACTION = 0.8


def sample_each(sampler: Sampler, *conditions: Array, key: PRNGKeyArray) -> Array:
    """Draw one sample for each row of a batch, with independent keys.

    Args:
        sampler: Function `sampler(*conditions, key=key)` of one example, such as a `HorizonModel`.
        conditions: The sampler's arguments, each with a leading batch axis.
        key: Random key.

    Returns:
        The samples, with a leading batch axis.
    """
    return jax.vmap(sampler)(*conditions, key=jax.random.split(key, len(conditions[0])))


class Term(eqx.Module):
    """One term of the loss: weighted pairs of a time step and a later one, in random order.

    Attributes:
        state: The states that the model is conditioned on.
        action: The actions taken in them.
        future_state: The later states.
        future_action: The actions in the later states. Only the bootstrap term reads them.
        weight: Each pair's weight in the loss.
    """

    state: Float[Array, "*batch state_size"]
    action: Float[Array, "*batch action_size"]
    future_state: Float[Array, "*batch future_size"]
    future_action: Float[Array, "*batch future_action_size"]
    weight: Float[Array, "*batch"]


class Targets(eqx.Module):
    """A batch for `horizon_loss`.

    Attributes:
        direct: Pairs for which the model learns to generate the future state.
        bootstrap: Pairs for which it learns what the target network generates from the future state
            and action. None if the objective does not bootstrap.
    """

    direct: Term
    bootstrap: Term | None

    def normalize(
        self, normalizer: Callable[[Array], Array], columns: tuple[int, ...] | None = None
    ) -> "Targets":
        """Convert all states to the model's units.

        Args:
            normalizer: Function of one state, such as a `Standardizer`.
            columns: Indices of the state columns that the model generates, or None for all.

        Returns:
            The converted batch. Only the direct term's future states are restricted to `columns`.
        """

        def normalize_term(term: Term) -> Term:
            state, future = (jax.vmap(normalizer)(x) for x in (term.state, term.future_state))
            return replace(term, state=state, future_state=future)

        direct = normalize_term(self.direct)
        if columns is not None:
            direct = replace(direct, future_state=direct.future_state[:, jnp.array(columns)])
        return Targets(direct, self.bootstrap and normalize_term(self.bootstrap))


class AbstractObjective(eqx.Module):
    """Selects the later time step that each transition learns from, and its weight.

    The paper evaluates every term on every transition. Here each transition gets one term, and the
    weights keep the expected loss the same. A subclass implements `pair` and `bootstrap_share`, and
    overrides `complete` if its targets need a model.

    Attributes:
        discount: γ, in [0, 1). The model looks 1 / (1 − γ) steps ahead on average.
    """

    discount: float = eqx.field(static=True)

    def __check_init__(self) -> None:
        require(0 <= self.discount < 1, f"discount (γ) must be in [0, 1); got {self.discount}")

    @property
    @abstractmethod
    def bootstrap_share(self) -> float:
        """The fraction of a batch assigned to the bootstrap term, or 0 for no such term."""

    @abstractmethod
    def pair(
        self, rows: Indices, last: Indices, *, key: PRNGKeyArray
    ) -> tuple[tuple[Indices, Weights], tuple[Indices, Weights]]:
        """Sample each transition's future index and weight, for both terms.

        Args:
            rows: Dataset indices of the transitions.
            last: For each transition, the index of its episode's last state.
            key: Random key.

        Returns:
            `(future_indices, weights)` for the direct term, then for the bootstrap term. All four
            arrays have the shape of `rows`.
        """

    def draw(self, data: Trajectories, batch_size: int, *, key: PRNGKeyArray) -> Targets:
        """Sample transitions, and split them between the two terms.

        Args:
            data: The dataset.
            batch_size: Total number of transitions, at least 2.
            key: Random key.

        Returns:
            A batch for `horizon_loss`, in the dataset's units. Pass it through `complete` if the
            objective needs a model or a prior.
        """
        require(
            batch_size >= 2, f"batch_size must be at least 2, one per loss term; got {batch_size}"
        )
        index_key, pair_key = jax.random.split(key)
        indices = data.sample_rows(batch_size, key=index_key)
        direct, bootstrap = self.pair(indices, data.last[indices], key=pair_key)

        def gather_term(futures: Indices, weights: Weights, batch_slice: slice) -> Term:
            current, future = indices[batch_slice], futures[batch_slice]
            states, actions = data.observations, data.actions
            return Term(
                states[current],
                actions[current],
                states[future],
                actions[future],
                weights[batch_slice],
            )

        if self.bootstrap_share == 0:
            return Targets(gather_term(*direct, slice(None)), None)
        split = min(max(round(self.bootstrap_share * batch_size), 1), batch_size - 1)
        return Targets(
            gather_term(*direct, slice(split, None)), gather_term(*bootstrap, slice(split))
        )

    def complete(
        self, targets: Targets, target: Sampler, prior: Sampler | None, *, key: PRNGKeyArray
    ) -> Targets:
        """Fill in the parts of a batch that models generate.

        By default, `prior` replaces the bootstrap term's future actions. That is Equation 15, which
        can bootstrap where the data has no complete action chunk.

        Args:
            targets: A batch from `draw`, in the model's units.
            target: The target network, called as `target(state, action, key=key)`.
            prior: Called as `prior(state, key=key)` to sample an action. With None, the default
                implementation keeps the dataset's actions.
            key: Random key.

        Returns:
            The batch for `horizon_loss`.
        """
        if prior is None or targets.bootstrap is None:
            return targets
        actions = sample_each(prior, targets.bootstrap.future_state, key=key)
        return Targets(targets.direct, replace(targets.bootstrap, future_action=actions))


class MC(AbstractObjective):
    """The Monte Carlo objective (Equation 7): a geometric future in the same trajectory.

    It does not bootstrap, so it cannot stitch trajectories.

    Attributes:
        discount: γ, in [0, 1).
    """

    @property
    @override
    def bootstrap_share(self) -> float:
        return 0.0

    @override
    def pair(
        self, rows: Indices, last: Indices, *, key: PRNGKeyArray
    ) -> tuple[tuple[Indices, Weights], tuple[Indices, Weights]]:
        futures = GeometricFuture(self.discount)(rows, last, key=key)
        return (futures, jnp.ones(rows.shape)), (futures, jnp.zeros(rows.shape))


class TD2(AbstractObjective):
    """The temporal-difference objective (Equation 6).

    The next state has weight 1 − γ, and a bootstrap from it has weight γ.

    Attributes:
        discount: γ, in [0, 1).
    """

    @property
    @override
    def bootstrap_share(self) -> float:
        return min(self.discount, MAX_BOOTSTRAP_FRACTION)

    @override
    def pair(
        self, rows: Indices, last: Indices, *, key: PRNGKeyArray
    ) -> tuple[tuple[Indices, Weights], tuple[Indices, Weights]]:
        weights = jnp.full(rows.shape, self.discount, float)
        return (rows + 1, 1 - weights), (rows + 1, weights)


class MCHC(AbstractObjective):
    """Equation 9: jump a geometric distance along the trajectory, then stop there or bootstrap.

    The next state has weight 1 − γ. Row t + 1 + k, with k geometric in ω, has weight
    γ(1 − γ)/(1 − ω), and a bootstrap from that row has the rest, γ(γ − ω)/(1 − ω).

    >>> [round(weight, 4) for weight in MCHC(0.998, 0.99).weights]
    [0.002, 0.1996, 0.7984]

    Attributes:
        discount: γ, in [0, 1).
        jump_discount: ω, from 0 to γ.
        exact_ends: How to treat a jump past the trajectory's end. If false, it is clipped to the
            last state and keeps its weights, as in the paper, which shortens the horizon and
            favours end points. If true, it always bootstraps from the last state, which is
            unbiased.
    """

    jump_discount: float = eqx.field(static=True)
    exact_ends: bool = eqx.field(static=True, default=False)

    def __check_init__(self) -> None:
        require(
            0 <= self.jump_discount <= self.discount,
            f"jump_discount (ω = {self.jump_discount}) must lie between 0 and "
            f"discount (γ = {self.discount})",
        )

    @property
    def weights(self) -> tuple[float, float, float]:
        """The weights of the next state, the jump and the bootstrap. They sum to one."""
        gamma, omega = self.discount, self.jump_discount
        return 1 - gamma, gamma * (1 - gamma) / (1 - omega), gamma * (gamma - omega) / (1 - omega)

    @property
    @override
    def bootstrap_share(self) -> float:
        weight = (self.weights[2] + self.discount) / 2 if self.exact_ends else self.weights[2]
        return min(weight, MAX_BOOTSTRAP_FRACTION)

    @override
    def pair(
        self, rows: Indices, last: Indices, *, key: PRNGKeyArray
    ) -> tuple[tuple[Indices, Weights], tuple[Indices, Weights]]:
        jump_key, step_key = jax.random.split(key)
        step_weight, jump_weight, bootstrap_weight = self.weights
        jump_indices = rows + 1 + geometric(self.jump_discount, rows.shape, key=jump_key)
        overshoots = (jump_indices > last) & self.exact_ends
        jump_indices = jnp.minimum(jump_indices, last)
        jump_weight = jnp.where(overshoots, 0.0, jump_weight)
        bootstrap_weight = jnp.where(overshoots, self.discount, bootstrap_weight)
        use_next_state = jax.random.bernoulli(step_key, step_weight / (step_weight + jump_weight))
        direct_indices = jnp.where(use_next_state, rows + 1, jump_indices)
        return (direct_indices, step_weight + jump_weight), (jump_indices, bootstrap_weight)
