"""Every supported storage format loads as the same episodes."""

import io
import json
import tracemalloc
import zipfile
from dataclasses import replace

import gymnasium
import h5py
import jax.numpy as jnp
import minari
import numpy as np
import ogbench
import pytest
from helpers import assert_identical
from hypothesis import given, settings
from hypothesis import strategies as st
from minari.data_collector import EpisodeBuffer

from toolkit.data import Trajectories, load_trials
from toolkit.errors import InputError
from toolkit.run.datasets import find_dataset, load_with_held_out

# Each episode's last action repeats the one before, as it must where a layout does not store it.
ARRAYS = {
    "observations": np.array([[0.0], [1], [2], [10], [11], [12]]),
    "actions": np.array([[0.1], [0.2], [0.2], [0.3], [0.4], [0.4]]),
    "terminals": np.array([0, 0, 1, 0, 0, 1]),
}
DATA = Trajectories.from_arrays(**ARRAYS)
SOURCE_INDICES = np.array([0, 1, 3, 4])
D4RL = {
    "observations": ARRAYS["observations"][SOURCE_INDICES],
    "next_observations": ARRAYS["observations"][SOURCE_INDICES + 1],
    "actions": ARRAYS["actions"][SOURCE_INDICES],
    "terminals": np.zeros(4),
}


def add_zero_outcomes(data):
    return replace(
        data, rewards=jnp.zeros(len(data.last)), terminated=jnp.zeros_like(data.terminals)
    )


def write_arrays(path, arrays):
    arrays = {key: value for key, value in arrays.items() if value is not None}
    if path.suffix == ".npz":
        np.savez(path, **arrays)
    else:
        with h5py.File(path, "w") as file:
            file.update(arrays)
    return path


@pytest.mark.parametrize("suffix", [".npz", ".hdf5"])
@pytest.mark.parametrize(
    "arrays",
    [
        ARRAYS
        | {"terminals": ARRAYS["terminals"].astype(bool), "success": np.ones(6), "qpos": [1]},
        ARRAYS | {"terminals": ARRAYS["terminals"].astype(float)[:, None]},
        ARRAYS | {"terminals": [0, 0, 1, 0, 0, 0], "observations": ARRAYS["observations"].ravel()},
        ARRAYS
        | {"observations": ARRAYS["observations"].astype(">f8"), "subtask_terminals": np.ones(6)},
        ARRAYS | {"terminals": np.zeros(6), "timeouts": ARRAYS["terminals"]},
        ARRAYS
        | {"terminals": None, "terminations": np.zeros(6), "truncations": ARRAYS["terminals"]},
        ARRAYS | {"next_observations": np.roll(ARRAYS["observations"], -1)},
        ARRAYS | {"next_observations": ARRAYS["observations"][[1, 2, 2, 4, 5, 5]]},
        D4RL | {"terminals": [0, 1, 0, 0], "timeouts": [0, 0, 0, 1]},
        D4RL,
        ARRAYS | {"valids": np.ones(6)},
    ],
)
def test_load_returns_same_data_for_each_layout(arrays, suffix, tmp_path):
    expected = DATA
    if arrays.keys() & {"timeouts", "truncations"}:  # in D4RL's layout, the first one terminates
        is_terminated = (jnp.arange(6) == 2) & ("next_observations" in arrays)
        expected = replace(DATA, terminated=is_terminated)
    assert_identical(Trajectories.load(write_arrays(tmp_path / f"data{suffix}", arrays)), expected)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.integers(2, 6), min_size=1, max_size=5), st.booleans(), st.booleans())
