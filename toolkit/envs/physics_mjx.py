"""Importing MJX and stepping with it, in its JAX and its Warp implementation."""

import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from functools import lru_cache, partial
from importlib import import_module
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap, sequential_vmap
from jaxtyping import Array

from toolkit.envs.physics_state import INTEGRATED_FIELDS, SimulationState
from toolkit.errors import require_extra
from toolkit.hosted.mjx_device import set_mjx_default_device

WARP_CONTACTS_PER_WORLD = 48  # on average, since the worlds share one buffer
WARP_CONSTRAINTS_PER_WORLD = 256


@contextmanager
def configure_mjx() -> Iterator[None]:
    """Set the JAX options that every call into MJX or Brax needs, within a `with` block.

    They rely on rank promotion. Their matrix products need full float32 precision: a GPU's default
    (TF32) and a TPU's (bfloat16) raise the error of one step by three to four orders of magnitude.
    """
    with jax.numpy_rank_promotion("allow"), jax.default_matmul_precision("highest"):
        yield


def from_mjx_extra(module: str) -> Any:
    """Import a module that the `mjx` extra provides.

    Args:
        module: Its qualified name.

    Returns:
        The module.

    Raises:
        InputError: The extra is not installed.
    """
    require_extra("mjx", "mujoco", "brax", "dm_control", "mujoco.mjx", module)
    if jax.distributed.is_initialized():  # also in a job that `join_processes` did not start
        set_mjx_default_device(jax.local_devices)
    with redirect_stdout(io.StringIO()):  # MJX prints that its optional Warp backend is missing
        return import_module(module)


def simulate(model: Any, data: Any, steps: int) -> Any:
    """Apply `mjx.step` repeatedly.

    On a CPU, worlds under `vmap` run sequentially. Batched, each would run as many solver
    iterations as the slowest.

    Args:
        model: An `mjx.Model`.
        data: The initial `mjx.Data`.
        steps: Number of physics steps.

    Returns:
        The final `mjx.Data`.
    """
    run = partial(_repeat_step, step_count=steps)
    return (sequential_vmap(run) if jax.default_backend() == "cpu" else run)(model, data)


def step_in_mjx(
    source: Any,
    step_count: int,
    state: SimulationState,
    dynamics: Mapping[str, Array],
    *,
    vectorize: bool = False,
) -> SimulationState:
    """Advance one world in MJX's JAX implementation.

    Args:
        source: The `mujoco.MjModel`.
        step_count: Number of physics steps.
        state: The initial state.
        dynamics: Model fields to replace, by name.
        vectorize: Whether to batch worlds under `vmap` even if JAX's default device is a CPU.

    Returns:
        The final state.
    """
    model = _put_model(source, "jax").tree_replace(dynamics)
    data = from_mjx_extra("mujoco.mjx").make_data(source, impl="jax").replace(**vars(state))
    data = (_repeat_step if vectorize else simulate)(model, data, step_count)
    return state.replace(**{name: getattr(data, name) for name in INTEGRATED_FIELDS})


def step_in_warp(
    source: Any, step_count: int, state: SimulationState, dynamics: Mapping[str, Array]
) -> SimulationState:
    """Advance one world in MJX's Warp implementation.

    Args:
        source: The `mujoco.MjModel`.
        step_count: Number of physics steps.
        state: The initial state.
        dynamics: Model fields to replace, by name.

    Returns:
        The final state. It is NaN if one of Warp's buffers overflowed.
    """
    mjx, model = from_mjx_extra("mujoco.mjx"), _put_model(source, "warp")
    # No sensor is read, and these bit masks of sensor types can overflow the int32 that JAX passes.
    model = model.tree_replace({"_impl.sensor_plain_types": 0, "_impl.sensor_maybe_plain_types": 0})
    # Reaching the solver's iteration limits sets a flag too, but the result is valid.
    flags = from_mjx_extra("mujoco.mjx.warp").mjwp_types.OverflowType
    overflow_mask = int(flags.ALL & ~(flags.ITERATIONS | flags.LS_ITERATIONS))

    # All worlds share one contact buffer, so every `vmap` is merged into one axis of known size.
    @custom_vmap
    def step_batch(states: SimulationState, dynamics: Mapping[str, Array]) -> SimulationState:
        contact_count = WARP_CONTACTS_PER_WORLD * len(states.qpos)

        def step_world(state: SimulationState, dynamics: Mapping[str, Array]) -> SimulationState:
            data = mjx.make_data(
                source, impl="warp", naconmax=contact_count, njmax=WARP_CONSTRAINTS_PER_WORLD
            )
            data = _repeat_step(
                model.tree_replace(dynamics), data.replace(**vars(state)), step_count
            )
            has_overflowed = (data._impl.overflow & overflow_mask) != 0
            return state.replace(
                **{
                    name: jnp.where(has_overflowed, jnp.nan, getattr(data, name))
                    for name in INTEGRATED_FIELDS
                }
            )

        return jax.vmap(step_world)(states, dynamics)

    @step_batch.def_vmap
    def merge_batch_axes(size: int, is_batched: Any, *arguments: Any) -> tuple[Any, Any]:
        def merge(leaf: Array, has_axis: bool) -> Array:
            leaf = leaf if has_axis else jnp.broadcast_to(leaf, (size, *leaf.shape))
            return jax.lax.collapse(leaf, 0, 2)

        states = step_batch(*jax.tree.map(merge, arguments, tuple(is_batched)))
        states = jax.tree.map(lambda x: x.reshape(size, len(x) // size, *x.shape[1:]), states)
        return states, jax.tree.map(lambda _: True, states)

    states = step_batch(*jax.tree.map(lambda leaf: leaf[None], (state, dynamics)))
    return jax.tree.map(lambda leaf: leaf[0], states)


@partial(jax.jit, static_argnames="step_count")  # so that all programs share one slow trace
def _repeat_step(model: Any, data: Any, step_count: int) -> Any:
    mjx = from_mjx_extra("mujoco.mjx")
    with configure_mjx():
        return jax.lax.fori_loop(0, step_count, lambda _, data: mjx.step(model, data), data)


@lru_cache(maxsize=16)
def _put_model(source: Any, implementation: str) -> Any:
    with jax.ensure_compile_time_eval():
        return from_mjx_extra("mujoco.mjx").put_model(source, impl=implementation)
