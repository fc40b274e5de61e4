"""The pretrained models are small, and load from their original checkpoint format."""

import pytest

from recipes import metabfm, pretrained, td_aug
from toolkit.envs import Maze, PointMaze, Wind, reach_goals


@pytest.mark.parametrize(
    "model_directory", [pretrained.MAZE, pretrained.WIND], ids=["maze", "wind"]
)
def test_pretrained_model_is_under_two_megabytes(model_directory):
    assert (
        0 < sum(path.stat().st_size for path in model_directory.rglob("*") if path.is_file()) < 2e6
    )


def test_pretrained_policy_reaches_maze_goals(key):
    maze, policy = Maze.load("large"), td_aug.load_policy(pretrained.MAZE)
    assert reach_goals(PointMaze(maze), policy, maze.tasks, 50, key=key).success_rate >= 0.85


def test_pretrained_agent_adapts_to_test_goals(key):
    agent, env = metabfm.load_agent(pretrained.WIND), Wind()
    trials = metabfm.adapt(agent, env, env.tasks("test"), count=20, episodes=2, key=key)
    assert trials.curves["success"][-1] >= 0.8
