from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import fit_model, run_stepwise

from toolkit.context import ContextInput, ContextModel, cross_trial_similarity
from toolkit.nn import GRU, Lookup, Transformer

SEQUENCES = {
    "gru": partial(GRU, 16),
    "transformer": partial(Transformer, 16, 1, 2, window=4),
    "lookup": partial(Lookup, 16, window=4),
}


def make_model(name, key):
    sequence = SEQUENCES[name]
    return jax.jit(
        lambda: ContextModel(sequence(key=key), 1, 1, embedding_size=8, hidden=32, key=key)
    )()


def sample_wind_trial(key):
    """Sample twelve steps on a line, in a hidden wind."""
    wind_key, key = jax.random.split(key)
    actions = jax.random.uniform(key, (12, 1), minval=-1, maxval=1)
    changes = actions + jax.random.uniform(wind_key, minval=-1, maxval=1)
    return ContextInput(actions, changes, changes.cumsum(axis=0) / 4, jnp.arange(12) == 0)


@pytest.mark.parametrize("name", SEQUENCES)
def test_step_matches_whole_trial(name, key):
    model = make_model(name, key)
    for step_output, sequence_output in zip(
        run_stepwise(model, sample_wind_trial(key)),
        eqx.filter_jit(model)(sample_wind_trial(key)),
        strict=True,
    ):
        np.testing.assert_allclose(step_output, sequence_output, atol=1e-4)


@pytest.mark.parametrize("name", SEQUENCES)
def test_context_excludes_action_that_inverse_model_predicts(name, key):
    model, moves = eqx.filter_jit(make_model(name, key)), sample_wind_trial(key)
    perturbed_moves = moves._replace(
        action=moves.action.at[6].add(1), change=moves.change.at[6].add(1)
    )
    # The inverse model recovers move 6's action from the contexts at 5 and 6.
    differs = np.any(np.hstack(model(moves)) != np.hstack(model(perturbed_moves)), axis=1)
    assert np.flatnonzero(differs)[0] == 7


@pytest.mark.parametrize("trains_context", [False, True])
def test_forward_error_trains_context_only_when_enabled(trains_context, key):
    def compute_loss(model):
        errors = model.errors(model, moves, model(moves), forward_trains_context=trains_context)
        return errors.forward.sum()

    moves = sample_wind_trial(key)
    gradient = jax.jit(jax.grad(compute_loss))(make_model("gru", key))
    assert np.any(gradient.sequence.from_state) == trains_context


def test_errors_are_zero_at_resets(key):
    model = make_model("gru", key)
    moves = sample_wind_trial(key)._replace(reset=jnp.arange(12) % 6 == 0)
    for errors in jax.jit(lambda: model.errors(model, moves, model(moves)))():
        assert np.flatnonzero(errors == 0).tolist() == [5]


def test_context_model_infers_wind_within_trial(key):
    def compute_errors(model, target, key):
        def compute_trial_errors(moves):
            return model.errors(target, moves, model(moves), forward_trains_context=True)

        return jax.vmap(compute_trial_errors)(
            jax.vmap(sample_wind_trial)(jax.random.split(key, 64))
        )

    model = fit_model(
        lambda *args: sum(e.mean() for e in compute_errors(*args)),
        make_model("gru", key),
        1000,
        key,
    )
    final_errors = jax.jit(compute_errors)(model, model, jax.random.key(1))
    # Without the wind, no model can do better than its variance of 1/3.
    assert final_errors.forward[:, 4:].mean() < 0.01 and final_errors.inverse[:, 4:].mean() < 0.03


def test_cross_trial_similarity_is_mean_cosine_minus_one(key):
    contexts = jax.random.normal(key, (4, 3, 5))
    unit = np.asarray(contexts) / np.linalg.norm(contexts, axis=2, keepdims=True)
    cosines = np.einsum("itd,jtd->ijt", unit, unit)[~np.eye(4, dtype=bool)]
    assert cross_trial_similarity(contexts) == pytest.approx(cosines.mean() - 1, abs=1e-5)
