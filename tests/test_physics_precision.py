"""Every matrix product of a physics task asks an accelerator for full precision, on the device."""

import jax
import jax.numpy as jnp
import pytest
from test_physics import Puck

from toolkit.envs import Humanoid, Physics, Walker, load_robot, sway

pytestmark = pytest.mark.compile_bound


def assert_full_precision(function, *arguments):
    exported = jax.export.export(jax.jit(function), platforms=("cuda", "tpu"))(*arguments)
    lines = exported.mlir_module().splitlines()
    products = [line for line in lines if "stablehlo.dot_general" in line]
    assert products
    assert not [line for line in lines if "custom_call" in line and "callback" in line]
    assert [line for line in products if "[HIGHEST, HIGHEST]" not in line] == []


def make_humanoid():
    model = load_robot("humanoid")
    return Humanoid(model, [sway(model, seconds=1)], episode_steps=5)


@pytest.mark.parametrize(
    "make_task",
    [
        Puck,
        lambda: "inverted_pendulum",
        pytest.param(Walker, marks=pytest.mark.slow),
        pytest.param(make_humanoid, marks=pytest.mark.slow),
    ],
    ids=["user_task", "brax", "walker", "humanoid"],
)
def test_reset_and_step_use_full_precision(make_task, key):
    env = Physics(make_task())

    def reset_and_step(key):
        return env.step(key, env.reset(key)[1], jnp.zeros(env.num_actions))[:3:2]

    assert_full_precision(jax.vmap(reset_and_step), jax.random.split(key, 2))


def test_kinematics_outside_the_adapter_use_full_precision():
    assert_full_precision(Walker().rewards, jnp.ones(24))
    robot = make_humanoid()
    assert_full_precision(robot.privileged, robot.clips.qpos[0], robot.clips.qvel[0])
