"""Progress messages for slow compilations."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Timer
from typing import Any

import jax
from tqdm import tqdm

from toolkit.run.processes import is_primary_process

COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"  # JAX records its start as a scalar
ANNOUNCE_DELAY_SECONDS = 2.0


@contextmanager
def announce_compilations(delay_seconds: float = ANNOUNCE_DELAY_SECONDS) -> Iterator[None]:
    """Within a `with` block, name each slow compilation on standard error while it runs.

    Args:
        delay_seconds: A compilation that ends sooner is not announced.

    Returns:
        A context manager.
    """
    timers: list[Timer] = []

    def start_timer(event: str, value: float, **details: Any) -> None:
        if event == COMPILE_EVENT and is_primary_process():
            name = re.sub(r"^jit\(_*|\)$", "", details["fun_name"])
            timers.append(Timer(delay_seconds, tqdm.write, (f"Compiling {name}...", sys.stderr)))
            timers[-1].start()

    def cancel_timer(event: str, duration_secs: float, **details: Any) -> None:
        if event == COMPILE_EVENT and timers:
            timers.pop().cancel()

    jax.monitoring.register_scalar_listener(start_timer)
    jax.monitoring.register_event_duration_secs_listener(cancel_timer)
    try:
        yield
    finally:
        jax.monitoring.unregister_scalar_listener(start_timer)
        jax.monitoring.unregister_event_duration_listener(cancel_timer)
