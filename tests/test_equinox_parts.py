"""Blocks accept parts built from `equinox.nn`, whose leaves are not all arrays."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from toolkit.context import ContextInput, ContextModel
from toolkit.data import Trajectories
from toolkit.flow import AbstractField, Midpoint, MLPField
from toolkit.ghm import TD2, DynamicsModel, HorizonModel, horizon_loss
from toolkit.goals import GoalPool, ImaginedGoals, MappedGoals
from toolkit.nn import (
    MLP,
    AbstractSequenceModel,
    Standardizer,
    stop_gradient,
    to_sphere,
    with_precision,
)
from toolkit.novelty import RND
from toolkit.policies import ActionPrior, FlowPolicy
from toolkit.sf import TDJEPA, AbstractBFM, ForwardBackward, Transitions

pytestmark = pytest.mark.compile_bound


class Field(AbstractField):
    network: Callable
    size: int = eqx.field(static=True)

    def encode(self, condition):
        return condition

    def velocity(self, x, time, encoded):
        return self.network(jnp.hstack([x, time, encoded]))


class CumulativeSum(AbstractSequenceModel):
    network: Callable
    width: int = eqx.field(static=True)

    def start(self):
        return jnp.zeros(self.width)

    def step(self, carry, x):
        total = carry + self.network(x)
        return total, total

    def __call__(self, xs):
        return jax.vmap(self.network)(xs).cumsum(axis=0)


class MinimalBFM(AbstractBFM):
    task_encoder: Callable

    def successor(self, state, action, task):
        return self.features(state)[None]

    def reward_features(self, state, covariance):
        return self.features(state)

    def loss(self, target, batch):
        td_target = jax.vmap(stop_gradient(target).features)(batch.next_state)
        return jnp.square(jax.vmap(self.features)(batch.state) - td_target).mean()


def make_equinox_mlp(in_size, out_size, key):
    return eqx.nn.MLP(in_size, out_size, 8, depth=1, activation=jax.nn.silu, key=key)


def convert_mlps(tree):
    """Replace each `toolkit.nn.MLP` with an `eqx.nn.MLP` that computes the same function."""

    def convert(node):
        if not isinstance(node, MLP):
            return node
        weights = [layer.weight.T for layer in node.layers]
        sizes = node.in_size, len(weights[-1]), len(weights[0]), len(weights) - 1
        return eqx.tree_at(
            lambda mlp: [x.weight for x in mlp.layers] + [x.bias for x in mlp.layers],
            eqx.nn.MLP(*sizes, activation=node.activation, key=jax.random.key(0)),
            weights + [layer.bias for layer in node.layers],
        )

    return jax.tree.map(convert, tree, is_leaf=lambda node: isinstance(node, MLP))


def assert_arrays_close(actual, expected):
    leaves = (jax.tree.leaves(eqx.filter(tree, eqx.is_array)) for tree in (actual, expected))
    for actual_leaf, expected_leaf in zip(*leaves, strict=True):
        np.testing.assert_allclose(actual_leaf, expected_leaf, rtol=1e-3, atol=1e-4)


def assert_same_loss_and_gradient(loss_fn, model, key):
    """Compare `model` with its `equinox.nn` equivalent, under jit, vmap and grad."""

    @eqx.filter_jit
    @eqx.filter_value_and_grad
    def compute_mean_loss(model):
        return eqx.filter_vmap(loss_fn, in_axes=(None, 0))(model, jax.random.split(key, 2)).mean()

    loss, gradient = compute_mean_loss(convert_mlps(model))
    expected_loss, expected_gradient = compute_mean_loss(model)
    assert any(np.any(leaf) for leaf in jax.tree.leaves(gradient))
    assert_arrays_close((loss, gradient), (expected_loss, convert_mlps(expected_gradient)))


def make_field(condition_size, key):
    return Field(MLP([2 + 1 + condition_size, 8, 2], key=key), size=2)


def make_trajectories():
    observations = np.random.default_rng(0).normal(size=(12, 2))
    return Trajectories.from_arrays(observations, observations[::-1], np.arange(12) % 4 == 3)


def sample_transitions(key):
    state, next_state, task, action = jax.random.normal(key, (4, 6, 4))
    return Transitions(state, action, next_state, -action, task, jnp.full(6, 0.9), jnp.arange(6))


def sample_moves(key):
    action, change, state = jax.random.normal(key, (3, 5, 2))
    return ContextInput(action[:, :1], change, state, jnp.arange(5) == 0)


def make_context_model(key):
    sequence = CumulativeSum(MLP([8, 8, 8], key=key), width=8)
    return ContextModel(sequence, 2, 1, embedding_size=4, hidden=8, key=key)


def test_stop_gradient_zeroes_array_gradients_and_keeps_other_leaves(key):
    network = make_equinox_mlp(2, 2, key)
    stopped = stop_gradient((network, "name", 3, None))
    assert stopped[1:] == ("name", 3, None) and type(stopped[2]) is int
    assert eqx.tree_equal(stopped[0], network)
    gradient = eqx.filter_grad(lambda model: stop_gradient(model)(jnp.ones(2)).sum())(network)
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(gradient))


def test_horizon_loss_accepts_equinox_field_and_stops_target_gradient(key):
    model, data = HorizonModel(make_field(4, key), Midpoint(2)), make_trajectories()
    targets = TD2(0.5).draw(data, 8, key=key)
    assert_same_loss_and_gradient(
        lambda model, key: horizon_loss(model, model, targets, key=key), model, key
    )
    model = convert_mlps(model)
    gradient_fn = eqx.filter_grad(lambda target: horizon_loss(model, target, targets, key=key))
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(eqx.filter_jit(gradient_fn)(model)))


def test_flow_models_accept_equinox_fields(key):
    def compute_loss(models, key):
        policy, prior, dynamics = models
        x = jnp.array([0.3, -0.2])
        losses = policy.loss(x, x, x, key=key) + prior.loss(x, x, key=key)
        losses += dynamics.loss(x[None], x, -x, x, key=key)
        samples = policy(x, x, key=key) + prior(x, key=key)
        return losses + samples.sum() + dynamics.roll_out(x[None], x, x, 2, key=key).sum()

    policy = FlowPolicy(make_field(5, key), guidance=2.0)
    models = policy, ActionPrior(make_field(2, key)), DynamicsModel(make_field(5, key))
    assert_same_loss_and_gradient(compute_loss, models, key)


def test_mlp_field_keeps_its_activation_with_another_encoder(key):
    field = MLPField(2, 3, hidden=[8], key=key)
    swapped = eqx.tree_at(lambda field: field.encoder, field, eqx.nn.Lambda(field.encoder))
    inputs = jnp.ones(2), 0.5, jnp.ones(3)
    np.testing.assert_array_equal(swapped(*inputs), field(*inputs))


def test_goal_sources_accept_equinox_parts(key):
    data, model = make_trajectories(), HorizonModel(make_field(4, key), Midpoint(2))
    imagined = ImaginedGoals(data, model, Standardizer.identity(2))
    source = MappedGoals(imagined, MLP([2, 8, 2], key=key))
    pool = GoalPool.fill(convert_mlps(source), data, 8, key=key)
    assert_arrays_close(pool.goals, GoalPool.fill(source, data, 8, key=key).goals)


def test_context_model_accepts_equinox_parts(key):
    def compute_loss(model, key):
        moves = sample_moves(key)
        return sum(error.mean() for error in model.errors(model, moves, model(moves)))

    assert_same_loss_and_gradient(compute_loss, make_context_model(key), key)


def test_context_model_step_matches_call_with_equinox_parts(key):
    @eqx.filter_jit
    def run_step_and_call(model, moves):
        _, step_outputs = jax.lax.scan(lambda carry, x: model.step(carry, x), model.start(), moves)
        return step_outputs, model(moves)

    assert_arrays_close(
        *run_step_and_call(convert_mlps(make_context_model(key)), sample_moves(key))
    )


@pytest.mark.parametrize("input_size", [2, 4])
@pytest.mark.parametrize("convert", [lambda x: x, convert_mlps], ids=["toolkit", "equinox"])
def test_bfm_subclass_features_read_encoder_input_size(convert, input_size, key):
    encoder, states = MLP([input_size, 8, 3], key=key), jax.random.normal(key, (5, 4))
    features = eqx.filter_jit(eqx.filter_vmap(MinimalBFM(convert(encoder)).features))(states)
    assert_arrays_close(features, jax.vmap(to_sphere)(jax.vmap(encoder)(states[:, :input_size])))


def test_bfm_subclass_features_pass_whole_state_to_encoder_without_in_size(key):
    encoder, state = eqx.nn.Linear(4, 3, key=key), jnp.arange(4.0)
    assert_arrays_close(MinimalBFM(encoder).features(state), to_sphere(encoder(state)))


@pytest.mark.parametrize("model_class", [TDJEPA, ForwardBackward])
def test_features_pass_task_inputs_to_encoder_without_in_size(model_class, key):
    model = model_class(4, 1, 3, width=8, encoder_width=8, task_inputs=2, key=key)
    encoder, state = eqx.nn.Linear(2, 3, key=key), jnp.arange(4.0)
    model = eqx.tree_at(lambda model: model.task_encoder, model, encoder)
    assert_arrays_close(model.features(state), to_sphere(encoder(state[:2])))


@pytest.mark.parametrize("model_class", [MinimalBFM, TDJEPA, ForwardBackward])
def test_bfm_loss_accepts_equinox_parts(model_class, key):
    if model_class is MinimalBFM:
        model = MinimalBFM(MLP([2, 8, 4], key=key))
    else:
        model = model_class(4, 4, 4, width=8, encoder_width=8, task_inputs=2, key=key)
    assert_same_loss_and_gradient(
        lambda model, key: model.loss(model, sample_transitions(key)), model, key
    )


def test_rnd_accepts_equinox_networks(key):
    model = RND(3, (8, 4), key=key)
    assert_same_loss_and_gradient(
        lambda model, key: model(jax.random.normal(key, (3,))), model, key
    )


def test_with_precision_leaves_equinox_layers_unchanged(key):
    network = eqx.nn.MLP(64, 64, 64, depth=1, key=key)
    converted, toolkit_mlp = with_precision((network, MLP([64, 64], key=key)), "bfloat16")
    assert eqx.tree_equal(converted, network) and toolkit_mlp.layers[0].bfloat16
