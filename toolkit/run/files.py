"""Atomic file writes, and the cache directory."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jax

PARTIAL = ".partial"


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Write a file atomically, within a `with` block.

    Args:
        path: The destination, which is replaced if the block ends without an exception.

    Returns:
        A context manager that yields the temporary path to write to.
    """
    temporary_path = path.with_name(path.name + PARTIAL)
    yield temporary_path
    with temporary_path.open("rb+") as stream:
        os.fsync(stream.fileno())
    temporary_path.replace(path)


def write_json(path: Path, value: Any) -> None:
    """Write a JSON file atomically.

    Args:
        path: The destination.
        value: A JSON-serialisable value.
    """
    with atomic_path(path) as temporary_path:
        temporary_path.write_text(json.dumps(value, indent=2) + "\n")


def get_cache_directory() -> Path:
    """Return the toolkit's cache directory, under `XDG_CACHE_HOME` or ~/.cache."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "successor-toolkit"


def enable_compilation_cache() -> None:
    """Cache compiled programs in the user's cache directory, unless JAX already has one."""
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    if jax.process_count() > 1:  # only process 0 would have one, and time out waiting for the rest
        return
    cache = get_cache_directory()
    with suppress(OSError):  # without a writable home, every run compiles
        cache.mkdir(parents=True, exist_ok=True)
        jax.config.update("jax_compilation_cache_dir", str(cache))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
