"""The train state and the optimiser."""

import jax.numpy as jnp
import numpy as np
import pytest

from toolkit.errors import InputError
from toolkit.run import Optimizer, compute_gradients, init_train_state, minimize_loss

MODEL = {
    "actor": {"weight": jnp.ones(2)},
    "critic": jnp.ones(2),
    "scale": jnp.ones(2),
    "none": None,
}


def compute_loss(model):
    return (model["actor"]["weight"] + 100 * model["critic"] + model["scale"]).sum()


def test_minimize_loss_applies_each_parts_learning_rate_and_freezes_parts():
    optimizer = Optimizer(
        learning_rate=0.1,
        weight_decay=1.0,
        learning_rates={"actor.weight": 0.01},
        frozen=("scale", "none.weight"),
        target_update_rate=0.5,
    )
    state, metrics = minimize_loss(init_train_state(MODEL, optimizer), compute_loss, optimizer)
    assert (state.step, metrics["loss"]) == (1, 204)
    # Adam's first step is the learning rate, and weight decay adds as much again.
    np.testing.assert_allclose(state.model["actor"]["weight"], 0.98, rtol=1e-5)
    np.testing.assert_allclose(state.model["critic"], 0.8, rtol=1e-5)
    np.testing.assert_allclose(state.target["critic"], 0.9, rtol=1e-5)
    assert state.model["scale"].tolist() == state.target["scale"].tolist() == [1, 1]
    gradients, _ = compute_gradients(state, lambda model: (compute_loss(model), None), optimizer)
    assert gradients["scale"] is None


def test_apply_gradients_clips_each_part_independently():
    optimizer = Optimizer(learning_rate=0.1, max_gradient_norms={"actor": 2.0, "critic": 2.0})
    state, _ = minimize_loss(init_train_state(MODEL, optimizer), compute_loss, optimizer)
    momentum = state.optimizer_state[0].mu  # a tenth of the clipped gradient
    np.testing.assert_allclose(momentum["actor"]["weight"], 0.1, rtol=1e-5)
    np.testing.assert_allclose(momentum["critic"], 0.1 * 2**0.5, rtol=1e-5)


@pytest.mark.parametrize("name", ["scales", "actor.bias", "critic.weight"])
def test_init_train_state_refuses_an_unknown_part(name):
    with pytest.raises(InputError, match=f"the part '{name}'"):
        init_train_state(MODEL, Optimizer(learning_rate=0.1, frozen=[name]))
