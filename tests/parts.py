"""User-defined components built from `equinox.nn`, with non-array leaves."""

import equinox as eqx
import jax
import jax.numpy as jnp

from toolkit.flow import AbstractField, AbstractIntegrator
from toolkit.goals import AbstractGoals
from toolkit.nn import AbstractSequenceModel, to_sphere
from toolkit.sf import AbstractBFM


class Field(AbstractField):
    network: eqx.nn.MLP
    size: int

    def __init__(self, size, condition_size, activation=jax.nn.gelu, *, key):
        self.network = eqx.nn.MLP(size + 1 + condition_size, size, 48, 2, activation, key=key)
        self.size = size

    def encode(self, condition):
        return condition

    def velocity(self, x, time, encoded):
        return self.network(jnp.hstack([x, time, encoded]))


class Heun(AbstractIntegrator):
    def step(self, velocity, x, time, duration):
        first = velocity(x, time)
        return x + duration * (first + velocity(x + duration * first, time + duration)) / 2


class NoisyGoals(AbstractGoals):
    source: AbstractGoals
    deviation: float

    def __init__(self, data, goals, *, key):
        self.source, self.deviation = goals, 0.01

    def __call__(self, indices, *, key):
        goals = self.source(indices, key=key)
        return goals + self.deviation * jax.random.normal(jax.random.fold_in(key, 1), goals.shape)


def make_encoder(size, *, key):
    return eqx.nn.MLP(size, 7, 32, 1, key=key)


class FrameEncoder(eqx.Module):
    network: eqx.nn.MLP

    def __init__(self, size, *, key):
        self.network = eqx.nn.MLP(8 * 8 * 3, size, 16, 1, final_activation=jnp.tanh, key=key)

    def __call__(self, frame):
        return self.network(frame[::8, ::8].ravel() / 255)


class LSTM(AbstractSequenceModel):
    cell: eqx.nn.LSTMCell
    width: int

    def __init__(self, width, *, key):
        self.cell, self.width = eqx.nn.LSTMCell(width, width, key=key), width

    def start(self):
        return jnp.zeros(self.width), jnp.zeros(self.width)

    def step(self, carry, x):
        carry = self.cell(x, carry)
        return carry, carry[0]

    def __call__(self, xs):
        return jax.lax.scan(lambda carry, x: self.step(carry, x), self.start(), xs)[1]


class RandomFeatureBFM(AbstractBFM):
    """Successor features of a fixed random encoder."""

    task_encoder: eqx.nn.MLP
    head: eqx.nn.MLP
    task_inputs: int

    def __init__(self, state_size, action_size, task_size, *, task_inputs, key):
        encoder_key, key = jax.random.split(key)
        self.task_encoder = eqx.nn.MLP(task_inputs, task_size, 16, 1, key=encoder_key)
        self.head = eqx.nn.MLP(state_size + action_size + task_size, task_size, 32, 2, key=key)
        self.task_inputs = task_inputs

    def features(self, state):
        return jax.lax.stop_gradient(to_sphere(self.task_encoder(state[: self.task_inputs])))

    def successor(self, state, action, task):
        return self.head(jnp.hstack([state, action, task]))[None]

    def reward_features(self, state, covariance):
        return self.features(state)

    def loss(self, target, batch):
        predicted = jax.vmap(self.successor)(batch.state, batch.action, batch.task)[:, 0]
        next_successor = jax.vmap(target.successor)(batch.next_state, batch.next_action, batch.task)
        td_target = jax.vmap(self.features)(batch.next_state)
        td_target += batch.discount[:, None] * next_successor[:, 0]
        return jnp.square(predicted - jax.lax.stop_gradient(td_target)).mean()
