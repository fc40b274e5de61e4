"""The humanoid, against C MuJoCo."""

import jax
import jax.numpy as jnp
import mujoco
import mujoco_menagerie
import numpy as np
import pytest
from helpers import draw
from scipy.spatial.transform import Rotation

from benchmarks.agreement import measure_errors
from toolkit.data import Motion
from toolkit.envs import Disturbances, Humanoid, load_robot, sway
from toolkit.errors import InputError

FOOT = """
<mujoco>
  <compiler angle="radian"/>
  <option timestep="0.005" integrator="implicitfast"/>
  <default><geom contype="0" conaffinity="0"/></default>
  <worldbody>
    <geom name="floor" type="plane" size="1 1 1"/>
    <body pos="0 0 0.05" euler="0.1 0.2 0">
      <freejoint/>
      <geom name="sole" type="box" size="0.1 0.05 0.01" pos="0.02 0 0" euler="0 0 0.3" mass="1"/>
      <body pos="0 0 0.05"><joint name="j" range="-1 1" armature="0.01"/><geom size="0.02"/></body>
    </body>
  </worldbody>
  <contact><pair geom1="floor" geom2="sole"/></contact>
  <actuator><position joint="j" kp="1"/></actuator>
</mujoco>
"""


@pytest.fixture(scope="module")
def robot():
    model = load_robot("humanoid")
    return Humanoid(model, [sway(model)])


def sample_pose(robot, seed=0):
    rng, data = np.random.default_rng(seed), mujoco.MjData(robot.source)
    data.qpos = robot.pose + 0.2 * rng.normal(size=len(robot.pose))
    data.qvel = rng.normal(size=robot.source.nv)
    mujoco.mj_normalizeQuat(robot.source, data.qpos)
    mujoco.mj_forward(robot.source, data)
    mujoco.mj_subtreeVel(robot.source, data)
    return data


@pytest.mark.parametrize("backend", ["c", pytest.param("mjx", marks=pytest.mark.slow)])
def test_steps_agree_with_c_mujoco_under_sampled_dynamics(robot, backend):
    errors = measure_errors(robot, backend, world_count=8, steps=25)
    assert np.quantile(errors["one step"], 0.9) < 1e-4
    assert np.median(errors["25 steps"]) < 1e-3


def test_privileged_state_matches_c_mujoco_in_the_root_frame(robot):
    data, compute_privileged = sample_pose(robot), jax.jit(robot.privileged)
    state = np.asarray(compute_privileged(jnp.asarray(data.qpos), jnp.asarray(data.qvel)))
    inverse_yaw = Rotation.from_euler("z", -np.arctan2(data.xmat[1, 3], data.xmat[1, 0]))
    np.testing.assert_allclose(state[:3], inverse_yaw.apply(data.subtree_linvel[1]), atol=1e-4)
    np.testing.assert_allclose(robot.joints(state), data.qpos[7:], atol=1e-6)
    origins = inverse_yaw.apply(data.xpos[1:] - [*data.qpos[:2], 0])
    np.testing.assert_allclose(robot.bones(state)[: len(origins), 0], origins, atol=1e-4)

    moving = robot.simulation.make_state(jnp.asarray(data.qpos), jnp.asarray(data.qvel))
    observed = jax.jit(robot._build_state)(moving, jnp.array(0), jax.random.key(0)).obs
    np.testing.assert_allclose(observed[len(state) :][:3], data.subtree_linvel[1], atol=1e-4)

    yaw, qpos, qvel = Rotation.from_euler("z", 2.0), data.qpos.copy(), data.qvel.copy()
    qpos[3:7] = (yaw * Rotation.from_quat(qpos[3:7], scalar_first=True)).as_quat(scalar_first=True)
    qpos[:2], qvel[:3] = (3, -4), yaw.apply(qvel[:3])
    np.testing.assert_allclose(
        compute_privileged(jnp.asarray(qpos), jnp.asarray(qvel)), state, atol=1e-4
    )


def test_reset_samples_a_motion_frame_and_adds_sensor_noise(robot, key):
    states = jax.jit(jax.vmap(robot.reset))(jax.random.split(key, 500))
    assert len(set(states.frame.tolist())) > 300 and not states.done.any()
    assert (states.frame + 250 <= robot.clips.last[states.frame]).all()
    privileged, _, sensed, _ = np.split(
        states.obs, [*robot.privileged_size + np.array([0, 5]), -2], 1
    )
    np.testing.assert_allclose(privileged, robot.reference()[states.frame], atol=1e-5)
    true = [states.data.qpos[:, 7:] - robot.pose[None, 7:], states.data.qvel[:, 6:]]
    noise = abs(sensed - np.hstack([*true, np.tile([0, 0, 0, 0, 0, -1], (500, 1))])).max(axis=0)
    np.testing.assert_allclose(noise, np.repeat([0.01, 0.5, 0.05], [17, 17, 6]), rtol=0.03)


def test_disturbances_cover_the_published_ranges(robot, key):
    def sample_dynamics(key):
        params = Disturbances.of(robot)(key=key)
        wind, offset = jnp.linalg.norm(params.wind), params.centre_of_mass.sum(axis=0)[0]
        return jnp.array([wind, params.gravity, params.friction, params.mass[3], offset])

    samples = draw(sample_dynamics, 4000, key)
    np.testing.assert_allclose(samples.min(axis=0), [0, 0.8, 0.5, 0.95, -0.02], 0.01, 0.03)
    np.testing.assert_allclose(samples.max(axis=0), [30, 1.2, 1.25, 1.05, 0.02], 0.01)


def test_corner_spheres_match_the_box_contact(tmp_path):
    (tmp_path / "foot.xml").write_text(FOOT)
    ends = []
    for model in (load_robot(tmp_path / "foot.xml"), mujoco.MjModel.from_xml_string(FOOT)):
        data = mujoco.MjData(model)
        mujoco.mj_step(model, data, 200)
        ends.append((model.npair, data.qpos))
    assert (ends[0][0], ends[1][0]) == (4, 1)
    np.testing.assert_allclose(ends[0][1], ends[1][1], atol=2e-3)


def test_invalid_inputs_raise_input_error(robot, tmp_path, monkeypatch):
    (tmp_path / "loose.xml").write_text(FOOT.replace('<position joint="j" kp="1"/>', ""))
    with pytest.raises(InputError, match="one actuator each"):
        load_robot(tmp_path / "loose.xml")
    with pytest.raises(InputError, match=r"cannot read .*missing\.xml"):
        load_robot(tmp_path / "missing.xml")
    with pytest.raises(InputError, match="no frame of the motions is upright"):
        Humanoid(robot.source, [Motion(sway(robot.source).qpos * (np.arange(24) != 2), 30.0)])

    def fail_download(name):
        raise mujoco_menagerie.DownloadError(name)

    monkeypatch.setattr(mujoco_menagerie, "get", fail_download)
    with pytest.raises(InputError, match=r"cannot download the G1.*--model PATH"):
        load_robot("g1")
