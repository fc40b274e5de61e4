"""Each method trains, resumes and exports with custom components, and requires them to load."""

import json
from dataclasses import replace
from functools import partial

import equinox as eqx
import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import parts
import pytest
from helpers import draw
from test_td_aug_dataset import compute_mean_action, make_walks
from test_zero_shot import ENV, SMALL

from recipes import metabfm, td_aug, zero_shot
from recipes.configs import wind
from recipes.configs.dataset import PRESETS
from recipes.configs.zero_shot import ContextConfig
from toolkit.data import EnvironmentSpec, Trajectories
from toolkit.envs import Wind
from toolkit.errors import InputError
from toolkit.features import AbstractFeatures
from toolkit.ghm import TD2
from toolkit.run import Checkpoints, Run, export_model, read_config
from toolkit.run.log import MetricsLog

pytestmark = pytest.mark.compile_bound

SMOKE = PRESETS["smoke"]
TD_AUG = td_aug.Components(
    policy_field=parts.Field,
    horizon_field=parts.Field,
    policy_integrator=parts.Heun,
    horizon_integrator=parts.Heun,
    horizon_objective=TD2,
    goal_source=parts.NoisyGoals,
    observation_encoder=parts.make_encoder,
)
TD_AUG_CONFIG = replace(
    SMOKE,
    horizon=replace(SMOKE.horizon, steps=1500, discount=0.8, jump_discount=0.5, flow_steps=4),
    policy=replace(SMOKE.policy, steps=1000, flow_steps=4),
)


def train_td_aug(directory, components, config=TD_AUG_CONFIG, data=None):
    with Run(directory, config.settings()) as run:
        data, key = data or make_walks(), jax.random.key(0)
        return td_aug.train(run, config, data, key=key, components=components), run


def assert_arrays_equal(left, right):
    assert eqx.tree_equal(*(jax.tree.leaves(eqx.filter(x, eqx.is_array)) for x in (left, right)))


def assert_trained(directory, stage, *prefixes):
    """Assert that the networks under `prefixes` differ from their target networks."""
    arrays = Checkpoints.of(directory, stage).read()
    for prefix in prefixes:
        names = [name for name in arrays if name.startswith(f"model.networks.{prefix}")]
        targets = [arrays[f"target_{name}"] for name in names]
        assert max(abs(arrays[n] - t).max() for n, t in zip(names, targets, strict=True)) > 1e-3


@pytest.fixture(scope="module")
def td_aug_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    return directory, train_td_aug(directory, TD_AUG)[0]


@pytest.mark.optimized
def test_td_aug_learns_resumes_and_exports_with_components(td_aug_run, tmp_path, key):
    directory, agent = td_aug_run
    assert isinstance(agent.goals, parts.NoisyGoals)
    assert isinstance(agent.policy.model.integrator, parts.Heun)
    assert read_config(directory)["components"]["policy_field"] == "parts.Field"
    resumed, run = train_td_aug(directory, TD_AUG)
    assert run.resumed_from == 2500
    export_model(directory, tmp_path / "model")
    policy = td_aug.load_policy(tmp_path / "model", components=TD_AUG)
    for other in (resumed.policy, policy):
        assert_arrays_equal(other, agent.policy)
    up, down = (compute_mean_action(policy, [1015, 7], [goal, 7], key)[0] for goal in (1020, 1010))
    assert down < 40 and up > 60


def test_load_horizon_model_samples_unnormalized_futures(td_aug_run, key):
    model = td_aug.load_horizon_model(td_aug_run[0], TD_AUG)
    for action, expected in ((70, 1020), (30, 1010)):  # 1 / (1 − γ) = 5 steps up or down
        futures = draw(partial(model, [1015, 7], [action, 3]), 1000, key)
        assert futures[:, 0].mean() == pytest.approx(expected, abs=1.5)


