"""TD-JEPA and Forward-Backward, behind one interface."""

from abc import abstractmethod
from collections.abc import Callable
from typing import override

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from toolkit.errors import require
from toolkit.nn import MLP, Activation, to_sphere
from toolkit.sf.head import SuccessorHead
from toolkit.sf.tasks import compute_second_moment


class Transitions(eqx.Module):
    """A batch for `AbstractBFM.loss`.

    Attributes:
        state: The states s.
        action: The actions taken in them.
        next_state: The states s′ that followed.
        next_action: The action of the policy for `task` in `next_state`.
        task: The task z that each transition is trained on.
        discount: γ, or 0 where the episode terminated. Truncation keeps γ.
        trial: The index of each transition's trial. Only transitions of different trials count as
            independent pairs. None means that all are independent, which is faster.
    """

    state: Float[Array, "batch state_size"]
    action: Float[Array, "batch action_size"]
    next_state: Float[Array, "batch state_size"]
    next_action: Float[Array, "batch action_size"]
    task: Float[Array, "batch task_size"]
    discount: Float[Array, " batch"]
    trial: Int[Array, " batch"] | None = None

    def __check_init__(self) -> None:
        require(
            self.discount.ndim == 1,
            f"discount must be one-dimensional; got shape {self.discount.shape}",
        )


class AbstractBFM(eqx.Module):
    """A behaviour foundation model: state features, and their successor features for each task z.

    Q(s, a, z) = successor(s, a, z)·z is the value of the reward that z represents. A subclass
    declares the field `task_encoder`, and implements `successor`, `reward_features` and `loss`.

    Attributes:
        task_encoder: Any module from a state to a vector of the task's length, such as
            `toolkit.nn.MLP` or `eqx.nn.MLP`. See `features` for the entries that it receives.
    """

    task_encoder: eqx.AbstractVar[Callable[[Array], Array]]

    def features(self, state: Float[Array, " state_size"]) -> Float[Array, " task_size"]:
        """Compute ψ(s) or B(s), which is also the task of reaching `state`.

        The encoder receives the first `task_encoder.in_size` entries of the state. If it has no
        `in_size`, it receives the first `task_inputs` entries if the model has such a field, and
        otherwise the whole state.

        Args:
            state: The state s.

        Returns:
            The encoder's output, scaled to norm √task_size.
        """
        input_size = getattr(self.task_encoder, "in_size", None)
        if not isinstance(input_size, int):
            input_size = getattr(self, "task_inputs", None)
        return to_sphere(self.task_encoder(state[:input_size]))

    def value(
        self,
        state: Float[Array, " state_size"],
        action: Float[Array, " action_size"],
        task: Float[Array, " task_size"],
    ) -> Float[Array, " ensemble"]:
        """Compute Q(s, a, z) = successor(s, a, z)·z.

        Args:
            state: The state s.
            action: The first action a.
            task: The task z, whose policy takes the later actions.

        Returns:
            One value per ensemble member.
        """
        return self.successor(state, action, task) @ task

    @abstractmethod
    def successor(
        self,
        state: Float[Array, " state_size"],
        action: Float[Array, " action_size"],
        task: Float[Array, " task_size"],
    ) -> Float[Array, "ensemble task_size"]:
        """Predict the discounted sum of future `reward_features`, from the next state on.

        Args:
            state: The state s.
            action: The first action a.
            task: The task z, whose policy takes the later actions.

        Returns:
            One prediction per ensemble member.
        """

    @abstractmethod
    def reward_features(
        self, state: Float[Array, " state_size"], covariance: Float[Array, "task_size task_size"]
    ) -> Float[Array, " task_size"]:
        """Compute the features in which the reward for entering a state is linear.

        Args:
            state: The state s.
            covariance: The `compute_second_moment` of `features` over the data.

        Returns:
            The vector x with reward ≈ x·z, as `infer_task` takes it.
        """

    @abstractmethod
    def loss(self, target: "AbstractBFM", batch: Transitions) -> Float[Array, ""]:
        """Compute the training loss: the TD loss plus the regulariser.

        Args:
            target: The target network, usually a moving average of this model. It must receive no
                gradient: see `toolkit.nn.stop_gradient`.
            batch: The transitions.

        Returns:
            The scalar loss.
        """


