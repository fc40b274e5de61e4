"""Several seeds in one compiled program."""

import json
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

from recipes.configs.pointmaze import PRESETS
from toolkit.cli import parse_arguments
from toolkit.data import Trajectories
from toolkit.errors import DivergedError, InputError
from toolkit.metrics import margin
from toolkit.run import Checkpoints, Job, Seeds, Stage, in_step, train_together
from toolkit.run.devices import distribute_inputs, make_mesh


def update_mean(mean, data, key):
    error = data.observations[data.sample_rows(8, key=key)].mean() - mean
    return mean + 0.1 * error, {"loss": error**2}


def make_jobs(seeds, stages):
    return [Job(*pair) for pair in zip(seeds.runs.values(), stages, strict=True)]


def make_stage(seed, update=update_mean):
    """Make a stage whose dataset length depends on `seed`."""
    values = np.arange(20.0 + 7 * seed)
    data = Trajectories.from_arrays(values, values, values % (seed + 3) == 1)
    return Stage(update, jnp.zeros(()), data, 10, jax.random.key(seed))


def train_seeds(run_directory, first_seed, count, update=update_mean):
    with Seeds(run_directory, {"seed": first_seed}, count=count) as seeds:
        jobs = [Job(run, make_stage(seed, update)) for seed, run in seeds.runs.items()]
        means = dict(zip(seeds.runs, train_together("mean", jobs), strict=True))
        return seeds.report(lambda seed: {"mean": float(means[seed]), "name": "average"})


def read_results(run_directory):
    return json.loads((run_directory / "results.json").read_text())


def read_losses(run_directory):
    return [
        json.loads(line)["loss"]
        for line in (run_directory / "metrics.jsonl").read_text().splitlines()
    ]


def test_seeds_match_separate_runs_and_trace_once(tmp_path):
    traces = []

    def update(*arguments):
        traces.append(1)
        return update_mean(*arguments)

    summary = train_seeds(tmp_path / "all", 1, 3, update)
    assert len(traces) == 1
    separate_means = [train_seeds(tmp_path / str(seed), seed, None)["mean"] for seed in (1, 2, 3)]
    for seed, mean in zip((1, 2, 3), separate_means, strict=True):
        assert read_results(tmp_path / f"all/seed{seed}")["mean"] == pytest.approx(mean)
        expected = pytest.approx(read_losses(tmp_path / str(seed)), rel=1e-4)
        assert read_losses(tmp_path / f"all/seed{seed}") == expected
    assert summary == read_results(tmp_path / "all")
    assert (summary["seeds"], summary["updates"], summary["name"]) == ([1, 2, 3], 10, "average")
    assert summary["mean"] == pytest.approx(np.mean(separate_means))
    assert summary["margin"]["mean"] == pytest.approx(margin(separate_means), rel=1e-4)


def test_distribute_inputs_does_not_duplicate_shared_dataset(tmp_path):
    shared = make_stage(0)
    inputs = [(shared.inputs, jnp.full(3, seed)) for seed in range(2)]
    (data, per_seed), _ = distribute_inputs(inputs, make_mesh(2))
    assert data.observations.shape == (20, 1) and per_seed.tolist() == [[0] * 3, [1] * 3]

    stages = [replace(shared, key=jax.random.key(seed)) for seed in range(2)]
    with Seeds(tmp_path, {"seed": 0}, count=2) as seeds:
        joint_means = train_together("mean", make_jobs(seeds, stages))
        separate_means = [
            seeds.runs[0].train(f"separate{i}", stage) for i, stage in enumerate(stages)
        ]
    np.testing.assert_allclose(joint_means, separate_means, rtol=1e-5)
    assert joint_means[0] != joint_means[1]


def test_seeds_can_be_added_and_resumed_individually(tmp_path):
    train_seeds(tmp_path, 0, 2)
    first = read_results(tmp_path / "seed1")["mean"]
    train_seeds(tmp_path, 0, 3)
    assert [read_results(tmp_path / f"seed{seed}")["resumed_from"] for seed in range(3)] == [
        10,
        10,
        0,
    ]
    assert train_seeds(tmp_path / "seed1", 1, None)["mean"] == first


def test_single_and_multi_seed_runs_reject_each_others_directory(tmp_path):
    train_seeds(tmp_path / "one", 0, None)
    train_seeds(tmp_path / "two", 0, 2)
    with pytest.raises(InputError, match="in subfolders here"):
        train_seeds(tmp_path / "one", 0, 2)
    with pytest.raises(InputError, match="in subfolders there"):
        train_seeds(tmp_path / "two", 0, None)


def test_diverged_seed_is_named_and_other_seeds_finish(tmp_path):
    count = make_stage(1).inputs.num_transitions

    def update(mean, data, key):
        return mean + jnp.where(data.count == count, jnp.nan, 0), {}

    with pytest.raises(DivergedError, match="seed1"):
        train_seeds(tmp_path, 0, 3, update)
    saved = [Checkpoints(tmp_path / f"seed{seed}/checkpoints/mean").steps for seed in range(3)]
    assert [max(steps, default=0) for steps in saved] == [10, 0, 10]


def test_padded_dataset_rejects_num_episodes():
    with pytest.raises(InputError, match="use the array `count`"):
        _ = make_stage(0).inputs.padded(30).num_episodes


def test_train_together_rejects_unequal_shapes(tmp_path):
    stages = [replace(make_stage(0), state=jnp.zeros(size)) for size in (1, 2)]
    with Seeds(tmp_path, {"seed": 0}, count=2) as seeds, pytest.raises(InputError, match="shapes"):
        train_together("mean", make_jobs(seeds, stages))


def test_in_step_preserves_cond_under_vmap():
    def apply_branch(count, x):
        return jax.lax.cond(in_step(count) == 3, jnp.sin, jnp.cos, x)

    arguments = jnp.array([3, 3]), jnp.array([0.0, 1.0])
    assert "cond" in str(jax.make_jaxpr(jax.vmap(apply_branch))(*arguments))
    np.testing.assert_allclose(jax.vmap(apply_branch)(*arguments), np.sin([0, 1]), rtol=1e-6)


def test_margin_matches_student_t_interval():
    values = np.random.default_rng(0).normal(size=(5, 3))
    _, high = scipy.stats.t.interval(0.95, 4, scale=scipy.stats.sem(values))
    np.testing.assert_allclose(margin(values), high)


def test_seeds_option_is_validated_and_sets_directory_name():
    assert parse_arguments(PRESETS, ["--seeds", "3"]).directory.name == "large-seeds"
    with pytest.raises(InputError, match="seeds must be at least 1 and at most 256"):
        parse_arguments(PRESETS, ["--seeds", "0"])
