"""TD-Aug from pixels."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import count_parameters, fit_model
from matplotlib.image import imread

from recipes import td_aug
from recipes.configs.visual import PRESETS
from recipes.td_aug_visual import main
from toolkit import envs
from toolkit.errors import InputError
from toolkit.nn import FRAME_SHAPE, Autoencoder

MAZE = envs.Maze.load("large")
render_frames = jax.jit(jax.vmap(partial(envs.render_maze, MAZE)))
RECIPE = [sys.executable, str(Path(__file__).parents[1] / "recipes/td_aug_visual.py"), "smoke"]
RECORD_SCRIPT = """
import numpy as np
from toolkit.envs.ogbench_envs import make_ogbench_env

with make_ogbench_env("visual-antmaze-medium-v0") as env:
    env.reset(seed=0)
    actions = np.random.default_rng(0).uniform(-1, 1, (24, 8))
    frames = np.stack([env.step(action)[0] for action in actions])
assert frames.dtype == np.uint8 and frames.std() > 10
np.savez("ant.npz", observations=frames, actions=actions, terminals=np.arange(24) % 8 == 7)
"""
# The real environment under another ID, with a 4-step time limit for software rendering. No goal
# is reachable in 4 steps, so odd tasks count as solved if the 4 actions differ.
EVALUATE_SCRIPT = """
import runpy, sys
from dataclasses import replace
from toolkit.envs.ogbench_envs import make_ogbench_env

with make_ogbench_env("visual-antmaze-medium-v0") as env:
    import gymnasium

    class ScoreActions(gymnasium.Wrapper):
        def reset(self, *, seed=None, options=None):
            self.task_id, self.actions = (options or {}).get("task_id"), set()
            return super().reset(seed=seed, options=options)

        def step(self, action):
            self.actions.add(tuple(action.tolist()))
            *outputs, info = super().step(action)
            return *outputs, info | {"success": float(self.task_id % 2 and len(self.actions) == 4)}

    create = gymnasium.envs.registration.load_env_creator(env.spec.entry_point)
    spec = replace(env.spec, id="visual-short-v0", max_episode_steps=4)
    spec.entry_point = lambda **options: ScoreActions(create(**options))
    gymnasium.registry[spec.id] = spec
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_render_maze_shows_adjacent_walls_and_distinguishes_cells():
    frames = np.asarray(render_frames(envs.pointmaze.get_cell_centre(MAZE.cells)))
    for (row, column), frame in zip(MAZE.cells, frames, strict=True):
        walls = frame[[58, 38, 6]][:, [6, 32, 58]].max(axis=2) == 0
        np.testing.assert_array_equal(walls, MAZE.walls[row - 1 : row + 2, column - 1 : column + 2])
    assert (frames[:, 32, 32] == 255).all() and len(np.unique(frames[:, 38, 32], axis=0)) == len(
        frames
    )


def test_encoder_parameter_count_matches_paper(key):
    encoder = Autoencoder(key=key).encoder
    assert count_parameters(encoder) == 28 * 32 + 289 * 32 + (29 * 29 * 32 + 1) * 50 + 2 * 50


def test_decoder_upsample_matches_transposed_convolution(key):
    layer, x = Autoencoder(2, 4, key=key).decoder.second, jax.random.normal(key, (5, 5, 4))
    kernel = layer.weight.reshape(3, 3, 4, 3)
    expected = jax.lax.conv_transpose(x[None], kernel, (2, 2), [(2, 3)] * 2)[0]
    np.testing.assert_allclose(layer.upsample(x), expected, atol=1e-5)


def test_autoencoder_reconstructs_distinct_frames(key):
    frames = render_frames(envs.pointmaze.get_cell_centre(MAZE.cells[::12]))
    model = Autoencoder(4, 4, key=key)
    model = fit_model(
        lambda model, *_: jax.vmap(model.loss)(frames).mean(), model, 500, key, rate=1e-2
    )
    assert jax.vmap(model.loss)(frames).mean() < 0.25 * (frames / 255).var(axis=0).mean()


@pytest.mark.parametrize("learner", ["gcfbc", pytest.param("crl", marks=pytest.mark.slow)])
def test_smoke_preset_saves_policy_with_frame_inputs(learner, tmp_path, key):
    crl = replace(PRESETS["smoke"].crl, steps=20, batch_size=8)
    config = replace(PRESETS["smoke"], learner=learner, crl=crl, out=tmp_path)
    results = main(config)
    assert "autoencoder_loss" in results["held_out"] and len(results["task_success"]) == 5
    assert imread(tmp_path / "futures.png").std() > 0.05
    policy, frames = (
        td_aug.load_policy(tmp_path),
        render_frames(jnp.array([[0.0, 0], [8, 0], [36, 24]])),
    )
    actions = [policy(frames[0], goal, key=key) for goal in frames[1:]]
    assert actions[0].shape == (2,) and (actions[0] != actions[1]).any()
    with pytest.raises(InputError, match="uint8"):
        policy(np.zeros(FRAME_SHAPE), frames[0], key=key)
    with pytest.raises(InputError, match=r"autoencoder\.fixed_steps"):
        main(replace(config, autoencoder=replace(config.autoencoder, steps=40)))


@pytest.mark.slow
def test_antmaze_frames_train_and_evaluate_in_ogbench(tmp_path):
    subprocess.run([sys.executable, "-c", RECORD_SCRIPT], cwd=tmp_path, check=True)
    options = ["--data", "ant.npz", "--env", "visual-short-v0"]
    subprocess.run(
        [sys.executable, "-c", EVALUATE_SCRIPT, *RECIPE[1:], *options], cwd=tmp_path, check=True
    )
    results = json.loads((tmp_path / "runs/ant-smoke/results.json").read_text())
    assert results["task_success"] == [1, 0, 1, 0, 1]


def test_missing_renderer_is_reported_before_training(tmp_path):
    frames = np.zeros((4, *FRAME_SHAPE), np.uint8)
    np.savez(tmp_path / "ant.npz", observations=frames, actions=np.ones((4, 8)), terminals=[0] * 4)
    process = subprocess.run(
        [*RECIPE, "--data", "ant.npz", "--env", "visual-antmaze-medium-v0"],
        cwd=tmp_path, env=os.environ | {"MUJOCO_GL": "disabled"}, capture_output=True, text=True,
    )  # fmt: skip
    assert "MUJOCO_GL=egl" in process.stderr and process.stderr.count("\n") == 1
    assert not (tmp_path / "runs").exists()


def test_autoencoder_gradient_matches_native_convolution(key, monkeypatch):
    model, frame = Autoencoder(4, 2, key=key), 255 * jax.random.uniform(key, FRAME_SHAPE)
    fast = jax.grad(Autoencoder.loss, (0, 1))(model, frame)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    native = jax.grad(Autoencoder.loss, (0, 1))(model, frame)
    for actual, expected in zip(*map(jax.tree.leaves, (fast, native)), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4 * abs(expected).max())
