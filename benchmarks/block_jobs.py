"""The blocks at a small and a large size that no preset uses, for speed.py to time."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from benchmarks.timing import KEY, Jobs, Work, time_call
from toolkit.blr import Posterior
from toolkit.context import ContextInput, ContextModel
from toolkit.critics import EnsembleCritic, TwoHot
from toolkit.nn import GRU, Lookup, Transformer
from toolkit.novelty import E3B, NGU


class Size(NamedTuple):
    trials: int
    length: int
    width: int


SMALL, LARGE = Size(4, 50, 24), Size(24, 400, 160)


def time_trial_loss(
    loss: Callable[[Any, jax.Array], jax.Array], block: Any, size: Size, train: bool = True
) -> Work:
    """Time `loss(block, trial)` on a batch of trials, with its gradient if `train` is set."""

    def compute_mean_loss(block: Any, trials: jax.Array) -> jax.Array:
        return jax.vmap(loss, (None, 0))(block, trials).mean()

    call = partial(
        jax.jit(jax.grad(compute_mean_loss) if train else compute_mean_loss),
        block,
        jax.random.normal(KEY, size),
    )
    return Work(time_call(call, 3), size.trials * size.length, block)


def sum_squared_outputs(stream: Any, xs: jax.Array) -> jax.Array:
    return jnp.square(stream(xs)).sum()


def time_sequence_gradient(make_model: Callable[..., Any], size: Size) -> Work:
    return time_trial_loss(sum_squared_outputs, make_model(size.width, key=KEY), size)


def time_bonus(make_bonus: Callable[[Size], Any], size: Size) -> Work:
    return time_trial_loss(sum_squared_outputs, make_bonus(size), size, train=False)


def time_context_gradient(size: Size) -> Work:
    def loss(model: ContextModel, xs: jax.Array) -> jax.Array:
        inputs = ContextInput(xs[:, :2], xs[:, 2:4], xs[:, 4:6], jnp.zeros(size.length, bool))
        return jnp.stack(model.errors(model, inputs, model(inputs))).mean()

    return time_trial_loss(loss, ContextModel(GRU(size.width, key=KEY), 2, 2, key=KEY), size)


def time_critic_gradient(size: Size) -> Work:
    def loss(critic: EnsembleCritic, xs: jax.Array) -> jax.Array:
        return jax.vmap(critic.loss)(xs, xs[:, :2], xs[:, :1]).mean()

    return time_trial_loss(
        loss, EnsembleCritic(size.width, 2, TwoHot(-5.0, 5.0, 64), key=KEY), size
    )


def time_posterior_update(feature_count: int) -> Work:
    """Time one update and one sample."""

    def step(belief: Posterior, key: jax.Array) -> tuple[Posterior, jax.Array]:
        belief = belief.update(jax.random.normal(key, (feature_count,)), 1.0)
        return belief, belief.sample(key=key)

    run = jax.jit(partial(jax.lax.scan, step))
    call = partial(run, Posterior.prior(feature_count), jax.random.split(KEY, 1000))
    return Work(time_call(call, units=1000), 1)


BLOCKS: dict[str, Callable[[Size], Work]] = {
    "gru_gradient": partial(time_sequence_gradient, GRU),
    "transformer_gradient": partial(time_sequence_gradient, Transformer),
    "lookup_gradient": partial(time_sequence_gradient, Lookup),
    "context_gradient": time_context_gradient,
    "critic_gradient": time_critic_gradient,
    "ngu_bonus": partial(time_bonus, lambda size: NGU(size.width, size.length)),
    "e3b_bonus": partial(time_bonus, lambda size: E3B(size.width)),
    "regression_update": lambda size: time_posterior_update(size.width),
}
JOBS: Jobs = {
    "posterior_update": (partial(time_posterior_update, 50), 0.14),
    **{
        f"{name}_{label}": (partial(job, size), None)
        for name, job in BLOCKS.items()
        for label, size in (("small", SMALL), ("large", LARGE))
    },
}
