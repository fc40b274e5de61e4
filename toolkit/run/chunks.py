"""Many updates in one compiled call."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PRNGKeyArray, PyTree

from toolkit.run.devices import (
    SEEDS,
    distribute,
    distribute_inputs,
    gather,
    get_seed_partition,
    make_mesh,
)
from toolkit.run.processes import run_on_primary

Metrics = dict[str, Array]
CHUNK_SECONDS = 0.5
# Each call allocates its temporary buffers, which costs a tenth of a wide update on a CPU. So a
# chunk has at least MIN_CHUNK_UPDATES updates, unless they take over MAX_CHUNK_SECONDS.
MIN_CHUNK_UPDATES, MAX_CHUNK_SECONDS = 8, 4.0


class Refresh(NamedTuple):
    """Work that cannot be compiled, such as collecting from a simulator on the host.

    Just before each update whose index, from 0, is `phase` modulo `period`, the inputs become
    `make(read(state), key)`. A resumed run has the first inputs until then, so only that one
    update may depend on them.

    Attributes:
        period: Number of updates between refreshes.
        read: Selects the part of the state that `make` needs.
        make: Returns new inputs, with the structure and shapes of the stage's `inputs`.
        phase: The remainder of the update count at which a refresh is due.
    """

    period: int
    read: Callable[[PyTree], PyTree]
    make: Callable[[PyTree, PRNGKeyArray], PyTree]
    phase: int = -1


@dataclass(frozen=True)
class Stage:
    """One training loop: an update function, its initial state and its inputs.

    Attributes:
        update: `(state, inputs, key) -> (state, metrics)`, a pure function. Metrics are scalars.
        state: The initial value of everything that the updates change. A checkpoint holds this.
        inputs: Everything that the updates only read, such as the dataset.
        steps: How many updates to make.
        key: Update i gets `fold_in(key, i)`, so results do not depend on where a run was stopped.
        prepare: Slow work that turns `inputs` into what `update` gets. A finished stage skips it.
        refresh: Replaces the inputs periodically.
        check_records: Called on the host with the stage's metrics.jsonl records so far, before each
            save. It raises a `ToolkitError` to stop a run whose result would be invalid.
    """

    update: Callable[[PyTree, PyTree, PRNGKeyArray], tuple[PyTree, Metrics]]
    state: PyTree
    inputs: PyTree
    steps: int
    key: PRNGKeyArray
    prepare: Callable[[PyTree], PyTree] = lambda inputs: inputs
    refresh: Refresh | None = None
    check_records: Callable[[Sequence[Mapping[str, Any]]], None] | None = None


class Stepper:
    """Advances a stage, or one for each of several seeds, on all the devices.

    The seeds' stages differ only in their arrays, and the first one's `update` serves them all.
    The number of updates is an argument, so it is compiled only once.

    Args:
        stages: One stage for each seed.
        step: Number of updates that the stages' states have already had.
        optimize: Whether to optimise the machine code. That doubles its speed, and takes a third
            of the compilation time.
    """

    def __init__(self, *stages: Stage, step: int = 0, optimize: bool = True) -> None:
        self._run_updates = _jit_updates(optimize)
        self.step, self.seeds, self.mesh = step, len(stages), make_mesh(len(stages))
        self._state = distribute([stage.state for stage in stages], self.mesh)  # a copy to donate
        inputs = [stage.prepare(stage.inputs) for stage in stages]
        inputs, input_axes = distribute_inputs(inputs, self.mesh)
        self._fixed = inputs, distribute([stage.key for stage in stages], self.mesh)

        def update(state: PyTree, inputs: PyTree, key: PRNGKeyArray, step: Array) -> tuple:
            return stages[0].update(state, inputs, jax.random.fold_in(key, step))

        if self.seeds > 1:
            axes = eqx.if_array(0), input_axes, 0, None
            vmap: Any = eqx.filter_vmap  # its overloads omit the options that go on to JAX
            update = vmap(update, in_axes=axes, spmd_axis_name=SEEDS)
        self._update = eqx.filter_jit(update)  # so that `_run_updates` reuses the next lines' trace
        with jax.set_mesh(self.mesh):
            arguments = self._state, *self._fixed, jnp.zeros((), int)
            self._metrics = eqx.filter_eval_shape(self._update, *arguments)[1]
        self._chunk, self._stages = 1, [replace(stage, state=None) for stage in stages]

    def states(self) -> list[PyTree]:
        """Return a copy of each seed's state. Every process must call it."""
        return gather(self._state, self.seeds)

    def advance(
        self,
        stop: int,
        progress: Callable[[int], object] = int,
        interrupted: Callable[[], bool] = bool,
    ) -> list[dict[str, float]]:
        """Run updates in compiled chunks.

        Args:
            stop: The update count at which to stop. It must exceed `step`.
            progress: Called after each chunk with its number of updates.
            interrupted: Called after each chunk. If it returns True, the call ends early.

        Returns:
            For each seed, the mean of each metric over this call's updates.
        """
        start = self.step
        zeros = {
            name: np.zeros((), jnp.result_type(np.float32, metric.dtype))
            for name, metric in self._metrics.items()
        }
        totals = distribute([zeros] * self.seeds, self.mesh)
        while self.step < stop:
            size = min(self._chunk, stop - self.step, self._refresh_inputs())
            start_time = time.perf_counter()
            span = np.array([self.step, self.step + size])
            fixed = self._update, *self._fixed, get_seed_partition(self.seeds), span
            with jax.set_mesh(self.mesh):
                self._state, totals = jax.block_until_ready(
                    self._run_updates(fixed, self._state, totals)
                )
            self._chunk = _get_chunk_size((time.perf_counter() - start_time) / size)
            self.step += size
            progress(size)
            if interrupted():
                break
        return [
            {name: float(total) / (self.step - start) for name, total in seed_totals.items()}
            for seed_totals in gather(totals, self.seeds)
        ]

    def _refresh_inputs(self) -> int:
        """Refresh the inputs if that is due, and return the number of updates until the next."""
        if (first := self._stages[0].refresh) is None:
            return self._chunk
        if (elapsed := (self.step - first.phase) % first.period) == 0:
            parts = zip(self._stages, gather(first.read(self._state), self.seeds), strict=True)
            inputs = [
                run_on_primary(
                    partial(stage.refresh.make, part, jax.random.fold_in(stage.key, self.step)),
                    like=stage.inputs,
                )
                for stage, part in parts
                if stage.refresh
            ]
            self._fixed = distribute_inputs(inputs, self.mesh)[0], self._fixed[1]
        return first.period - elapsed


