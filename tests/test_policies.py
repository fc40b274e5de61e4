from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import draw, fit_model

from toolkit.data import Trajectories
from toolkit.errors import InputError
from toolkit.flow import AbstractField, Euler, MLPField
from toolkit.ghm import HorizonModel
from toolkit.goals import HindsightGoals, ImaginedGoals, MixedGoals
from toolkit.nn import Standardizer
from toolkit.policies import FlowPolicy
from toolkit.samplers import UniformFuture


class Sum(AbstractField):
    """Transports noise to the sum of the condition's first two entries."""

    size = 1

    def encode(self, condition):
        return condition[:2].sum(keepdims=True)

    def velocity(self, x, time, encoded):
        return (encoded - x) / (1 - time)


@pytest.mark.parametrize(("guidance", "action"), [(0.0, 0.1), (1.0, 0.3), (3.0, 0.7), (9.0, 1.0)])
def test_guidance_extrapolates_from_the_goal_free_flow_and_is_clipped(guidance, action, key):
    policy = FlowPolicy(Sum(), guidance=guidance)
    assert policy(jnp.array([0.1]), jnp.array([0.2]), key=key)[0] == pytest.approx(action, abs=1e-5)


@pytest.mark.parametrize(("goal", "guidance"), [(0.05, 1.0), (0.1, 1.0), (0.15, 2.0), (0.3, 3.0)])
def test_guidance_increases_beyond_unguided_radius(goal, guidance, key):
    policy = FlowPolicy(Sum(), guidance=3.0, unguided_radius=0.1)
    action = policy(jnp.zeros(1), jnp.array([goal]), key=key)[0]
    assert action == pytest.approx(guidance * goal, abs=1e-5)


def test_flow_policy_is_differentiable_in_goal(key):
    policy = FlowPolicy(Sum(), guidance=2.0)
    derivative = jax.grad(lambda goal: policy(jnp.zeros(1), goal, key=key)[0])(jnp.array([0.1]))
    assert derivative[0] == pytest.approx(2.0, abs=1e-4)


def test_flow_policy_learns_both_modes_and_guidance_sharpens_them(key):
    """The expert steps towards the goal three times in four."""

    def compute_loss(policy, _, key):
        goal_key, flip_key, key = jax.random.split(key, 3)
        goals = jax.random.rademacher(goal_key, (256, 1), float)
        actions = goals * jnp.where(jax.random.bernoulli(flip_key, 0.25, (256, 1)), -0.8, 0.8)
        batch_loss = jax.vmap(partial(policy.loss, jnp.zeros(1)))
        return batch_loss(goals, actions, key=jax.random.split(key, 256)).mean()

    field = MLPField(1, 3, [32, 32], key=key)
    policy = fit_model(compute_loss, FlowPolicy(field, Euler(30), goal_dropout=0.3), 3000, key)

    def estimate_fraction_towards_goal(guidance):
        act = partial(replace(policy, guidance=guidance), jnp.zeros(1), jnp.ones(1))
        return (draw(act, 4000, key) > 0).mean()

    assert estimate_fraction_towards_goal(0.0) == pytest.approx(0.5, abs=0.05)
    assert estimate_fraction_towards_goal(1.0) == pytest.approx(0.75, abs=0.05)
    assert estimate_fraction_towards_goal(3.0) > 0.9


def test_flow_policy_rejects_guidance_without_goal_dropout():
    with pytest.raises(InputError, match="goal_dropout"):
        FlowPolicy(Sum(), guidance=2.0, goal_dropout=0.0)


@pytest.mark.parametrize(("fraction", "imagined"), [(0.0, 0), (0.55, 5), (1.0, 10)])
def test_mixed_goals_imagines_fixed_fraction_in_raw_units(fraction, imagined, key):
    data = Trajectories.from_arrays([100.0, 101.0, 7.0, 8.0], [0.5] * 4, [0, 1, 0, 1])
    normalizer = Standardizer(jnp.array([90.0]), jnp.array([10.0]))
    model = ImaginedGoals(data, HorizonModel(Sum(), Euler()), normalizer)
    goals = MixedGoals(HindsightGoals(data), model, fraction)(jnp.zeros(10, int), key=key)
    np.testing.assert_allclose(goals[:, 0], [105] * imagined + [101] * (10 - imagined), atol=1e-3)


def test_imagined_goals_with_jump_conditions_on_later_state(key):
    data = Trajectories.from_arrays([1.0, 2.0], [0.5, -0.25], [0, 1])
    model, normalizer = HorizonModel(Sum(), Euler()), Standardizer.identity(1)
    goals = ImaginedGoals(data, model, normalizer, UniformFuture())(jnp.zeros(3, int), key=key)
    np.testing.assert_allclose(goals, 1.75, atol=1e-5)