@pytest.mark.parametrize(
    ("components", "message"),
    [
        (td_aug.Components(), r"policy_field \(parts.Field there, built-in here\)"),
        (replace(TD_AUG, policy_integrator=None), r"=: policy_integrator \(parts.Heun there"),
        (
            replace(TD_AUG, policy_field=partial(parts.Field, activation=jnp.sin)),
            r"parts.Field\(activation=.*sin\) here",
        ),
    ],
)
def test_load_and_resume_name_mismatched_components(components, message, td_aug_run):
    with pytest.raises(InputError, match=message):
        td_aug.load_policy(td_aug_run[0], components=components)
    with pytest.raises(InputError, match=message):
        train_td_aug(td_aug_run[0], components)
    assert read_config(td_aug_run[0])["components"] == TD_AUG.get_names()


def test_train_rejects_unused_components(tmp_path):
    with pytest.raises(InputError, match=r"do not use components\.horizon_field"):
        train_td_aug(tmp_path, TD_AUG, replace(SMOKE, augment="none"))


def test_get_names_distinguishes_closures_and_check_saved_accepts_main_module():
    def get_name(activation):
        def make_field(*sizes, key):
            return parts.Field(*sizes, activation, key=key)

        return td_aug.Components(policy_field=make_field).get_names()

    assert get_name(jnp.sin) == get_name(jnp.sin) != get_name(jnp.cos)
    components = td_aug.Components(policy_field=parts.Field)
    components.check_saved({"components": {"policy_field": "__main__.Field"}}, "run")
    with pytest.raises(InputError, match=r"__main__\.Other there"):
        components.check_saved({"components": {"policy_field": "__main__.Other"}}, "run")


@pytest.mark.slow
@pytest.mark.parametrize("learner", ["gcfbc", "crl"])
def test_frame_encoder_and_prior_are_trained_and_loaded(learner, tmp_path, key):
    frames = np.random.default_rng(0).integers(0, 256, (60, 64, 64, 3), np.uint8)
    data = Trajectories.from_arrays(frames, np.linspace(-1, 1, 60), np.arange(60) % 20 == 19)
    stages = {
        name: replace(getattr(SMOKE, name), steps=5, optimizer="adamw")
        for name in ("prior", "horizon", "policy", "crl", "autoencoder")
    }
    config = replace(SMOKE, learner=learner, chunk=2, **stages)
    components = td_aug.Components(frame_encoder=parts.FrameEncoder, prior_field=parts.Field)
    agent = train_td_aug(tmp_path, components, config, data)[0]
    policy = td_aug.load_policy(tmp_path, components)
    assert_arrays_equal(policy, agent.policy)
    assert policy(frames[0], frames[1], key=key).shape == (2, 1)
    latent = td_aug.load_autoencoder(tmp_path, components).encoder(frames[0])
    np.testing.assert_allclose(latent, agent.data.observations[0], atol=1e-5)
    prior, normalizer = td_aug.load_prior(tmp_path, components)
    assert isinstance(prior.field, parts.Field) and prior(normalizer(latent), key=key).shape == (2,)
    horizon = td_aug.load_horizon_model(tmp_path, components)
    assert horizon(frames[0], [0.1, 0.2], key=key).shape == latent.shape


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gymnax", "gymnasium"])
def test_metabfm_trains_resumes_and_exports_with_components(kind, tmp_path, key):
    components = metabfm.Components(
        context_sequence=parts.LSTM,
        policy_memory=parts.LSTM,
        reward_memory=parts.LSTM,
        bfm=parts.RandomFeatureBFM,
        observation_encoder=parts.make_encoder,
    )
    env, tasks = Wind(), Wind().tasks("train")
    if kind == "gymnasium":
        env = lambda g: gym.make("Pendulum-v1", g=g, max_episode_steps=20)  # noqa: E731
        tasks = lambda rng: rng.uniform(4, 12)  # noqa: E731
    config = replace(wind.PRESETS["smoke"], steps=6, collect_every=3)
    train = partial(metabfm.train, env, tasks, tmp_path / "run", config)
    agent = train(components=components)
    results = json.loads((tmp_path / "run/results.json").read_text())
    records = MetricsLog(tmp_path / "run/metrics.jsonl").read()
    scores = [record["return"] for record in records if "return" in record]
    assert len(scores) == 5 and scores[-1] == results["return"] != results["random_return"]
    assert_trained(tmp_path / "run", "agent", "context.sequence", "policy_memory.sequence")
    assert_trained(tmp_path / "run", "agent", "bfm.head", "observation_encoder")
    export_model(tmp_path / "run", tmp_path / "model")
    loaded = metabfm.load_agent(tmp_path / "model", components=components)
    for other in (train(components=components), loaded):
        assert_arrays_equal(other, agent)
    agent_state = loaded.start(loaded.normalizers.observation.mean)
    agent_state = loaded.observe(
        agent_state, loaded.act(agent_state, key=key), 1.0, agent_state.step.observation
    )
    assert np.isfinite(loaded.act(agent_state, alpha=0.5, key=key)).all()
    for call in (train, partial(metabfm.load_agent, tmp_path / "model")):
        with pytest.raises(InputError, match=r"reward_memory \(parts.LSTM there"):
            call()


