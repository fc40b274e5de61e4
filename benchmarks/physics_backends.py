"""The rate of `Physics` on each backend, as a fraction of C MuJoCo's own in the same run."""

import json
import os
import sys
import time
from collections.abc import Callable, Mapping
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import jax
import tyro

from benchmarks.physics_jobs import STEPS, make_random_rollout, make_reference_rollout, make_task


class Duration(NamedTuple):
    """Seconds of one call. CPU time excludes other processes that share the cores."""

    wall: float
    cpu: float


def measure_duration(call: Callable[[], Any]) -> Duration:
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    jax.block_until_ready(call())
    return Duration(time.perf_counter() - wall_start, time.process_time() - cpu_start)


def compare_rates(
    calls: Mapping[str, Callable[[], Any]], step_count: int, repeats: int
) -> dict[str, dict[str, float]]:
    """Time the calls in turn, so that each ratio to `calls["reference"]` is of adjacent samples."""
    first = {name: measure_duration(call) for name, call in calls.items()}
    samples = [{name: measure_duration(calls[name]) for name in calls} for _ in range(repeats)]
    rows = {}
    for name in calls:
        pairs = [(sample["reference"], sample[name]) for sample in samples]
        cpu_seconds = median(duration.cpu for _, duration in pairs)
        rows[name] = {
            "cpu_time_ratio": round(median(peer.cpu / timed.cpu for peer, timed in pairs), 3),
            "wall_time_ratio": round(median(peer.wall / timed.wall for peer, timed in pairs), 3),
            "steps_per_cpu_second": round(step_count / cpu_seconds),
            "compile_cpu_seconds": round(max(first[name].cpu - cpu_seconds, 0), 1),
        }
    return rows


def main(
    out: Path,
    backends: tuple[str, ...] = ("auto",),
    world_counts: tuple[int, ...] = (2, 8, 32, 256),
    repeats: int = 9,
    hardware: str = "",
) -> None:
    """Time the walker, and the humanoid that HUMANOID_MODEL names, under `jit`, `vmap` and `scan`.

    Args:
        out: The JSON file to write.
        backends: The values of `Physics`'s `backend` to time.
        world_counts: The batch sizes.
        repeats: Number of timed calls of each rollout.
        hardware: A description of the machine and its load, to record.
    """
    rows = {}
    for name in ("walker", "humanoid"):
        task = make_task(name)
        for world_count in world_counts:
            calls = {
                f"{backend} {method}": make_random_rollout(
                    task, world_count, backend, method == "step"
                )
                for backend in backends
                for method in ("step_env", "step")
            }
            reference = make_reference_rollout(task, make_random_rollout(task, world_count, "c")())
            row = compare_rates({"reference": reference, **calls}, world_count * STEPS, repeats)
            rows[f"{name}_{world_count}_worlds"] = {"actuator_count": task.action_size, **row}
            print(
                name, world_count, {call: values["cpu_time_ratio"] for call, values in row.items()}
            )
    machine = {
        "command": " ".join(["python -m benchmarks.physics_backends", *sys.argv[1:]]),
        "hardware": hardware,
        "cpu_count": len(os.sched_getaffinity(0)),
        "versions": {package: version(package) for package in ("jax", "mujoco")},
    }
    out.write_text(json.dumps({**machine, "rows": rows}, indent=2) + "\n")


if __name__ == "__main__":
    tyro.cli(main)