def test_load_recovers_episodes_from_ogbench_layouts(
    tmp_path_factory, sizes, compact, is_contiguous
):
    """If `is_contiguous`, each episode starts where the one before ended."""
    episodes = [
        np.arange(size) + (sum(sizes[:i]) - i if is_contiguous else 50 * i)
        for i, size in enumerate(sizes)
    ]
    data = Trajectories.from_episodes((episode, episode[:-1]) for episode in episodes)
    path = tmp_path_factory.mktemp("layout") / "data.npz"
    data.save(path)
    assert_identical(
        Trajectories.load(write_arrays(path, ogbench.load_dataset(path, compact_dataset=compact))),
        data,
    )


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    st.lists(st.integers(2, 6), min_size=1, max_size=5),
    st.sampled_from([".npz", ".hdf5"]),
    st.sampled_from(["terminals", "timeouts"]),
    st.sampled_from([bool, int, float]),
)
def test_load_recovers_episodes_from_d4rl_and_exorl_files(
    tmp_path_factory, sizes, suffix, flag_key, flag_dtype
):
    episodes = [50.0 * index + np.arange(size)[:, None] for index, size in enumerate(sizes)]
    data = Trajectories.from_episodes((episode, episode[:-1]) for episode in episodes)
    observations = np.vstack([episode[:-1] for episode in episodes])
    directory = tmp_path_factory.mktemp("layout")
    ends = np.isin(observations + 1, [episode[-1] for episode in episodes]).astype(flag_dtype)
    arrays = {
        "observations": observations,
        "next_observations": observations + 1,
        "actions": observations,
    }
    arrays |= {"terminals": np.zeros_like(ends)} | {flag_key: ends}
    terminated = jnp.zeros_like(data.terminals) if flag_key == "timeouts" else None
    loaded = Trajectories.load(write_arrays(directory / f"data{suffix}", arrays))
    assert_identical(loaded, replace(data, terminated=terminated))
    directory = tmp_path_factory.mktemp("exorl")
    for index, episode in enumerate(episodes):
        np.savez(
            directory / f"episode_{index:06}_{len(episode) - 1}.npz",
            observation=episode,
            action=episode - 1,
        )
    assert_identical(Trajectories.load(directory), data)


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.integers(0, 2**31), st.sampled_from([".npz", ".hdf5"]))
def test_load_trials_preserves_each_step(tmp_path_factory, seed, suffix):
    rng = np.random.default_rng(seed)
    terminated, timed_out = rng.random((2, 12)) < 0.2
    next_observations, starts, actions, rewards = rng.random((4, 12), "f4")
    observations = np.where(
        np.roll(terminated | timed_out, 1), starts, np.roll(next_observations, 1)
    )
    arrays = {
        "observations": observations,
        "next_observations": next_observations,
        "actions": actions,
    }
    arrays |= {"rewards": rewards, "terminals": terminated, "timeouts": timed_out}
    steps = load_trials(
        write_arrays(tmp_path_factory.mktemp("trials") / f"trials{suffix}", arrays), 4
    )
    step_fields = steps.final_observation, steps.action, steps.reward, steps.terminated, steps.reset
    actual = [steps.observation[:, :-1].ravel(), *(field[:, 1:].ravel() for field in step_fields)]
    assert_identical(
        actual,
        [observations, next_observations, actions, rewards, terminated, terminated | timed_out],
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
@settings(max_examples=5, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 5), min_size=1, max_size=4), st.sampled_from(["hdf5", "arrow"]))
def test_load_recovers_episodes_from_minari(tmp_path_factory, sizes, data_format):
    episodes = [10.0 * index + np.arange(size + 1)[:, None] for index, size in enumerate(sizes)]
    buffers = [
        EpisodeBuffer(
            observations=episode,
            actions=episode[:-1],
            rewards=[0.0] * size,
            terminations=[False] * size,
            truncations=[False] * (size - 1) + [True],
        )
        for episode, size in zip(episodes, sizes, strict=True)
    ]
    directory, box = tmp_path_factory.mktemp("minari"), gymnasium.spaces.Box(0, 99, (1,), float)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MINARI_DATASETS_PATH", str(directory))
        minari.create_dataset_from_buffers(
            "any-v0", buffers, observation_space=box, action_space=box, data_format=data_format
        )
    expected = Trajectories.from_episodes((episode, episode[:-1]) for episode in episodes)
    assert_identical(Trajectories.load(directory / "any-v0"), add_zero_outcomes(expected))


