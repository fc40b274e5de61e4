"""The method, on probe tasks with known answers, and its two recipes."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments import environment, spaces
from helpers import assert_identical
from matplotlib.image import imread
from rollouts import collect_random

from recipes import metabfm
from recipes.configs import colorgrid, metaworld, wind
from recipes.configs.metabfm import (
    SMOKE,
    CriticConfig,
    InferenceConfig,
    NoveltyConfig,
    SequenceConfig,
)
from recipes.metabfm.agent import init_agent
from recipes.metabfm.encoding import encode_trial
from recipes.metabfm.evaluation import _compute_metrics
from recipes.metabfm.losses import total_loss
from recipes.metabfm.sampling import (
    Trial,
    sample_critic_transitions,
    sample_mix,
    sample_successor_transitions,
)
from recipes.metabfm.statistics import Normalizers
from toolkit.cli import parse_arguments
from toolkit.data import EnvironmentSpec
from toolkit.envs import ColorGrid, GymnaxTaskDistribution, TaskPool, Wind, WindParams
from toolkit.envs.wind import WindState
from toolkit.errors import InputError
from toolkit.nn import Standardizer, to_sphere
from toolkit.run import Checkpoints
from toolkit.run.chunks import Stepper, is_finite_tree

pytestmark = pytest.mark.compile_bound

RECIPES = Path(__file__).parents[1] / "recipes"
TINY = wind.PRESETS["smoke"]
ATTENTION = SequenceConfig(model="transformer", width=8, layers=1, heads=2, window=4)
TRANSFORMER_CONFIG = replace(
    TINY,
    context=replace(TINY.context, sequence=ATTENTION),
    policy_memory=ATTENTION,
    reward_memory=ATTENTION,
    inference=InferenceConfig(rule="ucb"),
)
LOOKUP_CONFIG = replace(
    colorgrid.PRESETS["smoke"],
    tiles=3,
    context=replace(colorgrid.PRESETS["smoke"].context, hidden=8),
)
WIND_DISTRIBUTION = GymnaxTaskDistribution(
    Wind(), TaskPool(WindParams(5, jnp.array([0.05, 0.0]), jnp.array([0.0, 0.3])), {})
)


@cache
def make_untrained_agent(config):
    return init_agent(
        config, EnvironmentSpec((2,), 2, 20 // config.trial_episodes), key=jax.random.key(0)
    )


def collect_random_trial(key):
    """Collect four Wind episodes of five steps."""
    return jax.tree.map(lambda leaf: leaf[0], collect_random(WIND_DISTRIBUTION, 4, key[None]).steps)


@jax.jit
def compute_agent_states(agent, steps):
    """Return the agent state after each step except the first."""

    def advance(agent_state, step):
        agent_state = agent.advance(agent_state, step)
        return agent_state, agent_state

    rest = jax.tree.map(lambda leaf: leaf[1:], steps)
    return jax.lax.scan(advance, agent.start(steps.observation[0]), rest)[1]


@pytest.mark.parametrize(
    "config", [TINY, TRANSFORMER_CONFIG, LOOKUP_CONFIG], ids=["gru", "transformer", "lookup"]
)
def test_advance_matches_encode_trial(config, key):
    agent, steps = make_untrained_agent(config), collect_random_trial(key)
    steps = replace(steps, reset=jnp.isin(jnp.arange(21), jnp.array([0, 3, 8, 15])))  # 3, 5 and 7
    agent_states = compute_agent_states(agent, steps)
    expected_leaves = jax.tree.leaves(jax.jit(lambda agent: encode_trial(agent, steps))(agent))
    for actual, expected in zip(
        jax.tree.leaves(agent_states.encoded_step), expected_leaves, strict=True
    ):
        np.testing.assert_allclose(actual, expected[1:], rtol=2e-3, atol=2e-4)
    assert np.isfinite(agent.act(jax.tree.map(lambda leaf: leaf[-1], agent_states), key=key)).all()


@pytest.mark.parametrize("alpha", [0.0, 0.4, 1.0])
def test_act_ignores_rewards_with_zero_beta_and_fixed_task(alpha, key):
    agent, steps = make_untrained_agent(TINY), collect_random_trial(key)
    other_steps = replace(steps, reward=1000 * jax.random.normal(key, steps.reward.shape))

    def compute_actions(steps, beta, task):
        return jax.vmap(lambda state: agent.act(state, alpha, beta, task=task, key=key))(
            compute_agent_states(agent, steps)
        )

    task = jnp.ones(TINY.successor.task_size)
    assert_identical(compute_actions(steps, 0.0, task), compute_actions(other_steps, 0.0, task))
    assert np.any(compute_actions(steps, 1.0, task) != compute_actions(other_steps, 1.0, task)) == (
        alpha > 0
    )
    assert np.any(compute_actions(steps, 0.0, None) != compute_actions(other_steps, 0.0, None)) == (
        alpha < 1
    )


def test_observe_regresses_reward_on_final_observation(key):
    agent = make_untrained_agent(TINY)
    agent_state = agent.observe(agent.start([0, 0]), [0, 0], 2.0, [1.0, -1.0], restart=[0, 0])
    features = agent.networks.bfm.features(agent.start([1.0, -1.0]).encoded_step.state)
    expected = features * 2 / (32 + TINY.inference.noise**2)
    np.testing.assert_allclose(agent_state.belief.mean, expected, atol=1e-5)
    with pytest.raises(InputError, match="observation must have 2 values, not 3"):
        agent.start([0, 0, 0])
    with pytest.raises(InputError, match="reward must be finite"):
        agent.observe(agent_state, [0, 0], np.nan, [0, 0])
    with pytest.raises(InputError, match="alpha must be at least 0 and at most 1"):
        agent.act(agent_state, alpha=5, key=key)


def test_total_loss_ignores_rewards_of_reward_free_trials(key):
    config = replace(TINY, novelty=NoveltyConfig(rnd_weight=1.0, surprise_weight=1.0))
    agent, steps = (
        make_untrained_agent(config),
        jax.vmap(collect_random_trial)(jax.random.split(key, 2)),
    )

    @jax.jit
    def compute_gradient(rewards, rewarded):
        trials = Trial(replace(steps, reward=rewards), jnp.full(2, rewarded))
        arguments = agent, agent.networks, trials, jnp.array(0), key
        return jax.grad(total_loss, has_aux=True)(*arguments)[0].networks

    unrewarded = compute_gradient(steps.reward, False)
    assert_identical(unrewarded, compute_gradient(steps.reward + 5, False))
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(unrewarded.reward_memory))
    rewarded = compute_gradient(steps.reward, True)
    assert all(np.any(leaf) for leaf in jax.tree.leaves(rewarded.reward_memory))
    assert_identical((rewarded.context, rewarded.bfm), (unrewarded.context, unrewarded.bfm))


def test_sample_mix_returns_zero_and_one_with_probability_one_fifth(key):
    mix = sample_mix(100_000, key=key)
    fractions = [(mix == 0).mean(), (mix == 1).mean(), (mix < 0.5).mean(), (mix == 1).all(0).mean()]
    np.testing.assert_allclose(fractions, [0.2, 0.2, 0.5, 0.04], atol=0.01)


@pytest.mark.parametrize(("balance", "expected_fraction"), [(0.0, 0.75), (1.0, 0.5)])
def test_balanced_sampling_equalizes_state_frequencies(balance, expected_fraction, key):
    successor = replace(TINY.successor, balance=balance)
    agent = make_untrained_agent(replace(TINY, batch_rows=2000, successor=successor))
    observations = jnp.broadcast_to(jnp.array([0.0, 0, 0, 1])[:, None, None], (4, 21, 2))
    steps = jax.vmap(collect_random_trial)(jax.random.split(key, 4))
    trials = Trial(
        replace(steps, observation=observations, final_observation=observations), jnp.arange(4) > 0
    )

    @jax.jit
    def sample_transitions(agent):
        encoded_steps = jax.vmap(partial(encode_trial, agent))(trials.steps)
        successor_batch = sample_successor_transitions(agent, trials, encoded_steps, key)
        return successor_batch, sample_critic_transitions(
            agent, trials, encoded_steps, successor_batch.task, key
        )

    successor_batch, critic_batch = sample_transitions(agent)
    assert (successor_batch.trial < 3).mean() == pytest.approx(
        expected_fraction, abs=0.07
    ) and not successor_batch.alpha.any()
    assert (critic_batch.trial < 3).sum() == 1500 and not critic_batch.beta[
        critic_batch.trial == 0
    ].any()
    assert (critic_batch.alpha[250:] == 1).all() and (critic_batch.alpha[:250] < 1).mean() > 0.7


def test_build_action_input_appends_latent_forecast(key):
    agent, action = make_untrained_agent(LOOKUP_CONFIG), jnp.array([0.5, -1.0])
    encoded_step = agent.start([1.2, 0.4]).encoded_step
    context = encoded_step.context
    forecast = agent.networks.context.forecast(context.embedding, action, context.latent)
    expected = jnp.append(action, to_sphere(forecast))
    np.testing.assert_allclose(
        agent.build_action_input(encoded_step.state, action), expected, atol=1e-4
    )


def test_candidates_maximize_zero_shot_value_and_do_not_affect_other_modes(key):
    agent, baseline_agent = (
        make_untrained_agent(TINY).with_inference(candidates=count) for count in (2000, 0)
    )
    agent_state, task = agent.start([0.3, 0.2]), jnp.ones(TINY.successor.task_size)
    compute_value = jax.jit(
        lambda a: agent.networks.bfm.value(agent_state.encoded_step.state, a, task).min()
    )
    grid = jnp.stack(jnp.meshgrid(*[jnp.linspace(-1, 1, 20)] * 2), axis=2).reshape(-1, 2)
    selected_value = compute_value(agent.act(agent_state, 0.0, task=task, key=key))
    assert selected_value >= jnp.quantile(jax.vmap(compute_value)(grid), 0.97)
    np.testing.assert_allclose(
        *(a.act(agent_state, 1.0, key=key) for a in (agent, baseline_agent)), atol=1e-5
    )


def test_measure_dynamics_errors_counts_only_cell_crossings(key):
    """A forward model that predicts zero change has the mean squared change as its error."""
    agent, env = make_untrained_agent(TINY), ColorGrid(3)
    agent = eqx.tree_at(
        lambda agent: agent.networks.context.forward_model,
        agent,
        replace_fn=partial(jax.tree.map, jnp.zeros_like),
    )
    distribution = GymnaxTaskDistribution(env, env.tasks("test", 5, 5))
    steps = collect_random(distribution, 2, jax.random.split(key, 4)).steps
    before, after = (
        np.asarray(steps.observation[:, :-1]),
        np.asarray(steps.final_observation[:, 1:]),
    )
    crossed = (before // 1 != after // 1).any(axis=2) & ~np.asarray(steps.reset[:, 1:])
    squared_errors = np.square(after - before).mean(axis=2)
    expected = [
        squared_errors[:, span][crossed[:, span]].mean() for span in (np.s_[:60], np.s_[60:])
    ]
    errors = metabfm.measure_dynamics_errors(agent, distribution, 2, 4, key=key)
    np.testing.assert_allclose(errors, expected, rtol=1e-4)


def test_normalizers_fit_ignores_resets_and_reward_free_trials(key):
    steps = jax.vmap(collect_random_trial)(jax.random.split(key, 2))
    ramp = jnp.append(0, jnp.tile(jnp.arange(5.0), 4))  # decreases only after a reset
    steps = replace(steps, reward=jnp.stack([ramp, 0 * ramp]))
    normalizers = Normalizers.fit(Standardizer.identity(2), steps, jnp.array([True, False]))
    np.testing.assert_allclose(
        [*normalizers.reward.mean, *normalizers.reward.scale], [2, 2**0.5], rtol=1e-6
    )
    assert normalizers.reward_change.mean == 1
    assert Normalizers.fit(normalizers.action, steps, jnp.zeros(2, bool)).reward.scale == 1


class Dial(environment.Environment):
    """Observes its last action in ±3, with reward 1 − |action − goal|/3. Episodes have 4 steps."""

    def reset_env(self, key, params):
        return jnp.zeros(1), WindState(0, jnp.zeros(1))

    def step_env(self, key, state, action, params):
        reward = 1 - jnp.abs(action - params.goal) / 3  # shaped (1,), which must not broadcast
        return action, WindState(state.time + 1, action), reward, jnp.array(False), {}

    def action_space(self, params):
        return spaces.Box(-3.0, 3.0, (1,))


def make_dial_tasks(*goals):
    return TaskPool(WindParams(4), {"goal": jnp.array(goals)})


def train_on_dials(key, **changes):
    sizes = {"steps": 1500, "trial_episodes": 3, "batch_trials": 16, "batch_rows": 64}
    config = replace(TINY, **sizes, collect_trials=32, replay_trials=1024, action_noise=1.0)
    successor = replace(config.successor, task_size=8, latent_size=8, width=32, discount=0.5)
    critic = CriticConfig(hidden=(32, 32), low=-2.0, high=4.0, discounts=(0.5,))
    config = replace(config, successor=successor, critic=critic, actor_hidden=(32, 32), **changes)
    stage = metabfm.make_stage(
        config, GymnaxTaskDistribution(Dial(), make_dial_tasks(-2.0, 2.0)), key=key
    )
    stepper = Stepper(stage)
    stepper.advance(config.steps)
    return stepper.states()[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "bfm"),
    [("metabfm", "td_jepa"), ("meta_rl", "td_jepa"), ("bfm", "td_jepa"), ("bfm_lcl", "fb")],
)
@pytest.mark.optimized
def test_each_method_adapts_to_unobserved_goal(method, bfm, key):
    agent = train_on_dials(key, method=method, bfm=bfm).model
    adapt = partial(metabfm.adapt, agent, Dial(), count=16, key=key)
    # The best return is 4. Ignoring the rewards returns at most 1.33 on the training goals.
    if method in ("metabfm", "meta_rl"):
        trial = adapt(make_dial_tasks(-2.0, 2.0), np.ones(3), 1.0)
        assert trial.curves["return"][-1] > 3.5
        # Time limits do not stop the bootstrap: Q is near 1 / (1 − γ) = 2, not 1, on the last step.
        encoded_step = encode_trial(agent, jax.tree.map(lambda leaf: leaf[0], trial.steps))
        last = jax.tree.map(lambda leaf: leaf[-2], encoded_step)
        task = None if agent.networks.bfm is None else jnp.zeros(8)
        action = agent.normalizers.action(trial.steps.action[0, -1])
        values = agent.networks.critic(agent.build_inputs(last, task, 1.0, 1.0), action)
        np.testing.assert_allclose(values, 2, atol=0.25 if method == "meta_rl" else 0.7)
    if method != "meta_rl":
        assert (
            adapt(make_dial_tasks(-1.0, 1.0), np.zeros(20)).curves["return"][-1] > 3.2
        )  # never rewarded


@pytest.mark.parametrize(("terminated", "expected"), [(False, 10), (True, 1)])
def test_only_termination_stops_value_bootstrap(terminated, expected, key):
    """Each step has reward 1 and ends its episode. γ is 0.9, and the next value is 10."""
    critic = CriticConfig(hidden=(4,), low=0.0, high=20.0, bins=3, discounts=(0.9,))
    agent = make_untrained_agent(replace(TINY, method="meta_rl", critic=critic))
    target = eqx.tree_at(
        lambda networks: [member.layers[-1].bias for member in networks.critic.members],
        agent.networks,
        replace_fn=lambda _: jnp.array([0.0, 99, 0]),
    )
    ones = jnp.ones((1, 21), bool)
    steps = collect_random(WIND_DISTRIBUTION, 4, key[None]).steps
    trials = Trial(
        replace(steps, reward=1.0 * ones, reset=ones, terminated=ones & terminated), ones[0, :1]
    )
    report = jax.jit(total_loss)(agent, target, trials, jnp.array(0), key)[1][0]
    np.testing.assert_allclose(report.tracked["critic_value"], expected, rtol=1e-5)


def test_non_finite_trials_are_counted_and_excluded_from_replay(key):
    config = replace(TINY, method="bfm", collect_every=1)
    stage = metabfm.make_stage(
        config, GymnaxTaskDistribution(Dial(), make_dial_tasks(1.0, 1.0, 1.0, np.nan)), key=key
    )
    stepper = Stepper(stage)
    assert stepper.advance(20)[0]["broken"] == pytest.approx(config.collect_trials / 4, abs=0.8)
    assert is_finite_tree(stepper.states()[0])


def test_collection_without_finite_trials_is_discarded(key):
    config = replace(TINY, method="bfm", collect_every=1, remeasure=True)
    stage = metabfm.make_stage(
        config, GymnaxTaskDistribution(Dial(), make_dial_tasks(1.0)), key=key
    )
    stepper = Stepper(
        replace(
            stage,
            inputs=(GymnaxTaskDistribution(stage.inputs[0].env, make_dial_tasks(np.nan)), None),
        )
    )
    assert stepper.advance(3)[0]["broken"] == config.collect_trials
    assert is_finite_tree(stepper.states()[0])


def test_tiles_require_bounded_observations(key):
    with pytest.raises(InputError, match="tiles need bounded observations"):
        metabfm.make_stage(replace(TINY, tiles=4), WIND_DISTRIBUTION, key=key)


def test_offline_training_keeps_pretrained_context_and_replay_fixed(smoke_run, key):
    context = replace(TINY.context, source=str(smoke_run))
    config = replace(TINY, method="meta_rl_lcl", context=context, offline=True, collect_every=1)
    stage = metabfm.make_stage(config, WIND_DISTRIBUTION, key=key)
    stepper = Stepper(stage)
    stepper.advance(5)
    before, (after,) = stage.state, stepper.states()
    assert_identical(after.model.networks.context, metabfm.load_agent(smoke_run).networks.context)
    assert_identical(after.buffers.replay, before.buffers.replay)
    assert after.buffers.replay.size == config.replay_trials and after.model.networks.bfm is None
    assert not eqx.tree_equal(after.model.networks.actor, before.model.networks.actor)
    with pytest.raises(InputError, match="no context of this run's sizes"):
        metabfm.make_stage(
            replace(config, context=replace(context, size=3)), WIND_DISTRIBUTION, key=key
        )


def test_adapt_rejects_mode_unsupported_by_baseline(key):
    agent = make_untrained_agent(replace(TINY, method="meta_rl"))
    with pytest.raises(InputError, match="only alpha = beta = 1"):
        metabfm.adapt(agent, Wind(), Wind().tasks("test"), [0, 0], key=key)


def test_load_agent_reads_format_1(key):
    """The fixture is a small finished run, with a recorded action of its agent."""
    fixture_directory = Path(__file__).parent / "format_1"
    agent = metabfm.load_agent(fixture_directory / "metabfm")
    agent_state = agent.observe(agent.start([0, 0]), [0.1, 0], 0.5, [0.1, 0.05])
    expected = json.loads((fixture_directory / "metabfm/action.json").read_text())
    np.testing.assert_allclose(agent.act(agent_state, 0.5, 0.5, key=key), expected, atol=1e-5)
    assert agent.with_inference(noise=9.0).start([0, 0]).belief.noise == 9
    with pytest.raises(InputError, match="holds a run of td_aug, not of metabfm"):
        metabfm.load_agent(fixture_directory / "td_aug")


@pytest.mark.parametrize(
    "option",
    ["steps=0", "critic.discounts=1", "inference.noise=0", "supervised_fraction=0.9", "size=2"],
)
def test_parse_arguments_names_invalid_option(option):
    name, value = option.split("=")
    with pytest.raises(InputError, match=name):
        parse_arguments(colorgrid.PRESETS, ["--" + name.replace("_", "-"), value])


@pytest.mark.parametrize("domain", [wind, colorgrid, metaworld])
def test_total_loss_traces_with_paper_preset(domain, key):
    def loss():
        agent = init_agent(domain.PRESETS["paper"], EnvironmentSpec((2,), 2, 7), key=key)
        trials = Trial(jax.vmap(collect_random_trial)(jax.random.split(key, 2)), jnp.ones(2, bool))
        return total_loss(agent, agent.networks, trials, jnp.array(0), key)[0]

    assert jax.eval_shape(loss).shape == ()


def run_recipe(recipe, run_directory, *arguments):
    command = [
        sys.executable,
        RECIPES / f"metabfm_{recipe}.py",
        "smoke",
        "--out",
        run_directory,
        *arguments,
    ]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return json.loads((run_directory / "results.json").read_text())


@pytest.fixture(scope="module")
def smoke_run(tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("wind")
    run_recipe("wind", run_directory)
    return run_directory


def test_wind_reports_every_split_and_mode(smoke_run):
    curves = json.loads((smoke_run / "results.json").read_text())["curves"]
    assert list(curves) == ["train", "test", "ood"]
    for modes in curves.values():
        assert list(modes) == ["supervised", "zero_shot", "explore", "explore_then_exploit", "auto"]
        assert np.shape([[m["return"], m["success"]] for m in modes.values()]) == (
            5,
            2,
            SMOKE["episodes"],
        )
        explore, switch = modes["explore"]["return"], modes["explore_then_exploit"]["return"]
        assert explore[:3] == switch[:3] and explore[3] != switch[3]
        supervised, auto = modes["supervised"]["return"], modes["auto"]["return"]
        assert auto[:3] == supervised[:3] and auto[3] != supervised[3]
    for name in ("adaptation", "paths", "curves"):
        assert imread(smoke_run / f"{name}.png").std() > 0.05


def test_load_agent_restores_normalizers_and_supports_custom_loop(smoke_run, key):
    agent = metabfm.load_agent(smoke_run)
    assert agent.normalizers.observation.scale.min() > 1.1 and agent.trial_length == 76
    agent_state, position = agent.start([0, 0]), np.zeros(2)
    for step_key in jax.random.split(key, 20):
        action = np.asarray(agent.act(agent_state, key=step_key))
        position = position + action
        agent_state = agent.observe(agent_state, action, position[0], position)
        assert np.abs(action).max() <= 0.1 + 1e-6
    assert np.any(agent_state.belief.mean)


@pytest.mark.slow
def test_resume_restores_replay_moments_and_keys(smoke_run, tmp_path):
    shutil.copytree(smoke_run, tmp_path, dirs_exist_ok=True)
    for step in (40, 50):  # a collection occurs at update 40
        shutil.rmtree(tmp_path / f"checkpoints/agent/{step}")
    results = run_recipe("wind", tmp_path)
    assert results["resumed_from"] == 30
    assert results["curves"] == json.loads((smoke_run / "results.json").read_text())["curves"]
    assert_identical(
        *(
            Checkpoints(directory / "checkpoints/agent").read()
            for directory in (smoke_run, tmp_path)
        )
    )


@pytest.mark.slow
def test_colorgrid_reports_normalised_returns(tmp_path):
    results = run_recipe(
        "colorgrid", tmp_path, "--sparse", "--bfm", "fb", "--reward-free-fraction", "0.5"
    )
    for metrics in results["curves"]["test"].values():
        assert all(0 <= value <= 1 for value in metrics["normalized_return"])
    assert len(results["dynamics_error"]["test"]) == SMOKE["episodes"]
    agent_state = metabfm.load_agent(tmp_path).start([2.5, 0.5])
    assert agent_state.encoded_step.move.state.tolist() == [
        0,
        0,
        2,
        2,
        0,
        0,
        0,
        0,
    ]  # the cell's tiles
    saved = Checkpoints(tmp_path / "checkpoints/agent").read()
    rewarded, rewards = (
        saved["buffers.replay.items.rewarded"],
        saved["buffers.replay.items.steps.reward"],
    )
    assert not rewarded.all() and rewards[rewarded].any() and not rewards[~rewarded].any()


def test_compute_metrics_marks_episode_successful_if_any_step_is(key):
    steps = collect_random(WIND_DISTRIBUTION, 3, key[None]).steps
    flags = jnp.array([[0.0, 1, 0, 0, 0] + [0] * 5 + [1, 1, 0, 0, 0]])
    assert np.ravel(_compute_metrics(3, steps, {"success": flags})["success"]).tolist() == [1, 0, 1]


def test_update_collects_conditionally_and_does_not_copy_replay(key):
    """XLA may hoist work out of a zero-iteration loop, and so execute it at every update."""
    stage = metabfm.make_stage(
        replace(TINY, method="meta_rl", replay_trials=2**16), WIND_DISTRIBUTION, key=key
    )
    update = jax.jit(stage.update, donate_argnums=0).lower(stage.state, stage.inputs, key).compile()
    inner, _, outermost = update.as_text().partition("\nENTRY ")
    assert "jit(collect_rollouts)" in inner
    assert not [
        line
        for line in outermost.splitlines()
        if " while(" in line and "(collect_rollouts)" in line
    ]
    largest_leaf_bytes = max(leaf.nbytes for leaf in jax.tree.leaves(stage.state.buffers.replay))
    assert update.memory_analysis().temp_size_in_bytes < largest_leaf_bytes
