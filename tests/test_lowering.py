"""Every update and rollout lowers for a GPU and a TPU, with no call back to the host."""

from dataclasses import replace

import equinox as eqx
import jax
import pytest

from benchmarks.accelerator_jobs import WORKLOADS
from recipes.configs import control, wind
from recipes.metabfm.evaluation import EvaluationActor
from toolkit.envs import Wind, make_family
from toolkit.run import scale_collection


def assert_lowers_for_accelerators(function, *arguments):
    arrays, static = eqx.partition(
        arguments, lambda leaf: eqx.is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)
    )
    leaves, structure = jax.tree.flatten(arrays)

    def call(*leaves):
        outputs = function(*eqx.combine(structure.unflatten(leaves), static))
        return jax.tree.leaves(eqx.filter(outputs, eqx.is_array))

    program = jax.export.export(jax.jit(call), platforms=("cuda", "tpu"))(*leaves).mlir_module()
    assert "stablehlo.dot_general" in program or "stablehlo.convolution" in program
    assert not [line for line in program.splitlines() if "custom_call @xla_" in line]


@pytest.mark.slow
@pytest.mark.compile_bound
@pytest.mark.parametrize("name", WORKLOADS)
def test_update_with_its_collection_lowers_for_accelerators(name, key):
    stage = WORKLOADS[name]("smoke").stage
    inputs = eqx.filter_eval_shape(stage.prepare, stage.inputs)
    assert_lowers_for_accelerators(stage.update, stage.state, inputs, key)


@pytest.mark.slow
@pytest.mark.compile_bound
def test_adaptation_rollout_lowers_for_accelerators(key):
    agent = WORKLOADS["wind"]("smoke").stage.state.model
    actor = EvaluationActor(agent, jax.numpy.zeros((2, 1)), jax.numpy.array(True))
    distribution = make_family(Wind(), Wind().tasks("test"))
    assert_lowers_for_accelerators(distribution.collect_rollouts, actor, 5, key[None])


@pytest.mark.parametrize(
    ("config", "expected_scale"),
    [(wind.PRESETS["quick"], 4), (wind.PRESETS["smoke"], 1), (control.PRESETS["full"], 16)],
)
def test_scale_collection_keeps_ratio_of_steps_to_updates(config, expected_scale, monkeypatch):
    assert scale_collection(config) == config or jax.default_backend() != "cpu"
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    scaled = scale_collection(config)
    assert scaled.collect_trials == expected_scale * config.collect_trials
    assert scaled.collect_every == expected_scale * config.collect_every
    assert scale_collection(scaled) == scaled
    assert scale_collection(config, is_jittable=False) == config
    assert (
        scale_collection(replace(config, collection_scale=1)).collect_every == config.collect_every
    )
