"""The host side of training: the driver, the train state, checkpoints and the run directory."""

from toolkit.config import RunConfig
from toolkit.run.algorithm import AbstractAlgorithm, run_algorithm, train_algorithms
from toolkit.run.checkpoint_formats import FORMAT_VERSION
from toolkit.run.checkpoints import Checkpoints
from toolkit.run.chunks import Refresh, Stage, Timing, time_update
from toolkit.run.collection import add_collection, scale_collection
from toolkit.run.components import AbstractComponents
from toolkit.run.devices import in_step, spread, when
from toolkit.run.directory import read_config
from toolkit.run.exports import export_model, load_agent, load_model, read_run
from toolkit.run.files import atomic_path, enable_compilation_cache, write_json
from toolkit.run.fingerprints import fingerprint_arrays
from toolkit.run.optimization import (
    Optimizer,
    TrainState,
    apply_gradients,
    compute_gradients,
    init_train_state,
    minimize_loss,
)
from toolkit.run.processes import is_primary_process, join_processes, print_on_primary
from toolkit.run.runner import Job, Run, train_together
from toolkit.run.seeds import Seeds, summarize

__all__ = [
    "FORMAT_VERSION",
    "AbstractAlgorithm",
    "AbstractComponents",
    "Checkpoints",
    "Job",
    "Optimizer",
    "Refresh",
    "Run",
    "RunConfig",
    "Seeds",
    "Stage",
    "Timing",
    "TrainState",
    "add_collection",
    "apply_gradients",
    "atomic_path",
    "compute_gradients",
    "enable_compilation_cache",
    "export_model",
    "fingerprint_arrays",
    "in_step",
    "init_train_state",
    "is_primary_process",
    "join_processes",
    "load_agent",
    "load_model",
    "minimize_loss",
    "print_on_primary",
    "read_config",
    "read_run",
    "run_algorithm",
    "scale_collection",
    "spread",
    "summarize",
    "time_update",
    "train_algorithms",
    "train_together",
    "when",
    "write_json",
]
