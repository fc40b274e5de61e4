import jax
import numpy as np
import ogbench
import pytest
from helpers import assert_identical
from hypothesis import given, settings
from hypothesis import strategies as st

from toolkit.data import Trajectories
from toolkit.errors import InputError

ARRAYS = {
    "observations": np.array([[0.0], [1], [2], [10], [11], [12]]),
    "actions": np.linspace(-1, 1, 6)[:, None],
    "terminals": np.array([0, 0, 1, 0, 0, 1]),
}
DATA = Trajectories.from_arrays(**ARRAYS)


def test_sample_rows_never_crosses_episodes(key):
    indices = np.asarray(jax.jit(lambda data: data.sample_rows(4000, key=key))(DATA))
    assert (DATA.num_episodes, DATA.num_transitions) == (2, 4)
    assert DATA.last.tolist() == [2, 2, 2, 5, 5, 5]
    np.testing.assert_allclose(np.bincount(indices) / 4000, [0.25, 0.25, 0, 0.25, 0.25], atol=0.03)
    np.testing.assert_array_equal(DATA.observations[indices + 1] - DATA.observations[indices], 1)


@pytest.mark.parametrize(
    "terminals",
    [
        ARRAYS["terminals"].astype(bool),
        ARRAYS["terminals"].astype(float)[:, None],
        [0, 0, 1, 0, 0, 0],
    ],
)
def test_from_arrays_accepts_any_terminal_flag_format(terminals):
    assert_identical(Trajectories.from_arrays(**ARRAYS | {"terminals": terminals}), DATA)


def test_save_writes_file_that_toolkit_and_ogbench_load(tmp_path):
    DATA.save(tmp_path / "data.npz")
    assert_identical(Trajectories.load(tmp_path / "data.npz"), DATA)
    ogbench_data = ogbench.load_dataset(tmp_path / "data.npz")
    assert ogbench_data["observations"].ravel().tolist() == [0, 1, 10, 11]
    assert ogbench_data["next_observations"].ravel().tolist() == [1, 2, 11, 12]


def make_numbered_episodes(sizes):
    """Build episodes in which row t of episode e has 100e + t as its observation and action."""
    episodes = [100 * index + np.arange(size) for index, size in enumerate(sizes)]
    return Trajectories.from_episodes(zip(episodes, episodes, strict=True))


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 12), max_size=3), st.integers(2, 5))
def test_chunked_contains_each_complete_action_sequence_once(sizes, size):
    sizes = [*sizes, 6]
    data = make_numbered_episodes(sizes).chunked(size)
    states, actions, last, indices = map(
        np.asarray, (data.observations[:, 0], data.actions, data.last, data.sources)
    )
    expected_starts = [
        100 * index + t for index, length in enumerate(sizes) for t in range(length - size)
    ]
    assert sorted(states[indices]) == expected_starts and data.count == len(expected_starts)
    np.testing.assert_array_equal(actions[indices], states[indices, None] + np.arange(size))
    np.testing.assert_array_equal(states[indices + 1], states[indices] + size)
    np.testing.assert_array_equal(states[last] % 100 + 1, np.take(sizes, states.astype(int) // 100))


def test_chunked_rejects_size_longer_than_every_episode():
    with pytest.raises(InputError, match="long enough for 3"):
        DATA.chunked(3)


@pytest.mark.parametrize(
    ("sizes", "held_out_row_count"), [([5] * 40, 20), ([5, 1, 5], 5), ([50], 5)]
)
def test_split_partitions_rows_without_joining_episodes(sizes, held_out_row_count):
    parts = make_numbered_episodes(sizes).split(0.1)
    assert len(parts[1].last) == held_out_row_count
    states = [np.asarray(part.observations[:, 0]) for part in parts]
    assert (
        sorted(np.concatenate(states)) == make_numbered_episodes(sizes).observations[:, 0].tolist()
    )
    for part, part_states in zip(parts, states, strict=True):
        np.testing.assert_array_equal(np.diff(part_states)[np.asarray(part.sources)], 1)


def test_split_returns_no_held_out_data_for_small_dataset_or_zero_fraction():
    assert make_numbered_episodes([3]).split(0.1)[1] is None and DATA.split(0.0)[1] is None


def test_history_is_clipped_to_episode_start():
    indices = jax.vmap(lambda index: DATA.history(index, 3))(jax.numpy.array([0, 2, 3, 4]))
    assert indices.tolist() == [[0, 0, 0], [0, 1, 2], [3, 3, 3], [3, 3, 4]]


@pytest.mark.parametrize("sizes", [[20, 10_000], [10_000, 20], [5000, 5000], [20, 6000, 6000, 30]])
def test_split_holds_out_no_more_than_the_fraction_of_unequal_episodes(sizes):
    data = Trajectories.from_episodes((np.arange(size), np.ones(size)) for size in sizes)
    training, held_out = data.split(0.05)
    assert 0 < len(held_out.last) <= 0.05 * sum(sizes)
    assert len(training.last) + len(held_out.last) == sum(sizes)
    for part in (training, held_out):
        np.testing.assert_array_equal(np.diff(part.observations[:, 0])[part.sources], 1)


def test_num_episodes_counts_the_episodes_of_chunked_data():
    assert (
        make_numbered_episodes([10, 11]).chunked(3).num_episodes == 6
    )  # one from each of the first 3 rows
