from functools import partial

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import count_parameters, draw, fit_model, perturb_weights

from toolkit.errors import InputError
from toolkit.flow import AbstractField, Euler, FiLMField, Midpoint, MLPField, flow_matching_loss

FIELDS = {
    "mlp": partial(MLPField, hidden=[32, 32]),
    "encoded": partial(MLPField, hidden=[32], encoder=[16], frequencies=[1.0], layer_norm=True),
    "denoising": partial(MLPField, hidden=[32, 32], denoise=True),
    "film": partial(FiLMField, width=16, time_size=8),
}


def compute_velocity(x, time):
    return jnp.array([-x[1], jnp.sin(x[0])]) * (1 + 3 * time)


@pytest.mark.parametrize("end", [1.0, 0.37])
@pytest.mark.parametrize(
    ("solver", "reference_solver"), [(Euler, diffrax.Euler), (Midpoint, diffrax.Midpoint)]
)
def test_integrators_match_diffrax(solver, reference_solver, end):
    def solve_with_diffrax(x):
        term = diffrax.ODETerm(lambda time, x, _: compute_velocity(x, time))
        grid = diffrax.StepTo(jnp.linspace(0, end, 8))
        return diffrax.diffeqsolve(
            term, reference_solver(), 0, end, None, x, stepsize_controller=grid
        ).ys[0]

    x = jnp.array([1.0, 0.5])
    solve = partial(solver(steps=7), compute_velocity, end=end)
    np.testing.assert_allclose(solve(x), solve_with_diffrax(x), atol=1e-5)
    np.testing.assert_allclose(jax.jacrev(solve)(x), jax.jacrev(solve_with_diffrax)(x), atol=1e-5)


@pytest.mark.parametrize(("integrator", "order"), [(Euler, 1), (Midpoint, 2)])
def test_integrators_converge_at_their_order(integrator, order):
    coarse, fine = (np.e - integrator(n)(lambda x, _: x, jnp.ones(1))[0] for n in (20, 40))
    assert np.log2(coarse / fine) == pytest.approx(order, abs=0.1)


def test_integrator_rejects_zero_steps():
    with pytest.raises(InputError, match="at least one step"):
        Euler(0)


def test_field_parameter_counts_match_paper(key):
    film = jax.eval_shape(lambda: FiLMField(2, 4, key=key))
    policy = jax.eval_shape(lambda: MLPField(2, 5, [1024] * 4, layer_norm=True, key=key))
    assert count_parameters(film) == 6_183_938
    assert count_parameters(policy) == pytest.approx(3.17e6, abs=5e3)


@pytest.mark.parametrize("make_field", FIELDS.values(), ids=FIELDS)
def test_flow_matching_loss_gradient_reaches_every_weight(make_field, key):
    def compute_loss(field):
        keys = jax.random.split(key, 4)
        batch_loss = jax.vmap(partial(flow_matching_loss, field))
        return batch_loss(jnp.ones((4, 2)), jnp.ones((4, 3)), key=keys).mean()

    gradient = jax.jit(jax.grad(compute_loss))(
        perturb_weights(jax.jit(lambda: make_field(2, 3, key=key))(), key)
    )
    for leaf in jax.tree.leaves(gradient):
        assert np.isfinite(leaf).all() and np.any(leaf)


class PointMass(AbstractField):
    """The exact field that transports noise to the condition."""

    size = 2

    def encode(self, condition):
        return condition

    def velocity(self, x, time, encoded):
        return (encoded - x) / (1 - time)


def test_flow_matching_loss_matches_closed_form(key):
    point = jnp.array([3.0, -1.0])
    exact_losses = draw(partial(flow_matching_loss, PointMass(), point, point), 1000, key)
    zero_field_losses = draw(
        partial(flow_matching_loss, FIELDS["film"](2, 2, key=key), point, point), 20_000, key
    )
    assert exact_losses.max() < 1e-4
    assert zero_field_losses.mean() == pytest.approx(3**2 + 1**2 + 2, rel=0.02)


def test_denoising_field_integrates_to_prediction_and_scales_loss(key):
    field, prediction = FIELDS["denoising"](2, 2, key=key), jnp.array([3.0, -1.0])
    field = eqx.tree_at(
        lambda f: f.layers[-1].bias, jax.tree.map(jnp.zeros_like, field), prediction
    )
    end = Euler(3)(partial(field, condition=prediction), jax.random.normal(key, (2,)))
    np.testing.assert_allclose(end, prediction, atol=1e-5)
    losses = draw(partial(flow_matching_loss, field, prediction + 2, prediction), 1000, key)
    np.testing.assert_allclose(losses, 8, rtol=1e-4)


@pytest.mark.parametrize("name", ["mlp", "denoising", "film"])
def test_field_learns_conditional_gaussian(name, key):
    def compute_loss(field, _, key):
        condition_key, noise_key, key = jax.random.split(key, 3)
        conditions = jax.random.uniform(condition_key, (128, 1), minval=-1, maxval=1)
        samples = 2 * conditions + 0.5 * jax.random.normal(noise_key, (128, 1))
        batch_loss = jax.vmap(partial(flow_matching_loss, field))
        return batch_loss(samples, conditions, key=jax.random.split(key, 128)).mean()

    field = fit_model(compute_loss, jax.jit(lambda: FIELDS[name](1, 1, key=key))(), 2000, key)
    velocity = partial(field, condition=jnp.array([0.5]))
    samples = draw(lambda key: Midpoint(10)(velocity, jax.random.normal(key, (1,))), 4000, key)
    assert samples.mean() == pytest.approx(1.0, abs=0.07)
    assert samples.std() == pytest.approx(0.5, abs=0.07)
