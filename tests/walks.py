"""A random walk as a training stage, for fast tests of runs."""

import jax
import jax.numpy as jnp

from toolkit.run import Run, Stage

CONFIG = {"rate": 0.1, "walk": {"steps": 20, "widths": (1, 2)}}


def update_walk(state, inputs, key):
    state = {"x": 0.9 * state["x"] + inputs * jax.random.normal(key, (3,)), "n": state["n"] + 1}
    return state, {"loss": state["n"].astype(float)}


def make_stage(steps=20, update=update_walk):
    state = {"x": jnp.zeros(3), "n": jnp.array(0)}
    return Stage(update, state, jnp.ones(3), steps, jax.random.key(0))


def train_walk(run_directory, stage, evaluate=None):
    with Run(run_directory, CONFIG) as run:
        return run.train("walk", stage, evaluate), run


def read_files(run_directory):
    return {path: path.read_bytes() for path in run_directory.rglob("*") if path.is_file()}