def test_load_splits_at_resets_and_ignores_goal_flags(tmp_path):
    """As in D4RL's ant mazes, which flag every row at the goal."""
    states = np.array([0, 1, 2, 3, 10, 11, 12])
    arrays = {"observations": states, "next_observations": np.roll(states, -1), "actions": states}
    flags = {"terminals": np.isin(states, [1, 2]), "timeouts": states == 3}
    data = Trajectories.load(write_arrays(tmp_path / "ant.hdf5", arrays | flags))
    steps = data.observations[data.sources + 1] - data.observations[data.sources]
    assert steps.tolist() == [[1]] * 5


def test_load_ignores_unused_pickled_arrays(tmp_path):
    path = write_arrays(tmp_path / "data.npz", ARRAYS | {"infos": np.array([{}] * 6)})
    assert_identical(Trajectories.load(path), DATA)


def test_load_splits_episodes_at_subtask_terminals(tmp_path):
    path = write_arrays(tmp_path / "play.npz", ARRAYS | {"subtask_terminals": [1, 0, 0, 0, 1, 0]})
    assert Trajectories.load(path, "subtask_terminals").last.tolist() == [0, 2, 2, 4, 4, 5]
    with pytest.raises(InputError, match="no 'subtask_terminals'"):
        Trajectories.load(write_arrays(path, ARRAYS), "subtask_terminals")


def test_load_keeps_frames_as_uint8(tmp_path):
    frames = np.arange(6, dtype=np.uint8)[:, None, None, None] * np.ones((8, 8, 3), np.uint8)
    arrays = D4RL | {
        "observations": frames[SOURCE_INDICES],
        "next_observations": frames[SOURCE_INDICES + 1],
    }
    data = Trajectories.load(write_arrays(tmp_path / "frames.npz", arrays))
    assert data.observations.dtype == np.uint8 and (data.observations == frames).all()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_load_minari_drops_goal_and_validates_metadata(data_format, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    box = gymnasium.spaces.Box(-20, 20, (1,), float)
    buffers = [
        EpisodeBuffer(
            observations={"observation": states, "desired_goal": np.ones((3, 1))},
            actions=actions[:2],
            rewards=[0.0, 0.0],
            terminations=[False, False],
            truncations=[False, True],
        )
        for states, actions in zip(
            *(np.split(ARRAYS[key], 2) for key in list(ARRAYS)[:2]), strict=True
        )
    ]
    space = gymnasium.spaces.Dict(observation=box, desired_goal=box)
    minari.create_dataset_from_buffers(
        "line-v0", buffers, observation_space=space, action_space=box, data_format=data_format
    )
    for path in ("line-v0", "line-v0/data"):
        assert_identical(Trajectories.load(tmp_path / path), add_zero_outcomes(DATA))
    metadata = tmp_path / "line-v0/data/metadata.json"
    fields = json.loads(metadata.read_text())
    metadata.write_text(json.dumps(fields | {"total_steps": 10**9}))
    with pytest.raises(InputError, match="past the limit"):
        Trajectories.load(tmp_path / "line-v0")
    del fields["action_space"]
    metadata.write_text(json.dumps(fields))
    with pytest.raises(InputError, match="no 'action_space'"):
        Trajectories.load(tmp_path / "line-v0")


@pytest.mark.parametrize("suffix", [".npz", ".hdf5"])
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"actions": np.zeros((5, 1))}, "'actions' has 5 rows .* row 5"),
        ({"actions": np.array([0, 0, 0, np.nan, 0, 0])}, "'actions' has a NaN .* row 3"),
        ({"observations": np.eye(6)[:, 4:] * 1e300}, "'observations' has a NaN .* row 4"),
        ({"actions": None}, "no 'actions' array"),
        ({"terminals": None}, "no 'terminals' array"),
        ({"observations": np.zeros((6, 2, 2))}, "'observations' must be shaped"),
        ({"terminals": np.arange(6)}, "'terminals' must hold 0 or 1, not 2 in row 2"),
        ({"terminals": np.ones(6)}, "no transition"),
        ({key: value[:0] for key, value in ARRAYS.items()}, "no transition"),
        ({"next_observations": ARRAYS["observations"] + 0.5}, "row 0.* order of their episodes"),
    ],
)
def test_load_error_names_file_and_cause(overrides, message, suffix, tmp_path):
    with pytest.raises(InputError, match=f"bad{suffix}.*{message}"):
        Trajectories.load(write_arrays(tmp_path / f"bad{suffix}", ARRAYS | overrides))


