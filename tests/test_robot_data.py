"""robomimic files, LeRobot datasets and episode files whose observations have named parts."""

import json
import shutil
import sys
import tracemalloc

import h5py
import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from recipes.configs.dataset import PRESETS
from recipes.td_aug_dataset import main, resolve_keys
from toolkit.cli import parse_arguments
from toolkit.data import Trajectories, find_observation_layout
from toolkit.errors import InputError
from toolkit.run.datasets import load_with_held_out


def make_episode(index):
    """A random walk of 4 to 6 actions, with an observation before each and after the last."""
    rng = np.random.default_rng(index)
    actions = rng.uniform(-1, 1, (4 + index % 3, 2)).astype(np.float32)
    position = np.vstack([[10 * index, 0], actions]).cumsum(axis=0).astype(np.float32)
    gripper = np.linspace(0, 1, len(position), dtype=np.float32)
    return {"position": position, "gripper": gripper}, actions


EPISODES = [make_episode(index) for index in range(12)]  # "10" sorts before "2" as text


def assert_episodes(data, keys=("gripper", "position"), indices=range(12), has_final_row=False):
    stop = None if has_final_row else -1
    expected = Trajectories.from_episodes(
        (np.column_stack([parts[key] for key in keys])[:stop], actions)
        for parts, actions in (EPISODES[index] for index in indices)
    )
    for name in ("observations", "actions", "last"):
        np.testing.assert_array_equal(getattr(data, name), getattr(expected, name), name)
    assert data.fingerprint() == expected.fingerprint()


def write_robomimic(path, has_successors=True, **masks):
    with h5py.File(path, "w") as file:
        for index, (parts, actions) in enumerate(EPISODES):
            group, count = file.create_group(f"data/demo_{index}"), len(actions)
            group["actions"], group["states"] = actions.astype(float), parts["position"][:-1]
            group["rewards"] = group["dones"] = np.arange(count) >= count - 3  # success states
            frames = np.tile(np.arange(count + 1, dtype=np.uint8).reshape(-1, 1, 1, 1), (8, 8, 3))
            for key, rows in (parts | {"front_image": frames}).items():
                group[f"obs/{key}"] = rows[:-1]
                if has_successors:
                    group[f"next_obs/{key}"] = rows[1:]
        for name, indices in masks.items():
            file[f"mask/{name}"] = np.array([f"demo_{index}" for index in indices], "S")
    return path


def make_frames(index):
    parts, actions = EPISODES[index]
    count = len(actions)
    return pa.table(
        {
            "observation.position": pa.array([*parts["position"][:-1]]),
            "observation.gripper": parts["gripper"][:-1],
            "observation.images.wrist": [{"bytes": b"PNG", "path": "frame.png"}] * count,
            "action": pa.array([*actions], pa.list_(pa.float32(), 2)),
            "next.reward": np.arange(count, dtype=np.float32),
            "next.done": np.arange(count) >= count - 2,
            "episode_index": np.full(count, index),
            "frame_index": np.arange(count),
        }
    )


def write_lerobot(directory, version="v3.0", transform=lambda table: table, features=None):
    tables = [make_frames(index) for index in range(12)]
    files = {f"chunk-{i // 5:03}/episode_{i:06}": table for i, table in enumerate(tables)}
    if version == "v3.0":
        files = {f"chunk-000/file-{i:03}": pa.concat_tables(tables[6 * i :][:6]) for i in (0, 1)}
    for name, table in files.items():
        path = directory / f"data/{name}.parquet"
        path.parent.mkdir(parents=True, exist_ok=True)
        parquet.write_table(transform(table), path, row_group_size=7)
    features = {
        "observation.position": {"dtype": "float32", "shape": [2], "names": {"axes": ["x", "y"]}},
        "observation.gripper": {"dtype": "float32", "shape": [1], "names": None},
        "observation.images.wrist": {"dtype": "image", "shape": [8, 8, 3]},
        "observation.images.top": {"dtype": "video", "shape": [8, 8, 3]},
        "observation.note": {"dtype": "string", "shape": [1]},
        "action": {"dtype": "float32", "shape": [2]},
    } | (features or {})
    features = {key: feature for key, feature in features.items() if feature}
    info = {"codebase_version": version, "total_frames": 60, "features": features}
    (directory / "meta").mkdir()
    (directory / "meta/info.json").write_text(json.dumps(info))
    return directory


