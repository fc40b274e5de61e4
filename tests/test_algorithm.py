"""The driver that every method shares."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

from toolkit.config import Config
from toolkit.data import EnvironmentSpec
from toolkit.errors import InputError
from toolkit.run import (
    AbstractAlgorithm,
    RunConfig,
    Stage,
    fingerprint_arrays,
    read_config,
    run_algorithm,
)
from toolkit.run.log import MetricsLog


def add(total, increment, key):
    return total + increment, {"loss": total}


class Counter(AbstractAlgorithm):
    """The first stage counts to 10·(seed + increment). The second adds that ten times."""

    name, config_type, stage_names = "counter", Config, ("first", "second")
    increment = 1.0

    def __init__(self, run, seed):
        source = SimpleNamespace(spec=EnvironmentSpec((3,), 2))
        super().__init__(run, seed, config=Config(), source=source)

    @staticmethod
    def init_agent(config, spec, components, *, key):
        return jnp.zeros(())

    def fingerprint_inputs(self):
        return {"increment": fingerprint_arrays(self.increment)}

    def build_stage(self, name):
        increment = self.trained.get("first", jnp.array(self.seed + self.increment))
        return Stage(add, jnp.zeros(()), increment, 10, jax.random.key(0))

    def build_agent(self, state):
        return {"total": state}

    def evaluate_stage(self, name, state):
        return {f"{name}_state": state}


def run_counter(directory, **options):
    return run_algorithm(
        Counter,
        RunConfig(directory, {"seed": 0, "preset": "paper"}, count=2, **options),
        evaluate_fn=lambda agent, key: {"score": agent["total"]},
        report_fn=lambda run, agent, key: {"seed": run.config["seed"]},
    )


def test_run_algorithm_trains_stages_in_order_and_reports_each_seed(tmp_path, capsys):
    agents, results = run_counter(tmp_path)
    assert agents == {0: {"total": 100}, 1: {"total": 200}}
    assert (results["score"], results["seed"], results["updates"]) == (150, 0.5, 20)
    assert "hours" in capsys.readouterr().out
    records = MetricsLog(tmp_path / "seed1/metrics.jsonl").read()
    assert [record["score"] for record in records if "score" in record] == [40, 80, 120, 160, 200]
    assert [r["first_state"] for r in records if "first_state" in r] == [4, 8, 12, 16, 20]
    assert read_config(tmp_path / "seed1")["spec"]["observation_shape"] == (3,)

    _, evaluated = run_counter(tmp_path, evaluate_only=True)
    assert (evaluated["score"], evaluated["resumed_from"]) == (150, 20)
    assert "hours" not in capsys.readouterr().out


def test_run_algorithm_refuses_changed_inputs(tmp_path, monkeypatch):
    run_counter(tmp_path)
    monkeypatch.setattr(Counter, "increment", 2.0)
    with pytest.raises(InputError, match="changed: increment"):
        run_counter(tmp_path)
