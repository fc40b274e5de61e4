"""How a process joins a job, and MJX in a process other than the first."""

from pathlib import Path
from unittest.mock import Mock

import jax
import pytest
from test_devices import run_pair

from toolkit.errors import InputError
from toolkit.run import processes

pytestmark = pytest.mark.compile_bound

MANUAL = {"JAX_COORDINATOR_ADDRESS": "127.0.0.1:1", "JAX_NUM_PROCESSES": "2", "JAX_PROCESS_ID": "1"}
MJX_SCRIPT = """
import jax
from toolkit.run import join_processes
join_processes()
import numpy as np
from test_physics import Puck
from toolkit.envs import Physics, Walker

for task in Puck(), "inverted_pendulum", Walker():
    env, key = Physics(task), jax.random.key(0)
    assert np.isfinite(env.reset(key)[0]).all()
print("finished", jax.process_index())
"""


@pytest.fixture
def initialize(monkeypatch):
    """Mock `jax.distributed.initialize`, so that no connection is opened."""
    for name in (*MANUAL, "SUCCESSOR_TOOLKIT_CLUSTER"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(jax.distributed, "initialize", Mock())
    monkeypatch.setattr(jax.config, "update", Mock())
    monkeypatch.setattr(processes, "set_mjx_default_device", Mock())
    return jax.distributed.initialize


@pytest.mark.parametrize(
    ("variables", "expected"),
    [(MANUAL, (2, 1, "deactivate")), ({"SUCCESSOR_TOOLKIT_CLUSTER": "1"}, (None, None, None))],
)
def test_cluster_detection_runs_only_on_request(variables, expected, initialize, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    processes.join_processes()
    names = "num_processes", "process_id", "cluster_detection_method"
    initialize.assert_called_once_with(**dict(zip(names, expected, strict=True)))


@pytest.mark.parametrize("process_id", ["", "first", "2"])
def test_manual_launch_names_an_invalid_variable(process_id, initialize, monkeypatch):
    for name, value in (MANUAL | {"JAX_PROCESS_ID": process_id}).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match="JAX_PROCESS_ID"):
        processes.join_processes()
    initialize.assert_not_called()


@pytest.mark.slow
def test_mjx_tasks_work_in_a_second_process(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent))
    for index, (output, status) in enumerate(run_pair(["-c", MJX_SCRIPT], ["-c", MJX_SCRIPT])):
        assert status == 0 and f"finished {index}" in output, output
