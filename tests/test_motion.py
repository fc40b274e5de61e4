import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from toolkit.data import Motion, load_motion, load_motions
from toolkit.errors import InputError


def make_clip(frame_count=31):
    """Build a clip that moves at 0.5 m/s along x and 1 rad/s about z, with varied joint speeds."""
    times = np.arange(frame_count)[:, None] / 30
    rotations = Rotation.from_rotvec(times * [0, 0, 1]).as_quat()
    return np.hstack([times * [0.5, 0, 0] + [0, 0, 0.8], rotations, times * np.arange(29) / 29])


LINES = [",".join(f"{value:.9f}" for value in row) for row in make_clip()]
HEADER = ",".join(f"column {index}" for index in range(36))


def write_clip(tmp_path, text, encoding="utf-8"):
    (tmp_path / "clip.csv").write_bytes(text.encode(encoding))
    return tmp_path / "clip.csv"


def test_load_motion_returns_mujoco_order_and_velocities(tmp_path):
    motion = load_motion(write_clip(tmp_path, "\n".join(LINES)))
    np.testing.assert_allclose(motion.qpos[:, 3], np.cos(np.arange(31) / 60), atol=1e-8)
    for variant in (motion, motion.resample(50)):
        expected = np.hstack([0.5, 0, 0, 0, 0, 1, np.arange(29) / 29])
        np.testing.assert_allclose(
            variant.qvel, np.tile(expected, (int(variant.rate) + 1, 1)), atol=1e-5
        )


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    st.integers(2, 31),
    st.sampled_from(["", "\ufeff"]),
    st.sampled_from([[], [HEADER]]),
    st.sampled_from(["\n", "\r\n"]),
    st.integers(0, 3),
)
def test_load_motion_reads_every_frame_for_each_text_format(
    tmp_path_factory, frame_count, byte_order_mark, header, line_ending, blank_line_count
):
    text = (
        byte_order_mark
        + line_ending.join(header + LINES[:frame_count])
        + line_ending * blank_line_count
    )
    motion = load_motion(write_clip(tmp_path_factory.mktemp("clip"), text))
    expected = make_clip(frame_count)[:, [0, 1, 2, 6, 3, 4, 5, *range(7, 36)]]
    np.testing.assert_allclose(motion.qpos, expected, atol=1e-8)


def test_qvel_angular_velocity_is_in_root_frame():
    rotations = Rotation.from_rotvec([np.pi / 2, 0, 0]) * Rotation.from_rotvec(
        [[0, 0, 0], [0, 0, 0.1]]
    )
    motion = Motion(np.hstack([np.zeros((2, 3)), rotations.as_quat(scalar_first=True)]), 10.0)
    np.testing.assert_allclose(motion.qvel[0, 3:], [0, 0, 1], atol=1e-9)


@pytest.mark.parametrize(
    "text",
    [
        "\n".join([HEADER, *LINES]),
        "\n".join([",".join(map(str, range(36))), *LINES]),
        "\r\n".join(LINES) + "\r\n",
        "\ufeff" + "\n".join(LINES),
        "\ufeff" + "\r\n".join([HEADER, *LINES, "", " ", "," * 35, ""]),
        "\n".join(LINES).replace(",", ", "),
        "\n".join(line + "," for line in ["sep=", "A dance", HEADER, ",".join("m" * 36), *LINES]),
    ],
    ids=["header", "numbered", "crlf", "bom", "all", "spaces", "preamble"],
)
def test_load_motion_ignores_headers_and_whitespace(tmp_path, text):
    expected = load_motion(write_clip(tmp_path, "\n".join(LINES)))
    np.testing.assert_array_equal(load_motion(write_clip(tmp_path, text)).qpos, expected.qpos)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([line + ",0" for line in LINES], "line 1 has 37 comma-separated columns.*has 36"),
        ([*LINES[:5], LINES[5][:30]], "line 6 has 3 "),
        ([LINES[0].replace("0.8", "x"), *LINES], "line 1 has a value that is not a finite number"),
        ([HEADER, *LINES[:2], LINES[2].replace("0.800000000", "nan")], "line 4 has a value"),
        ([LINES[0], ",".join(["0"] * 36)], "line 2 has no unit quaternion"),
        ([LINES[0], LINES[1] + "e4"], "line 2 has an angle too large for radians"),
        ([HEADER], "at least two frames"),
    ],
)
def test_load_motion_error_names_file_and_line(tmp_path, lines, message):
    with pytest.raises(InputError, match=f"clip.csv: .*{message}"):
        load_motion(write_clip(tmp_path, "\n".join(lines)))


