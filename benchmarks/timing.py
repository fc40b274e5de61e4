"""Types and timing functions shared by the benchmark jobs."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax

from toolkit.nn.products import has_fast_bfloat16
from toolkit.run import Timing

KEY = jax.random.key(0)


@dataclass(frozen=True)
class Work:
    """A job's timing, its matrix-product `flops`, and extra result fields in `more`."""

    timing: Timing
    batch: int
    network: Any = None
    flops: float = 0
    more: Mapping[str, float] | None = None


def time_call(call: Callable[[], Any], repeats: int = 5, units: int = 1) -> Timing:
    """Return the median duration of `call` after one warm-up call, divided by `units`."""
    durations = []
    for _ in range(repeats + 1):
        start_time = time.perf_counter()
        jax.block_until_ready(call())
        durations.append(time.perf_counter() - start_time)
    seconds = statistics.median(durations[1:])
    return Timing(seconds / units, max(durations[0] - seconds, 0))


# Each job, and its peer's milliseconds if it has one. docs/results.md names the peers.
Jobs = dict[str, tuple[Callable[..., Work], float | None]]


def add_precision_variants(jobs: Jobs) -> Jobs:
    """Return each job as NAME_float32 and, if the processor has fast bfloat16, also as NAME."""
    precisions = {"": "auto"} if has_fast_bfloat16() else {}
    return {
        name + suffix: (partial(job, precision=precision), peer_ms)
        for name, (job, peer_ms) in jobs.items()
        for suffix, precision in (precisions | {"_float32": "float32"}).items()
    }
