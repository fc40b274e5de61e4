from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import fit_model

from toolkit.errors import InputError
from toolkit.sf import (
    TDJEPA,
    ForwardBackward,
    SuccessorHead,
    Transitions,
    infer_task,
    orthonormality_loss,
    sample_tasks,
)

SIZE, DISCOUNT = 5, 0.7
STATES = jnp.eye(SIZE)
SIZES = {"width": 32, "encoder_width": 32}
MODELS = {
    "td_jepa": partial(TDJEPA, SIZE, 1, SIZE, latent_size=SIZE, orthonormality=3.0, **SIZES),
    "fb": partial(ForwardBackward, SIZE, 1, SIZE, **SIZES),
}


def sample_ring_transitions(key, terminal_state):
    """Action 1 moves round a ring and −1 stays. The policy always moves."""
    state_key, action_key = jax.random.split(key)
    states = jax.random.randint(state_key, (256,), 0, SIZE)
    moves = jax.random.bernoulli(action_key, 0.5, (256,))
    next_states = (states + moves) % SIZE
    actions, discounts = 2.0 * moves[:, None] - 1, DISCOUNT * (next_states != terminal_state)
    policy, tasks = jnp.ones((256, 1)), jnp.ones((256, SIZE))
    return Transitions(
        STATES[states], actions, STATES[next_states], policy, tasks, discounts, jnp.arange(256)
    )


@pytest.mark.parametrize("terminal_state", [-1, 2], ids=["continuing", "terminating"])
@pytest.mark.parametrize("make_model", MODELS.values(), ids=MODELS)
def test_successor_features_and_inferred_values_match_the_closed_form(
    make_model, terminal_state, key
):
    model = jax.jit(lambda: make_model(key=key))()
    model = fit_model(
        lambda model, target, key: model.loss(target, sample_ring_transitions(key, terminal_state)),
        model,
        3000,
        key,
    )
    features = jax.vmap(model.features)(STATES)
    reward_features = jax.vmap(model.reward_features, (0, None))(
        STATES, features.T @ features / SIZE
    )
    ring_transition = np.roll(np.eye(SIZE), 1, axis=1)
    continuation = np.diag(np.arange(SIZE) != terminal_state)
    future_visits = np.linalg.inv(np.eye(SIZE) - DISCOUNT * continuation @ ring_transition)

    rewards = np.array([1.0, 0.0, -2.0, 0.5, 0.0])
    task = infer_task(reward_features, jnp.asarray(rewards))
    scale = np.linalg.norm(reward_features @ task) / np.linalg.norm(rewards)
    for action, first_transition in ((1.0, ring_transition), (-1.0, np.eye(SIZE))):
        predict_batch = jax.vmap(model.successor, (0, None, None))
        learned = predict_batch(STATES, jnp.array([action]), jnp.ones(SIZE)).mean(axis=1)
        np.testing.assert_allclose(
            learned, first_transition @ future_visits @ reward_features, atol=0.15
        )
        np.testing.assert_allclose(
            learned @ task / scale, first_transition @ future_visits @ rewards, atol=0.15
        )


@pytest.mark.parametrize("make_model", MODELS.values(), ids=MODELS)
def test_bfm_loss_stops_target_gradient(make_model, key):
    model = jax.jit(lambda: make_model(key=key))()
    gradients = jax.jit(jax.grad(lambda m, t: m.loss(t, sample_ring_transitions(key, -1)), (0, 1)))(
        model, model
    )
    assert all(np.any(leaf) for leaf in jax.tree.leaves(gradients[0]))
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(gradients[1]))


def test_successor_head_members_differ(key):
    head = SuccessorHead(state_size=4, action_size=2, task_size=16, ensemble=3, width=8, key=key)
    outputs = head(jnp.ones(4), jnp.ones(2), jnp.ones(16))
    assert outputs.shape == (3, 16) and len(np.unique(outputs[:, 0])) == 3


def test_orthonormality_loss_pairs_only_different_trials():
    codes = jnp.array([[1.0, 0.0], [1.0, 0.0], [0.0, 1.0]])
    assert orthonormality_loss(codes, jnp.arange(3)) == pytest.approx(1 / 6 - 1)
    assert orthonormality_loss(codes, jnp.array([0, 0, 1])) == -1


def test_sample_tasks_returns_sphere_points_with_goal_fraction(key):
    tasks = sample_tasks(jnp.tile(jnp.array([3.0, 0, 0, 0]), (5000, 1)), 0.3, key=key)
    np.testing.assert_allclose(np.linalg.norm(tasks, axis=1), 2, rtol=1e-5)
    assert (tasks[:, 1] == 0).mean() == pytest.approx(0.3, abs=0.03)


def test_infer_task_keeps_low_variance_directions_of_large_sample(key):
    features = jax.random.normal(key, (100_000, 2)) * jnp.array([[1.0, 0.005]])
    np.testing.assert_allclose(infer_task(features, features.sum(axis=1)), [1, 1], atol=1e-2)


def test_transitions_rejects_two_dimensional_discount():
    with pytest.raises((InputError, TypeError), match="discount"):
        Transitions(*[STATES] * 5, jnp.ones((SIZE, 1)), jnp.arange(SIZE))


@pytest.mark.parametrize("trial", [None, jnp.arange(12), jnp.arange(12) // 4])
def test_orthonormality_loss_matches_its_definition_with_gradient(trial, key):
    trial_indices = jnp.arange(12) if trial is None else trial

    def compute_expected(codes):
        is_pair = trial_indices[:, None] != trial_indices[None]
        mean_square = jnp.square(codes @ codes.T).mean(where=is_pair)
        return mean_square / 2 - jnp.square(codes).sum(axis=1).mean()

    codes = jax.random.normal(key, (12, 5))
    actual = jax.value_and_grad(orthonormality_loss)(codes, trial)
    assert eqx.tree_equal(actual, jax.value_and_grad(compute_expected)(codes), atol=1e-5)


def test_forward_backward_without_trials_treats_rows_as_independent(key):
    model, target = (
        ForwardBackward(3, 2, 4, width=8, encoder_width=8, key=model_key)
        for model_key in jax.random.split(key)
    )
    columns = jnp.split(jax.random.normal(key, (12, 14)), [3, 5, 8, 10], axis=1)
    compute_loss = jax.jit(jax.value_and_grad(ForwardBackward.loss))
    actual, expected = (
        compute_loss(model, target, Transitions(*columns, jnp.full(12, 0.9), trial))
        for trial in (None, jnp.arange(12))
    )
    assert eqx.tree_equal(actual, expected, rtol=1e-4, atol=1e-4)
