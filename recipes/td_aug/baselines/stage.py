"""The stage that trains a value-based baseline, on real goals and any imagined ones."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from recipes.configs.td_aug import TDAugConfig
from recipes.td_aug.agent import Policy
from recipes.td_aug.baselines.gciql import GCIQL
from recipes.td_aug.baselines.hiql import HIQL
from recipes.td_aug.baselines.learner import AbstractGoalLearner, GoalBatch
from recipes.td_aug.baselines.qrl import QRL
from recipes.td_aug.cloning import make_goal_pool
from recipes.td_aug.networks import make_optimizer
from recipes.td_aug.preprocessor import Preprocessor, make_preprocessor
from toolkit.data import Trajectories
from toolkit.goals import AbstractGoals, sample_goal_indices
from toolkit.nn import with_precision
from toolkit.run import Stage, TrainState, init_train_state, minimize_loss, spread

LEARNERS = {"gciql": GCIQL, "hiql": HIQL, "qrl": QRL}
ACTOR_GOAL_FRACTIONS = (0.0, 0.5)  # current and random, as in OGBench's stitch tasks


def make_baseline(
    config: TDAugConfig, state_size: int, goal_size: int, action_size: int, *, key: PRNGKeyArray
) -> AbstractGoalLearner:
    """Build the untrained networks of `config.learner`.

    Args:
        config: The method's settings.
        state_size: Length of a state input.
        goal_size: Length of a goal input.
        action_size: Length of a flattened chunk of actions.
        key: Random key.

    Returns:
        The learner.
    """
    settings = config.baseline
    learner = LEARNERS[config.learner](settings, state_size, goal_size, action_size, key=key)
    return with_precision(learner, settings.precision)


def make_baseline_stage(
    config: TDAugConfig,
    data: Trajectories,
    imagined: AbstractGoals | None,
    preprocessor: Preprocessor | None = None,
    *,
    key: PRNGKeyArray,
) -> Stage:
    """Build the stage of GCIQL, HIQL or QRL.

    Args:
        config: The method's settings.
        data: The dataset, with vector states and with actions scaled to [−1, 1] and chunked.
        imagined: The source of imagined goals, or None to use real goals alone.
        preprocessor: The preprocessing to save with the policy. None leaves actions unscaled.
        key: Random key.

    Returns:
        A stage whose state is a `TrainState`, with the `Policy` as its `model`.
    """
    settings = replace(
        config.baseline, discount=config.get_chunk_discount(config.baseline.discount)
    )
    preprocessor = preprocessor or make_preprocessor(config, data.spec)
    optimizer = make_optimizer(settings, frozen=("normalizer", "preprocessor"))
    optimizer = replace(optimizer, target_update_rate=settings.target_rate)
    imagined_count = int(settings.imagined_fraction * settings.batch_size)
    subgoal_offset = max(settings.subgoal_steps // config.chunk, 1)
    init_key, pool_key, key = jax.random.split(key, 3)

    def prepare(data: Trajectories) -> tuple[Trajectories, AbstractGoals | None]:
        if imagined is None or not imagined_count:
            return data, None
        return data, make_goal_pool(config, settings, data, imagined, pool_key)

    def sample_batch(
        policy: Policy,
        inputs: tuple,
        discount: float | None,
        fractions: tuple[float, float],
        key: PRNGKeyArray,
    ) -> GoalBatch:
        (data, source), (index_key, goal_key, imagined_key) = inputs, jax.random.split(key, 3)
        indices = data.sample_rows(settings.batch_size, key=index_key)
        options = {"current_fraction": fractions[0], "random_fraction": fractions[1]}
        goal_indices = sample_goal_indices(data, indices, discount, **options, key=goal_key)
        select_goals = jax.vmap(policy.preprocessor.select_goal)
        goals = select_goals(data.observations[goal_indices])
        if source is not None:  # an imagined goal is in no row
            new_indices, new_goals = source.relabel(indices[:imagined_count], key=imagined_key)
            indices = indices.at[:imagined_count].set(new_indices)
            goals = goals.at[:imagined_count].set(new_goals)
            goal_indices = goal_indices.at[:imagined_count].set(-1)
        subgoal_indices = jnp.minimum(indices + subgoal_offset, data.last[indices])
        is_goal_nearer = (indices < goal_indices) & (goal_indices < subgoal_indices)
        subgoal_indices = jnp.where(is_goal_nearer, goal_indices, subgoal_indices)
        build_inputs = jax.vmap(partial(policy.preprocessor.build_inputs, policy.normalizer))

        def build_row_inputs(indices: Array) -> tuple[Array, Array]:
            return build_inputs(
                data.observations[indices], select_goals(data.observations[indices])
            )

        state, achieved_goal = build_row_inputs(indices)
        return GoalBatch(
            state,
            data.actions[indices],
            build_row_inputs(indices + 1)[0],
            build_inputs(data.observations[indices], goals)[1],
            goal_indices == indices,
            achieved_goal,
            *build_row_inputs(subgoal_indices),
        )

    def update(state: TrainState, inputs: tuple, key: PRNGKeyArray) -> tuple[TrainState, dict]:
        sample, (value_key, actor_key) = (
            partial(sample_batch, state.model, inputs),
            jax.random.split(key),
        )
        batch = spread(sample(settings.discount, model.goal_fractions, value_key))
        actor_batch = spread(sample(None, ACTOR_GOAL_FRACTIONS, actor_key))

        def compute_losses(policy: Any) -> dict[str, Array]:
            return policy.model.compute_losses(state.target.model, batch, actor_batch, settings)

        return minimize_loss(state, compute_losses, optimizer)

    state_size, action_size = data.sizes
    model = make_baseline(
        config, *preprocessor.get_input_sizes(state_size), action_size, key=init_key
    )
    state = init_train_state(Policy(model, data.fit_normalizer(), preprocessor), optimizer)
    return Stage(update, state, data, settings.steps, key, prepare)
