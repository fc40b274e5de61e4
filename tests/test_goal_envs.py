"""Scoring a policy in a Gymnasium goal environment."""

import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict

from toolkit.data import Trajectories
from toolkit.envs import make_goal_scorer
from toolkit.errors import InputError

pytestmark = pytest.mark.compile_bound


class Line(gymnasium.Env):
    """A point that moves up to 3 in a step. Its `observation` is a constant and its position."""

    action_space = Box(-3.0, 3.0, (1,))
    observation_space = Dict(
        observation=Box(-np.inf, np.inf, (2,), float),
        achieved_goal=Box(-np.inf, np.inf, (1,), float),
        desired_goal=Box(-np.inf, np.inf, (1,), float),
    )

    def __init__(self, success_key="is_success"):
        self.success_key = success_key

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-1, 1, 1)
        self.goal = self.position + self.np_random.choice([-5, 5, 10])
        return self.observe(), {}

    def step(self, action):
        self.position = self.position + action
        info = {self.success_key: abs(self.goal - self.position)[0] < 0.01}
        return self.observe(), 0.0, False, False, info

    def observe(self):
        return {
            "observation": np.append(7.0, self.position),
            "achieved_goal": self.position,
            "desired_goal": self.goal,
        }


def make_line():
    return gymnasium.wrappers.TimeLimit(Line(), 2)


def make_line_without_success():
    return Line("other")


def make_data(observation_size):
    return Trajectories.from_arrays(np.zeros((2, observation_size)), np.zeros(2), np.zeros(2))


@pytest.fixture(autouse=True)
def register_line(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Line-v0", Line, max_episode_steps=2)
    monkeypatch.setitem(gymnasium.registry, "Line-v0", spec)


@pytest.mark.parametrize(
    ("name", "size", "column", "parts"),
    [
        ("Line-v0", 2, 1, None),
        ("test_goal_envs:Line-v0", 3, 0, None),
        ("test_goal_envs:make_line", 3, 1, ("observation", "achieved_goal")),
    ],
)
def test_make_goal_scorer_reports_the_reachable_fraction(name, size, column, parts, key):
    """Two goals in three are within two steps, if actions are clipped to the space's bounds."""
    score = make_goal_scorer(name, make_data(size), 120, (column,), parts)
    results = score(lambda observation, goal, key: goal - observation[column], key)
    assert results == {"env": name, "success": pytest.approx(2 / 3, abs=0.1), "episodes": 120}
    assert score(lambda observation, goal, key: jnp.zeros(1), key)["success"] == 0


def test_make_goal_scorer_imports_from_the_working_directory(tmp_path, monkeypatch, key):
    source = "from test_goal_envs import Line\n\ndef make():\n    return Line()\n"
    (tmp_path / "local_line.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    score = make_goal_scorer("local_line:make", make_data(2), 3, (1,))
    assert score(lambda observation, goal, key: goal - observation[1], key)["success"] == 1


@pytest.mark.parametrize(
    ("name", "size", "columns", "message"),
    [
        ("absent_module:make", 2, (1,), "No module named 'absent_module'"),
        ("test_goal_envs:absent", 2, (1,), "no attribute 'absent'"),
        ("test_goal_envs:pytestmark.name", 2, (1,), "must be a function"),
        ("builtins:dict", 2, (1,), "must return a gymnasium.Env"),
        ("test_goal_envs:make_line_without_success", 2, (1,), "needs is_success or success"),
        ("Pendulum-v1", 3, (1,), "has no goal"),
        ("Line-v0", 9, (1,), r"the data's are \(9,\)"),
        ("Line-v0", 2, None, "goal_columns must have that length"),
    ],
)
def test_make_goal_scorer_names_the_mismatch(name, size, columns, message):
    with pytest.raises(InputError, match=message):
        make_goal_scorer(name, make_data(size), 1, columns)
