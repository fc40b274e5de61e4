"""`Simulation` and the backends of `Physics`, against closed forms, C MuJoCo and each other."""

import os
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from jax.experimental.multihost_utils import process_allgather
from test_devices import run_pair, start_process
from test_physics import PUCK, State, roll_out_batch

from toolkit.envs import Physics, PhysicsParams, Walker, load_robot, physics_c, physics_simulation
from toolkit.envs.physics import Simulation
from toolkit.errors import InputError

WARP = pytest.param("warp", marks=pytest.mark.skipif(not find_spec("warp"), reason="needs Warp"))
BALL = """<mujoco><option timestep="0.01"/><worldbody>
<geom type="plane" size="9 9 1" friction="0.5"/>
<body pos="0 0 0.1" simple="false"><freejoint/><geom size="0.1" mass="2" friction="0.5"/>
<site name="centre"/></body></worldbody>
<actuator><motor site="centre" gear="1 0 0 0 0 0"/></actuator></mujoco>"""
SERVO = """<mujoco><option timestep="0.01" integrator="implicitfast"/><worldbody>
<body simple="false"><joint name="x" type="slide" axis="1 0 0" actuatorfrcrange="-{0} {0}"/>
<geom size="0.1" mass="1"/></body></worldbody>
<actuator><position joint="x" gear="2" kp="50" kv="5" forcerange="-{1} {1}"/></actuator></mujoco>"""


class Ball:
    """A 2 kg ball that starts to slide along x, on the floor or `height` above it."""

    action_size = 1

    def __init__(self, height=0.0):
        self.simulation, self.height = Simulation(mujoco.MjModel.from_xml_string(BALL)), height

    def reset(self, key):
        qpos = jnp.array(self.simulation.source.qpos0).at[2].add(self.height)
        data = self.simulation.make_state(qpos, jnp.zeros(6).at[0].set(2))
        return State(data, data.qvel, 0, 0)

    def step(self, state, action):
        data = self.simulation.step(state.data.replace(ctrl=action), 2)
        return State(data, data.qvel, 0.5, 0)


@pytest.fixture(scope="module")
def walker():
    return Physics(Walker())


def advance(env, state, actions, mass=1.0):
    def step(state, action):
        return env.step_env(jax.random.key(0), state, action, PhysicsParams(mass=mass))[1], None

    return jax.lax.scan(step, state, actions)[0]


def simulate_walker(env, key):
    """The simulation's state after 20 random actions, with a random mass."""
    actions, mass = jax.random.uniform(key, (20, 6), minval=-1), jax.random.uniform(key) + 0.5
    return advance(env, env.reset(key)[1], actions, mass).inner.data


