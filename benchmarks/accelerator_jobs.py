"""The jobs of accelerator.py, each of which runs in a process of its own."""

import math
import os
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import tyro

from benchmarks import metabfm_jobs, physics_jobs, td_aug_jobs, variant_jobs
from benchmarks.scheduler import ROOT, Row, get_job_directory, report_result, run_exclusively
from benchmarks.timing import KEY
from recipes import metabfm, td_aug, zero_shot
from recipes.configs import colorgrid, control, humanoid, pointmaze, visual, wind
from recipes.hilp import HILP
from toolkit import envs
from toolkit.run import Stage, load_agent
from toolkit.run.chunks import Stepper, is_finite_tree

SAMPLE_SECONDS = 0.25
SAMPLE_COUNT = 3
MAX_TIMING_SECONDS = 2.0  # no further sample starts after this long
MAX_CYCLE_UPDATES = 200  # a longer cycle of collection and updates takes too long to time


class Workload(NamedTuple):
    """A recipe's stage, and the updates between its collections if it makes any."""

    stage: Stage
    collect_every: int | None = None


def make_online_workload(stage: Stage) -> Workload:
    """Its agent's config has the period of collection, as scaled for this device."""
    return Workload(stage, stage.state.model.config.collect_every)


def make_pointmaze_workload(stage_name: str, preset: str) -> Workload:
    """Build the `horizon`, `policy` or `crl` stage. The last two train on imagined goals."""
    config = pointmaze.PRESETS[preset]
    data = td_aug_jobs.dataset(config.rows)
    horizon = td_aug.horizon_stage(config, data, key=KEY)
    if stage_name == "horizon":
        return Workload(horizon)
    make_stage = td_aug.crl_stage if stage_name == "crl" else td_aug.policy_stage
    imagined = td_aug.make_imagined_goals(config, data, horizon.state)
    return Workload(make_stage(config, data, imagined, key=KEY))


def make_manipulation_workload(stage_name: str, preset: str) -> Workload:
    return Workload(variant_jobs.make_manipulation_stage(preset, stage_name))


def make_autoencoder_workload(preset: str) -> Workload:
    settings = visual.PRESETS[preset].autoencoder
    return Workload(td_aug.autoencoder_stage(settings, variant_jobs.frames(4096), key=KEY))


def make_wind_workload(preset: str) -> Workload:
    config = wind.PRESETS[preset]
    return make_online_workload(metabfm_jobs.make_training_stage(config, envs.Wind()))


def make_colorgrid_workload(preset: str) -> Workload:
    config = colorgrid.PRESETS[preset]
    config = replace(config, tiles=config.size) if config.tile_cells else config
    stage = metabfm_jobs.make_training_stage(config, envs.ColorGrid(config.size))
    return make_online_workload(stage)


def make_walker_workload(preset: str) -> Workload:
    config = replace(control.PRESETS[preset], curiosity=0.0)  # as in the recipe's offline regime
    return Workload(physics_jobs.make_walker_stage(config))


def make_explorer_workload(preset: str) -> Workload:
    config = control.PRESETS[preset].make_explorer_config()
    dynamics = envs.TaskPool(envs.PhysicsParams(config.trial_steps), {})
    simulator = zero_shot.Simulator.of(envs.Physics(envs.Walker()), dynamics)
    return make_online_workload(zero_shot.make_stage(config, simulator, key=KEY))


def make_humanoid_workload(preset: str) -> Workload:
    config = humanoid.PRESETS[preset]
    return make_online_workload(physics_jobs.make_humanoid_stage(config))


# In decreasing order of compile time, so that the longest jobs start first.
WORKLOADS: dict[str, Callable[[str], Workload]] = {
    "humanoid": make_humanoid_workload,
    "walker_explorer": make_explorer_workload,
    "colorgrid": make_colorgrid_workload,
    "wind": make_wind_workload,
    "walker": make_walker_workload,
    "visual_autoencoder": make_autoencoder_workload,
    **{
        f"pointmaze_{name}": partial(make_pointmaze_workload, name)
        for name in ("horizon", "policy", "crl")
    },
    **{
        f"manipulation_{name}": partial(make_manipulation_workload, name)
        for name in ("prior", "horizon", "policy")
    },
}


def measure_rate(call: Callable[[], object], unit: str, units_per_call: int) -> Row:
    """Time warm calls, and return the median and the range of `unit` per second."""
    durations: list[float] = []
    while len(durations) < SAMPLE_COUNT and sum(durations) < MAX_TIMING_SECONDS:
        start_time = time.perf_counter()
        jax.block_until_ready(call())
        durations.append(time.perf_counter() - start_time)
    rates = sorted(float(f"{units_per_call / duration:.4g}") for duration in durations)
    return {f"{unit}_per_second": statistics.median_low(rates), "samples": rates}


