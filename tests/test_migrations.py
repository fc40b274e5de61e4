"""Runs of release 0.1.0 resume with today's configs, from every array that they saved."""

import shutil
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest

from recipes import metabfm, zero_shot
from recipes.configs import wind
from recipes.configs.metabfm import ContextConfig, CriticConfig, SequenceConfig, SuccessorConfig
from recipes.configs.zero_shot import ZeroShotConfig
from toolkit.data import Trajectories
from toolkit.envs import Wind, make_family
from toolkit.errors import InputError
from toolkit.run import Checkpoints, Run
from toolkit.run.checkpoints import get_named_arrays

pytestmark = pytest.mark.compile_bound

FIXTURES = Path(__file__).parent / "format_1"
SEQUENCE = SequenceConfig(width=4)
WIND = replace(
    wind.PRESETS["smoke"],
    steps=12,
    collect_trials=2,
    replay_trials=2,
    actor_hidden=(4,),
    context=ContextConfig(sequence=SEQUENCE, embedding_size=4, hidden=4),
    successor=SuccessorConfig(task_size=4, latent_size=4, width=4, encoder_width=4, discount=0.8),
    policy_memory=SEQUENCE,
    reward_memory=SEQUENCE,
    critic=CriticConfig(hidden=(4,), low=0.0, high=15.0, bins=4, discounts=(0.85,)),
)


def assert_restores_every_array(name, stage):
    checkpoints = Checkpoints.of(FIXTURES / name, "agent")
    state = checkpoints.restore(stage.state)
    restored = {array.tobytes() for array in get_named_arrays(state).values()}
    assert [
        name for name, array in checkpoints.read().items() if array.tobytes() not in restored
    ] == []
    assert state.step == 10


def test_metabfm_run_resumes_with_todays_config(tmp_path, key):
    env, tasks = Wind(), Wind().tasks("train")
    assert_restores_every_array(
        "metabfm", metabfm.make_stage(WIND, make_family(env, tasks), key=key)
    )
    directory = shutil.copytree(FIXTURES / "metabfm", tmp_path / "run")
    with pytest.raises(InputError, match=r"remeasure \(False there, True here\)"):
        metabfm.train(env, tasks, directory, replace(WIND, remeasure=True))
    agent = metabfm.train(env, tasks, directory, WIND, evaluate_fn=lambda agent, key: {})
    assert Checkpoints.of(directory, "agent").steps == [10, 12]
    loaded = metabfm.load_agent(directory)
    np.testing.assert_equal(*(jax.device_get(jax.tree.leaves(x)) for x in (loaded, agent)))


def test_zero_shot_checkpoint_restores_into_a_train_state(key):
    sizes = {"task_size": 3, "width": 4, "encoder_width": 4, "landmarks": 16}
    config = ZeroShotConfig(steps=10, batch_size=8, optimizer="adamw", **sizes)
    actions = np.linspace(-1, 1, 24).reshape(4, 6)
    data = Trajectories.from_arrays(np.zeros((4, 24)), actions, np.zeros(4))
    assert_restores_every_array("zero_shot", zero_shot.make_stage(config, data, key=key))


def test_run_of_one_seed_is_not_taken_for_a_directory_of_seeds(tmp_path):
    directory = shutil.copytree(FIXTURES / "metabfm", tmp_path / "run")
    settings = WIND.settings() | {"environment": "Wind", "seeds": "in subfolders"}
    with pytest.raises(InputError, match="seeds"):
        Run(directory, settings, ["precision"])
