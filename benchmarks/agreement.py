"""The humanoid's error against a plain C MuJoCo loop, from the same states and dynamics."""

from copy import copy
from typing import Any

import jax
import numpy as np
import tyro

from toolkit.data import load_motions
from toolkit.envs import Disturbances, Humanoid, Physics, load_robot, sway
from toolkit.envs.humanoid import SUBSTEPS
from toolkit.envs.physics import from_mjx_extra


def measure_errors(
    robot: Humanoid, backend: str, world_count: int = 64, steps: int = 25
) -> dict[str, np.ndarray]:
    """The largest error in any position coordinate: in each step alone, and after all of them."""
    env, dynamics = Physics(robot, backend=backend), Disturbances.of(robot)

    def run_episode(keys: Any) -> tuple:
        params: Any = dynamics(key=keys[0])
        params = params.replace(task=params.task | {"push": 0.0})

        def step(state: Any, action: Any) -> tuple:
            next_state = env.step_env(keys[1], state, action, params)[1]
            old, new = state.inner.data, next_state.inner.data
            return next_state, (old.qpos, old.qvel, new.ctrl, new.qpos)

        actions = 0.1 * jax.random.normal(keys[2], (steps, robot.action_size))
        transitions = jax.lax.scan(step, env.reset_env(keys[1], params)[1], actions)[1]
        return params.replace(task={}), transitions

    episodes = jax.jit(jax.vmap(run_episode))(jax.random.split(jax.random.key(0), (world_count, 3)))
    episodes, step_errors, rollout_errors = jax.device_get(episodes), [], []
    for world in range(world_count):
        params, (qpos, qvel, controls, reached) = jax.tree.map(lambda x, i=world: x[i], episodes)
        for *start, control, end in zip(qpos, qvel, controls, reached, strict=True):
            step_errors.append(
                abs(_simulate_reference(robot.source, params, *start, [control]) - end).max()
            )
        final = _simulate_reference(robot.source, params, qpos[0], qvel[0], controls)
        rollout_errors.append(abs(final - reached[-1]).max())
    return {"one step": np.array(step_errors), f"{steps} steps": np.array(rollout_errors)}


def _simulate_reference(source: Any, params: Any, *start_and_controls: Any) -> np.ndarray:
    """With MuJoCo's default solver settings, which are far stricter."""
    mujoco, model, (qpos, qvel, controls) = (
        from_mjx_extra("mujoco"),
        copy(source),
        start_and_controls,
    )
    model.opt.iterations, model.opt.ls_iterations, model.opt.tolerance = 100, 50, 1e-8
    model.opt.gravity *= params.gravity
    model.body_mass *= params.mass
    model.body_inertia *= params.mass[:, None]
    model.body_ipos += params.centre_of_mass
    model.geom_friction[:, 0] = model.pair_friction[:, :2] = params.friction
    model.body_subtreemass = model.body_mass
    for body in range(model.nbody - 1, 0, -1):
        model.body_subtreemass[model.body_parentid[body]] += model.body_subtreemass[body]
    data = mujoco.MjData(model)
    data.qpos, data.qvel, data.xfrc_applied[1, :3] = qpos, qvel, params.wind
    for data.ctrl in controls:
        mujoco.mj_step(model, data, SUBSTEPS)
    return data.qpos


def main(model: str = "g1", motions: str | None = None, backend: str = "mjx") -> None:
    """Print quantiles of the differences, in metres or radians, under random actions.

    Args:
        model: As in recipes/bfm_humanoid.py.
        motions: The same.
        backend: As in `Physics`.
    """
    source = load_robot(model)
    robot = Humanoid(source, load_motions(motions, source.nu) if motions else [sway(source)])
    for name, errors in measure_errors(robot, backend).items():
        print(name, *(f"{q:.0%}: {np.quantile(errors, q):.1e}" for q in (0.5, 0.9, 0.99)), sep="  ")


if __name__ == "__main__":
    tyro.cli(main)
