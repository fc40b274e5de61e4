"""Goal sources. Every source maps `(rows, key) -> goals`."""

from abc import abstractmethod
from collections.abc import Callable
from typing import override

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree, Real

from toolkit.data import Trajectories
from toolkit.errors import require
from toolkit.ghm import sample_each
from toolkit.nn import Standardizer
from toolkit.samplers import AbstractFutureSampler, UniformFuture

Indices = Int[Array, " batch"]
Goals = Real[Array, "batch *goal"]


def nearest(centres: Float[Array, "centres size"], points: Float[Array, "batch size"]) -> Indices:
    """Assign each point to its nearest centre, by Euclidean distance.

    Args:
        centres: One centre per row.
        points: One point per row.

    Returns:
        For each point, an index into `centres`.
    """
    return (jnp.square(centres).sum(axis=1)[None] - 2 * points @ centres.T).argmin(axis=1)


class AbstractGoals(eqx.Module):
    """A goal source: gives each transition of a dataset a goal that its action may lead to.

    A subclass implements `__call__`, and overrides `relabel` if it selects transitions itself.
    """

    @abstractmethod
    def __call__(self, rows: Indices, *, key: PRNGKeyArray) -> Goals:
        """Sample one goal for each transition.

        Args:
            rows: Dataset indices of the transitions.
            key: Random key.

        Returns:
            The goals, in the dataset's units and in the order of `rows`.
        """

    def relabel(self, rows: Indices, *, key: PRNGKeyArray) -> tuple[Indices, Goals]:
        """Sample a training batch of transitions and goals.

        Args:
            rows: Random dataset indices. A source may replace them with as many other indices.
            key: Random key.

        Returns:
            The indices to train on, by default `rows`, and one goal for each.
        """
        return rows, self(rows, key=key)


class HindsightGoals(AbstractGoals):
    """Goals that are later observations of the same episode.

    >>> data = Trajectories.from_arrays([[0.0], [7.0]], [[1.0], [1.0]], [0, 1])
    >>> HindsightGoals(data)(jnp.array([0]), key=jax.random.key(0)).tolist()
    [[7.0]]

    Attributes:
        data: The dataset that `rows` index.
        future: Samples the later index. The default is `UniformFuture`.
    """

    data: Trajectories
    future: AbstractFutureSampler = eqx.field(default_factory=UniformFuture)

    @override
    def __call__(self, rows: Indices, *, key: PRNGKeyArray) -> Goals:
        return self.data.observations[self.future(rows, self.data.last[rows], key=key)]


class ImaginedGoals(AbstractGoals):
    """Goals sampled from a horizon model, anew at each call.

    Attributes:
        data: The dataset that `rows` index.
        model: Called as `model(state, action, key=key)`, such as a `HorizonModel`.
        units: The normaliser that the model was trained with.
        jump: If given, it first samples a later state of the episode, and the model is conditioned
            on that. The goal's dependence on the transition's action then comes from the data, not
            from the model.
        prior: If given, it samples the action after a jump, as `prior(state, key=key)` on the
            normalised state.
        columns: Indices of the state columns that the model generates, or None for all.
    """

    data: Trajectories
    model: Callable[..., Array]
    units: Standardizer
    jump: AbstractFutureSampler | None = None
    prior: Callable[..., Array] | None = None
    columns: tuple[int, ...] | None = eqx.field(static=True, default=None)

    @override
    def __call__(self, rows: Indices, *, key: PRNGKeyArray) -> Goals:
        jump_key, key = jax.random.split(key)
        if self.jump is not None:
            rows = self.jump(rows, self.data.last[rows], key=jump_key)
        states = jax.vmap(self.units)(self.data.observations[rows])
        actions = self.data.actions[rows]
        if self.jump is not None and self.prior is not None:
            actions = sample_each(self.prior, states, key=jax.random.fold_in(jump_key, 2))
        goals = sample_each(self.model, states, actions, key=key)
        return jax.vmap(self.units.select(self.columns).invert)(goals)


class MappedGoals(AbstractGoals):
    """Another source's goals, each passed through a function.

    Attributes:
        source: The source of the goals.
        function: Function or module applied to one goal, such as a decoder.
    """

    source: AbstractGoals
    function: Callable[[Array], Array]

    @override
    def __call__(self, rows: Indices, *, key: PRNGKeyArray) -> Goals:
        return jax.vmap(self.function)(self.source(rows, key=key))

    @override
    def relabel(self, rows: Indices, *, key: PRNGKeyArray) -> tuple[Indices, Goals]:
        rows, goals = self.source.relabel(rows, key=key)
        return rows, jax.vmap(self.function)(goals)


class MixedGoals(AbstractGoals):
    """A mixture of two sources (TD-Aug's Equation 12).

    Pass rows in random order, as `Trajectories.sample_rows` gives them.

    Attributes:
        real: The source for the remaining transitions, usually `HindsightGoals`.
        imagined: The source for the first ⌊α·batch⌋ transitions.
        imagined_fraction: α, from 0 to 1.
    """

    real: AbstractGoals
    imagined: AbstractGoals
    imagined_fraction: float = eqx.field(static=True, default=0.5)

    def __check_init__(self) -> None:
        require(
            0 <= self.imagined_fraction <= 1,
            f"imagined_fraction (α) must be in [0, 1]; got {self.imagined_fraction}",
        )

    @override
    def __call__(self, rows: Indices, *, key: PRNGKeyArray) -> Goals:
        return self._mix_sources(self.real, self.imagined, rows, key)

    @override
    def relabel(self, rows: Indices, *, key: PRNGKeyArray) -> tuple[Indices, Goals]:
        return self._mix_sources(self.real.relabel, self.imagined.relabel, rows, key)

    def _mix_sources(
        self, real_fn: Callable, imagined_fn: Callable, indices: Indices, key: PRNGKeyArray
    ) -> PyTree:
        real_key, imagined_key = jax.random.split(key)
        split = int(self.imagined_fraction * len(indices))
        parts = (
            imagined_fn(indices[:split], key=imagined_key),
            real_fn(indices[split:], key=real_key),
        )
        return jax.tree.map(lambda *part: jnp.concatenate(part), *parts)
