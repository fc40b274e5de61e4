"""The stage that clones behaviour on real and imagined goals."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, ScalarLike

from recipes.configs.td_aug import TDAugConfig
from recipes.configs.td_aug_baselines import BaselineConfig
from recipes.configs.td_aug_stages import CRLConfig, PolicyConfig
from recipes.td_aug.agent import Policy
from recipes.td_aug.components import BUILT_IN, Components
from recipes.td_aug.horizon_training import select_goal_columns
from recipes.td_aug.losses import make_mean_loss
from recipes.td_aug.networks import make_optimizer, make_policy
from recipes.td_aug.preprocessor import Preprocessor, make_preprocessor
from toolkit.data import Trajectories
from toolkit.goals import AbstractGoals, GoalPool, HindsightGoals, MixedGoals
from toolkit.nn import Standardizer
from toolkit.run import Stage, TrainState, init_train_state, minimize_loss, print_on_primary, spread
from toolkit.samplers import GeometricFuture

MAX_BLUR_STEPS = 6
ROLLOUT_POOL_SIZE = 10**7
MAX_POOL_NUMBERS = 2**28


def policy_stage(
    config: TDAugConfig,
    data: Trajectories,
    imagined: AbstractGoals | None,
    preprocessor: Preprocessor | None = None,
    *,
    components: Components = BUILT_IN,
    key: PRNGKeyArray,
) -> Stage:
    """Build the stage that clones actions given real and imagined goals (Equation 11).

    Args:
        config: The method's settings.
        data: The dataset, with vector states and with actions scaled to [−1, 1] and chunked.
        imagined: The source of imagined goals, or None to use real goals alone.
        preprocessor: The preprocessing to save with the policy. None leaves actions unscaled.
        components: Factories that replace the built-in parts.
        key: Random key.

    Returns:
        A stage whose state is a `TrainState`, with the `Policy` as its `model`.
    """
    settings, preprocessor = config.policy, preprocessor or make_preprocessor(config, data.spec)
    optimizer = make_optimizer(settings, frozen=("normalizer", "preprocessor"))
    init_key, key = jax.random.split(key)

    def prepare(data: Trajectories) -> tuple[Trajectories, AbstractGoals, Array]:
        source = make_hindsight_goals(config, data, settings.goal_discount)
        imagined_fraction = config.get_policy_setting("imagined_fraction")
        if imagined is not None and imagined_fraction:
            imagined_source = make_goal_pool(
                config, settings, data, imagined, jax.random.fold_in(init_key, 2)
            )
            source = MixedGoals(source, imagined_source, imagined_fraction)
        return data, source, _compute_blur_scale(settings.blur, data, normalizer)

    def update(state: TrainState, inputs: tuple, key: PRNGKeyArray) -> tuple[TrainState, dict]:
        data, source, blur = inputs
        index_key, goal_key, loss_key, blur_key = jax.random.split(key, 4)
        indices = spread(data.sample_rows(settings.batch_size, key=index_key))
        indices, goals = spread(source.relabel(indices, key=goal_key))
        states = data.observations[indices]
        build_inputs = partial(state.model.preprocessor.build_inputs, state.model.normalizer)
        # Without the shift, the policy can stall at states where the data is stationary.
        shift = blur[None] * jax.random.normal(blur_key, states.shape) if settings.blur else None
        states, goals = jax.vmap(build_inputs)(states, goals, shift)
        loss = make_mean_loss(states, goals, data.actions[indices], key=loss_key)
        return minimize_loss(state, loss, optimizer)

    state_size, action_size = data.sizes
    normalizer = (
        data.fit_normalizer() if settings.standardize else Standardizer.identity(state_size)
    )
    input_sizes = preprocessor.get_input_sizes(state_size)
    model = make_policy(config, *input_sizes, action_size, components, key=init_key)
    state = init_train_state(Policy(model, normalizer, preprocessor), optimizer)
    return Stage(update, state, data, settings.steps, key, prepare)


def make_hindsight_goals(
    config: TDAugConfig, data: Trajectories, discount: float | None
) -> AbstractGoals:
    """Build a source of hindsight goals: future states of the same episode.

    Args:
        config: The method's settings.
        data: The dataset, with vector states and with actions scaled to [−1, 1] and chunked.
        discount: The per-step discount of geometric offsets. With None, offsets are uniform.

    Returns:
        The goal source, restricted to any `config.goal_columns`.
    """
    if discount is None:
        return select_goal_columns(config, HindsightGoals(data))
    return select_goal_columns(
        config, HindsightGoals(data, GeometricFuture(config.get_chunk_discount(discount)))
    )


def make_goal_pool(
    config: TDAugConfig,
    settings: PolicyConfig | CRLConfig | BaselineConfig,
    data: Trajectories,
    imagined: AbstractGoals,
    key: PRNGKeyArray,
) -> AbstractGoals:
    """Precompute a pool of imagined goals, of at most 1 GiB.

    Args:
        config: The method's settings.
        settings: The last stage's settings, whose `pool` is the number of goals.
        data: The dataset, with vector states and with actions scaled to [−1, 1] and chunked.
        imagined: The source to sample from.
        key: Random key.

    Returns:
        The pool, or `imagined` if `settings.pool` is None. Dyn-Aug's rollouts are always pooled.
    """
    size = settings.pool
    if size is None and config.augment == "dynamics":  # a goal takes thousands of sequential calls
        size = min(ROLLOUT_POOL_SIZE, settings.steps * settings.batch_size)
    if size is None:
        return imagined
    size = min(size, MAX_POOL_NUMBERS // (len(config.goal_columns or ()) or data.sizes[0]))
    print_on_primary(f"Sampling {size:,} imagined goals")
    # A critic must learn the density ratio that this reweighting would distort.
    favour_rare = isinstance(settings, PolicyConfig) and bool(
        settings.pool and settings.favour_rare
    )
    return GoalPool.fill(imagined, data, size, config.goal_columns, favour_rare, key=key)


@jax.jit
def _compute_blur_scale(
    deviations: ScalarLike, data: Trajectories, normalizer: Standardizer
) -> Array:
    """Compute the noise scale in `normalizer`, capped so that it cannot span a maze's corridors."""
    limit = MAX_BLUR_STEPS * data.step_lengths().mean()
    return jnp.minimum(deviations, limit) * (data.fit_normalizer().scale / normalizer.scale)
