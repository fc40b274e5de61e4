"""TD-Aug benchmark jobs for speed.py."""

from dataclasses import replace
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.timing import KEY, Jobs, Work, add_precision_variants, time_call
from recipes import td_aug
from recipes.configs.pointmaze import PRESETS
from recipes.configs.td_aug import TDAugConfig
from toolkit import envs
from toolkit.config import Precision
from toolkit.data import Trajectories, find_gambles
from toolkit.flow import FiLMField
from toolkit.goals import GoalPool
from toolkit.nn import MLP
from toolkit.run import time_update

PAPER, FULL, QUICK = PRESETS["paper"], PRESETS["full"], PRESETS["quick"]


@cache
def dataset(row_count: int) -> Trajectories:
    observations, actions = np.random.default_rng(0).uniform(-1, 1, (2, row_count, 2))
    return Trajectories.from_arrays(observations, actions, np.arange(row_count) % 86 == 85)


def count_matmul_flops(tree: Any) -> int:
    """Count the FLOPs of multiplying one example by every matrix in `tree`."""
    return 2 * sum(leaf.size for leaf in jax.tree.leaves(tree) if leaf.ndim == 2)


def count_field_flops(field: Any) -> tuple[int, int, int]:
    """Count per-example FLOPs: condition encoding, time embedding, and the remaining layers."""
    encode_flops, embed_flops = count_matmul_flops(field.encoder), 0
    if isinstance(field, FiLMField):
        encode_flops += count_matmul_flops([block.from_condition for block in field.blocks])
        embed_flops = count_matmul_flops(
            [field.time_encoder, [block.from_time for block in field.blocks]]
        )
    return encode_flops, embed_flops, count_matmul_flops(field) - encode_flops - embed_flops


def count_goal_flops(model: Any) -> int:
    """Count the FLOPs of sampling one goal."""
    encode_flops, _, velocity_flops = count_field_flops(model.field)
    return encode_flops + 2 * model.integrator.steps * velocity_flops


def set_precision(config: TDAugConfig, precision: Precision) -> TDAugConfig:
    horizon, policy = (replace(c, precision=precision) for c in (config.horizon, config.policy))
    return replace(config, horizon=horizon, policy=policy)


def time_horizon_update(
    config: TDAugConfig, row_count: int = 1_000_000, seeds: int = 1, precision: Precision = "auto"
) -> Work:
    config = set_precision(config, precision)
    stage = td_aug.horizon_stage(config, dataset(row_count), key=KEY)
    model, batch_size = stage.state.model.model, config.horizon.batch_size
    encode_flops, embed_flops, velocity_flops = count_field_flops(model.field)
    # A bootstrap example takes (n − 1)/2 full midpoint steps on average, at times shared by the
    # batch, then one partial step and one velocity evaluation at a per-example time.
    bootstrap_flops = (
        encode_flops
        + (model.integrator.steps - 1) * velocity_flops
        + 3 * (embed_flops + velocity_flops)
    )
    bootstrap_fraction = td_aug.make_objective(config).bootstrap_share
    flops = (
        seeds * batch_size * (3 * count_matmul_flops(model) + bootstrap_fraction * bootstrap_flops)
    )
    return Work(time_update(stage, seeds=seeds), seeds * batch_size, model, flops)


def time_policy_update(
    config: TDAugConfig, row_count: int = 1_000_000, precision: Precision = "auto"
) -> Work:
    config = set_precision(config, precision)
    data, batch_size, imagined, sampling_flops = (
        dataset(row_count),
        config.policy.batch_size,
        None,
        0.0,
    )
    if config.augment != "none":
        horizon = td_aug.horizon_stage(config, data, key=KEY).state
        imagined = td_aug.make_imagined_goals(config, data, horizon)
        sampled_fraction = (
            0 if config.policy.pool else config.get_policy_setting("imagined_fraction")
        )
        sampling_flops = sampled_fraction * count_goal_flops(horizon.model.model)
    stage = td_aug.policy_stage(config, data, imagined, key=KEY)
    model = stage.state.model.model
    return Work(
        time_update(stage),
        batch_size,
        model,
        batch_size * (3 * count_matmul_flops(model) + sampling_flops),
    )


