"""Periodic collection from an environment, between the updates of a stage."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
from jaxtyping import PRNGKeyArray, PyTree

from toolkit.run.chunks import Metrics, Refresh, Stage
from toolkit.run.devices import when
from toolkit.run.optimization import TrainState
from toolkit.run.processes import print_on_primary

MIN_COLLECTIONS = 25  # in a stage
MIN_REPLAY_COLLECTIONS = 8  # that the replay holds


def scale_collection[Config](config: Config, *, is_jittable: bool = True) -> Config:
    """Collect more trials at once and less often, at the same ratio of steps to updates.

    An accelerator steps hundreds of worlds in about the time of one. There, the automatic scale is
    the largest that leaves 25 collections in the stage and 8 in the replay. On a CPU it is 1.

    Args:
        config: A dataclass with `steps`, `collect_trials`, `collect_every`, `replay_trials`, and
            `collection_scale`, which is None for the automatic scale.
        is_jittable: Whether the environment runs on the device. If not, the automatic scale is 1.

    Returns:
        The config, with `collect_trials` and `collect_every` multiplied by the scale.
    """
    settings: Any = config
    scale = settings.collection_scale
    if scale is None and is_jittable and jax.default_backend() != "cpu":
        scale = min(
            settings.steps // (MIN_COLLECTIONS * settings.collect_every),
            settings.replay_trials // (MIN_REPLAY_COLLECTIONS * settings.collect_trials),
        )
    if not scale or scale == 1:
        return config
    trial_count, period = scale * settings.collect_trials, scale * settings.collect_every
    print_on_primary(f"Collecting {trial_count:,} trials every {period:,} updates.")
    return replace(settings, collect_trials=trial_count, collect_every=period, collection_scale=1)


def add_collection(
    stage: Stage,
    source: Any,
    *,
    get_actor: Callable[[TrainState], PyTree],
    collect: Callable[[Any, PyTree, PRNGKeyArray], PyTree],
    store: Callable[[TrainState, PyTree, PyTree, PRNGKeyArray], TrainState],
    placeholder: PyTree,
    period: int,
    phase: int = 0,
) -> Stage:
    """Make a stage collect experience before each update whose `step` is `phase` modulo `period`.

    Collection is compiled with the updates if the environment allows it. Otherwise it runs on the
    host, between compiled chunks.

    Args:
        stage: A stage whose state is a `TrainState`.
        source: An `AbstractTaskDistribution`, or another PyTree with its `is_jittable` attribute.
        get_actor: Selects the part of the state that `collect` needs, without the replay buffer.
        collect: `collect(source, actor, key)` returns new experience.
        store: `store(state, inputs, experience, key)` returns the state with that experience
            added. `inputs` are the stage's.
        placeholder: Any value with the structure and shapes of `collect`'s result.
        period: Number of updates between collections.
        phase: The remainder of `TrainState.step` at which a collection is due.

    Returns:
        The stage with collection. Its `inputs` are `source` or the placeholder, then the stage's.
    """

    def update(state: TrainState, inputs: tuple, key: PRNGKeyArray) -> tuple[TrainState, Metrics]:
        def collect_and_store(state: TrainState, key: PRNGKeyArray) -> TrainState:
            collect_key, store_key = jax.random.split(key)
            experience = inputs[0]
            if source.is_jittable:
                experience = collect(inputs[0], get_actor(state), collect_key)
            return store(state, inputs[1], experience, store_key)

        collection_key, key = jax.random.split(key)
        is_due = (state.step - phase) % period == 0
        return stage.update(
            when(is_due, collect_and_store, state, key=collection_key), inputs[1], key
        )

    def collect_on_host(actor: PyTree, key: PRNGKeyArray) -> tuple:
        return collect(source, actor, jax.random.split(jax.random.split(key)[0])[0]), stage.inputs

    if source.is_jittable:
        return replace(stage, update=update, inputs=(source, stage.inputs))
    refresh = Refresh(period, get_actor, collect_on_host, phase)
    return replace(stage, update=update, inputs=(placeholder, stage.inputs), refresh=refresh)
