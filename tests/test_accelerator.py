import json
from itertools import combinations
from pathlib import Path

import psutil
import pytest

from benchmarks import accelerator
from benchmarks.scheduler import Job, run_jobs

pytestmark = pytest.mark.compile_bound

TIMED_SCRIPT = """
import time
from benchmarks.scheduler import run_exclusively

def measure():
    start_time = time.time()
    time.sleep(0.2)
    return {"interval": [start_time, time.time()]}

run_exclusively(measure)
"""
# It records when it runs, until both timed jobs have their results.
BACKGROUND_SCRIPT = """
import os, pathlib, time
directory = pathlib.Path(os.environ["BENCHMARK_JOB_DIRECTORY"])
while len(list(directory.parent.glob("*/result.json"))) < 2:
    print(time.time())
    time.sleep(0.02)
"""


def make_script_job(name, script):
    return Job(name, ["-c", script])


def test_timed_sections_exclude_all_other_jobs(tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.scheduler.BATCH_SECONDS", 0)
    jobs = [make_script_job(name, TIMED_SCRIPT) for name in ("first", "second")]
    jobs.append(make_script_job("background", BACKGROUND_SCRIPT))
    results = dict(run_jobs(jobs, tmp_path, process_count=3, timeout=120))
    assert results.pop("background") == {"status": "ok"}
    intervals = sorted(result["interval"] for result in results.values())
    assert len(intervals) == 2
    assert all(earlier[1] <= later[0] for earlier, later in combinations(intervals, 2))
    timestamps = [float(line) for line in (tmp_path / "background/log.txt").read_text().split()]
    assert timestamps
    assert not any(start < value < end for value in timestamps for start, end in intervals)


def test_failures_are_recorded_and_out_of_memory_is_retried(tmp_path):
    marker = tmp_path / "attempted"
    retried_script = (
        f"import pathlib, sys; marker = pathlib.Path({str(marker)!r})\n"
        "if not marker.exists(): marker.touch(); sys.exit('RESOURCE_EXHAUSTED')"
    )
    jobs = [
        make_script_job("retried", retried_script),
        make_script_job("too_large", "raise MemoryError('RESOURCE_EXHAUSTED')"),
        make_script_job("failing", "print('FAILED tests/test_a.py::test_b - error'); exit(3)"),
    ]
    assert dict(run_jobs(jobs, tmp_path, process_count=2, timeout=60)) == {
        "retried": {"status": "ok"},
        "too_large": {"status": "out_of_memory"},
        "failing": {
            "status": "failed",
            "exit_status": 3,
            "failed_tests": ["tests/test_a.py::test_b"],
        },
    }


def test_timeout_kills_unfinished_jobs(tmp_path):
    children = set(psutil.Process().children())
    jobs = [make_script_job("sleeping", "import time; time.sleep(60)")]
    assert list(run_jobs(jobs, tmp_path, process_count=1, timeout=0.3)) == []
    assert set(psutil.Process().children()) <= children


def test_gpu_plan_times_every_job_with_and_without_command_buffers():
    jobs = {job.name: job for job in accelerator.plan_jobs("gpu", ["wind"])}
    for name in ("updates/wind/paper/seeds_16", "physics/walker/worlds_8192"):
        assert "XLA_FLAGS" not in jobs[f"{name}/default"].environment
        assert "WHILE" in jobs[f"{name}/command_buffers"].environment["XLA_FLAGS"]
    assert not any("command_buffers" in job.name for job in accelerator.plan_jobs("tpu", ["wind"]))
    test_paths = [job.arguments[-1] for name, job in jobs.items() if name.startswith("tests/")]
    assert all((Path(__file__).parents[1] / path).is_file() for path in test_paths)


def test_main_times_an_update_and_keeps_earlier_results(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    path, name = tmp_path / "results.json", "updates/pointmaze_horizon/smoke/seeds_2/default"
    accelerator.main(path, only=(name,))
    results = json.loads(path.read_text())
    assert results["machine"]["device"] == "cpu"
    assert results["jobs"][name]["updates_per_second"] > 0
    assert results["jobs"]["smoke/metabfm_wind"] == {"status": "not_run"}
    accelerator.main(path, only=(name,))
    assert json.loads(path.read_text()) == results


def test_main_rejects_zero_processes(tmp_path):
    with pytest.raises(SystemExit, match="process_count must be at least 1; got 0"):
        accelerator.main(tmp_path / "results.json", process_count=0)