def time_evaluation(policy: Any, network: Any, flops: int) -> Work:
    """Time OGBench's evaluation on the large maze, per step and episode."""
    env = envs.PointMaze(envs.Maze.load("large"))
    evaluate = partial(envs.reach_goals, env, policy, env.maze.tasks, 50, key=KEY)
    return Work(time_call(evaluate, 3, units=250 * 1000), 250, network, flops)


def time_gaussian_evaluation() -> Work:
    """Time the peer's policy: the mean of a Gaussian, from three layers of 512."""
    network = MLP([4, 512, 512, 512, 2], jax.nn.gelu, key=KEY)
    policy = jax.tree_util.Partial(lambda net, *inputs, key: net(jnp.concatenate(inputs)), network)
    return time_evaluation(policy, network, count_matmul_flops(network))


def time_flow_evaluation() -> Work:
    state = td_aug.policy_stage(QUICK, dataset(1_000_000), None, key=KEY).state
    encode_flops, _, velocity_flops = count_field_flops(state.model.model.field)
    flops = 2 * (
        encode_flops + QUICK.policy.flow_steps * velocity_flops
    )  # guidance runs it with and without goal
    return time_evaluation(state.model, state.model.model, flops)


def time_collection() -> Work:
    env = envs.PointMaze(envs.Maze.load("large"))
    return Work(time_call(partial(envs.collect_stitch, env, 1_000_000, key=KEY), 3), 1_000_000)


def time_pool_filling() -> Work:
    """Time `GoalPool.fill`, per goal."""
    data, size = dataset(1_000_000), 200 * 1024
    horizon = td_aug.horizon_stage(FULL, data, key=KEY).state
    call = partial(
        GoalPool.fill, td_aug.make_imagined_goals(FULL, data, horizon), data, size, key=KEY
    )
    return Work(
        time_call(call, 2, units=size),
        size,
        horizon.model.model,
        count_goal_flops(horizon.model.model),
    )


def time_stochastic_transition_search(row_count: int) -> Work:
    data = envs.collect_stitch(envs.PointMaze(envs.Maze.load("teleport")), row_count, key=KEY)
    return Work(time_call(partial(find_gambles, data), 1), row_count)


NARROW = replace(PAPER, horizon=replace(PAPER.horizon, hidden=(128,), batch_size=256))

JOBS: Jobs = add_precision_variants(
    {
        "mchc_update": (partial(time_horizon_update, PAPER), 1080),
        "mchc_update_narrow": (partial(time_horizon_update, NARROW), 53),
        "policy_update": (partial(time_policy_update, PAPER), 412),
        "policy_update_no_augment": (
            partial(time_policy_update, replace(PAPER, augment="none")),
            68,
        ),
        "mchc_update_quick": (partial(time_horizon_update, QUICK), None),
        "policy_update_quick": (partial(time_policy_update, QUICK), None),
    }
) | {
    "maze_evaluation": (time_gaussian_evaluation, 0.26),
    "mchc_update_quick_10m_rows": (partial(time_horizon_update, QUICK, 10_000_000), None),
    "mchc_update_quick_8_seeds": (partial(time_horizon_update, QUICK, seeds=8), None),
    "td2_update_quick": (partial(time_horizon_update, replace(QUICK, augment="td2")), None),
    "mc_update_quick": (partial(time_horizon_update, replace(QUICK, augment="mc")), None),
    "policy_update_quick_10m_rows": (partial(time_policy_update, QUICK, 10_000_000), None),
    "maze_evaluation_quick": (time_flow_evaluation, None),
    "stitch_collection": (time_collection, None),
    "goal_pool_filling": (time_pool_filling, None),
    "gamble_search": (partial(time_stochastic_transition_search, 500_000), None),
    "gamble_search_5m_rows": (partial(time_stochastic_transition_search, 5_000_000), None),
}
