"""TD-Aug on files, action chunks and pixels, and its baselines, for speed.py to time."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import jax
import numpy as np

from benchmarks.td_aug_jobs import PAPER, QUICK, count_matmul_flops, dataset
from benchmarks.timing import KEY, Jobs, Work, add_precision_variants, time_call
from recipes import td_aug
from recipes.configs import manipulation
from recipes.configs.td_aug import AUTOENCODERS, Augment, TDAugConfig
from recipes.td_aug.pixels import encode_frames
from recipes.td_aug.preprocessor import make_preprocessor
from toolkit import envs
from toolkit.config import Precision
from toolkit.data import Trajectories
from toolkit.goals import ClusterGoals, GoalPool
from toolkit.nn import FRAME_SHAPE, Encoder
from toolkit.run import Stage, time_update


def time_loading(row_count: int) -> Work:
    """Time loading D4RL's layout, which is the slowest to read."""
    states, ends = np.arange(8.0 * (row_count + 1)).reshape(-1, 8), np.arange(row_count) % 100 == 99
    arrays = {"observations": states[:-1], "next_observations": states[1:], "timeouts": ends}
    with TemporaryDirectory() as temporary_directory:
        path = Path(temporary_directory) / "data.npz"
        np.savez(path, allow_pickle=False, actions=states[1:, :2], **arrays)
        return Work(time_call(partial(Trajectories.load, path), 2), row_count)


def time_crl_update(config: TDAugConfig, precision: Precision = "auto") -> Work:
    config = replace(config, crl=replace(config.crl, precision=precision))
    stage = td_aug.crl_stage(config, dataset(1_000_000), None, key=KEY)
    model, batch_size = stage.state.model.model, config.crl.batch_size
    # The actor's loss runs both towers of the critic again, and backpropagates through one.
    pairwise_flops = 2 * 3 * 2 * batch_size * config.crl.features
    flops = batch_size * (
        4.5 * count_matmul_flops(model.critic)
        + 3 * count_matmul_flops(model.actor)
        + pairwise_flops
    )
    return Work(time_update(stage), batch_size, model, flops)


def make_manipulation_stage(preset: str, name: str, augment: bool = True) -> Stage:
    """Build the `prior`, `horizon` or `policy` stage, on random data of cube-double's sizes."""
    config, indices = manipulation.PRESETS[preset].resolve_for_task(), np.arange(200_000)
    table = np.random.default_rng(0).uniform(-1, 1, (len(indices), 37))
    data = Trajectories.from_arrays(table, table[:, :5], indices % 90 == 89)
    preprocessor = make_preprocessor(config, data.spec).fit(data)
    data = preprocessor.encode_actions(data)
    prior = td_aug.prior_stage(config, data, key=KEY)
    if name == "prior":
        return prior
    horizon = td_aug.horizon_stage(config, data, prior.state.model.model, key=KEY)
    if name == "horizon":
        return horizon
    imagined = td_aug.make_imagined_goals(config, data, horizon.state, prior.state.model.model)
    return td_aug.policy_stage(config, data, imagined if augment else None, preprocessor, key=KEY)


def time_manipulation_update(name: str) -> Work:
    config = manipulation.PRESETS["full"]
    stage = make_manipulation_stage("full", name, augment=False)
    return Work(time_update(stage), getattr(config, name).batch_size, stage.state.model.model)


def frames(count: int) -> Trajectories:
    images = np.random.default_rng(0).integers(256, size=(count, *FRAME_SHAPE), dtype=np.uint8)
    return Trajectories.from_arrays(images, np.zeros(count), np.zeros(count))


def time_autoencoder_update(preset: str) -> Work:
    settings = replace(AUTOENCODERS[preset], batch_size=AUTOENCODERS["quick"].batch_size)
    stage = td_aug.autoencoder_stage(settings, frames(4096), key=KEY)
    return Work(time_update(stage), settings.batch_size, stage.state.model.model)


def time_frame_encoding(preset: str) -> Work:
    """Time the encoder, per frame."""
    encoder = Encoder(AUTOENCODERS[preset].size, AUTOENCODERS[preset].channels, key=KEY)
    return Work(
        time_call(partial(encode_frames, encoder, frames(4096)), 3, units=4096), 4096, encoder
    )


def time_maze_rendering() -> Work:
    """Time `render_maze`, per frame."""
    render = jax.jit(jax.vmap(partial(envs.render_maze, envs.Maze.load("large"))))
    return Work(time_call(partial(render, dataset(250).observations), units=250), 250)


def time_model_update(augment: Augment) -> Work:
    config, data = replace(QUICK, augment=augment), dataset(1_000_000)
    prior = (
        td_aug.prior_stage(config, data, key=KEY).state.model.model if config.needs_prior else None
    )
    stage = td_aug.horizon_stage(config, data, prior, key=KEY)
    return Work(time_update(stage), config.horizon.batch_size, stage.state.model.model)


def time_rollout_goals() -> Work:
    """Time filling a pool from dynamics rollouts, per goal."""
    config, data, size = replace(QUICK, augment="dynamics"), dataset(1_000_000), 16 * 1024
    source = td_aug.make_imagined_goals(
        config, data, td_aug.horizon_stage(config, data, key=KEY).state
    )
    return Work(time_call(partial(GoalPool.fill, source, data, size, key=KEY), 2, units=size), size)


def time_clustering() -> Work:
    call = partial(ClusterGoals.fit, dataset(1_000_000), QUICK.clusters, key=KEY)
    return Work(time_call(call, 2), 1_000_000)


JOBS: Jobs = (
    add_precision_variants({"crl_update": (partial(time_crl_update, PAPER), 228)})
    | {
        f"manipulation_{name}_update": (partial(time_manipulation_update, name), None)
        for name in ("prior", "horizon", "policy")
    }
    | {
        f"{name}_{preset}": (partial(job, preset), None)
        for name, job in (
            ("autoencoder_update", time_autoencoder_update),
            ("frame_encoding", time_frame_encoding),
        )
        for preset in ("quick", "paper")
    }
    | {
        "crl_update_quick": (partial(time_crl_update, QUICK), None),
        "file_loading": (partial(time_loading, 1_000_000), None),
        "file_loading_10m_rows": (partial(time_loading, 10_000_000), None),
        "maze_rendering": (time_maze_rendering, None),
        "tdhc_update_quick": (partial(time_model_update, "tdhc"), None),
        "dynamics_update_quick": (partial(time_model_update, "dynamics"), None),
        "rollout_goals": (time_rollout_goals, None),
        "clustering": (time_clustering, None),
    }
)