def _get_chunk_size(seconds: float) -> int:
    """The number of updates of `seconds` each in a chunk. Process 0 decides it for all."""
    size = max(1, CHUNK_SECONDS / seconds, min(MIN_CHUNK_UPDATES, MAX_CHUNK_SECONDS / seconds))
    return int(run_on_primary(lambda: int(size), like=0))


@cache
def _jit_updates(optimize: bool) -> Callable[[tuple, PyTree, Metrics], tuple[PyTree, Metrics]]:
    options = {} if optimize else {"xla_backend_optimization_level": 0}
    jit: Any = eqx.filter_jit  # its overloads omit the options that go on to JAX
    return jit(_run_updates, donate="all-except-first", compiler_options=options)


def _run_updates(fixed: tuple, state: PyTree, totals: Metrics) -> tuple[PyTree, Metrics]:
    update, inputs, key, layout, span = fixed
    arrays, static = eqx.partition(state, eqx.is_array)

    def body(step: Array, carry: tuple[PyTree, Metrics]) -> tuple[PyTree, Metrics]:
        arrays, totals = carry
        state, metrics = update(eqx.combine(arrays, static), inputs, key, step)
        return eqx.filter(state, eqx.is_array), jax.tree.map(jnp.add, totals, metrics)

    arrays, totals = jax.lax.fori_loop(span[0], span[1], body, (arrays, totals))
    arrays, totals = jax.lax.with_sharding_constraint((arrays, totals), layout)  # as on input
    return eqx.combine(arrays, static), totals


@eqx.filter_jit
def is_finite_tree(tree: PyTree) -> Bool[Array, ""]:
    """Whether a tree is free of NaNs and infinities."""
    leaves = jax.tree.leaves(eqx.filter(tree, eqx.is_inexact_array))
    return jnp.array([jnp.isfinite(leaf).all() for leaf in leaves]).all()


class Timing(NamedTuple):
    """The result of `time_update`.

    Attributes:
        seconds: Time of one update, after compilation.
        compile_seconds: Time of tracing and compilation.
    """

    seconds: float
    compile_seconds: float


def time_update(stage: Stage, repeats: int = 5, seeds: int = 1) -> Timing:
    """Time a stage's update as training runs it. The updated state is discarded.

    Args:
        stage: The stage.
        repeats: Number of timed chunks.
        seeds: Number of copies of the stage to train together.

    Returns:
        The median time per update, and the compilation time.
    """
    inputs = jax.block_until_ready(stage.prepare(stage.inputs))
    start_time = time.perf_counter()
    stepper = Stepper(*[Stage(stage.update, stage.state, inputs, stage.steps, stage.key)] * seeds)
    stepper.advance(1)
    first = time.perf_counter() - start_time
    count, times = 1, []
    for _ in range(repeats + 1):
        start_time = time.perf_counter()
        stepper.advance(stepper.step + count)
        times.append((time.perf_counter() - start_time) / count)
        count = _get_chunk_size(times[-1])
    seconds = statistics.median(times[1:])
    return Timing(seconds, first - seconds)