class TDJEPA(AbstractBFM):
    """TD-JEPA (Bagatella et al., 2025): each of two encoders predicts the other's future.

    T_φ(φ(s), a, z) learns ψ(s′) + γ·T_φ(φ(s′), a′, z), and T_ψ the same with φ and ψ swapped.

    >>> model = TDJEPA(state_size=4, action_size=2, task_size=8, key=jax.random.key(0))
    >>> model.value(jnp.ones(4), jnp.ones(2), model.features(jnp.ones(4))).shape
    (2,)

    Args:
        state_size: Length of a state.
        action_size: Length of an action.
        task_size: Length of a task vector z, and of `features`.
        latent_size: Length of the state encoding φ(s).
        width: Width of each `SuccessorHead`.
        encoder_width: Width of the encoders' hidden layers.
        encoder_activation: Applied after the encoders' hidden layers.
        task_inputs: Number of leading state entries that `features` reads, or None for all.
        orthonormality: Weight of `orthonormality_loss`.
        key: Random key for the initial weights.
    """

    state_encoder: Callable[[Array], Array]
    task_encoder: Callable[[Array], Array]
    from_state: SuccessorHead
    from_task: SuccessorHead
    orthonormality: float = eqx.field(static=True)
    task_inputs: int | None = eqx.field(static=True, default=None, kw_only=True)

    def __init__(
        self,
        state_size: int,
        action_size: int,
        task_size: int = 50,
        *,
        latent_size: int = 256,
        width: int = 256,
        encoder_width: int = 256,
        encoder_activation: Activation = jax.nn.silu,
        task_inputs: int | None = None,
        orthonormality: float = 0.1,
        key: PRNGKeyArray,
    ) -> None:
        keys = jax.random.split(key, 4)
        hidden = encoder_width, encoder_width
        self.state_encoder = MLP(
            [state_size, encoder_width, latent_size], encoder_activation, key=keys[0]
        )
        self.task_encoder = MLP(
            [task_inputs or state_size, *hidden, task_size], encoder_activation, key=keys[1]
        )
        self.from_state = SuccessorHead(
            latent_size, action_size, task_size, width=width, key=keys[2]
        )
        self.from_task = SuccessorHead(
            task_size, action_size, task_size, output_size=latent_size, width=width, key=keys[3]
        )
        self.orthonormality = orthonormality
        self.task_inputs = task_inputs or None

    def latent(self, state: Float[Array, " state_size"]) -> Float[Array, " latent_size"]:
        """Compute the state encoding φ(s).

        Args:
            state: The state s.

        Returns:
            The state encoder's output, scaled to norm √latent_size.
        """
        return to_sphere(self.state_encoder(state))

    @override
    def successor(self, state: Array, action: Array, task: Array) -> Array:
        return self.from_state(self.latent(state), action, task)

    @override
    def reward_features(self, state: Array, covariance: Array) -> Array:
        return self.features(state)

    @override
    def loss(self, target: AbstractBFM, batch: Transitions) -> Float[Array, ""]:
        assert isinstance(target, TDJEPA)

        def compute_td_loss(transition: tuple[Array, ...], latent: Array, features: Array) -> Array:
            action, next_state, next_action, task, discount = transition
            next_latent, next_features = target.latent(next_state), target.features(next_state)
            total = 0
            for head, target_head, encoding, next_encoding, cumulant in (
                (self.from_state, target.from_state, latent, next_latent, next_features),
                (self.from_task, target.from_task, features, next_features, next_latent),
            ):
                next_prediction = target_head(next_encoding, next_action, task).mean(axis=0)
                td_target = cumulant + discount * next_prediction
                td_error = head(encoding, action, task) - jax.lax.stop_gradient(td_target)[None]
                total += jnp.square(td_error).sum(axis=1).mean()
            return jnp.asarray(total)

        codes = jax.vmap(self.latent)(batch.state), jax.vmap(self.features)(batch.state)
        transitions = batch.action, batch.next_state, batch.next_action, batch.task, batch.discount
        regulariser = sum(orthonormality_loss(code, batch.trial) for code in codes)
        td_loss = jax.vmap(compute_td_loss)(transitions, *codes).mean()
        return td_loss + self.orthonormality * regulariser


