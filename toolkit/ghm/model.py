"""A flow that samples the successor measure, and its loss."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree, ScalarLike

from toolkit.flow import AbstractField, AbstractIntegrator, Midpoint, interpolate_straight_path
from toolkit.ghm.objectives import Targets, Term
from toolkit.nn import stop_gradient


class HorizonModel(eqx.Module):
    """A geometric horizon model: a flow that samples the discounted distribution of future states.

    It samples M(· | s, a) = (1 − γ) Σₖ γᵏ Pr(sₖ₊₁ | s, a) in one pass, however long the horizon.
    Train it with `horizon_loss`. States should be standardised, since the flow starts from a
    standard normal.

    >>> from toolkit.flow import MLPField
    >>> key = jax.random.key(0)
    >>> model = HorizonModel(MLPField(size=3, condition_size=3 + 2, key=key))
    >>> model(jnp.zeros(3), jnp.ones(2), key=key).shape
    (3,)

    Attributes:
        field: Generates a state, conditioned on [state, action]. A smaller field can generate a
            subset of the state's columns: see `Targets.normalize`.
        integrator: The ODE solver. The default is `Midpoint` with 10 steps.
    """

    field: AbstractField
    integrator: AbstractIntegrator = eqx.field(default_factory=Midpoint)

    def encode(
        self, state: Float[Array, " state_size"], action: Float[Array, " action_size"]
    ) -> PyTree:
        """Encode a state and an action as the field's condition.

        Args:
            state: Standardised state s.
            action: Action a.

        Returns:
            The result of `field.encode` on [state, action].
        """
        return self.field.encode(jnp.concatenate([state, action]))

    def __call__(
        self,
        state: Float[Array, " state_size"],
        action: Float[Array, " action_size"],
        *,
        key: PRNGKeyArray,
    ) -> Float[Array, " size"]:
        """Sample one future state.

        Args:
            state: Standardised state s.
            action: Action a.
            key: Random key.

        Returns:
            A standardised sample of M(· | s, a), of length `field.size`.
        """
        velocity = partial(self.field.velocity, encoded=self.encode(state, action))
        return self.integrator(velocity, jax.random.normal(key, (self.field.size,)))


def horizon_loss(
    model: HorizonModel, target: HorizonModel, targets: Targets, *, key: PRNGKeyArray
) -> Float[Array, ""]:
    """Compute the TD²-CFM loss (Farebrother et al., 2025), for any objective's `targets`.

    Each term is a weighted mean of ‖v(x_τ, τ | s, a) − u‖². In the direct term, x_τ and u lie on
    the straight path from noise to the future state. In the bootstrap term, they lie on the path of
    `target`, conditioned on the future state and action.

    Args:
        model: The model to train.
        target: The target network, usually a moving average of `model`. It receives no gradient.
        targets: A batch from `AbstractObjective.draw`, in the model's units.
        key: Random key for the noise and the flow times.

    Returns:
        The scalar loss: the sum of the two terms.
    """
    direct_key, bootstrap_key = jax.random.split(key)
    noise, time = _sample_noise_and_time(targets.direct, model.field.size, direct_key)
    x, velocity = jax.vmap(interpolate_straight_path)(noise, targets.direct.future_state, time)
    parts = [_build_regression_batch(targets.direct, x, time, velocity)]
    if targets.bootstrap is not None:
        noise, time = _sample_noise_and_time(targets.bootstrap, model.field.size, bootstrap_key)
        x, velocity = _integrate_to_times(stop_gradient(target), targets.bootstrap, noise, time)
        parts.append(_build_regression_batch(targets.bootstrap, x, time, velocity))

    # One pass of the model serves both terms.
    state, action, x, time, velocity, weight = map(jnp.concatenate, zip(*parts, strict=True))
    predicted = jax.vmap(model.field.velocity)(x, time, jax.vmap(model.encode)(state, action))
    weight *= jnp.square(jax.vmap(model.field.error_scale)(time))
    return (weight * jnp.square(predicted - velocity).sum(axis=1)).sum()


def _build_regression_batch(
    term: Term, x: Array, time: Array, velocity: Array
) -> tuple[Array, ...]:
    return term.state, term.action, x, time, velocity, term.weight / len(time)


def _sample_noise_and_time(
    term: Term, size: int, key: PRNGKeyArray
) -> tuple[Float[Array, "batch size"], Float[Array, " batch"]]:
    """Return initial noise, and stratified times: row i of n has τ in [i/n, (i + 1)/n)."""
    noise_key, time_key = jax.random.split(key)
    count = len(term.weight)
    time = (jnp.arange(count) + jax.random.uniform(time_key, (count,))) / count
    return jax.random.normal(noise_key, (count, size)), time


def _integrate_to_times(
    model: HorizonModel, term: Term, x: Float[Array, "batch size"], time: Float[Array, " batch"]
) -> tuple[Float[Array, "batch size"], Float[Array, "batch size"]]:
    """Return each row's position and velocity along the model's flow, at that row's `time`.

    The times are stratified, so each full integrator step is needed by a statically known suffix of
    the batch. That halves the work of applying every step to every row.
    """

    def step(x: Array, start: ScalarLike, duration: ScalarLike, encoded: PyTree) -> Array:
        velocity = partial(model.field.velocity, encoded=encoded)
        return model.integrator.step(velocity, x, start, duration)

    encoded = jax.vmap(model.encode)(term.future_state, term.future_action)
    count, steps = len(time), model.integrator.steps
    whole_steps = np.arange(count) * steps // count
    for index in range(whole_steps[-1]):
        tail = slice(int(np.searchsorted(whole_steps, index + 1)), None)
        tail_encoded = jax.tree.map(lambda leaf, tail=tail: leaf[tail], encoded)
        next_x = jax.vmap(step, (0, None, None, 0))(x[tail], index / steps, 1 / steps, tail_encoded)
        x = x.at[tail].set(next_x)
    start = jnp.asarray(whole_steps / steps, time.dtype)
    x = jax.vmap(step)(x, start, time - start, encoded)
    return x, jax.vmap(model.field.velocity)(x, time, encoded)
