"""Horizon models on Markov chains, whose successor measures have a closed form."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import draw, fit_model, perturb_weights

from toolkit.data import Trajectories
from toolkit.errors import InputError
from toolkit.flow import AbstractField, Midpoint, MLPField
from toolkit.ghm import MC, MCHC, TD2, TDHC, AtDiscount, HorizonModel, Targets, Term, horizon_loss
from toolkit.nn import Standardizer

SIZE, DISCOUNT = 5, 0.8
POSITIONS = np.linspace(-1.6, 1.6, SIZE)
RING = 0.3 * np.eye(SIZE) + 0.7 * np.roll(np.eye(SIZE), 1, axis=1)


def compute_successor_measure(transitions, discount=DISCOUNT):
    return (1 - discount) * transitions @ np.linalg.inv(np.eye(SIZE) - discount * transitions)


def make_trajectories(episodes):
    states = np.concatenate(episodes)
    terminals = np.concatenate([np.arange(len(e)) == len(e) - 1 for e in episodes])
    return Trajectories.from_arrays(POSITIONS[states], np.zeros(len(states)), terminals)


def sample_ring_walks(length):
    rng = np.random.default_rng(0)
    moves = rng.random((300_000 // length, length)) < 0.7
    return make_trajectories(
        (rng.integers(SIZE, size=(len(moves), 1)) + moves.cumsum(axis=1)) % SIZE
    )


def find_nearest_states(points):
    return np.abs(np.asarray(points) - POSITIONS).argmin(axis=1)


def compute_total_variation(left, right):
    """Return the largest total variation between two tables' rows."""
    return np.abs(left - right).sum(axis=-1).max() / 2


def solve_tabular(objective, data, key):
    """Return the table M = direct + bootstrap·M that is the objective's fixed point."""
    targets = objective.draw(data, 1_000_000, key=key)
    tables = np.zeros((2, SIZE, SIZE))
    for table, term in zip(tables, (targets.direct, targets.bootstrap), strict=True):
        if term is not None:
            pairs = find_nearest_states(term.state), find_nearest_states(term.future_state)
            np.add.at(table, pairs, np.asarray(term.weight) / len(term.weight))
    assert tables.sum() == pytest.approx(1, abs=0.005)
    direct, bootstrap = tables / tables.sum(axis=(0, 2))[:, None]
    return np.linalg.solve(np.eye(SIZE) - bootstrap, direct)


def learn_successor_measure(objective, data, key):
    """Train a flow, and return the empirical distribution of its samples from each state."""

    def compute_loss(model, target, key):
        draw_key, key = jax.random.split(key)
        return horizon_loss(model, target, objective.draw(data, 256, key=draw_key), key=key)

    field = MLPField(1, 2, [32, 32], encoder=[32], frequencies=[2.0, 4.0, 8.0], key=key)
    return estimate_frequencies(
        fit_model(compute_loss, HorizonModel(field, Midpoint(5)), 4000, key), key
    )


def estimate_frequencies(model, key):
    def sample(key):
        return jax.vmap(partial(model, key=key))(
            jnp.array(POSITIONS)[:, None], jnp.zeros((SIZE, 1))
        )

    samples = draw(sample, 10_000, key)
    return np.stack(
        [
            np.bincount(find_nearest_states(s), minlength=SIZE) / len(s)
            for s in samples.swapaxes(0, 1)
        ]
    )


UNBIASED_CASES = [
    (MC(DISCOUNT), 1000),
    (MCHC(DISCOUNT, 0.5), 1000),
    (TD2(DISCOUNT), 3),
    (MCHC(DISCOUNT, 0.5, exact_ends=True), 3),
]
EDGE_CASES = [
    (MCHC(DISCOUNT, 0.0), 1000),
    (MCHC(DISCOUNT, DISCOUNT), 1000),
    (MCHC(DISCOUNT, DISCOUNT, exact_ends=True), 2),
]


@pytest.mark.parametrize(("objective", "length"), UNBIASED_CASES + EDGE_CASES, ids=repr)
def test_objective_fixed_point_is_successor_measure(objective, length, key):
    solution = solve_tabular(objective, sample_ring_walks(length), key)
    assert compute_total_variation(solution, compute_successor_measure(RING)) < 0.012


@pytest.mark.parametrize("objective", [MC(DISCOUNT), MCHC(DISCOUNT, 0.7)], ids=repr)
def test_objective_without_exact_ends_is_biased_on_short_episodes(objective, key):
    solution = solve_tabular(objective, sample_ring_walks(2), key)
    assert compute_total_variation(solution, compute_successor_measure(RING)) > 0.1


