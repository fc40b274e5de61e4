"""No reset becomes a transition, and no transition is classified as a reset."""

import numpy as np
import pytest
from helpers import assert_identical

from toolkit.data import Trajectories, split_into_trials
from toolkit.envs import Maze, PointMaze, collect_stitch
from toolkit.errors import InputError


def make_random_walks(lengths, seed=0):
    """Build episodes with distant starts, in which each action is added to the observation."""
    rng = np.random.default_rng(seed)
    actions = [rng.uniform(-1, 1, (length, 2)).astype("f4") for length in lengths]
    observations = [np.float32(x.cumsum(axis=0) - x + rng.normal(0, 50, (1, 2))) for x in actions]
    ends = np.isin(np.arange(sum(lengths)), np.cumsum(lengths) - 1)
    return {"observations": np.vstack(observations), "actions": np.vstack(actions)}, ends


FIXED, FIXED_ENDS = make_random_walks([50] * 10)
LENGTHS = np.random.default_rng(1).integers(20, 60, 40)
VARIED, VARIED_ENDS = make_random_walks(LENGTHS)
INDICES = np.arange(500)


def save_and_load(directory, arrays):
    np.savez(directory / "data.npz", **arrays)
    return Trajectories.load(directory / "data.npz")


def assert_transitions_follow_actions(data, episode_count):
    steps = np.diff(data.observations, axis=0)[data.sources]
    np.testing.assert_allclose(steps, data.actions[data.sources], atol=1e-3)
    assert data.num_episodes == episode_count


@pytest.mark.parametrize(
    "flags",
    [
        *({key: VARIED_ENDS} for key in ("truncated", "done", "timeout", "terminated", "is_last")),
        *({key: np.roll(VARIED_ENDS, 1)} for key in ("episode_starts", "is_first")),
        {"episode_ends": LENGTHS.cumsum()},
        {"episode_ends": LENGTHS.cumsum() - 1},
        {"episode_starts": LENGTHS.cumsum() - LENGTHS},
        {"episode_lengths": LENGTHS},
        {"episode_id": np.repeat(np.arange(40), LENGTHS)},
        {"done": VARIED_ENDS, "timeout": 1000},
        {"episode_lengths": LENGTHS - 1},
        {"terminals": VARIED_ENDS, "termination": np.array(["fell"] * 40), "episode_id": [{}]},
        {"terminals": VARIED_ENDS & (VARIED_ENDS.cumsum() % 6 != 3)},
        *({"timeouts": np.roll(VARIED_ENDS, shift)} for shift in (-2, -1, 1, 2)),
        {"timeouts": VARIED_ENDS & (VARIED_ENDS.cumsum() % 2 == 0)},
    ],
    ids=lambda flags: "+".join(flags),
)
def test_load_reads_episode_ends_from_each_flag_format(flags, tmp_path):
    data = save_and_load(tmp_path, VARIED | {"terminals": np.zeros_like(VARIED_ENDS)} | flags)
    np.testing.assert_array_equal(data.terminals, VARIED_ENDS)


@pytest.mark.parametrize(
    "flags",
    [
        {"terminals": INDICES % 50 >= 30, "timeouts": FIXED_ENDS},
        {"terminals": (INDICES % 50 >= 10) & (INDICES % 50 < 30), "timeouts": FIXED_ENDS},
        {"terminals": INDICES % 50 >= 30},
        {"terminals": INDICES % 50 >= 30, "timeouts": INDICES % 49 == 48},
        {"timeouts": INDICES % 51 == 50},
        {"terminals": INDICES < 0},
        {"terminals": INDICES == 249},
    ],
    ids=["at_goal", "past_goal", "absorbing", "antmaze", "late", "unflagged", "one_flag"],
)
@pytest.mark.parametrize("successors", [None, "exact", "next_row"])
def test_load_detects_time_limits_with_any_flags(flags, successors, tmp_path):
    observations, actions = FIXED.values()
    stored = {"exact": observations + actions, "next_row": np.roll(observations, -1, axis=0)}
    extra = {"next_observations": stored[successors]} if successors else {}
    data = save_and_load(tmp_path, FIXED | flags | extra)
    assert_transitions_follow_actions(data, 10)
    assert data.num_transitions == (500 if successors == "exact" else 490)


def test_load_rejects_unflagged_resets_of_unequal_episodes(tmp_path):
    with pytest.raises(InputError, match=f"jumps after row {LENGTHS[0] - 1} "):
        save_and_load(tmp_path, VARIED | {"terminals": np.zeros_like(VARIED_ENDS)})
    exact = Trajectories.from_arrays(**VARIED, terminals=np.zeros_like(VARIED_ENDS))
    exact.save(tmp_path / "exact.npz")
    assert_identical(Trajectories.load(tmp_path / "exact.npz"), exact)