@pytest.mark.slow
def test_zero_shot_trains_resumes_and_exports_with_components(tmp_path):
    components = zero_shot.Components(
        bfm=parts.RandomFeatureBFM,
        context_sequence=parts.LSTM,
        observation_encoder=parts.make_encoder,
    )
    context = ContextConfig(size=2, width=8, hidden=8)
    config = replace(
        SMALL,
        steps=6,
        optimizer="adamw",
        curiosity=1.0,
        context_objective="forward",
        context=context,
    )
    train = partial(zero_shot.run_experiment, config, zero_shot.Simulator.of(ENV), tmp_path / "run")
    train(components=components)
    assert_trained(tmp_path / "run", "agent", "context.sequence", "bfm.head", "observation_encoder")
    assert train(components=components)["resumed_from"] == 6
    export_model(tmp_path / "run", tmp_path / "model")
    agent = zero_shot.load_agent(tmp_path / "model", components=components)
    assert_arrays_equal(agent, zero_shot.load_agent(tmp_path / "run", components=components))
    task = agent.infer(agent.landmarks, agent.landmarks[:, 0])
    assert np.isfinite(agent.act(agent.start(agent.landmarks[0]), task)).all()
    for call in (train, partial(zero_shot.load_agent, tmp_path / "model")):
        with pytest.raises(InputError, match=r"bfm \(parts.RandomFeatureBFM there"):
            call()


def test_td_aug_policy_reads_policy_features(tmp_path, key):
    def make_features():
        return lambda state, goal_offset: (state[:1], jnp.sign(goal_offset))

    policy_config = replace(SMOKE.policy, steps=5, optimizer="adamw", blur=0.0, unguided_radius=0.0)
    config = replace(SMOKE, augment="none", policy=policy_config)
    components = td_aug.Components(policy_features=make_features)
    trained = train_td_aug(tmp_path, components, config)[0].policy
    policy = td_aug.load_policy(tmp_path, components)
    state, goal = jnp.array([1015.0, 7]), jnp.array([1010.0, 8])
    inputs = policy.preprocessor.build_inputs(policy.normalizer, state, goal)
    assert (inputs[0][2:].tolist(), inputs[1][2:].tolist()) == ([1015], [-1, 1])
    assert_arrays_equal(policy(state, goal, key=key), trained(state, goal, key=key))
    with pytest.raises(InputError, match="policy_features"):
        td_aug.load_policy(tmp_path)


def test_metabfm_observation_features_replace_those_of_the_options(key):
    class Squares(AbstractFeatures):
        def __call__(self, x):
            return jnp.append(x, x**2)

    components = metabfm.Components(observation_features=Squares)
    spec = EnvironmentSpec((2,), 2, 5)
    agent = metabfm.MetaBFM.init_agent(wind.PRESETS["smoke"], spec, components, key=key)
    assert agent.start([2.0, -3.0]).encoded_step.move.state.tolist() == [2, -3, 4, 9]


def test_component_names_distinguish_bound_arrays():
    def get_names(scale):
        return td_aug.Components(policy_field=partial(parts.Field, scale=scale)).get_names()

    assert get_names(jnp.ones(2)) == get_names(np.ones(2) + 1e-7)
    assert get_names(jnp.ones(2)) not in (get_names(jnp.ones(3)), get_names(-jnp.ones(2)))