class ForwardBackward(AbstractBFM):
    """Forward-Backward (Touati and Ollivier, 2021): F(s, a, z)·B(s′) is the successor density.

    F is a `SuccessorHead`, and B is `features`. `reward_features` is E[BBᵀ]⁻¹·B(s).

    >>> model = ForwardBackward(state_size=4, action_size=2, task_size=8, key=jax.random.key(0))
    >>> model.successor(jnp.ones(4), jnp.ones(2), jnp.ones(8)).shape
    (2, 8)

    Args:
        state_size: Length of a state.
        action_size: Length of an action.
        task_size: Length of a task vector z, and of `features`.
        width: Width of F.
        encoder_width: Width of B's two hidden layers.
        encoder_activation: Applied after B's hidden layers.
        task_inputs: Number of leading state entries that `features` reads, or None for all.
        orthonormality: Weight of `orthonormality_loss`.
        key: Random key for the initial weights.
    """

    forward: SuccessorHead
    task_encoder: Callable[[Array], Array]
    orthonormality: float = eqx.field(static=True)
    task_inputs: int | None = eqx.field(static=True, default=None, kw_only=True)

    def __init__(
        self,
        state_size: int,
        action_size: int,
        task_size: int = 50,
        *,
        width: int = 256,
        encoder_width: int = 256,
        encoder_activation: Activation = jax.nn.silu,
        task_inputs: int | None = None,
        orthonormality: float = 1.0,
        key: PRNGKeyArray,
    ) -> None:
        forward_key, key = jax.random.split(key)
        hidden = encoder_width, encoder_width
        self.forward = SuccessorHead(
            state_size, action_size, task_size, width=width, key=forward_key
        )
        self.task_encoder = MLP(
            [task_inputs or state_size, *hidden, task_size], encoder_activation, key=key
        )
        self.orthonormality = orthonormality
        self.task_inputs = task_inputs or None

    @override
    def successor(self, state: Array, action: Array, task: Array) -> Array:
        return self.forward(state, action, task)

    @override
    def reward_features(self, state: Array, covariance: Array) -> Array:
        ridge = 1e-4 * jnp.eye(len(covariance))
        return jnp.linalg.solve(covariance + ridge, self.features(state))

    @override
    def loss(self, target: AbstractBFM, batch: Transitions) -> Float[Array, ""]:
        forward = jax.vmap(self.successor)(batch.state, batch.action, batch.task)
        backward = jax.vmap(self.features)(batch.next_state)
        next_forward = jax.vmap(target.successor)(batch.next_state, batch.next_action, batch.task)
        next_forward = batch.discount[:, None] * next_forward.mean(axis=1)
        next_forward, target_backward = jax.lax.stop_gradient(
            (next_forward, jax.vmap(target.features)(batch.next_state))
        )
        backwards = jnp.hstack([backward, target_backward])

        def compute_member_loss(member: Float[Array, "batch task_size"]) -> Array:
            # The TD error of a pair (i, j) is forwards[i]·backwards[j].
            forwards = jnp.hstack([member, -next_forward])
            mean_square = _average_squared_products(forwards, backwards, batch.trial)
            return mean_square / 2 - (forwards * backwards).sum(axis=1).mean()

        regulariser = orthonormality_loss(backward, batch.trial)
        td_loss = sum(map(compute_member_loss, jnp.unstack(forward, axis=1)))
        return td_loss + self.orthonormality * regulariser


def orthonormality_loss(
    codes: Float[Array, "batch size"], trial: Int[Array, " batch"] | None = None
) -> Float[Array, ""]:
    """Compute ½·E(x·x′)² − E‖x‖², which is minimal when E[xxᵀ] = I.

    Args:
        codes: One feature vector x per row.
        trial: Each row's trial index. The first term averages over pairs from different trials.
            With None, each row is from a trial of its own.

    Returns:
        The scalar loss.
    """
    # The term is symmetric, so its gradient is twice that through one of its two factors.
    mean_square = _average_squared_products(codes, jax.lax.stop_gradient(codes), trial)
    pair_term = mean_square - jax.lax.stop_gradient(mean_square) / 2
    return pair_term - jnp.square(codes).sum(axis=1).mean()


def _average_squared_products(
    left: Float[Array, "batch size"],
    right: Float[Array, "batch size"],
    trial: Int[Array, " batch"] | None,
) -> Array:
    """The mean of (left[i]·right[j])² over the pairs of rows that are from different trials."""
    if trial is None:  # ‖LRᵀ‖² = ⟨LᵀL, RᵀR⟩, whose cost is linear in the batch size
        count = len(left)
        all_pairs = count * (compute_second_moment(left) * compute_second_moment(right)).sum()
        return (all_pairs - jnp.square((left * right).sum(axis=1)).mean()) / max(count - 1, 1)
    is_cross_trial = trial[:, None] != trial[None]
    products = jnp.where(is_cross_trial, left @ right.T, 0)
    return jnp.square(products).sum() / jnp.maximum(is_cross_trial.sum(), 1)
