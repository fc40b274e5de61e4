"""The adapter for Brax and MJX tasks, against closed forms and C MuJoCo."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from flax import struct

from toolkit.envs import Physics, PhysicsParams, TaskPool, Trials, physics
from toolkit.errors import InputError

pytestmark = pytest.mark.compile_bound

mjx = physics.from_mjx_extra("mujoco.mjx")
OTHER_TASKS = [
    name
    for name in physics.from_mjx_extra("brax.envs")._envs
    if name not in ("hopper", "inverted_pendulum", *physics.NOT_IN_MJX)
]
PUCK = """<mujoco><option timestep="0.01"/><worldbody>
<geom type="plane" size="9 9 1" friction="0.5"/>
<body pos="0 0 0.1"><joint name="x" type="slide" axis="1 0 0"/><joint type="slide" axis="0 0 1"/>
<geom size="0.1" mass="2" friction="0.5"/></body></worldbody>
<actuator><motor joint="x" ctrlrange="-3 3"/></actuator></mujoco>"""


@struct.dataclass
class State:
    data: Any
    obs: Any
    reward: Any
    done: Any


class Puck:
    """A 2 kg ball that cannot roll, at a random x.

    It terminates past x = 1, and diverges past 5.
    """

    action_size = 1

    def __init__(self, height=10.0, speed=0.0):
        self.source, self.height, self.speed = mujoco.MjModel.from_xml_string(PUCK), height, speed
        self._mjx_model = mjx.put_model(self.source)

    def reset(self, key):
        qpos = jnp.array([jax.random.uniform(key, maxval=0.1), self.height])
        data = mjx.make_data(self.source).replace(qpos=qpos, qvel=jnp.array([self.speed, 0]))
        return State(data, {"velocity": data.qvel, "position": qpos}, 0, 0)

    def step(self, state, action):
        data = mjx.step(self._mjx_model, state.data.replace(ctrl=action))
        data = data.replace(qvel=jnp.where(data.qpos[0] > 5, jnp.nan, data.qvel))
        return State(data, {"velocity": data.qvel, "position": data.qpos}, 0.5, data.qpos[0] > 1)


@partial(jax.jit, static_argnums=(0, 3))
def roll_out(env, params, action, steps, key):
    def step(state, key):
        observation, state, reward, *_, info = env.step(key, state, action, params)
        return state, info | {"observation": observation, "reward": reward}

    return jax.lax.scan(step, env.reset(key, params)[1], jax.random.split(key, steps))[1]


def roll_out_batch(env, action, steps, key, **fields):
    def run(fields):
        return roll_out(env, PhysicsParams(**fields), jnp.array([action]), steps, key)

    return jax.vmap(run)({name: jnp.array(values) for name, values in fields.items()})


def test_mass_wind_and_gravity_are_per_world_and_the_action_is_scaled_once(key):
    mass, gravity, wind = np.array([[1, 2, 0.5], [1, 0.5, 2], [0, 4, -8]])
    winds = wind[:, None] * [1, 0, 0]
    steps = roll_out_batch(
        Physics(Puck(), (-3, 3)), 0.5, 10, key, mass=mass, gravity=gravity, wind=winds
    )
    expected = np.stack([(1.5 + wind) / (2 * mass), -9.81 * gravity], axis=1) * 0.1
    np.testing.assert_allclose(steps["observation"][:, -1, 2:], expected, rtol=1e-5)


def test_wind_adds_to_the_force_that_the_task_applies(key):
    class PushedPuck(Puck):
        def reset(self, key):
            state = super().reset(key)
            forces = state.data.xfrc_applied.at[1, 0].set(4.0)
            return state.replace(data=state.data.replace(xfrc_applied=forces))

    steps = roll_out_batch(Physics(PushedPuck()), 0.0, 10, key, wind=[[0.0, 0, 0], [2, 0, 0]])
    np.testing.assert_allclose(steps["observation"][:, -1, 2], [0.2, 0.3], rtol=1e-5)


def test_friction_slows_a_slide_as_in_c_mujoco(key):
    task, frictions = Puck(height=0.0, speed=2.0), [0.2, 1.0]
    speeds = roll_out_batch(Physics(task), 0.0, 20, key, friction=frictions)["observation"][
        :, -1, 2
    ]
    for friction, speed in zip(frictions, speeds, strict=True):
        task.source.geom_friction[:, 0] = 0.5 * friction
        data = mujoco.MjData(task.source)
        data.qvel[0] = 2
        mujoco.mj_step(task.source, data, 20)
        assert speed == pytest.approx(data.qvel[0], abs=1e-3)
    assert speeds[1] < speeds[0] - 0.5


def test_nan_truncates_only_its_world_and_is_not_observed(key):
    steps = roll_out_batch(Physics(Puck()), 0.0, 2, key, wind=[[0, 0, 0], [4e4, 0, 0], [4e5, 0, 0]])
    assert all(np.isfinite(values).all() for values in steps.values())
    assert steps["diverged"][:, 0].tolist() == steps["truncated"][:, 0].tolist() == [0, 0, 1]
    assert steps["terminated"][:, 0].tolist() == [0, 1, 0]
    assert steps["reward"][:, 0].tolist() == [0.5, 0.5, 0]
    assert steps["final_observation"][1, 0, 0] > 1 > steps["observation"][1, 0, 0]


def test_brax_task_gets_its_full_action_range_and_a_new_initial_state_per_episode(key):
    env, params = Physics("inverted_pendulum"), PhysicsParams(max_steps_in_episode=2)
    steps = roll_out(env, params, jnp.zeros(1), 10, key)
    assert steps["truncated"].tolist() == [0, 1] * 5 and not steps["terminated"].any()
    starts, ends = steps["observation"][1::2], steps["final_observation"][1::2]
    assert len(np.unique(starts, axis=0)) == 5 and (starts != ends).all()
    state = env.step(key, env.reset(key, params)[1], jnp.ones(1), params)[1]
    assert state.inner.pipeline_state.ctrl.tolist() == [3]


@pytest.mark.parametrize(
    "name", ["hopper", *(pytest.param(name, marks=pytest.mark.slow) for name in OTHER_TASKS)]
)
def test_brax_step_preserves_the_state_structure(name, key):
    env = Physics(name)
    before = jax.eval_shape(env.reset, key)
    after = jax.eval_shape(env.step, key, before[1], jnp.zeros(env.num_actions))[:2]
    assert jax.tree.structure(before) == jax.tree.structure(after)
    assert before[0].shape == after[0].shape == env.observation_space(env.default_params).shape


def test_task_pool_sets_the_dynamics_of_trials(key):
    env = Trials(Physics(Puck()), episodes=2)
    params = TaskPool(PhysicsParams(), {"gravity": jnp.array([0.5])})(key=key)
    step = env.step(key, env.reset(key, params)[1], jnp.zeros(1), params)[0]
    assert step.final_observation[3] == pytest.approx(-9.81 * 0.5 * 0.01)


def test_invalid_inputs_raise_input_error(key, monkeypatch):
    brax = physics.from_mjx_extra("brax.envs")
    with pytest.raises(InputError, match="no task 'cat' in MJX: try ant"):
        Physics("cat")
    with pytest.raises(InputError, match="backend='mjx'"):
        Physics(brax.get_environment("inverted_pendulum", backend="spring"))
    with pytest.raises(InputError, match="without wrappers"):
        Physics(brax.create("inverted_pendulum", backend="mjx"))
    with pytest.raises(InputError, match="requires backend='auto' or 'mjx'; got 'c'"):
        Physics(Puck(), backend="c")
    env = Physics(Puck())
    with pytest.raises(InputError, match=r"one number or 2, not \(3,\)"):
        env.reset(key, PhysicsParams(mass=jnp.ones(3)))
    with pytest.raises(InputError, match=r"shaped \(1,\), not \(1, 1\)"):
        env.step(key, env.reset(key)[1], jnp.zeros((1, 1)))
    monkeypatch.setattr("toolkit.errors.find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"pip install -e '.\[mjx\]'"):
        Physics("ant")
