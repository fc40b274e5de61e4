import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from toolkit.envs import Maze
from toolkit.errors import InputError

U_SHAPED_MAP = "#####\n#...#\n###.#\n#...#\n#####\n"


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(0, 2**31), st.sampled_from([",", " ", "\t", ";"]), st.sampled_from(["%d", "%e"]))
def test_load_reads_any_numeric_wall_table(tmp_path_factory, seed, delimiter, number_format):
    rng = np.random.default_rng(seed)
    walls = np.pad(rng.random(rng.integers(2, 7, 2)) < 0.3, 1, constant_values=True)
    walls[1, 1:3] = False
    path = tmp_path_factory.mktemp("maze") / "map.csv"
    np.savetxt(
        path, walls, number_format, delimiter, rng.choice(["\n", "\r\n"]), encoding="utf-8-sig"
    )
    np.testing.assert_array_equal(Maze.load(path).walls, walls)


def test_distances_follow_paths_around_walls():
    maze = Maze.parse(U_SHAPED_MAP)
    assert maze.distances[maze.index[1, 1], maze.index[3, 1]] == 6


@pytest.mark.parametrize(
    "text",
    [
        U_SHAPED_MAP.replace("\n", "\r\n"),
        "\ufeff" + U_SHAPED_MAP,
        "\n" + U_SHAPED_MAP.replace("\n", "  \n\n"),
        U_SHAPED_MAP.replace("#", "1,").replace(".", "0,"),
        U_SHAPED_MAP.replace(".", "0.000e+00 ").replace("#", "1.000e+00 "),
        U_SHAPED_MAP.replace("#", "1 ").replace(".", "0 "),
    ],
)
def test_load_returns_same_maze_for_each_text_format(text, tmp_path):
    (tmp_path / "map.txt").write_bytes(text.encode())
    assert Maze.load(tmp_path / "map.txt") == Maze.parse(U_SHAPED_MAP)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        (U_SHAPED_MAP.replace("###.#", "###o#"), "row 3 has 'o'"),
        (U_SHAPED_MAP.replace(".", " "), "row 2 has 2 cells"),
        (U_SHAPED_MAP.replace("###.#", "###.."), "row 3 has a gap"),
        (U_SHAPED_MAP.replace("###.#", "###T#"), "needs an exit"),
        ("###\n#.#\n###", "two neighbouring"),
        ("###\n###", "two neighbouring"),
        (("#" * 70 + "\n") * 70, "limit is 4096"),
    ],
    ids=range(8),
)
def test_load_error_names_file_and_cause(text, message, tmp_path):
    (tmp_path / "map.txt").write_text(text)
    with pytest.raises(InputError, match=f"map.txt.*{message}"):
        Maze.load(tmp_path / "map.txt")


@pytest.mark.parametrize("name", ["medium", "large", "giant", "teleport"])
def test_far_tasks_are_distant_and_splits_are_disjoint(name):
    maze = Maze.load(name)
    splits = [maze.far_tasks("validation"), maze.far_tasks("test")]
    for tasks in splits:
        start, goal = maze.index[tasks[..., 0], tasks[..., 1]].T
        assert len(tasks) > 100
        assert maze.distances[start, goal].min() >= maze.distances.max() / 2
    all_tasks = np.concatenate([*splits, maze.tasks, maze.tasks[:, ::-1]])
    assert len(np.unique(all_tasks, axis=0)) == len(all_tasks)


def test_far_tasks_are_nonempty_on_smallest_map():
    maze = Maze.parse("####\n#..#\n####")
    assert sorted(maze.far_tasks("test").tolist()) == [[[1, 1], [1, 2]], [[1, 2], [1, 1]]]
