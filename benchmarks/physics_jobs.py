"""The walker and the humanoid beside C MuJoCo, and zero-shot updates, for speed.py to time."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from benchmarks.timing import KEY, Jobs, Work, time_call
from recipes import zero_shot
from recipes.configs import control, humanoid
from recipes.zero_shot.tracking import make_simulators
from toolkit import envs
from toolkit.data import Trajectories
from toolkit.envs.humanoid import SUBSTEPS
from toolkit.envs.physics import from_mjx_extra
from toolkit.envs.walker import SUBSTEPS as WALKER_SUBSTEPS
from toolkit.run import Stage, time_update
from toolkit.run.chunks import Stepper

STEPS = 40


def make_task(name: str, all_bodies: bool = False) -> Any:
    """The walker, or the humanoid that HUMANOID_MODEL names. Brax's needs no download."""
    if name == "walker":
        return envs.Walker()
    model = envs.load_robot(os.environ.get("HUMANOID_MODEL", "humanoid"))
    return envs.Humanoid(model, [envs.sway(model)], all_bodies=all_bodies)


def make_random_rollout(
    task: Any, world_count: int, backend: str = "auto", auto_reset: bool = False
) -> Callable[[], tuple]:
    """Build a jitted call that resets each world and takes `STEPS` random actions in it.

    Args:
        task: A result of `make_task`.
        world_count: Number of worlds under `vmap`.
        backend: As in `Physics`.
        auto_reset: Whether to call `step`, which computes a reset every time, or `step_env`.

    Returns:
        The call. It returns the initial `qpos` and `qvel`, and each step's observation, reward and
        control.
    """
    env, action_scale = (
        envs.Physics(task, backend=backend),
        1 if isinstance(task, envs.Walker) else 0.1,
    )
    params, keys = env.default_params, jax.random.split(KEY, (world_count, STEPS + 1))
    actions = jax.random.uniform(KEY, (world_count, STEPS, task.action_size), minval=-1)
    step_env = env.step if auto_reset else env.step_env

    @jax.jit
    @jax.vmap
    def roll_out(keys: Any, actions: Any) -> tuple:
        def step(state: Any, inputs: tuple) -> tuple:
            observation, state, reward, *_ = step_env(inputs[0], state, inputs[1], params)
            return state, (observation, reward, state.inner.data.ctrl)

        state = env.reset_env(keys[0], params)[1]
        steps = jax.lax.scan(step, state, (keys[1:], actions))[1]
        return state.inner.data.qpos, state.inner.data.qvel, steps

    return partial(roll_out, keys, action_scale * actions)


def make_reference_rollout(task: Any, rollout: tuple) -> Callable[[], Any]:
    """Build a call that repeats a rollout's physics with `mujoco.rollout`, on every core.

    Args:
        task: A result of `make_task`.
        rollout: The output of `make_random_rollout`'s call, without automatic resets.

    Returns:
        The call. It computes no observations or rewards.
    """
    qpos, qvel, (*_, controls) = jax.tree.map(lambda leaf: np.asarray(leaf, float), rollout)
    starts = np.hstack([np.zeros((len(qpos), 1)), qpos, qvel])
    controls = controls.repeat(WALKER_SUBSTEPS if isinstance(task, envs.Walker) else SUBSTEPS, 1)
    thread_data = [from_mjx_extra("mujoco").MjData(task.source) for _ in os.sched_getaffinity(0)]
    roll_out = from_mjx_extra("mujoco.rollout").rollout
    return partial(roll_out, task.source, thread_data, starts, controls)


def time_stepping(name: str, world_count: int) -> Work:
    """A control step of one world, under random actions. C MuJoCo takes the same, on every core."""
    task = make_task(name)
    run_rollout = make_random_rollout(task, world_count)
    timing = time_call(run_rollout, 3, units=world_count * STEPS)
    rollout = jax.tree.map(lambda leaf: leaf[:256], run_rollout())
    peer = time_call(make_reference_rollout(task, rollout), 3, len(rollout[0]) * STEPS).seconds
    rates = {"steps_per_second": 1 / timing.seconds, "c_mujoco_steps_per_second": 1 / peer}
    return Work(timing, world_count, more=rates | {"speedup": peer / timing.seconds})


def make_walker_stage(config: control.ControlConfig, row_count: int = 100_000) -> Stage:
    """Build the offline stage, on `row_count` random transitions of the walker's sizes."""
    table = np.random.default_rng(0).uniform(-1, 1, (row_count, 24))
    data = Trajectories.from_arrays(table, table[:, :6], np.arange(row_count) % 1000 == 999)
    return zero_shot.make_stage(config, data, key=KEY)


def make_humanoid_stage(config: humanoid.HumanoidConfig) -> Stage:
    """Build the online stage, which collects from the humanoid of `make_task`."""
    simulator = make_simulators(make_task("humanoid", config.all_bodies), config.episode_steps)[
        "test"
    ]
    return zero_shot.make_stage(config, simulator, key=KEY)


def time_walker_update(preset: str, row_count: int = 100_000) -> Work:
    config = control.PRESETS[preset]
    stage = make_walker_stage(config, row_count)
    return Work(time_update(stage), config.batch_size, stage.state.model.networks)


def time_humanoid_update() -> Work:
    """Averaged over a whole cycle of one collection and its updates."""
    config = replace(humanoid.PRESETS["quick"], replay_trials=256)
    stage = make_humanoid_stage(config)
    stepper, cycle = Stepper(stage), stage.state.model.config.collect_every
    timing = time_call(lambda: stepper.advance(stepper.step + cycle), 2, units=cycle)
    return Work(timing, config.batch_size, stage.state.model.networks)


WORLDS = (8, 256) if jax.default_backend() == "cpu" else (256, 8192)
JOBS: Jobs = {
    f"{name}_step_{worlds}_worlds": (partial(time_stepping, name, worlds), None)
    for name in ("walker", "humanoid")
    for worlds in WORLDS
}
JOBS |= {
    "walker_update_quick": (partial(time_walker_update, "quick"), None),
    "walker_update_full": (partial(time_walker_update, "full"), None),
    "walker_update_full_10x_data": (partial(time_walker_update, "full", 1_000_000), None),
    "humanoid_update_quick": (time_humanoid_update, None),
}