def assert_trees_equal(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


@pytest.mark.parametrize("backend", ["auto", "c", WARP])
def test_mass_wind_and_gravity_match_the_closed_form(backend, key):
    mass, gravity, wind = np.array([[1, 2, 0.5], [1, 0.5, 2], [0, 4, -8]])
    env, winds = Physics(Ball(height=10), (-3, 3), backend), wind[:, None] * [1, 0, 0]
    steps = roll_out_batch(env, 0.5, 5, key, mass=mass, gravity=gravity, wind=winds)
    expected = np.stack([2 + 0.1 * (1.5 + wind) / (2 * mass), -0.981 * gravity], axis=1)
    np.testing.assert_allclose(steps["observation"][:, -1, [0, 2]], expected, rtol=1e-5)


@pytest.mark.parametrize("backend", ["mjx", WARP])
def test_backends_agree_under_each_dynamics_parameter(backend, key):
    fields = {
        "friction": [1, 0.3, 1, 1],
        "mass": [1, 1, 2.0, 1],
        "centre_of_mass": [[[0, 0, 0]]] * 3 + [[[0.03, 0.02, -0.04]]],
    }
    expected, actual = (
        roll_out_batch(Physics(Ball(), backend=name), 1.0, 5, key, **fields)["observation"][:, -1]
        for name in ("c", backend)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-3)
    assert (abs(expected[1:] - expected[:1]).max(axis=1) > 0.01).all()


@pytest.mark.parametrize("joint_limit, actuator_limit", [(3, 100), (100, 1.5)])
def test_saturated_servo_keeps_its_implicit_damping_as_in_mjx(joint_limit, actuator_limit):
    model = mujoco.MjModel.from_xml_string(SERVO.format(joint_limit, actuator_limit))
    simulation = Simulation(model).with_backend("c")
    state = simulation.make_state(jnp.zeros(1)).replace(ctrl=jnp.ones(1))
    expected = 3 * 0.01 * 3 / (1 + 0.01 * 2**2 * 5)  # steps · dt · force / (mass + dt · damping)
    assert simulation.step(state, 3).qvel[0] == pytest.approx(expected, rel=1e-6)


def test_position_rounded_at_a_joint_limit_does_not_activate_it():
    xml = SERVO.format(3, 100).replace('type="slide"', 'type="slide" range="-0.1 0.1"')
    simulation = Simulation(mujoco.MjModel.from_xml_string(xml)).with_backend("c")
    qpos = jnp.array([[0.0], [0.1]])  # float32 rounds 0.1 up
    states = jax.vmap(simulation.make_state)(qpos).replace(ctrl=jnp.ones((2, 1)))
    free, at_limit = jax.vmap(simulation.step)(states).qvel[:, 0]
    assert at_limit == pytest.approx(free)


def test_c_backend_in_float64_equals_a_plain_mujoco_loop():
    with jax.enable_x64():
        simulation, controls = Walker().simulation, np.random.default_rng(0).uniform(-1, 1, (30, 6))
        data = mujoco.MjData(simulation.source)
        state = simulation.make_state(jnp.array(data.qpos))
        for data.ctrl in controls:
            mujoco.mj_step(simulation.source, data, 10)
            state = simulation.step(state.replace(ctrl=jnp.array(data.ctrl)), 10)
        np.testing.assert_allclose(state.qvel, data.qvel, atol=1e-9)
        np.testing.assert_allclose(state.qacc_warmstart, data.qacc_warmstart, atol=1e-6)


@pytest.mark.parametrize("backend", [WARP])
def test_walker_agrees_with_the_c_backend_under_nested_vmap(backend, key):
    def step(env, key):
        return env.step(key, env.reset(key)[1], jnp.full(6, 0.5))[0]

    expected, actual = (
        jax.vmap(jax.vmap(partial(step, Physics(Walker(), backend=name))))(
            jax.random.split(key, (2, 2))
        )
        for name in ("c", backend)
    )
    np.testing.assert_allclose(actual, expected, atol=5e-3)


def test_resume_from_a_saved_state_is_exact(walker, key):
    actions, initial = jax.random.uniform(key, (2, 20, 6), minval=-1), walker.reset(key)[1]
    run = jax.jit(advance, static_argnums=0)
    middle = run(walker, initial, actions[0])
    expected = run(walker, initial, actions.reshape(40, 6))
    assert middle.inner.data.qacc_warmstart.any()
    assert_trees_equal(run(Physics(Walker()), jax.device_get(middle), actions[1]), expected)


def test_results_are_independent_of_batching_and_thread_count(walker, key, monkeypatch):
    keys, simulate = jax.random.split(key, 6), partial(simulate_walker, walker)
    run_batch = jax.jit(jax.vmap(simulate))
    expected = jax.device_get(run_batch(keys))
    assert_trees_equal(jax.jit(simulate)(keys[4]), jax.tree.map(lambda leaf: leaf[4], expected))
    nested = jax.jit(jax.vmap(jax.vmap(simulate)))(keys.reshape(2, 3))
    assert_trees_equal(jax.tree.map(lambda leaf: np.concatenate(leaf), nested), expected)
    for thread_count in (1, 4):
        monkeypatch.setattr(physics_c, "_count_cpus", lambda count=thread_count: count)
        assert_trees_equal(run_batch(keys), expected)


def test_c_backend_reports_divergence_without_logging(key, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    env, calm = Physics(Ball(height=10)), [0.0, 0, 0]
    steps = roll_out_batch(env, 0.0, 2, key, wind=[calm, [1e13, 0, 0], [np.nan, 0, 0]])
    assert steps["diverged"].tolist() == steps["truncated"].tolist() == [[0, 0], [1, 1], [1, 1]]
    assert steps["reward"][:, 0].tolist() == [0.5, 0, 0] and not steps["terminated"].any()
    assert all(np.isfinite(values).all() for values in steps.values())
    assert roll_out_batch(env, np.nan, 2, key, wind=[calm] * 3)["diverged"].all()
    assert not roll_out_batch(env, 0.0, 2, key, wind=[calm] * 3)["diverged"].any()
    assert not list(tmp_path.iterdir()) and "WARNING" not in "".join(capfd.readouterr())
    assert mujoco.MjLogConfig.get().logto_file


def test_auto_backend_traces_mjx_only_for_an_accelerator(key, monkeypatch):
    def fail(*arguments, **options):
        raise NotImplementedError("traced MJX")

    monkeypatch.setattr(physics_simulation, "step_in_mjx", fail)
    env = Physics(Ball())
    arguments = key, env.reset(key)[1], jnp.zeros(1)
    assert np.isfinite(env.step(*arguments)[0]).all()
    with pytest.raises(NotImplementedError, match="traced MJX"):
        jax.export.export(jax.jit(env.step), platforms=["cuda"])(*arguments)


def test_step_works_without_jit_and_inside_grad(key):
    env = Physics(Ball())
    state, params = env.reset(key)[1], env.default_params
    expected = env.step(key, state, jnp.ones(1))[0]
    with jax.disable_jit():
        np.testing.assert_array_equal(env.step_env(key, state, jnp.ones(1), params)[0], expected)
    gradient = jax.grad(lambda action: (action * env.step(key, state, action)[0][0]).sum())
    assert gradient(jnp.ones(1))[0] == expected[0]


def check_sharded_rollouts():
    """Runs in a subprocess, which has several devices or is one of several processes."""
    env, seeds = Physics(Walker()), np.arange(4)
    run_batch = jax.jit(jax.vmap(lambda seed: simulate_walker(env, jax.random.key(seed))))
    expected = jax.device_get(run_batch(seeds))
    mesh = jax.sharding.Mesh(jax.devices(), "worlds", (jax.sharding.AxisType.Auto,))
    sharding = jax.NamedSharding(mesh, jax.P("worlds"))
    actual = run_batch(jax.make_array_from_callback(seeds.shape, sharding, seeds.__getitem__))
    assert_trees_equal(process_allgather(actual, tiled=True), expected)


@pytest.mark.parametrize("process_count", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_sharded_worlds_give_the_same_results(process_count, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    script = "import test_physics_backends as tests; tests.check_sharded_rollouts()"
    if process_count == 1:
        process = start_process(["-c", script], devices=2)
        results = [(process.communicate(timeout=400)[0], process.returncode)]
    else:
        arguments = ["-c", f"from toolkit.run import join_processes; join_processes(); {script}"]
        results = run_pair(arguments, arguments)
    for output, exit_status in results:
        assert exit_status == 0, output


@pytest.mark.parametrize("name", ["walker", "humanoid"])
def test_compute_kinematics_matches_c_mujoco(name):
    model = Walker().source if name == "walker" else load_robot(name)
    data, rng = mujoco.MjData(model), np.random.default_rng(0)
    data.qpos, data.qvel = rng.normal(size=model.nq), rng.normal(size=model.nv)
    actual = Simulation(model).compute_kinematics(jnp.array(data.qpos), jnp.array(data.qvel))
    mujoco.mj_forward(model, data)
    twists = np.zeros((model.nbody, 6))
    for body, twist in enumerate(twists):
        mujoco.mj_objectVelocity(model, data, mujoco.mjtObj.mjOBJ_BODY, body, twist, 0)
    expected = data.xpos, data.xmat.reshape(-1, 3, 3), data.xipos, twists[:, 3:], twists[:, :3]
    for values, expected_values in zip(actual, expected, strict=True):
        np.testing.assert_allclose(values, expected_values, atol=1e-5)


def test_invalid_inputs_raise_input_error(monkeypatch):
    with pytest.raises(InputError, match=r"backend must be one of .*; got 'cuda'"):
        Physics(Ball(), backend="cuda")
    with pytest.raises(InputError, match=r'simple="false".*\[1\]'):
        Simulation(mujoco.MjModel.from_xml_string(PUCK))
    ball = Ball()
    with pytest.raises(InputError, match=r"ctrl must have shape \(1,\); got \(2,\)"):
        ball.step(ball.reset(None), jnp.zeros(2))
    model = mujoco.MjModel.from_xml_string(BALL.replace("<freejoint/>", '<joint type="ball"/>'))
    with pytest.raises(InputError, match="does not support ball joints"):
        Simulation(model).compute_kinematics(jnp.ones(4), jnp.ones(3))
    monkeypatch.setattr("mujoco.mjx.warp.WARP_INSTALLED", False)
    with pytest.raises(InputError, match=r"requires warp-lang.*mujoco-mjx\[warp\]"):
        Physics(Ball(), backend="warp")