def time_workload(workload: Workload, seed_count: int) -> None:
    """Compile a stage's updates as training does, and report each seed's updates per second."""
    stage, collect_every = workload
    state_bytes = sum(
        leaf.nbytes for leaf in jax.tree.leaves(eqx.filter(stage.state, eqx.is_array))
    )
    memory_bytes = (jax.devices()[0].memory_stats() or {}).get("bytes_limit", math.inf)
    if (seed_count + 1) * state_bytes > memory_bytes:
        reason = f"each seed's state takes {state_bytes / 2**30:.1f} GiB"
        report_result({"status": "out_of_memory", "reason": reason})
        return
    stage = replace(stage, inputs=stage.prepare(stage.inputs), prepare=lambda inputs: inputs)
    stepper = Stepper(*[stage] * seed_count)
    stepper.advance(1)

    def measure() -> Row:
        includes_collection = collect_every is not None and collect_every <= MAX_CYCLE_UPDATES
        metrics: list[dict[str, float]] = []

        def advance(update_count: int) -> None:
            metrics[:] = stepper.advance(stepper.step + update_count)

        def estimate_update_count(trial_count: int) -> int:
            """Estimate how many updates fill a sample, from the time of `trial_count`."""
            start_time = time.perf_counter()
            advance(trial_count)
            return math.ceil(SAMPLE_SECONDS * trial_count / (time.perf_counter() - start_time))

        # These calls also correct the stepper's chunk size, which the compile time had set.
        update_count = estimate_update_count(min(estimate_update_count(1), 16))
        if collect_every and includes_collection:
            update_count = collect_every
        elif collect_every:  # end before the next collection
            update_count = min(update_count, (collect_every - stepper.step - 1) // SAMPLE_COUNT)
        row = measure_rate(partial(advance, update_count), "updates", update_count)
        if collect_every:
            row["includes_collection"] = includes_collection
        is_finite = all(math.isfinite(value) for value in metrics[0].values())
        return row | {"status": "ok" if is_finite else "non_finite"} | get_peak_memory()

    run_exclusively(measure)


def get_peak_memory() -> Row:
    """Get this process's peak device memory, where the backend reports it."""
    peak_bytes = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    return {} if peak_bytes is None else {"peak_memory_gib": round(peak_bytes / 2**30, 2)}


def time_updates(workload: str, preset: str, seed_count: int) -> None:
    """Time the updates of one of `WORKLOADS`."""
    time_workload(WORKLOADS[workload](preset), seed_count)


def time_physics(body: str, world_count: int) -> None:
    """Time the control steps of the `walker` or the `humanoid`, summed over the worlds."""
    task = physics_jobs.make_task(body)
    run_rollout = physics_jobs.make_random_rollout(task, world_count)
    is_finite = bool(jnp.isfinite(run_rollout()[2][0]).all())
    row = {"status": "ok" if is_finite else "non_finite", "actuator_count": task.source.nu}
    step_count = world_count * physics_jobs.STEPS
    run_exclusively(lambda: measure_rate(run_rollout, "steps", step_count) | row)


def check_recipe(recipe: str) -> None:
    """Run a recipe's `smoke` preset, and load its checkpoint in a process that has only a CPU."""
    extra = {"metabfm_metaworld": "metaworld", "td_aug_manipulation": "ogbench"}.get(recipe)
    if extra and not find_spec(extra):
        report_result({"status": "not_run", "reason": f"{extra} is not installed"})
        return
    run_directory = get_job_directory() / "run"
    command = [sys.executable, ROOT / f"recipes/{recipe}.py", "smoke", "--out", run_directory]
    if recipe in ("td_aug_dataset", "hilp"):
        data_path = get_job_directory() / "data.npz"
        td_aug_jobs.dataset(20_000).save(data_path)
        command += ["--data", data_path]
    if exit_status := subprocess.call(command):
        sys.exit(exit_status)
    command = [sys.executable, "-m", "benchmarks.accelerator_jobs", "load-checkpoint"]
    command += ["--recipe", recipe, "--run-directory", run_directory]
    if exit_status := subprocess.call(command, env=os.environ | {"JAX_PLATFORMS": "cpu"}):
        sys.exit(exit_status)
    report_result({"loads_on_cpu": True})


def load_checkpoint(recipe: str, run_directory: Path) -> None:
    """Load the policy or agent that `recipe` saved in `run_directory`, and check its arrays."""
    if recipe.startswith("td_aug"):
        model = td_aug.load_policy(run_directory)
    elif recipe == "hilp":
        model = load_agent(HILP, run_directory)
    else:
        model = (metabfm if recipe.startswith("metabfm") else zero_shot).load_agent(run_directory)
    if not is_finite_tree(model):
        sys.exit(f"the model in run_directory={run_directory} has non-finite values")


def describe_machine() -> None:
    """Report the device, the versions and the names of the workloads."""
    machine = {
        "device": jax.devices()[0].device_kind,
        "device_count": jax.device_count(),
        "backend": jax.default_backend(),
        "cpu_count": os.cpu_count(),
        "python": platform.python_version(),
        "jax": jax.__version__,
    }
    report_result({"machine": machine, "workloads": list(WORKLOADS)})


if __name__ == "__main__":
    commands = describe_machine, check_recipe, load_checkpoint, time_updates, time_physics
    tyro.extras.subcommand_cli_from_dict(
        {command.__name__.replace("_", "-"): command for command in commands}
    )
