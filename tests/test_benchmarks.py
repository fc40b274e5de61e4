import json
import shutil
from dataclasses import replace
from itertools import product

import jax
import pytest

from benchmarks import adaptation, colorgrid, horizons, pointmaze, speed, stitching

pytestmark = pytest.mark.compile_bound


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the baselines are for CPUs")
def test_speed_scales_the_baseline_by_the_matrix_rate(tmp_path):
    speed.main(tmp_path / "speed.json", only=("posterior",))
    row = json.loads((tmp_path / "speed.json").read_text())["posterior_update"]
    assert {"ms", "compile_s", "parameters", "batch"} < set(row)
    assert row["reference_ms"] == pytest.approx(0.14 * 500 / row["matrix_gflops"], rel=2e-3)
    assert row["speedup"] == pytest.approx(row["reference_ms"] / row["ms"], rel=2e-3)


def test_pointmaze_table_reuses_finished_runs(tmp_path, capsys):
    for seed, success in enumerate([0.5, 1.0]):
        scores = dict.fromkeys(pointmaze.COLUMNS, success)
        (tmp_path / f"quick-giant-mc-seed{seed}.json").write_text(json.dumps(scores))
    pointmaze.main(mazes=("giant",), augments=("mc",), seeds=(0, 1), out=tmp_path)
    assert "| giant | mc | 75.0 ± 317.7 (50.0, 100.0) |" in capsys.readouterr().out


def test_stitching_table_averages_each_task_over_seeds(tmp_path, capsys):
    for seed, tasks in enumerate([[1, 0.5, 0, 0, 0], [1, 1, 0.5, 0, 0]]):
        scores = {"success": sum(tasks) / 5, "task_success": tasks}
        (tmp_path / f"full-cube-double-stitch-none-seed{seed}.json").write_text(json.dumps(scores))
    stitching.main(preset="full", augments=("none",), seeds=(0, 1), out=tmp_path)
    assert "| none | 40.0 ± 127.1 (30.0, 50.0) | 100, 75, 25, 0, 0 |" in capsys.readouterr().out


def test_adaptation_table_averages_seeds_and_last_episodes(tmp_path, capsys):
    for seed in (0, 1):
        curves = {
            "ood": {"zero_shot": {"success": [0.1 * (episode + seed) for episode in range(7)]}}
        }
        path = tmp_path / f"quick-wind-metabfm-seed{seed}.json"
        path.write_text(json.dumps({"curves": curves}))
    adaptation.main(seeds=(0, 1), late=5, out=tmp_path)
    assert "| success 0.05 → 0.25 → 0.45 (0.40, 0.50) |" in capsys.readouterr().out


def test_colorgrid_figures_reuse_runs_and_settings_are_distinct(tmp_path, capsys):
    figures = colorgrid.define_figures().values()
    lines = [line for figure in figures for panel in figure.values() for line in panel.values()]
    settings, base = {setting for setting, _, _ in lines}, colorgrid.PRESETS["quick"]
    configs = {
        setting.make_config(base, setting.pretrained and tmp_path / setting.name)
        for setting in settings
    }
    assert (
        len(configs)
        == len({setting.name for setting in settings})
        == len(settings)
        < len(lines) / 2
    )
    for setting, seed in product(settings, (0, 1)):
        curve = {"normalized_return": [seed, setting.offline]}
        curves = {split: {mode: curve for _, _, mode in lines} for split in ("train", "test")}
        (tmp_path / f"quick-9-seed{seed}-{setting.name}.json").write_text(json.dumps(curves))
    colorgrid.main(steps=9, seeds=(0, 1), out=tmp_path)
    printed = capsys.readouterr().out
    assert "| offline, test | 0.50 → 1.00 |" in printed and len(printed.splitlines()) == len(lines)
    assert "| online, test | 0.50 → 0.00 |" in printed and len([*tmp_path.glob("*.png")]) == 7


@pytest.mark.slow
def test_colorgrid_evaluate_setting_covers_each_schedule(tmp_path):
    base = replace(colorgrid.PRESETS["smoke"], steps=2, episodes=2)
    curves = colorgrid.evaluate_setting(colorgrid.Setting("metabfm", rewards=1), base, tmp_path)
    for name in colorgrid.SCHEDULES:
        first, second = curves["test"][name]["cells_visited"]
        assert 1 / 9 <= first <= second <= 1


@pytest.mark.slow
def test_horizons_main_measures_each_model_and_resumes(tmp_path, capsys):
    for _ in range(2):
        horizons.main("smoke", "medium", (100,), out=tmp_path, runs=tmp_path / "models")
        shutil.rmtree(tmp_path / "models", ignore_errors=True)
    lines = capsys.readouterr().out.splitlines()
    distances = [float(line.split("|")[2]) for line in lines[2:6]]
    assert lines[:6] == lines[6:] and all(1 < value < 30 for value in distances)
    assert (tmp_path / "smoke-medium.png").exists()
