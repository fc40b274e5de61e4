"""The train state and the optimiser that every method uses."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from operator import add
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PyTree

from toolkit.errors import require


class TrainState(eqx.Module):
    """Everything that training changes. A checkpoint holds it, and an exported model only `model`.

    Attributes:
        model: Any PyTree with all that acting needs: the networks and their normalisers.
        target_model: The moving average of the model's trained arrays, or None. See `target`.
        optimizer_state: The optimiser's state.
        step: Number of updates so far.
        buffers: Any other state, such as a replay buffer.
    """

    model: Any
    target_model: Any = None
    optimizer_state: Any = None
    step: Any = None
    buffers: Any = None

    @property
    def target(self) -> Any:
        """`model`, with each trained array replaced by its moving average."""
        return eqx.combine(self.target_model, self.model)


@dataclass(frozen=True, kw_only=True, eq=False)
class Optimizer:
    """How a model is trained. Its parts are named by dotted paths, such as "networks.actor".

    Every floating-point array is trained unless it is in a `frozen` part.

    Attributes:
        learning_rate: The peak learning rate.
        kind: AdamW, or Muon for matrices with AdamW for the other arrays.
        warmup_steps: Number of updates over which the learning rate rises linearly from zero.
        decay_steps: The update at which it has fallen linearly to zero. With None, it stays.
        weight_decay: Decoupled weight decay.
        adam_epsilon: AdamW's ε. Muon ignores it.
        learning_rates: The peak learning rates of parts that do not use `learning_rate`.
        frozen: The parts that get no gradient and no weight decay, such as normalisers.
        max_gradient_norms: Each of these parts' gradients is clipped to its norm, independently.
        target_update_rate: τ of the target model's Polyak averaging. With None, there is no target.
    """

    learning_rate: float
    kind: Literal["muon", "adamw"] = "adamw"
    warmup_steps: int = 0
    decay_steps: int | None = None
    weight_decay: float = 0.0
    adam_epsilon: float = 1e-8
    learning_rates: Mapping[str, float] = field(default_factory=dict)
    frozen: Collection[str] = ()
    max_gradient_norms: Mapping[str, float] = field(default_factory=dict)
    target_update_rate: float | None = None

    @cached_property
    def transformation(self) -> Any:
        """The Optax transformation, at `learning_rate`."""
        peak, warmup = self.learning_rate, self.warmup_steps
        schedule = optax.constant_schedule(peak)
        if self.decay_steps is not None:
            schedule = optax.linear_schedule(peak, 0, self.decay_steps - warmup)
        schedule = optax.join_schedules(
            [optax.linear_schedule(0, peak, warmup), schedule], [warmup]
        )
        if self.kind == "adamw":
            return optax.adamw(schedule, eps=self.adam_epsilon, weight_decay=self.weight_decay)
        return optax.contrib.muon(
            schedule, ns_steps=3, consistent_rms=0.2, weight_decay=self.weight_decay
        )

    def partition(self, model: PyTree) -> tuple[PyTree, PyTree]:
        """Split a model into its trained arrays and the rest, as `equinox.partition` does.

        Args:
            model: Any PyTree.

        Returns:
            Two trees of the model's structure, with None for the other's leaves.
        """

        def is_trained(path: Any, leaf: Any) -> bool:
            return eqx.is_inexact_array(leaf) and _find_part(path, self.frozen) is None

        return eqx.partition(model, jax.tree.map_with_path(is_trained, model))


def init_train_state(model: PyTree, optimizer: Optimizer, buffers: PyTree = None) -> TrainState:
    """Create the state before the first update.

    Args:
        model: Any PyTree.
        optimizer: How it will be trained.
        buffers: The initial value of any other state.

    Returns:
        The state. Its target model, if the optimiser has a rate for one, equals `model`.

    Raises:
        InputError: The optimiser names a part that the model does not have.
    """
    for name in (*optimizer.frozen, *optimizer.learning_rates, *optimizer.max_gradient_norms):
        _check_part(model, name)
    parameters = optimizer.partition(model)[0]
    target_model = None if optimizer.target_update_rate is None else parameters
    optimizer_state = jax.jit(optimizer.transformation.init)(parameters)
    return TrainState(model, target_model, optimizer_state, jnp.zeros((), int), buffers)


def compute_gradients[Auxiliary](
    state: TrainState, loss_fn: Callable[[Any], tuple[Array, Auxiliary]], optimizer: Optimizer
) -> tuple[PyTree, Auxiliary]:
    """Differentiate a loss with respect to the model's trained arrays.

    Args:
        state: The training state.
        loss_fn: From a model to a scalar loss and any auxiliary output.
        optimizer: It selects the trained arrays.

    Returns:
        The gradients for `apply_gradients`, and the auxiliary output.
    """
    parameters, rest = optimizer.partition(state.model)
    return jax.grad(lambda values: loss_fn(eqx.combine(values, rest)), has_aux=True)(parameters)


def apply_gradients(state: TrainState, gradients: PyTree, optimizer: Optimizer) -> TrainState:
    """Take one step of the optimiser, and move any target model towards the result.

    Args:
        state: The training state.
        gradients: From `compute_gradients`.
        optimizer: The one that `state` was created with.

    Returns:
        The next state.
    """
    parameters, rest = optimizer.partition(state.model)
    gradients = _clip_gradients(gradients, optimizer.max_gradient_norms)
    updates, optimizer_state = optimizer.transformation.update(
        gradients, state.optimizer_state, parameters
    )

    def rescale(path: Any, update: Array) -> Array:
        part = _find_part(path, optimizer.learning_rates)
        if part is None:
            return update
        return update * (optimizer.learning_rates[part] / optimizer.learning_rate)

    parameters = optax.apply_updates(parameters, jax.tree.map_with_path(rescale, updates))
    target_model, rate = state.target_model, optimizer.target_update_rate
    if rate is not None:
        target_model = optax.incremental_update(parameters, target_model, rate)
    return replace(
        state,
        model=eqx.combine(parameters, rest),
        target_model=target_model,
        optimizer_state=optimizer_state,
        step=state.step + 1,
    )


def minimize_loss(
    state: TrainState, loss_fn: Callable[[Any], Array | dict[str, Array]], optimizer: Optimizer
) -> tuple[TrainState, dict[str, Array]]:
    """Make one update: `compute_gradients`, then `apply_gradients`.

    Args:
        state: The training state.
        loss_fn: From a model to a scalar, or to a dictionary of scalars that are summed.
        optimizer: The one that `state` was created with.

    Returns:
        The next state, and the losses before the update. A single scalar is named "loss".
    """

    def compute_total(model: Any) -> tuple[Array, dict[str, Array]]:
        losses = loss_fn(model)
        losses = losses if isinstance(losses, dict) else {"loss": losses}
        return reduce(add, losses.values()), losses

    gradients, losses = compute_gradients(state, compute_total, optimizer)
    return apply_gradients(state, gradients, optimizer), losses


def _clip_gradients(gradients: PyTree, max_norms: Mapping[str, float]) -> PyTree:
    paths, structure = jax.tree.flatten_with_path(gradients)
    leaves = [leaf for _, leaf in paths]
    parts = [_find_part(path, max_norms) for path, _ in paths]
    for name, max_norm in max_norms.items():
        selected = {index: leaves[index] for index, part in enumerate(parts) if part == name}
        clipped: Any = optax.clip_by_global_norm(max_norm).update(selected, optax.EmptyState())[0]
        for index, leaf in clipped.items():
            leaves[index] = leaf
    return structure.unflatten(leaves)


def _find_part(path: Any, names: Collection[str]) -> str | None:
    """The longest of `names` that is a prefix of a leaf's key path."""
    dotted = _format_path(path)
    return max((name for name in names if dotted.startswith(f"{name}.")), key=len, default=None)


def _check_part(model: PyTree, name: str) -> None:
    """A part may lie within one that is None, as a network is that the settings disable."""
    nodes = jax.tree.leaves_with_path(model, is_leaf=lambda node: not jax.tree.leaves(node))
    require(
        any(
            _find_part(path, [name]) or (node is None and name.startswith(_format_path(path)))
            for path, node in nodes
        ),
        f"the optimiser names the part '{name}', which {type(model).__name__} does not have",
    )


def _format_path(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".") + "."