def test_load_rejects_pickled_objects(tmp_path):
    with pytest.raises(InputError, match=r"bad\.npz.*'actions' holds pickled"):
        Trajectories.load(
            write_arrays(tmp_path / "bad.npz", ARRAYS | {"actions": np.array([{}] * 6)})
        )


@pytest.mark.parametrize("suffix", [".npz", ".hdf5"])
def test_load_reports_truncated_file_in_one_line(suffix, tmp_path):
    path = write_arrays(tmp_path / f"cut{suffix}", ARRAYS)
    contents = path.read_bytes()
    for length in np.linspace(0, len(contents) - 1, 30, dtype=int):
        path.write_bytes(contents[:length])
        with pytest.raises(InputError, match=rf"\Acannot read .*cut{suffix}: .*\Z"):
            Trajectories.load(path)
    with pytest.raises(InputError, match=r"absent.*No such file"):
        Trajectories.load(tmp_path / "absent")


def test_load_rejects_oversized_array_before_allocation(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f4", "fortran_order": False, "shape": (10**8, 100)}
    )
    with zipfile.ZipFile(tmp_path / "huge.npz", "w") as file:
        file.writestr("observations.npy", header.getvalue())
    with h5py.File(tmp_path / "huge.h5", "w") as file:
        file.create_dataset("observations", (10**9, 1), "f4", chunks=True)
    tracemalloc.start()
    for name in ("huge.npz", "huge.h5"):
        with pytest.raises(InputError, match=f"{name}.*'observations'.*past the limit"):
            Trajectories.load(tmp_path / name)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**7


def test_from_episodes_accepts_missing_last_actions():
    states, actions = (np.split(ARRAYS[key], 2) for key in ("observations", "actions"))
    second_episode = {"observations": states[1].tolist(), "actions": actions[1][:2]}
    assert_identical(Trajectories.from_episodes([(states[0], actions[0]), second_episode]), DATA)
    with pytest.raises(InputError, match="episode 1: it has 3 observations and 1 actions"):
        Trajectories.from_episodes([second_episode, (states[0], [0])])
    with pytest.raises(InputError, match="episode 1: a row of 'observations' is shaped"):
        Trajectories.from_episodes([second_episode, (np.zeros((2, 2)), [0])])


def test_load_with_held_out_uses_ogbench_validation_file(tmp_path):
    path = write_arrays(tmp_path / "data.npz", ARRAYS)
    assert [part.num_episodes for part in load_with_held_out(path, 0.05)] == [1, 1]
    write_arrays(tmp_path / "data-val.npz", ARRAYS)
    assert [part.num_episodes for part in load_with_held_out(path, 0.05)] == [2, 2]


def test_find_dataset_returns_cached_file_or_reports_expected_path(tmp_path, monkeypatch):
    def raise_network_error(url):
        raise OSError("no route")

    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("urllib.request.urlopen", raise_network_error)
    with pytest.raises(InputError, match=r"no route.*put it at .*cube-double-play-v0\.npz"):
        find_dataset("cube-double-play-oraclerep-v0")
    path = write_arrays(tmp_path / ".ogbench/data/cube-double-play-v0.npz", ARRAYS)
    assert find_dataset("cube-double-play-oraclerep-v0", needs_validation=False) == path
    with pytest.raises(InputError, match=r"no route.*put it at .*cube-double-play-v0-val\.npz"):
        find_dataset("cube-double-play-oraclerep-v0")
    write_arrays(tmp_path / ".ogbench/data/cube-double-play-v0-val.npz", ARRAYS)
    assert find_dataset("cube-double-play-oraclerep-v0") == path
    with pytest.raises(InputError, match=r"put it at .*scene-play-v0\.npz"):
        find_dataset("scene-play-v0")