@pytest.mark.parametrize("convert", [np.float64, np.float16, lambda x: x.round(3)])
def test_load_does_not_split_at_rounded_successors(convert, tmp_path):
    successors = convert(FIXED["observations"].astype(float) + FIXED["actions"])
    data = save_and_load(
        tmp_path, FIXED | {"terminals": FIXED_ENDS, "next_observations": successors}
    )
    assert (data.num_episodes, data.num_transitions) == (10, 500)


@pytest.mark.parametrize("row_count", [2000, 50_000])
def test_load_keeps_teleports_as_transitions(row_count, tmp_path, key):
    data = collect_stitch(PointMaze(Maze.load("teleport")), row_count, key=key)
    arrays = {name: getattr(data, name) for name in ("observations", "actions", "terminals")}
    assert_identical(save_and_load(tmp_path, arrays), data)


@pytest.mark.parametrize("has_resets", [False, True])
def test_load_keeps_wrapped_angles_and_switches_as_transitions(has_resets, tmp_path):
    rng, ends = np.random.default_rng(0), np.arange(8000) % 200 == 199
    speeds = 0.1 + 0.05 * np.sin(np.cumsum(rng.normal(0, 0.1, 8000)))
    angles = speeds.cumsum() + has_resets * rng.uniform(0, 7, 40).repeat(200)
    observations = np.column_stack([angles % (2 * np.pi), speeds, np.arange(8000) % 200 > 120])
    data = save_and_load(
        tmp_path, {"observations": observations, "actions": speeds, "timeouts": ends}
    )
    np.testing.assert_array_equal(data.terminals, ends)


def test_load_keeps_periodic_positions_as_transitions(tmp_path):
    arrays, ends = make_random_walks([300] * 40)
    arrays["observations"] %= 25
    np.testing.assert_array_equal(
        save_and_load(tmp_path, arrays | {"terminals": ends}).terminals, ends
    )


def test_load_keeps_flags_at_pauses_of_continuous_recording(tmp_path):
    actions = np.tile([1.0, 1.0, 1.0, *[0.6] * 16, 0.1], 30)
    ends = np.arange(600) % 20 == 19
    data = save_and_load(
        tmp_path, {"observations": actions.cumsum() - actions, "actions": actions, "done": ends}
    )
    np.testing.assert_array_equal(data.terminals, ends)


def test_load_keeps_impacts_as_transitions(tmp_path):
    rng, rows = np.random.default_rng(0), []
    for _ in range(40):
        position, velocity = rng.uniform(-0.7, 0.7, 2), rng.normal(0, 0.04, 2)
        for action in rng.uniform(-1, 1, (200, 2)):
            rows.append([*position, *velocity, *action])
            position, velocity = position + velocity, velocity + 0.002 * action
            if position @ position > 1 and position @ velocity > 0:  # a round wall
                velocity -= 2 * (velocity @ position) * position / (position @ position)
    table, ends = np.array(rows), np.arange(8000) % 200 == 199
    arrays = {"observations": table[:, :4], "actions": table[:, 4:], "terminals": ends}
    np.testing.assert_array_equal(save_and_load(tmp_path, arrays).terminals, ends)


def test_load_excludes_padding_from_transitions(tmp_path):
    observations = FIXED["observations"] * (INDICES % 50 < 30)[:, None]
    data = save_and_load(
        tmp_path, FIXED | {"observations": observations, "terminals": INDICES % 50 >= 29}
    )
    assert data.num_transitions == 10 * 29


def test_load_treats_nan_actions_on_last_rows_as_padding(tmp_path):
    actions = np.where(FIXED_ENDS[:, None], np.nan, FIXED["actions"])
    data = save_and_load(tmp_path, FIXED | {"actions": actions, "terminals": FIXED_ENDS})
    assert_transitions_follow_actions(data, 10)
    assert np.isfinite(data.actions).all()


