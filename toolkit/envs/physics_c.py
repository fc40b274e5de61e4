"""Stepping with C MuJoCo from a compiled program, through a host callback."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import copy
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jaxtyping import Array, Bool, Float

from toolkit.envs.physics_force_limits import ServoForceLimits
from toolkit.envs.physics_mjx import from_mjx_extra
from toolkit.envs.physics_state import INTEGRATED_FIELDS, SimulationState

# XLA may run callbacks concurrently. A `Batch` is not thread-safe, and MuJoCo's logging is global.
_LOCK = threading.Lock()


def step_in_c(
    source: Any, step_count: int, state: SimulationState, dynamics: Mapping[str, Array]
) -> SimulationState:
    """Advance one world in C MuJoCo. Under `vmap`, one callback advances all the worlds.

    Args:
        source: The `mujoco.MjModel`.
        step_count: Number of physics steps.
        state: The initial state.
        dynamics: Model fields to replace, by name.

    Returns:
        The final state. It is NaN if MuJoCo raised a warning or an error, as for a divergence.
    """
    inputs = {**vars(state), **dynamics}
    outputs = [getattr(state, name) for name in INTEGRATED_FIELDS]
    offsets = np.cumsum([output.size for output in outputs])
    # Each argument and result adds to the cost of a callback, so there is one of each.
    row = jnp.concatenate([value.ravel() for value in inputs.values()])
    row = _call_host(
        partial(_step_rows, source, step_count, tuple(inputs)),
        jax.ShapeDtypeStruct((offsets[-1],), row.dtype),
        jax.lax.stop_gradient(row),
    )
    return state.replace(**dict(zip(INTEGRATED_FIELDS, jnp.split(row, offsets[:-1]), strict=True)))


def _call_host(
    function: Callable[[Any], np.ndarray], result_type: jax.ShapeDtypeStruct, row: Array
) -> Array:
    """Call `function` on `row`, with a leading axis for each enclosing `vmap`."""
    if jax.device_count() > 1 or jax.default_backend() != "cpu":
        # This copies from any device, and runs once where `buffer_callback` would run on each.
        return jax.pure_callback(function, result_type, row, vmap_method="broadcast_all")

    # The overhead of `pure_callback` exceeds the time that a few worlds take to step.
    def write_result(context: Any, result: Any, rows: Any) -> None:
        np.asarray(result)[...] = function(rows)

    return buffer_callback(write_result, result_type, vmap_method="broadcast_all")(row)


def _step_rows(source: Any, step_count: int, names: tuple[str, ...], rows: Any) -> np.ndarray:
    rows = np.asarray(rows)
    table = rows.reshape(-1, rows.shape[-1])
    with _LOCK:
        batch = _get_batch(source, names, table.dtype, len(table), _count_cpus())
        results = batch.step(table, step_count)
    return results.reshape(*rows.shape[:-1], -1)


def _count_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _StatelessBatch:
    """A `mujoco.batch.Batch` whose results depend on the rows passed to `step` alone."""

    def __init__(
        self, source: Any, names: tuple[str, ...], dtype: np.dtype, world_count: int, cpu_count: int
    ) -> None:
        self.mujoco, self.module = from_mjx_extra("mujoco"), from_mjx_extra("mujoco.batch")
        model = copy(source)
        # These shortcuts assume the compiled `body_ipos`. Midphase boxes are relative to it.
        model.body_sameframe = model.geom_sameframe = model.site_sameframe = 0
        model.opt.disableflags |= self.mujoco.mjtDisableBit.mjDSBL_MIDPHASE.value
        # A position that was rounded at a joint's limit must not be beyond that limit.
        model.jnt_range = model.jnt_range.astype(dtype)
        self.force_limits = ServoForceLimits(model)
        self.batch = self.module.Batch(model, world_count, min(world_count, cpu_count))
        self.default_state = self.batch.state.copy()
        self.inputs = [
            self.batch.expand(name) if name in self.module.MODEL_FIELDS else self.batch.bind(name)
            for name in names
        ]
        self.servo_fields = {
            name: self.batch.bind(name) for name in ("ctrl", "qpos", "qvel", "qfrc_applied")
        }
        self.outputs = [self.batch.bind(name) for name in INTEGRATED_FIELDS]

    def step(
        self, table: Float[np.ndarray, "worlds inputs"], step_count: int
    ) -> Float[np.ndarray, "worlds outputs"]:
        self.batch.state[:], self.batch.warning[:], start = self.default_state, 0, 0
        for field in self.inputs:
            stop = start + field.size // len(table)
            field[:], start = table[:, start:stop].reshape(field.shape), stop
        with _disable_logging(self.mujoco), np.errstate(over="ignore", invalid="ignore"):
            has_failed = np.zeros(len(table), bool)
            if self.force_limits.actuators.size:
                for _ in range(step_count):
                    self.force_limits.cancel_excess(self.servo_fields)
                    has_failed |= self._try_steps(1)
            else:
                has_failed = self._try_steps(step_count)
            results = np.concatenate(self.outputs, axis=1, dtype=table.dtype)
        # MuJoCo resets a world that diverges and zeroes a NaN control. Only its counters show that.
        results[has_failed | self.batch.warning[..., 1].any(axis=1)] = np.nan
        return results

    def _try_steps(self, step_count: int) -> Bool[np.ndarray, " worlds"]:
        """Step every world, and return the mask of those in which MuJoCo raised an error."""
        with suppress(self.module.SimulationError):
            self.batch.step(nstep=step_count)
        return self.batch.status != 0


_get_batch = lru_cache(maxsize=16)(_StatelessBatch)


@contextmanager
def _disable_logging(mujoco: Any) -> Iterator[None]:
    """By default, each warning is printed and appended to MUJOCO_LOG.TXT."""
    previous, disabled = mujoco.MjLogConfig.get(), mujoco.MjLogConfig.get()
    disabled.logto_console = disabled.logto_file = False
    disabled.set()
    try:
        yield
    finally:
        previous.set()
