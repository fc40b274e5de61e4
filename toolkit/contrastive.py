"""Contrastive RL (Eysenbach et al., 2022), as OGBench has it. Equations are TD-Aug's."""

from collections.abc import Callable, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from toolkit.nn import MLP, NormalizedMLP

States = Float[Array, "batch state_size"]
Actions = Float[Array, "batch action_size"]
Goals = Float[Array, "batch goal_size"]


class ContrastiveCritic(eqx.Module):
    """Twin critics f(s, a, g) = φ(s, a)·ψ(g)/√d. Each learns log m(g | s, a)/p(g), less a constant.

    >>> critic = ContrastiveCritic(3, 2, 3, hidden=[16], features=8, key=jax.random.key(0))
    >>> critic(jnp.zeros(3), jnp.zeros(2), jnp.ones(3)).shape
    (2,)

    Args:
        state_size: Length of a state.
        action_size: Length of an action.
        goal_size: Length of a goal.
        hidden: Widths of the hidden layers.
        features: d, the length of φ and ψ.
        key: Random key for the initial weights.
    """

    towers: tuple[tuple[NormalizedMLP, NormalizedMLP], ...]

    def __init__(
        self,
        state_size: int,
        action_size: int,
        goal_size: int,
        hidden: Sequence[int] = (512, 512, 512),
        features: int = 512,
        *,
        key: PRNGKeyArray,
    ) -> None:
        self.towers = tuple(
            (
                NormalizedMLP([state_size + action_size, *hidden, features], key=phi_key),
                NormalizedMLP([goal_size, *hidden, features], key=psi_key),
            )
            for phi_key, psi_key in jax.random.split(key, (2, 2))
        )

    def features(
        self,
        state: Float[Array, " state_size"],
        action: Float[Array, " action_size"],
        goal: Float[Array, " goal_size"],
    ) -> list[tuple[Float[Array, " features"], Float[Array, " features"]]]:
        """Compute the representations of one example.

        Args:
            state: The state s.
            action: The action a.
            goal: The goal g.

        Returns:
            The pair (φ(s, a)/√d, ψ(g)) of each of the two critics.
        """
        pairs = [(phi(jnp.concatenate([state, action])), psi(goal)) for phi, psi in self.towers]
        return [(phi / len(phi) ** 0.5, psi) for phi, psi in pairs]

    def __call__(
        self,
        state: Float[Array, " state_size"],
        action: Float[Array, " action_size"],
        goal: Float[Array, " goal_size"],
    ) -> Float[Array, "2"]:
        """Evaluate both critics on one example.

        Args:
            state: The state s.
            action: The action a.
            goal: The goal g.

        Returns:
            The two logits f(s, a, g).
        """
        return jnp.stack([(phi * psi).sum() for phi, psi in self.features(state, action, goal)])

    def loss(self, states: States, actions: Actions, goals: Goals) -> Float[Array, ""]:
        """Compute the binary contrastive loss (Equation 21).

        Args:
            states: A batch of states.
            actions: The dataset's actions in those states.
            goals: One future goal per state. It is that state's positive, and a negative for the
                others.

        Returns:
            The cross-entropy, averaged over all pairs in the batch and both critics.
        """
        total = jnp.zeros(())
        for phi, psi in jax.vmap(self.features)(states, actions, goals):
            # The cross-entropy is softplus(f) − label·f, and only the diagonal's labels are 1.
            total += (jax.nn.softplus(phi @ psi.T).sum() - (phi * psi).sum()) / len(phi) ** 2
        return total / len(self.towers)


class ContrastiveActor(eqx.Module):
    """A goal-conditioned Gaussian of unit variance. It acts with its mean, clipped to [−1, 1].

    >>> actor = ContrastiveActor(3, 2, 3, hidden=[16], key=jax.random.key(0))
    >>> actor(jnp.zeros(3), jnp.ones(3)).shape
    (2,)

    Args:
        state_size: Length of a state.
        action_size: Length of an action.
        goal_size: Length of a goal.
        hidden: Widths of the hidden layers.
        key: Random key for the initial weights.
    """

    network: MLP

    def __init__(
        self,
        state_size: int,
        action_size: int,
        goal_size: int,
        hidden: Sequence[int] = (512, 512, 512),
        *,
        key: PRNGKeyArray,
    ) -> None:
        network = MLP([state_size + goal_size, *hidden, action_size], jax.nn.gelu, key=key)
        # It starts near zero, since a mean outside the clip gets no gradient from the critic.
        self.network = eqx.tree_at(
            lambda n: n.layers[-1].weight, network, replace_fn=_scale_down_weight
        )

    def __call__(
        self, state: Float[Array, " state_size"], goal: Float[Array, " goal_size"]
    ) -> Float[Array, " action_size"]:
        """Compute the action for one state and goal.

        Args:
            state: The state s.
            goal: The goal g.

        Returns:
            The Gaussian's mean, clipped to [−1, 1].
        """
        return jnp.clip(self.network(jnp.concatenate([state, goal])), -1, 1)

    def loss(
        self,
        states: States,
        actions: Actions,
        goals: Goals,
        value: Callable[[Actions], Float[Array, "batch ensemble"]],
        cloning: float,
    ) -> Float[Array, ""]:
        """Compute the actor's loss (Equation 22): λ·E‖μ − a‖²/2 − E[Q] / E|Q|.

        Q is the smallest of the critics' values. No gradient passes through E|Q|.

        Args:
            states: A batch of states.
            actions: The dataset's actions in those states.
            goals: One goal per state.
            value: Function from a batch of actions to the critics' values at `states` and `goals`.
            cloning: λ, the weight of the behaviour cloning term.

        Returns:
            The scalar loss.
        """
        means = jax.vmap(self.network)(jnp.hstack([states, goals]))
        values = value(jnp.clip(means, -1, 1)).min(axis=1)
        normalized_value = values.mean() / jax.lax.stop_gradient(jnp.abs(values).mean() + 1e-6)
        return cloning * jnp.square(means - actions).sum(axis=1).mean() / 2 - normalized_value


def _scale_down_weight(weight: Array) -> Array:
    return 0.1 * weight