def set_column(key, make_values):
    def transform(table):
        others = table.select([name for name in table.column_names if name != key])
        return others.append_column(key, pa.array(make_values(table)))

    return transform


def write_episode_files(directory, suffix=".hdf5", prefix="observations/", action_key="action"):
    for index, (parts, actions) in enumerate(EPISODES):
        encoded_frames = np.zeros((len(actions), 2000), np.uint8)
        arrays = {prefix + key: rows[:-1] for key, rows in parts.items()}
        arrays |= {action_key: actions, f"{prefix}images/top": encoded_frames}
        if suffix == ".npz":
            np.savez(directory / f"episode_{index:02}.npz", **arrays)
        else:
            with h5py.File(directory / f"episode_{index:02}.hdf5", "w") as file:
                file.update(arrays)
    return directory


@pytest.mark.parametrize("has_successors", [True, False])
def test_robomimic_episodes_are_in_numeric_order_and_ignore_dones(has_successors, tmp_path, capsys):
    data = Trajectories.load(write_robomimic(tmp_path / "demos.hdf5", has_successors))
    assert_episodes(data, has_final_row=has_successors)
    assert data.rewards[:4].tolist() == [0, 1, 1, 1] and data.terminated is None
    expected = "obs/gripper [0:1], obs/position [1:3]. Unused: obs/front_image, states"
    assert expected in capsys.readouterr().err


def test_robomimic_drops_filler_successors_and_empty_episodes(tmp_path):
    path = write_robomimic(tmp_path / "demos.hdf5")
    with h5py.File(path, "a") as file:
        for group in file["data"].values():
            for key in ("position", "gripper"):
                group["next_obs"][key][-1] = group["obs"][key][-1]
        del file["data/demo_0"]
        file["data/demo_0/actions"] = np.zeros(0)
    assert_episodes(Trajectories.load(path), indices=range(1, 12))


def test_robomimic_never_reads_unused_images(tmp_path):
    path = write_robomimic(tmp_path / "demos.hdf5")
    with h5py.File(path, "a") as file:
        for group in file["data"].values():
            group.create_dataset("obs/depth", (4, 4096, 4096), "f4", chunks=True)
    tracemalloc.start()
    data = Trajectories.load(path)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert data.sizes == (3, 2) and peak_bytes < 10**7
    with pytest.raises(InputError, match=r"'obs/depth' is float32 .* nor a uint8 frame"):
        Trajectories.load(path, observation_parts=["depth"])
    frames = Trajectories.load(path, observation_parts=["front_image"]).observations
    assert frames.shape == (72, 8, 8, 3) and frames.dtype == np.uint8


def test_robomimic_without_observations_offers_states(tmp_path):
    path = write_robomimic(tmp_path / "demo.hdf5", has_successors=False)
    with h5py.File(path, "a") as file:
        for group in file["data"].values():
            del group["obs"]
    with pytest.raises(InputError, match=r"dataset_states_to_obs.*--observation-keys states"):
        Trajectories.load(path)
    assert_episodes(Trajectories.load(path, observation_parts=["states"]), ["position"])


@pytest.mark.parametrize(
    ("key", "values", "message"),
    [
        ("obs/gripper", None, "no 'obs/gripper' array"),
        ("obs/gripper", np.zeros(9), "different row counts.*'obs/gripper': 9"),
        ("obs/gripper", [0, 0, np.nan, 0], "'obs/gripper' has a NaN .* row 2"),
        ("obs/position", np.zeros((4, 3)), r"'obs/position' is shaped \(3,\), but \(2,\)"),
        ("actions", np.zeros((2, 2)), "4 observations and 2 actions"),
        ("actions", None, "no 'actions' array"),
    ],
)
def test_robomimic_error_names_episode_and_key(key, values, message, tmp_path):
    path = write_robomimic(tmp_path / "demos.hdf5")
    with h5py.File(path, "a") as file:
        del file["data/demo_3"][key]
        if values is not None:
            file["data/demo_3"][key] = values
    with pytest.raises(InputError, match=f"demos.hdf5: data/demo_3: .*{message}"):
        Trajectories.load(path)


