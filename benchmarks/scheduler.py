"""Run jobs in parallel processes, and run each timed section exclusively.

A timed job compiles in parallel with the other jobs and then calls `run_exclusively`. The scheduler
suspends the running jobs, and times the waiting ones one at a time. Each job is therefore traced
and compiled once. It requires POSIX signals.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from toolkit.run import write_json

type Row = dict[str, Any]

ROOT = Path(__file__).parents[1]
DIRECTORY_VARIABLE = "BENCHMARK_JOB_DIRECTORY"
POLL_SECONDS = 0.02
BATCH_SECONDS = 15  # waiting jobs accumulate for this long, to share one suspension
IDLE_TIMEOUT_SECONDS = 20
TIMING_TIMEOUT_SECONDS = 60
OUT_OF_MEMORY = re.compile(r"RESOURCE_EXHAUSTED|OUT_OF_MEMORY|ALLOC_FAILED|[Oo]ut of memory")


@dataclass(frozen=True)
class Job:
    """A Python process to run from the repository's root.

    Attributes:
        name: The key of its result, and its directory's relative path.
        arguments: The arguments of the interpreter.
        environment: Variables to add to this process's.
    """

    name: str
    arguments: Sequence[str]
    environment: Mapping[str, str] = field(default_factory=dict)


def get_job_directory() -> Path:
    """Within a job, get the directory for its files."""
    return Path(os.environ[DIRECTORY_VARIABLE])


def report_result(result: Row) -> None:
    """Within a job, report its result. A job that only exits with status 0 has an empty one."""
    write_json(get_job_directory() / "result.json", result)


def run_exclusively(measure: Callable[[], Row]) -> None:
    """Within a job, wait until no other job is running, and report the result of `measure()`."""
    (get_job_directory() / "ready").touch()
    if sys.stdin.readline():
        report_result(measure())
        sys.stdin.read()  # exiting frees device memory, which would disturb the next timing


class _Process:
    """A started job, in a process group with the compilers and subprocesses that it starts."""

    def __init__(self, job: Job, work_directory: Path) -> None:
        self.job, self.directory = job, work_directory.resolve() / job.name
        shutil.rmtree(self.directory, ignore_errors=True)
        self.directory.mkdir(parents=True)
        self.log_path, self.result_path = self.directory / "log.txt", self.directory / "result.json"
        with self.log_path.open("wb") as log:
            self.popen = subprocess.Popen(
                [sys.executable, *job.arguments],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=ROOT,
                env={**os.environ, **job.environment, DIRECTORY_VARIABLE: str(self.directory)},
                process_group=0,
            )

    def is_ready(self) -> bool:
        return (self.directory / "ready").exists()

    def has_exited(self) -> bool:
        return self.popen.poll() is not None

    def send_signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.popen.pid, number)

    def take_timing(self, deadline: float) -> bool:
        """Start the timed section, and return whether it ended before `deadline`."""
        assert self.popen.stdin is not None
        with suppress(BrokenPipeError):
            os.write(self.popen.stdin.fileno(), b"\n")
        while not (self.result_path.exists() or self.has_exited()):
            if time.monotonic() > deadline:
                return False
            time.sleep(POLL_SECONDS)
        return True

    def read_result(self) -> Row:
        if self.result_path.exists():
            return {"status": "ok"} | json.loads(self.result_path.read_text())
        if self.popen.returncode == 0:
            return {"status": "ok"}
        log = self.log_path.read_text(errors="replace")
        if OUT_OF_MEMORY.search(log):
            return {"status": "out_of_memory"}
        failed_tests = re.findall(r"^(?:FAILED|ERROR) (tests/\S+)", log, re.MULTILINE)
        result = {"status": "failed", "exit_status": self.popen.returncode}
        return result | ({"failed_tests": failed_tests} if failed_tests else {})

    def kill(self) -> None:
        assert self.popen.stdin is not None
        self.send_signal(signal.SIGKILL)
        self.popen.wait()
        self.popen.stdin.close()


def run_jobs(
    jobs: Sequence[Job], work_directory: Path, process_count: int, timeout: float
) -> Generator[tuple[str, Row]]:
    """Start `jobs` in order, and yield each one's name and result as it finishes.

    A job that runs out of device memory in parallel with others is retried alone at the end.

    Args:
        jobs: What to run.
        work_directory: It gets a directory for each job, with the job's output in log.txt.
        process_count: How many jobs run at once. Those that wait to be timed do not count.
        timeout: Seconds after which the unfinished jobs are killed. They yield nothing.
    """
    deadline, retries = time.monotonic() + timeout, []
    jobs_by_name = {job.name: job for job in jobs}
    for name, result in _run_in_parallel(jobs, work_directory, process_count, deadline):
        if result["status"] == "out_of_memory" and len(jobs) > 1:
            retries.append(jobs_by_name[name])
        else:
            yield name, result
    for job in retries:
        yield from _run_in_parallel([job], work_directory, 1, deadline)


def _run_in_parallel(
    jobs: Sequence[Job], work_directory: Path, process_count: int, deadline: float
) -> Generator[tuple[str, Row]]:
    queue, processes, batch_time = deque(jobs), list[_Process](), time.monotonic()
    try:
        while (queue or processes) and time.monotonic() < deadline:
            for process in [process for process in processes if process.has_exited()]:
                processes.remove(process)
                process.kill()
                yield process.job.name, process.read_result()
            ready = [process for process in processes if process.is_ready()]
            running = [process for process in processes if process not in ready]
            if ready and (not running or time.monotonic() > batch_time + BATCH_SECONDS):
                for process in running:
                    process.send_signal(signal.SIGSTOP)
                is_idle = _wait_until_gpu_idle(deadline)
                for process in ready:
                    timing_deadline = min(deadline, time.monotonic() + TIMING_TIMEOUT_SECONDS)
                    if process.take_timing(timing_deadline):
                        warning = {} if is_idle else {"device_was_busy": True}
                        yield process.job.name, process.read_result() | warning
                    elif timing_deadline < deadline:
                        process.kill()
                        yield process.job.name, {"status": "timeout"}
                    else:
                        return
                for process in running:
                    process.send_signal(signal.SIGCONT)
                for process in ready:
                    processes.remove(process)
                    process.kill()
                batch_time = time.monotonic()
            elif queue and len(running) < process_count:
                processes.append(_Process(queue.popleft(), work_directory))
            else:
                time.sleep(POLL_SECONDS)
    finally:
        for process in processes:
            process.kill()


def _wait_until_gpu_idle(deadline: float) -> bool:
    """Wait for the kernels that suspended jobs had queued, and return whether they finished."""
    if not shutil.which("nvidia-smi"):
        return True
    device = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[0] or "0"
    query = ["nvidia-smi", f"--id={device}", "--query-gpu=utilization.gpu", "--format=csv,nounits"]
    deadline = min(deadline, time.monotonic() + IDLE_TIMEOUT_SECONDS)
    while time.monotonic() < deadline:
        output = subprocess.run(query, capture_output=True, text=True).stdout
        percentages = re.findall(r"^\d+$", output, re.MULTILINE)
        if all(int(percentage) <= 2 for percentage in percentages):
            return True
        time.sleep(0.1)
    return False