def test_load_exorl_pairs_each_observation_with_next_row_action(tmp_path):
    for index, start in enumerate((0.0, 10.0)):
        episode = {"observation": start + np.arange(3.0)[:, None], "action": [[0], [0.1], [0.2]]}
        np.savez_compressed(tmp_path / f"episode_{index:06}_2.npz", reward=np.zeros(3), **episode)
    data = Trajectories.load(tmp_path)
    assert data.observations[data.sources, 0].tolist() == [0, 1, 10, 11]
    np.testing.assert_allclose(data.actions[data.sources, 0], [0.1, 0.2, 0.1, 0.2])

    np.savez(tmp_path / "episode_000002_2.npz", observation=np.zeros((3, 1)))
    with pytest.raises(InputError, match=r"episode_000002_2.npz: it has no 'action' array"):
        Trajectories.load(tmp_path)


def write_minari(directory, observations, space, actions, data_format):
    buffer = EpisodeBuffer(
        observations=observations,
        actions=actions,
        rewards=[0.0, 0.0],
        terminations=[False, False],
        truncations=[False, True],
    )
    spaces = {
        "observation_space": space,
        "action_space": gymnasium.spaces.Box(-9, 9, actions.shape[1:], float),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MINARI_DATASETS_PATH", str(directory))
        minari.create_dataset_from_buffers("any-v0", [buffer], data_format=data_format, **spaces)
    return directory / "any-v0"


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
@pytest.mark.parametrize("has_text", [False, True])
def test_minari_flattens_boxes_and_drops_text(has_text, data_format, tmp_path):
    grids, actions = np.arange(18.0).reshape(3, 3, 2), np.arange(8.0).reshape(2, 2, 2)
    observations, space = grids, gymnasium.spaces.Box(0, 99, (3, 2), float)
    if has_text:
        observations = {"grid": grids, "mission": ["go", "go", "stop"]}
        space = gymnasium.spaces.Dict(grid=space, mission=gymnasium.spaces.Text(9))
    data = Trajectories.load(write_minari(tmp_path, observations, space, actions, data_format))
    np.testing.assert_array_equal(data.observations, grids.reshape(3, 6))
    np.testing.assert_array_equal(data.actions[:2], actions.reshape(2, 4))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
@pytest.mark.parametrize("other_key", ["desired_goal", "state"])
def test_minari_keeps_frames_inside_a_dict(other_key, data_format, tmp_path):
    frames = np.stack([np.full((64, 64, 3), value, np.uint8) for value in (0, 40, 80)])
    spaces = {
        "pixels": gymnasium.spaces.Box(0, 255, (64, 64, 3), np.uint8),
        other_key: gymnasium.spaces.Box(0, 9, (1,), float),
    }
    observations = {"pixels": frames, other_key: np.arange(3.0)[:, None]}
    space, parts = gymnasium.spaces.Dict(spaces), None
    path = write_minari(tmp_path, observations, space, np.ones((2, 1)), data_format)
    if other_key == "state":
        with pytest.raises(InputError, match=r"image beside other parts, \['pixels', 'state'\]"):
            Trajectories.load(path)
        vectors = Trajectories.load(path, observation_parts=["state"])
        assert vectors.observations.tolist() == [[0], [1], [2]]
        parts = ["pixels"]
    data = Trajectories.load(path, observation_parts=parts)
    assert data.observations.dtype == np.uint8
    np.testing.assert_array_equal(data.observations, frames)