@pytest.mark.parametrize(
    ("mask", "training", "validation"),
    [
        (None, range(2, 12), [0, 1]),
        ("train", range(2, 12), [0, 1]),
        ("better", [2, 10], [5]),
        ("better_train", [2, 10], [5]),
    ],
)
def test_load_with_held_out_uses_validation_mask(mask, training, validation, tmp_path):
    masks = {"train": range(2, 12), "valid": [1, 0], "better": [10, 5, 2]}
    path = write_robomimic(
        tmp_path / "d.hdf5", False, **masks, better_train=[10, 2], better_valid=[5]
    )
    data, held_out = load_with_held_out(path, 0.05, observation_parts=["position"], mask=mask)
    assert_episodes(data, ["position"], training)
    assert_episodes(held_out, ["position"], validation)


@pytest.mark.parametrize(
    ("train", "valid", "fraction"),
    [(range(12), [], 0.05), (range(12), [0, 1], 0.05), ([2], [0, 1], 0.05), (range(1, 12), [0], 0)],
    ids=["empty", "overlapping", "incomplete", "no_validation"],
)
def test_load_with_held_out_ignores_unusable_masks(train, valid, fraction, tmp_path):
    path = write_robomimic(tmp_path / "demos.hdf5", train=train, valid=valid)
    counts = [part.num_episodes for part in load_with_held_out(path, fraction) if part]
    assert counts == ([11, 1] if fraction else [12])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mask": "best"}, r"no mask 'best'.*\['stale'\]"),
        ({"mask": "stale"}, r"lacks: \['demo_99'\]"),
        ({"observation_parts": ["pos"]}, r"no numeric part 'pos'.*'obs/position', 'states'\]"),
        ({"observation_parts": ["front_image", "gripper"]}, "image beside other parts"),
        ({"observation_parts": "gripper"}, "must be a sequence"),
        ({"observation_parts": []}, "no array is selected.*obs/gripper"),
    ],
)
def test_invalid_selection_lists_available_keys(arguments, message, tmp_path):
    path = write_robomimic(tmp_path / "demos.hdf5", stale=[1, 99])
    with pytest.raises(InputError, match=message):
        Trajectories.load(path, **arguments)


def test_directory_of_robomimic_files_is_rejected(tmp_path):
    write_robomimic(tmp_path / "low_dim.hdf5")
    with pytest.raises(InputError, match=r"low_dim\.hdf5 is a robomimic dataset"):
        Trajectories.load(tmp_path)
    with pytest.raises(InputError, match="mask='train' requires a robomimic"):
        Trajectories.load(tmp_path, mask="train")


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_lerobot_sorts_rows_and_ignores_images_and_done(version, tmp_path):
    write_lerobot(tmp_path, version, lambda table: table.take(np.arange(len(table))[::-1]))
    (tmp_path / "data/chunk-000/._file-000.parquet").write_bytes(b"\0\5\26\7")
    for path in (tmp_path, tmp_path / "data", tmp_path / "meta/info.json"):
        assert_episodes(data := Trajectories.load(path))
    assert data.rewards[:6].tolist() == [0, 1, 2, 3, 0, 1]
    with pytest.raises(InputError, match=r"not decoded.*observation\.gripper"):
        Trajectories.load(tmp_path, observation_parts=["images.top"])


def test_lerobot_flattens_matrix_and_prefers_exact_key_to_group(tmp_path):
    key = "observation.position.matrix"
    transform = set_column(key, lambda table: [[[1.0, 2.0], [3.0, 4.0]]] * len(table))
    write_lerobot(tmp_path, "v3.0", transform, {key: {"dtype": "float64", "shape": [2, 2]}})
    assert_episodes(Trajectories.load(tmp_path, observation_parts=["position"]), ["position"])
    assert Trajectories.load(tmp_path).observations[7, 3:].tolist() == [1, 2, 3, 4]