@pytest.mark.parametrize(("objective", "length"), UNBIASED_CASES, ids=repr)
def test_horizon_model_samples_match_successor_measure(objective, length, key):
    solution = learn_successor_measure(objective, sample_ring_walks(length), key)
    assert compute_total_variation(solution, compute_successor_measure(RING)) < 0.06


def test_tdhc_matches_successor_measure_at_each_discount(key):
    objective, data = TDHC(0.9, least_discount=0.3), sample_ring_walks(3)

    def compute_loss(model, target, key):
        keys = jax.random.split(key, 3)
        targets = objective.draw(data, 256, key=keys[0])
        targets = objective.complete(targets, target, lambda state, key: 0 * state, key=keys[1])
        return horizon_loss(model, target, targets, key=keys[2])

    field = MLPField(1, 3, [32, 32], encoder=[32], frequencies=[2.0, 4.0, 8.0], key=key)
    model = fit_model(compute_loss, HorizonModel(field, Midpoint(5)), 5000, key)
    measures = compute_successor_measure(RING, 0.4), compute_successor_measure(RING, 0.8)
    assert compute_total_variation(*measures) > 0.25
    for discount in (0.4, 0.8):
        solution = estimate_frequencies(AtDiscount(model, discount), key)
        assert compute_total_variation(solution, compute_successor_measure(RING, discount)) < 0.08


def test_complete_passes_full_state_to_prior_when_generating_one_column(key):
    data = Trajectories.from_arrays([[0, 2], [4, 6]], [0, 0], [0, 1])
    objective, normalizer = MCHC(DISCOUNT, 0.5), Standardizer(jnp.zeros(2), jnp.full(2, 2.0))
    targets = objective.draw(data, 2, key=key).normalize(normalizer, (1,))
    targets = objective.complete(targets, jnp.add, lambda state, key: state[:1], key=key)
    assert targets.direct.state.tolist() == [[0, 1]]
    assert targets.direct.future_state.tolist() == [[3]]
    assert targets.bootstrap.future_state.tolist() == [[2, 3]]
    assert targets.bootstrap.future_action.tolist() == [[2]]


def test_mchc_stitches_trajectories_and_mc_does_not(key):
    data = make_trajectories([[0, 1, 2], [2, 3, 4], [4, 4]])  # no episode leads from 0 past 2
    stitched_mass = {
        type(objective): learn_successor_measure(objective, data, key)[0, 3:].sum()
        for objective in (MC(DISCOUNT), MCHC(DISCOUNT, 0.5))
    }
    assert stitched_mass[MC] < 0.01
    # Every jump from 0 lands on 2, and every jump from 2 on 4: all of the bootstrap gets past 2.
    assert stitched_mass[MCHC] == pytest.approx(MCHC(DISCOUNT, 0.5).weights[2], abs=0.06)


class Growth(AbstractField):
    """v = condition·x, so x_τ = x₀·exp(condition·τ)."""

    size = 1

    def encode(self, condition):
        return condition[:1]

    def velocity(self, x, time, encoded):
        return encoded * x


def test_horizon_loss_integrates_target_flow_to_uniform_time(key):
    def make_term(count, weight):
        ones = jnp.ones((count, 1))
        return Term(0 * ones, ones, ones, ones, jnp.full(count, weight))

    model = HorizonModel(Growth(), Midpoint(10))
    compute_loss = jax.jit(
        lambda: horizon_loss(
            model, model, Targets(make_term(1, 0.0), make_term(200_003, 1.0)), key=key
        )
    )
    # The model's velocity is 0 at the current state, so the loss is E[x_τ²] = ∫ exp(2τ) dτ.
    assert compute_loss() == pytest.approx((np.e**2 - 1) / 2, rel=0.01)


def test_horizon_loss_stops_target_gradient(key):
    model = perturb_weights(HorizonModel(MLPField(1, 2, [8], key=key), Midpoint(2)), key)
    targets = MCHC(DISCOUNT, 0.5).draw(sample_ring_walks(1000), 16, key=key)
    gradients = jax.jit(jax.grad(horizon_loss, (0, 1)))(model, model, targets, key=key)
    assert all(np.any(leaf) for leaf in jax.tree.leaves(gradients[0]))
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(gradients[1]))


def test_objectives_reject_invalid_discounts():
    with pytest.raises(InputError, match=r"ω = 0\.99.*γ = 0\.9\b"):
        MCHC(0.9, 0.99)
    with pytest.raises(InputError, match="discount"):
        TD2(1.0)