def test_load_motions_reads_directory_and_rejects_invalid_paths(tmp_path):
    with pytest.raises(InputError, match="holds no CSV file"):
        load_motions(tmp_path)
    for name, count in (("b.csv", 5), ("a.CSV", 9), ("._a.csv", 0), ("notes.txt", 0)):
        (tmp_path / name).write_text("\n".join(LINES[:count]))
    assert [len(motion.qpos) for motion in load_motions(tmp_path)] == [9, 5]
    with pytest.raises(InputError, match="No such file"):
        load_motions(tmp_path / "missing.csv")
    with pytest.raises(InputError, match="not UTF-8"):
        load_motion(write_clip(tmp_path, "\n".join(LINES), "utf-16"))


EXPECTED = make_clip()[:, [0, 1, 2, 6, 3, 4, 5, *range(7, 36)]]
JOINTS = [f"limb_{index}_joint" for index in range(29)]


def format_table(table, header=(), delimiter=",", decimal="."):
    rows = [[f"{value:.9f}".replace(".", decimal) for value in row] for row in table]
    return "\n".join(delimiter.join(row) for row in [header, *rows] if row)


@pytest.mark.parametrize("name", ["q{}", "root_quat_{}", "world.rot.{}", "{}_rot", "Q{}"])
@pytest.mark.parametrize("order", ["wxyz", "xyzw"])
def test_header_sets_the_quaternion_order(name, order, tmp_path):
    header = ["x", "y", "z", *map(name.format, order), *JOINTS]
    text = format_table(EXPECTED if order == "wxyz" else make_clip(), header)
    np.testing.assert_allclose(load_motion(write_clip(tmp_path, text)).qpos, EXPECTED, atol=1e-8)


def test_load_motion_rejects_scalar_first_quaternions_without_header(tmp_path):
    with pytest.raises(InputError, match="read as w, x, y, z"):
        load_motion(write_clip(tmp_path, format_table(EXPECTED)))


@pytest.mark.parametrize("name", ["{}", "dof_pos_{}", "{} (rad)", "g1/{}.position"])
def test_header_sets_the_joint_order(name, tmp_path):
    header = ["frame", "x", "y", "z", "qx", "qy", "qz", "qw", *map(name.format, JOINTS[::-1])]
    table = np.column_stack([np.arange(31), make_clip()[:, :7], make_clip()[:, :6:-1]])
    motion = load_motion(write_clip(tmp_path, format_table(table, header)), JOINTS)
    np.testing.assert_allclose(motion.qpos, EXPECTED, atol=1e-8)


@pytest.mark.parametrize("unit", [1, 100, 1000])
@pytest.mark.parametrize(("delimiter", "decimal"), [(";", "."), (";", ","), ("\t", ".")])
def test_delimiters_and_length_units_give_the_same_clip(unit, delimiter, decimal, tmp_path):
    text = format_table(make_clip() * np.repeat([unit, 1], [3, 33]), (), delimiter, decimal)
    np.testing.assert_allclose(load_motion(write_clip(tmp_path, text)).qpos, EXPECTED, atol=1e-8)


def test_load_motion_rejects_unknown_length_unit(tmp_path):
    with pytest.raises(InputError, match="unit is unclear"):
        load_motion(
            write_clip(tmp_path, format_table(make_clip() * np.repeat([39.37, 1], [3, 33])))
        )


def test_rate_sets_the_speed(tmp_path):
    motion = load_motion(write_clip(tmp_path, format_table(make_clip())), rate=60)
    np.testing.assert_allclose(motion.qvel[:, 0], 1.0, atol=1e-6)