def test_lerobot_reads_state_and_actions_columns(tmp_path):
    names = {"observation.position": "state", "action": "actions"}
    features = dict.fromkeys([*names, "observation.gripper"])
    features |= {name: {"dtype": "float32", "shape": [2]} for name in names.values()}
    write_lerobot(tmp_path, "v2.0", lambda table: table.rename_columns(names), features)
    assert_episodes(Trajectories.load(tmp_path), ["position"])


def test_lerobot_splits_episode_at_missing_frame(tmp_path, capsys):
    def drop_frame(table):
        episodes, frames = (table[key].to_numpy() for key in ("episode_index", "frame_index"))
        return table.filter((episodes != 2) | (frames != 2))

    data = Trajectories.load(write_lerobot(tmp_path, transform=drop_frame))
    assert data.num_episodes == 13
    steps = np.diff(data.observations[:, 1:], axis=0)[data.sources]
    np.testing.assert_allclose(steps, np.asarray(data.actions)[data.sources], atol=1e-4)
    messages = capsys.readouterr().err
    assert "1 gaps" in messages and "59 rows" in messages and "total_frames=60" in messages


@pytest.mark.parametrize(
    ("key", "make_values", "message"),
    [
        ("action", lambda t: [[0.0, 0.0], None] * (len(t) // 2), "'action' is null in row 1"),
        ("action", lambda t: [[0.0], [0.0] * 3] * (len(t) // 2), "row 1, or differs in length"),
        ("action", lambda t: ["left"] * len(t), "'action' must hold numbers"),
        ("observation.gripper", lambda t: [0.0, None] * (len(t) // 2), "gripper' has a NaN.*row 1"),
        ("observation.position", lambda t: [[0.0]] * len(t), r"shaped \(1,\), but \(2,\)"),
        ("frame_index", lambda t: 2 * t["frame_index"].to_numpy(), "skips frames after most rows"),
    ],
)
def test_lerobot_error_names_column(key, make_values, message, tmp_path):
    with pytest.raises(InputError, match=message):
        Trajectories.load(write_lerobot(tmp_path, transform=set_column(key, make_values)))


def test_lerobot_error_names_damaged_file(tmp_path):
    directory = write_lerobot(tmp_path) / "data/chunk-000"
    copy = shutil.copy(directory / "file-001.parquet", directory / "file-002.parquet")
    with pytest.raises(InputError, match=r"episode_index 6 .* twice.*file-001.* and .*file-002"):
        Trajectories.load(tmp_path)
    copy.write_bytes(copy.read_bytes()[:-20])
    with pytest.raises(InputError, match=r"file-002\.parquet: .*not a complete Parquet file"):
        Trajectories.load(tmp_path)
    shutil.rmtree(directory)
    with pytest.raises(InputError, match=r"no data/\*/\*\.parquet"):
        Trajectories.load(tmp_path)


def test_lerobot_without_pyarrow_names_extra(tmp_path, monkeypatch):
    write_lerobot(tmp_path)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(InputError, match=r"pyarrow is not installed.*\[lerobot\]"):
        Trajectories.load(tmp_path)


@pytest.mark.parametrize(
    ("suffix", "prefix", "action_key"),
    [
        (".hdf5", "observations/", "action"),
        (".hdf5", "obs/", "actions"),
        (".npz", "observation.", "action"),
    ],
)
def test_episode_files_concatenate_parts_in_order_of_path(suffix, prefix, action_key, tmp_path):
    write_episode_files(tmp_path, suffix, prefix, action_key)
    np.savez(tmp_path / "a_statistics.npz", **{"observations/mean": np.zeros(3)})
    (tmp_path / "meta").mkdir()
    (tmp_path / "meta/info.json").write_text("{}")
    assert_episodes(Trajectories.load(tmp_path))
    keys = ["position", "gripper"]
    assert_episodes(Trajectories.load(tmp_path, observation_parts=keys), keys)


def test_episode_files_without_observation_group_require_keys(tmp_path):
    write_episode_files(tmp_path, ".npz", prefix="")
    with pytest.raises(
        InputError, match=r"episode_00.npz: .*\['gripper', 'images/top', 'position'"
    ):
        Trajectories.load(tmp_path)
    assert_episodes(Trajectories.load(tmp_path, observation_parts=["gripper", "position"]))


def test_episode_files_with_parts_shift_actions_that_led_to_their_row(tmp_path):
    for index, (parts, actions) in enumerate(EPISODES):
        np.savez(tmp_path / f"{index:02}.npz", **parts, action=np.vstack([[0, 0], actions]))
    data = Trajectories.load(tmp_path, observation_parts=["gripper", "position"])
    assert_episodes(data, has_final_row=True)


def test_single_file_and_its_validation_file_use_the_same_parts(tmp_path):
    arrays = {"position": [[0.0, 1], [1, 1], [2, 1]], "gripper": [5.0, 6, 7], "actions": [1, 1, 1]}
    for name in ("data.npz", "data-val.npz"):
        np.savez(tmp_path / name, **arrays, terminals=[0, 0, 1])
    for part in load_with_held_out(tmp_path / "data.npz", 0.05, None, ["position", "gripper"]):
        assert part.observations.tolist() == [[0, 1, 5], [1, 1, 6], [2, 1, 7]]


def test_find_columns_accepts_parts_and_entry_names(tmp_path):
    gripper = {"dtype": "float32", "shape": [1], "names": ["x"]}
    write_lerobot(tmp_path, features={"observation.gripper": gripper})
    layout = find_observation_layout(tmp_path)
    assert layout.find_columns(["position"]) == (1, 2)
    assert layout.find_columns(["y", "gripper.x", "observation.gripper"]) == (2, 0)
    with pytest.raises(InputError, match="several parts have an entry 'x'"):
        layout.find_columns(["x"])
    with pytest.raises(InputError, match=r"no column is named 'z'.*observation\.position\.y"):
        layout.find_columns(["z"])


def parse_options(path, options):
    return parse_arguments(PRESETS, ["smoke", "--data", str(path), *options.split()])


@pytest.mark.parametrize(
    ("options", "goal_columns"),
    [
        ("--goal-keys position", (1, 2)),
        ("--goal-keys position gripper", (0, 1, 2)),
        ("--observation-keys position gripper --goal-keys gripper", (2,)),
        ("--observation-parts position gripper --goal-keys position", (0, 1)),
        ("--goal-columns 1", (1,)),
    ],
)
def test_resolve_keys_sets_goal_columns(options, goal_columns, tmp_path):
    path = write_robomimic(tmp_path / "demos.hdf5")
    assert resolve_keys(parse_options(path, options), path).goal_columns == goal_columns


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("demos.hdf5", "--goal-keys gripper --goal-columns 1", "not both"),
        ("demos.hdf5", "--observation-keys position --goal-keys gripper", "add it to"),
        ("demos.hdf5", "--observation-keys front_image --goal-keys front_image", "no columns"),
        ("flat.npz", "--goal-keys gripper", "pass --goal-columns"),
    ],
)
def test_main_rejects_invalid_goal_keys(name, options, message, tmp_path):
    Trajectories.load(write_robomimic(tmp_path / "demos.hdf5")).save(tmp_path / "flat.npz")
    with pytest.raises(InputError, match=message):
        main(parse_options(tmp_path / name, options))


@pytest.mark.compile_bound
def test_run_resumes_from_the_same_contents_in_another_format(tmp_path, capsys):
    path, run_directory = write_robomimic(tmp_path / "demos.hdf5", False), tmp_path / "run"
    options = f"--out {run_directory} --augment none --policy.steps 10"
    main(parse_options(path, f"{options} --goal-keys position"))
    assert "obs/gripper [0:1], obs/position [1:3]" in capsys.readouterr().out
    saved = json.loads((run_directory / "config.json").read_text())
    assert saved["observation_parts"] == ["obs/gripper", "obs/position"]
    assert saved["goal_columns"] == [1, 2]

    path = write_lerobot(tmp_path / "lerobot")
    assert main(parse_options(path, f"{options} --goal-columns 1 2"))["resumed_from"] == 10
    with pytest.raises(InputError, match=r"other settings.*dataset"):
        main(
            parse_options(path, f"{options} --goal-columns 1 2 --observation-keys position gripper")
        )
