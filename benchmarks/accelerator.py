"""Check the recipes on an accelerator, and time their updates and the physics."""

import json
import os
import signal
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import tyro

from benchmarks.scheduler import Job, Row, run_jobs
from recipes.console import RECIPES
from toolkit.run import write_json
from toolkit.run.files import get_cache_directory

FINAL_STATUSES = ("ok", "out_of_memory")
LOG_TAIL_LINES = 15
NUMERICAL_TESTS = (
    *("humanoid", "physics", "walker", "pretrained", "sf", "ghm", "context", "sequence", "flow"),
    *("policies", "critics", "novelty", "blr", "nn", "products", "precision", "imitation"),
    *("goal_pool", "samplers", "meta_envs", "pointmaze"),
)
COMMAND_BUFFER_FLAGS = (
    "--xla_gpu_enable_command_buffer=FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,WHILE,CONDITIONAL",
    "--xla_gpu_graph_min_graph_size=1",
    "--xla_gpu_command_buffer_unroll_loops=true",
)


class Sizes(NamedTuple):
    """What the timed jobs sweep over."""

    presets: tuple[str, ...]
    seed_counts: tuple[int, ...]
    world_counts: tuple[int, ...]


ACCELERATOR_SIZES = Sizes(("quick", "paper"), (1, 16), (256, 2048, 8192))
CPU_SIZES = Sizes(("smoke",), (1, 2), (2,))


def make_job(name: str, command: str, **options: object) -> Job:
    """Make a job that runs a command of accelerator_jobs.py."""
    arguments = [f"--{option.replace('_', '-')}={value}" for option, value in options.items()]
    return Job(name, ["-m", "benchmarks.accelerator_jobs", command, *arguments])


def plan_jobs(backend: str, workloads: Sequence[str]) -> list[Job]:
    """List the jobs for a JAX `backend`, the most important first."""
    sizes = CPU_SIZES if backend == "cpu" else ACCELERATOR_SIZES
    checks = [make_job(f"smoke/{name}", "check-recipe", recipe=name) for name in RECIPES]
    pytest_arguments = ["-m", "pytest", "-q", "-m", "not slow", "-p", "no:cacheprovider"]
    checks += [
        Job(f"tests/{name}", [*pytest_arguments, f"tests/test_{name}.py"])
        for name in NUMERICAL_TESTS
    ]
    single_seed, multi_seed = (
        [
            make_job(
                f"updates/{workload}/{preset}/seeds_{seed_count}",
                "time-updates",
                workload=workload,
                preset=preset,
                seed_count=seed_count,
            )
            for workload, preset in product(workloads, sizes.presets)
        ]
        for seed_count in sizes.seed_counts
    )
    physics = [
        make_job(f"physics/{body}/worlds_{count}", "time-physics", body=body, world_count=count)
        for body, count in product(("humanoid", "walker"), sizes.world_counts)
    ]
    environments: dict[str, dict[str, str]] = {"default": {}}
    if backend == "gpu":
        flags = [*os.environ.get("XLA_FLAGS", "").split(), *COMMAND_BUFFER_FLAGS]
        environments["command_buffers"] = {"XLA_FLAGS": " ".join(flags)}
    return checks + [
        Job(f"{job.name}/{variant}", job.arguments, environment)
        for group in (physics + single_seed, multi_seed)
        for variant, environment in environments.items()
        for job in group
    ]


def main(
    out: Path,
    only: tuple[str, ...] = (),
    timeout: float = 570,
    process_count: int | None = None,
    work_directory: Path | None = None,
) -> None:
    """Check the recipes on an accelerator, and time their updates and the physics.

    It runs every recipe's `smoke` preset and loads the checkpoint on a CPU, and runs the numerical
    tests. It times the `quick` and `paper` updates with 1 and 16 seeds and the physics with 256 to
    8,192 worlds, on a GPU both without and with XLA's command buffers. A CPU gets tiny sizes.
    The exit status is 1 if a job fails.

    Args:
        out: The JSON file, which is rewritten after each job. If it exists, the jobs that it
            records as `ok` or `out_of_memory` are skipped.
        only: Run only the jobs whose names contain one of these strings.
        timeout: Seconds after which the unfinished jobs are recorded as `not_run`.
        process_count: How many jobs compile at once. The default is the number of CPU cores.
        work_directory: Where to keep each job's log and files. The default is temporary.
    """
    start_time = time.monotonic()
    if process_count is None:
        process_count = os.cpu_count() or 1
    if process_count < 1:
        sys.exit(f"error: process_count must be at least 1; got {process_count}")
    shared_environment = {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # the jobs share one device
        "JAX_COMPILATION_CACHE_DIR": os.environ.get(
            "JAX_COMPILATION_CACHE_DIR", get_cache_directory()
        ),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0,
    }

    with ExitStack() as stack:
        directory = work_directory or Path(stack.enter_context(TemporaryDirectory()))

        def start_jobs(jobs: Sequence[Job]) -> Iterator[tuple[str, Row]]:
            variables = {name: str(value) for name, value in shared_environment.items()}
            jobs = [replace(job, environment={**variables, **job.environment}) for job in jobs]
            remaining_seconds = timeout - (time.monotonic() - start_time)
            results = run_jobs(jobs, directory, process_count, remaining_seconds)
            for name, result in stack.enter_context(closing(results)):
                if result["status"] == "failed":
                    log = (directory / name / "log.txt").read_text(errors="replace")
                    print(*log.splitlines()[-LOG_TAIL_LINES:], sep="\n", file=sys.stderr)
                yield name, result

        # A subprocess queries the device, so that this process holds none of its memory.
        description = dict(start_jobs([make_job("machine", "describe-machine")])).get("machine", {})
        if "machine" not in description:
            sys.exit(f"error: the device query failed, or exceeded timeout={timeout:g} seconds")
        machine = description["machine"]
        results = json.loads(out.read_text()) if out.exists() else {"machine": machine, "jobs": {}}
        if results.get("machine") != machine:
            sys.exit(f"error: out={out} is from machine={results.get('machine')}, not {machine}")
        jobs = plan_jobs(machine["backend"], description["workloads"])
        selected = [job for job in jobs if not only or any(text in job.name for text in only)]
        if not selected:
            sys.exit(f"error: no job name contains any of only={only}")
        job_results = results["jobs"] = {job.name: {"status": "not_run"} for job in jobs} | results[
            "jobs"
        ]
        pending = [job for job in selected if job_results[job.name]["status"] not in FINAL_STATUSES]

        out.parent.mkdir(parents=True, exist_ok=True)
        write_json(out, results)
        for name, result in start_jobs(pending):
            job_results[name] = result
            write_json(out, results)
            print(
                f"{time.monotonic() - start_time:4.0f} s {name}: {json.dumps(result)}", flush=True
            )

    counts = Counter(job_results[job.name]["status"] for job in selected)
    print(f"{machine['device']}:", ", ".join(f"{n} {status}" for status, n in counts.items()))
    if counts["failed"] or counts["non_finite"]:
        sys.exit(1)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # kills the jobs too
    tyro.cli(main)
