"""A method outside the three gets everything from the core."""

import json
import sys

import numpy as np
import pytest
from test_zero_shot import make_random_walks

from recipes import console
from recipes.hilp import HILP
from recipes.td_aug import load_policy
from toolkit.errors import InputError
from toolkit.run import load_agent


def test_hilp_trains_seeds_resumes_exports_and_reaches_goals(tmp_path, monkeypatch, capsys):
    def run_command(arguments):
        monkeypatch.setattr(sys, "argv", ["successor-toolkit", *arguments.split()])
        console.main()

    monkeypatch.chdir(tmp_path)
    make_random_walks().save("walks.npz")
    options = "--data walks.npz --width 32 --task-size 4 --batch-size 64 --steps 1000 --seeds 2"
    for expected_start in (0, 2000):
        run_command(f"hilp {options} --out run")
        results = json.loads((tmp_path / "run/results.json").read_text())
        assert (results["resumed_from"], results["updates"]) == (expected_start, 2000)
    assert results["action_accuracy"] > 0.53
    run_command("compare run")
    assert "| action_accuracy | 0." in capsys.readouterr().out

    run_command("export run/seed1 model")
    agent = load_agent(HILP, "model")
    for goal in ([0.7, -0.7], [-0.7, 0.0]):
        position = np.zeros(2)
        for _ in range(15):
            position = np.clip(position + 0.2 * np.asarray(agent.reach(position, goal)), -1, 1)
        np.testing.assert_allclose(position, goal, atol=0.25)
    data = make_random_walks()
    before, after = data.observations[data.sources], data.observations[data.sources + 1]
    task = agent.infer(before, after, (before - after)[:, 1])
    assert agent.act(np.zeros(2), task)[1] < -0.5
    with pytest.raises(InputError, match="holds a run of hilp, not of td_aug"):
        load_policy("model")
