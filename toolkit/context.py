"""Latent context learning (MetaBFM's Algorithm 1): infer the dynamics from the trial so far."""

from collections.abc import Callable
from typing import NamedTuple, override

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from toolkit.nn import MLP, AbstractSequenceModel, AbstractStream, to_sphere
from toolkit.novelty import prediction_error


class ContextInput(NamedTuple):
    """One time step, or a sequence of them, as the context model reads it.

    Attributes:
        action: The action that led to `state`.
        change: The change of state that the action caused, or other features of its effect.
        state: The resulting state.
        reset: Whether `state` starts an episode, so that no action led to it.
    """

    action: Float[Array, "*time action_size"]
    change: Float[Array, "*time change_size"]
    state: Float[Array, "*time state_size"]
    reset: Bool[Array, "*time"]


class Context(NamedTuple):
    """The output of a `ContextModel`. Each vector has norm √size.

    Attributes:
        embedding: The state's embedding h.
        latent: The context c that the latent and forward models read.
        inverse: The context that the inverse model reads.
    """

    embedding: Float[Array, "*time embedding_size"]
    latent: Float[Array, "*time context_size"]
    inverse: Float[Array, "*time context_size"]


class DynamicsErrors(NamedTuple):
    """Each model's error on each transition, and zero on transitions into a reset.

    Attributes:
        latent: 1 − cos between the prediction from (h, a, c) and the target network's next
            embedding.
        inverse: Mean squared error of the action, predicted from (h, c) before and after it.
        forward: Mean squared error of the change, predicted from (s, a, c).
    """

    latent: Float[Array, "*transitions"]
    inverse: Float[Array, "*transitions"]
    forward: Float[Array, "*transitions"]