@pytest.mark.parametrize(
    ("flags", "terminated"),
    [
        ({"truncated": FIXED_ENDS}, INDICES < 0),
        ({"terminated": FIXED_ENDS}, FIXED_ENDS),
        ({"done": FIXED_ENDS}, INDICES < 0),
        ({"done": FIXED_ENDS, "timeouts": FIXED_ENDS & (INDICES > 49)}, INDICES == 49),
        ({"episode_starts": np.roll(FIXED_ENDS, 1)}, INDICES < 0),
        ({"timeouts": np.roll(FIXED_ENDS, -1)}, INDICES < 0),
    ],
)
def test_as_trials_reads_each_flag_format(flags, terminated):
    successors = FIXED["observations"].astype(float) + FIXED["actions"]
    steps = split_into_trials(
        FIXED | flags | {"rewards": INDICES, "next_observations": successors}, 100, 50
    )
    np.testing.assert_array_equal(steps.reset[:, 1:].ravel()[:-1], FIXED_ENDS[:-1])
    np.testing.assert_array_equal(steps.terminated[:, 1:].ravel(), terminated)


def write_episodes(directory, name, keys, align_actions):
    observations, actions = (np.split(array, 10) for array in FIXED.values())
    for index, episode in enumerate(zip(observations, map(align_actions, actions), strict=True)):
        path = directory / name.format(index)
        path.parent.mkdir(exist_ok=True)
        with path.open("wb") as stream:
            np.savez(stream, **dict(zip(keys, episode, strict=True)))


def shift_as_exorl(actions):
    return np.vstack([[0, 0], actions[:-1]])


@pytest.mark.parametrize("name", ["{}.npz", "episode_{:06}_49.npz", "part {}/data.NPZ"])
@pytest.mark.parametrize(
    ("keys", "align_actions"),
    [
        (("observation", "action"), shift_as_exorl),
        (("observation", "action"), lambda actions: actions),
        (("observation", "action"), lambda actions: actions[:-1]),
        (("observation", "action"), lambda actions: np.vstack([actions[:-1], [0, 0]])),
        (("observations", "actions"), lambda actions: actions),
    ],
    ids=["exorl", "aligned", "no_last_action", "padded_last_action", "plural"],
)
def test_load_detects_action_alignment_of_episode_files(name, keys, align_actions, tmp_path):
    write_episodes(tmp_path, name, keys, align_actions)
    for metadata in ("._0.npz", ".DS_Store", "__MACOSX/0.npz", "notes.txt", "metadata.json"):
        (tmp_path / metadata).parent.mkdir(exist_ok=True)
        (tmp_path / metadata).write_bytes(b"\0\5\26\7")
    assert_transitions_follow_actions(Trajectories.load(tmp_path), 10)


def test_load_rejects_episode_files_of_ambiguous_alignment_or_format(tmp_path):
    write_episodes(tmp_path, "e{}.npz", ("observation", "action"), lambda x: np.roll(x, 1, axis=0))
    with pytest.raises(InputError, match="do not show whether"):
        Trajectories.load(tmp_path)
    (tmp_path / "e10.pkl").touch()
    with pytest.raises(InputError, match=r"e10\.pkl is named like an episode"):
        Trajectories.load(tmp_path)


def test_load_does_not_shift_smooth_actions_that_start_at_zero(tmp_path):
    for index, speeds in enumerate(np.random.default_rng(0).uniform(0.05, 0.2, (5, 2))):
        actions = np.sin(np.outer(np.arange(50), speeds))
        observations = actions.cumsum(axis=0) - actions
        np.savez(tmp_path / f"demo_{index}.npz", observation=observations, action=actions)
    assert_transitions_follow_actions(Trajectories.load(tmp_path), 5)


@pytest.mark.parametrize("suffix", ["s", ""])
def test_load_reads_multi_episode_files_and_ignores_other_files(suffix, tmp_path):
    np.savez(tmp_path / "statistics.npz", mean=np.zeros(2))
    (tmp_path / "shard7.mp4").touch()
    for index, part in enumerate(np.split(INDICES, 2)):
        arrays = {key[:-1] + suffix: array[part] for key, array in FIXED.items()}
        np.savez(tmp_path / f"shard{index}.npz", **arrays, done=FIXED_ENDS[part])
    (tmp_path / "run/checkpoints").mkdir(parents=True)
    (tmp_path / "run/config.json").touch()
    np.savez(tmp_path / "run/dataset.npz", **FIXED, terminals=FIXED_ENDS)
    assert_transitions_follow_actions(Trajectories.load(tmp_path), 10)


def test_as_trials_replaces_successors_stored_after_reset():
    successors = np.roll(FIXED["observations"], -1, axis=0)
    arrays = FIXED | {"rewards": INDICES, "next_observations": successors, "timeouts": FIXED_ENDS}
    steps = split_into_trials(arrays, 100)
    assert abs(steps.final_observation[:, 1:] - steps.observation[:, :-1]).max() <= 1.001
