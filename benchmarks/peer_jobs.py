"""Updates at the sizes of peers: the zero-shot recipe's, and AMAGO's from the toolkit's blocks."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.lax import stop_gradient

from benchmarks.physics_jobs import make_walker_stage
from benchmarks.timing import KEY, Jobs, Work, add_precision_variants
from recipes.configs import control
from toolkit.config import Precision
from toolkit.nn import MLP, Transformer, with_precision
from toolkit.policies import TanhGaussianPolicy
from toolkit.run import Stage, time_update

DISCOUNTS = (0.1, 0.9, 0.95, 0.97, 0.99, 0.995, 0.999)


def count_flops(update: Callable[..., Any], state: Any, inputs: Any) -> float:
    """Count an update's operations, as XLA does before it optimises them."""
    cost: Any = jax.jit(update).lower(state, inputs, KEY).cost_analysis()
    return cost["flops"] if cost else 0


def time_training(loss: Callable[..., jax.Array], networks: tuple, data: jax.Array) -> Work:
    """Time Adam on `loss(networks, target, data, key)`. `target` tracks the first network."""
    optimizer = optax.adam(1e-4)

    def update(state: tuple, data: jax.Array, key: jax.Array) -> tuple[tuple, dict]:
        networks, target, optimizer_state = state
        gradient = jax.grad(loss)(networks, target, data, key)
        updates, optimizer_state = optimizer.update(gradient, optimizer_state)
        updated: Any = optax.apply_updates(networks, updates)
        return (updated, optax.incremental_update(updated[0], target, 1e-3), optimizer_state), {}

    state = networks, networks[0], optimizer.init(networks)
    timing = time_update(Stage(update, state, data, 1, KEY))
    return Work(timing, data[..., 0].size, networks, count_flops(update, state, data))


def time_bfm_update(bfm: Any, width: int, batch_size: int, precision: Precision) -> Work:
    """Time the walker's `paper` update, at a `width` that gives the peer's parameter count."""
    sizes = {"width": width, "batch_size": batch_size}
    config = replace(control.PRESETS["paper"], bfm=bfm, curiosity=0.0, precision=precision, **sizes)
    stage = make_walker_stage(config)
    flops = count_flops(stage.update, stage.state, stage.inputs)
    return Work(time_update(stage), batch_size, stage.state.model.networks, flops)


class Heads(NamedTuple):
    """The networks with target copies in AMAGO. The actor outputs one action per discount."""

    actor: TanhGaussianPolicy
    critics: tuple[MLP, ...]

    def act(self, states: jax.Array, key: jax.Array) -> jax.Array:
        actions = jax.vmap(self.actor)(states, key=jax.random.split(key, len(states)))
        return actions.reshape(len(states), len(DISCOUNTS), -1)

    def compute_values(self, states: jax.Array, actions: jax.Array) -> jax.Array:
        """Shaped (time, discount, critic): every critic runs once for each discount."""

        def value(state: jax.Array, action: jax.Array, discount: jax.Array) -> jax.Array:
            inputs = jnp.concatenate([state, action, discount[None]])
            return jnp.concatenate([critic(inputs) for critic in self.critics])

        over_discounts = jax.vmap(value, (None, 0, 0))
        return jax.vmap(over_discounts, (0, 0, None))(states, actions, jnp.array(DISCOUNTS))


def time_meta_rl_update(precision: Precision) -> Work:
    """Time a Transformer actor-critic on 16 trials of 128 steps, with AMAGO's three losses."""

    def trial_loss(networks: tuple, target: Heads, steps: jax.Array, key: jax.Array) -> jax.Array:
        (heads, embed, memory), (action_key, next_key) = networks, jax.random.split(key)
        states = memory(jax.vmap(embed)(steps))
        current_states, next_states, reward = states[:-1], stop_gradient(states[1:]), steps[1:, -1:]
        actions = jnp.repeat(steps[1:, None, -3:-1], len(DISCOUNTS), axis=1)
        next_actions = target.act(next_states, next_key)
        next_values = target.compute_values(next_states, next_actions).min(axis=2)
        td_target = reward + jnp.array([DISCOUNTS]) * next_values
        values = heads.compute_values(current_states, actions)
        policy_values = stop_gradient(heads).compute_values(
            stop_gradient(current_states), heads.act(current_states, action_key)
        )
        log_probs = jax.vmap(heads.actor.log_prob)(
            current_states, actions.reshape(len(current_states), -1)
        )
        has_advantage = values.mean(axis=(1, 2)) > policy_values.mean(axis=(1, 2))
        actor_loss = -policy_values.min(axis=2).mean() - 0.1 * (has_advantage * log_probs).mean()
        return 10 * jnp.square(values - td_target[:, :, None]).mean() + actor_loss

    def loss(networks: tuple, target: Heads, trials: jax.Array, key: jax.Array) -> jax.Array:
        keys = jax.random.split(key, len(trials))
        return jax.vmap(partial(trial_loss, networks, target))(trials, keys).mean()

    critics = tuple(MLP([131, 256, 256, 1], key=key) for key in jax.random.split(KEY, 4))
    networks = (
        Heads(TanhGaussianPolicy(128, 2 * len(DISCOUNTS), key=KEY), critics),
        MLP([7, 512, 512, 256, 128], key=KEY),
        Transformer(128, heads=8, window=128, key=KEY),
    )
    trials = jax.random.uniform(KEY, (16, 128, 7), minval=-1)
    return time_training(loss, with_precision(networks, precision), trials)


JOBS: Jobs = add_precision_variants(
    {
        "td_jepa_update": (partial(time_bfm_update, "td_jepa", 1096, 1024), 742),
        "td_jepa_update_narrow": (partial(time_bfm_update, "td_jepa", 274, 256), 34),
        "fb_update": (partial(time_bfm_update, "fb", 1120, 1024), 276),
        "fb_update_narrow": (partial(time_bfm_update, "fb", 280, 256), 17),
        "meta_rl_update": (time_meta_rl_update, 1270),
    }
)