class ContextModel(AbstractStream):
    """Infers the dynamics from the trial so far: a stream from `ContextInput`s to `Context`s.

    It reads each action and change with a delay of one step. So the context at t + 1 depends on
    actions up to a(t − 1), and cannot leak a(t) to the inverse model. Train it on `errors`.

    >>> from toolkit.nn import GRU
    >>> key = jax.random.key(0)
    >>> model = ContextModel(GRU(16, key=key), state_size=3, action_size=2, key=key)
    >>> actions, states = jnp.ones((9, 2)), jnp.ones((9, 3))
    >>> moves = ContextInput(actions, states, states, jnp.zeros(9, bool))
    >>> model(moves).latent.shape, model.errors(model, moves, model(moves)).inverse.shape
    ((9, 4), (8,))

    Args:
        sequence: The sequence model that summarises the trial, such as a `GRU`.
        state_size: Length of a state.
        action_size: Length of an action.
        change_size: Length of `ContextInput.change`, or None for `state_size`.
        context_size: Length of each of the two contexts.
        embedding_size: Length of a state's embedding. With None there is no encoder, which keeps
            the latent model from ignoring what is hard to predict.
        hidden: Width of the hidden layers of the encoder and the three dynamics models.
        latent_layers: Number of hidden layers in the latent model.
        key: Random key for the initial weights.
    """

    encoder: Callable[[Array], Array] | None
    token: Callable[[Array], Array]
    sequence: AbstractSequenceModel
    readout: Callable[[Array], Array]
    latent_model: Callable[[Array], Array]
    inverse_model: Callable[[Array], Array]
    forward_model: Callable[[Array], Array]
    embedding_size: int = eqx.field(static=True)
    action_size: int = eqx.field(static=True)
    change_size: int = eqx.field(static=True)

    def __init__(
        self,
        sequence: AbstractSequenceModel,
        state_size: int,
        action_size: int,
        *,
        change_size: int | None = None,
        context_size: int = 4,
        embedding_size: int | None = 64,
        hidden: int = 128,
        latent_layers: int = 1,
        key: PRNGKeyArray,
    ) -> None:
        self.action_size = action_size
        self.change_size = change_size = change_size or state_size
        keys = jax.random.split(key, 6)
        self.encoder = None
        if embedding_size is not None:
            self.encoder = MLP([state_size, hidden, embedding_size], key=keys[0])
        self.embedding_size = embedding_size = embedding_size or state_size
        conditioned_size = embedding_size + context_size
        token_size = embedding_size + action_size + change_size + 1
        self.token = MLP([token_size, sequence.width], key=keys[1])
        self.sequence = sequence
        self.readout = MLP([sequence.width, 2 * context_size], key=keys[2])
        latent_sizes = [conditioned_size + action_size, *[hidden] * latent_layers, embedding_size]
        self.latent_model = MLP(latent_sizes, key=keys[3])
        self.inverse_model = MLP([2 * conditioned_size, hidden, action_size], key=keys[4])
        forward_size = state_size + action_size + context_size
        self.forward_model = MLP([forward_size, *[hidden] * 3, change_size], key=keys[5])

    def embed(self, state: Float[Array, " state_size"]) -> Float[Array, " embedding_size"]:
        """Compute a state's embedding h.

        Args:
            state: One state.

        Returns:
            The encoder's output, or the state if there is no encoder, scaled to norm √size.
        """
        return to_sphere(state if self.encoder is None else self.encoder(state))

    def forecast(
        self,
        embedding: Float[Array, " embedding_size"],
        action: Float[Array, " action_size"],
        latent: Float[Array, " context_size"],
    ) -> Float[Array, " embedding_size"]:
        """Predict the next embedding with the latent model.

        Args:
            embedding: The current state's embedding.
            action: The action taken in that state.
            latent: The current `Context.latent`.

        Returns:
            The predicted embedding, up to scale.
        """
        return self.latent_model(jnp.concatenate([embedding, action, latent]))

    @override
    def start(self) -> tuple:
        return self.sequence.start(), jnp.zeros(self.action_size + self.change_size)

    @override
    def step(self, carry: tuple, x: ContextInput) -> tuple[tuple, Context]:
        sequence_carry, previous_move = carry
        embedding, token = self._tokenize(x, previous_move)
        sequence_carry, output = self.sequence.step(sequence_carry, token)
        carry = sequence_carry, jnp.concatenate([x.action, x.change])
        return carry, self._build_context(embedding, output)

    @override
    def __call__(self, xs: ContextInput) -> Context:
        moves = jnp.concatenate([xs.action, xs.change], axis=1)
        previous_moves = jnp.pad(moves[:-1], ((1, 0), (0, 0)))
        embeddings, tokens = jax.vmap(self._tokenize)(xs, previous_moves)
        return jax.vmap(self._build_context)(embeddings, self.sequence(tokens))

    def errors(
        self,
        target: "ContextModel",
        moves: ContextInput,
        contexts: Context,
        *,
        latent_trains_context: bool = True,
        forward_trains_context: bool = False,
    ) -> DynamicsErrors:
        """Compute the three dynamics models' losses along one trial.

        A dynamics model that does not train the context still learns to read it.

        Args:
            target: The target network, usually a moving average of this model. It receives no
                gradient.
            moves: The trial, with time as the first axis.
            contexts: This model's output on `moves`.
            latent_trains_context: Whether the latent error's gradient reaches the context.
            forward_trains_context: Whether the forward error's does. If false, the forward model is
                only a probe.

        Returns:
            The errors of each transition: one fewer than there are moves.
        """

        def compute_errors(
            state: Array, current_context: Context, move: ContextInput, next_context: Context
        ) -> DynamicsErrors:
            detached_context = jax.lax.stop_gradient(current_context.latent)
            context = current_context.latent if latent_trains_context else detached_context
            predicted = self.forecast(current_context.embedding, move.action, context)
            inverse_inputs = [
                current_context.embedding,
                next_context.embedding,
                current_context.inverse,
                next_context.inverse,
            ]
            action = jnp.tanh(self.inverse_model(jnp.concatenate(inverse_inputs)))
            context = current_context.latent if forward_trains_context else detached_context
            change = self.forward_model(jnp.concatenate([state, move.action, context]))
            errors = (
                prediction_error(predicted, jax.lax.stop_gradient(target.embed(move.state))),
                jnp.square(action - jnp.clip(move.action, -0.99, 0.99)).mean(),
                jnp.square(change - move.change).mean(),
            )
            return DynamicsErrors(*(jnp.where(move.reset, 0, value) for value in errors))

        current_steps = jax.tree.map(lambda leaf: leaf[:-1], (moves.state, contexts))
        next_steps = jax.tree.map(lambda leaf: leaf[1:], (moves, contexts))
        return jax.vmap(compute_errors)(*current_steps, *next_steps)

    def _tokenize(self, move: ContextInput, previous_move: Array) -> tuple[Array, Array]:
        embedding = self.embed(move.state)
        return embedding, self.token(jnp.concatenate([embedding, previous_move, move.reset[None]]))

    def _build_context(self, embedding: Array, output: Array) -> Context:
        return Context(embedding, *map(to_sphere, jnp.split(self.readout(output), 2)))


def cross_trial_similarity(contexts: Float[Array, "trials time size"]) -> Float[Array, ""]:
    """Compute the regulariser that separates the contexts of different trials.

    Args:
        contexts: The contexts of at least two trials.

    Returns:
        The mean of cos(c, c′) − 1 over pairs of different trials at the same time step.
    """
    count = len(contexts)
    total = jax.vmap(jax.vmap(to_sphere))(contexts).sum(axis=0)
    return (jnp.square(total).mean() - count) / (count * (count - 1)) - 1
