"""`Trajectories` keeps rewards, and terminations where a file tells them from time limits."""

import numpy as np
import pytest

from toolkit.data import Trajectories

LENGTHS = (6, 4, 6)  # the second episode terminates
EPISODES = [np.arange(length + 1.0) + 100 * index for index, length in enumerate(LENGTHS)]
ENDS = np.isin(np.arange(16), [5, 9, 15])
TERMINATED = np.arange(16) == 9
OBSERVATIONS = np.concatenate([episode[:-1] for episode in EPISODES])
ARRAYS = {"observations": OBSERVATIONS, "actions": np.ones(16), "rewards": OBSERVATIONS / 2}
SUCCESSORS = {"next_observations": OBSERVATIONS + 1}


def load_arrays(directory, arrays):
    np.savez(directory / "data.npz", **arrays)
    return Trajectories.load(directory / "data.npz")


def assert_outcomes(data, terminal_observations):
    observations = np.asarray(data.observations)[:, 0]
    np.testing.assert_array_equal(data.rewards[data.sources], observations[data.sources] / 2)
    assert observations[np.asarray(data.terminated)].tolist() == terminal_observations


@pytest.mark.parametrize(
    ("flags", "terminal_observation"),
    [
        ({"terminals": TERMINATED, "timeouts": ENDS & ~TERMINATED}, 103),
        ({"terminated": TERMINATED, "done": ENDS}, 103),
        ({"terminals": TERMINATED, "timeouts": ENDS & ~TERMINATED, **SUCCESSORS}, 104),
        ({"terminals": TERMINATED, **SUCCESSORS}, 104),
        ({"terminals": ENDS, **SUCCESSORS}, 104),
    ],
)
def test_load_keeps_rewards_and_terminations(flags, terminal_observation, tmp_path):
    data = load_arrays(tmp_path, ARRAYS | flags)
    assert_outcomes(data, [terminal_observation])
    data.save(tmp_path / "saved.npz")
    assert_outcomes(Trajectories.load(tmp_path / "saved.npz"), [terminal_observation])


@pytest.mark.parametrize("name", ["terminals", "dones"])
def test_load_leaves_ambiguous_ends_unknown(name, tmp_path):
    assert load_arrays(tmp_path, ARRAYS | {name: ENDS}).terminated is None


@pytest.mark.parametrize("rewards", [np.ones(3), np.full(16, np.nan), np.array([{}] * 16)])
def test_load_ignores_unusable_rewards(rewards, tmp_path):
    data = load_arrays(tmp_path, ARRAYS | {"rewards": rewards, "terminals": ENDS})
    assert data.rewards is None and data.num_episodes == 3


def test_episode_files_shift_exorl_rewards_with_their_actions(tmp_path):
    for index, observations in enumerate(EPISODES):
        actions = np.append(0, np.ones(len(observations) - 1))
        rewards = np.append(0, observations[:-1] / 2)
        name = f"episode_{index:06}_{len(observations) - 1}.npz"
        np.savez(tmp_path / name, observation=observations, action=actions, reward=rewards)
    data = Trajectories.load(tmp_path)
    np.testing.assert_array_equal(data.rewards[data.sources], OBSERVATIONS / 2)


def test_transformations_keep_rewards_and_terminations():
    data = Trajectories.from_episodes(
        {
            "observations": observations,
            "actions": np.ones(length),
            "rewards": observations[:-1] / 2,
            "terminations": np.arange(length) == (3 if length == 4 else -1),
        }
        for observations, length in zip(EPISODES, LENGTHS, strict=True)
    )
    assert_outcomes(data, [104])
    assert_outcomes(data.cut(np.array([2])), [104])
    for part in data.split(0.3):
        assert_outcomes(part, [104] if 104 in part.observations[:, 0] else [])
    chunked = data.chunked(2)
    expected = chunked.observations[chunked.sources, 0] + 0.5
    np.testing.assert_array_equal(chunked.rewards[chunked.sources], expected)
    assert data.padded(30).rewards.shape == data.padded(30).terminated.shape == (30,)
