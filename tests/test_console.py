"""The `successor-toolkit` command, the import dependencies, and the wheel."""

import json
import os
import pkgutil
import shutil
import subprocess
import sys
from dataclasses import fields, is_dataclass
from importlib import import_module
from pathlib import Path

import jax
import numpy as np
import pytest
from matplotlib.image import imread
from tyro._docstrings import get_field_docstring
from walks import CONFIG, make_stage, read_files

import toolkit
from recipes import console, metabfm, pretrained, td_aug, zero_shot
from toolkit.errors import InputError
from toolkit.run import Run, Seeds, fingerprint_arrays, read_config

ROOT = Path(__file__).parents[1]
RECIPES = sorted(
    {path.stem for path in ROOT.glob("recipes/*.py")} - {"__init__", "console", "domain_features"}
)


@pytest.fixture
def run_command(monkeypatch, capsys, tmp_path):
    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["successor-toolkit", *map(str, arguments)])
        capsys.readouterr()
        console.main()
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    return call


def test_console_lists_recipes_and_rejects_unknown_names(run_command):
    listed = [line.split()[0] for line in run_command().splitlines() if line.startswith("  ")]
    assert listed == [*RECIPES, "compare", "export"]
    with pytest.raises(SystemExit, match=r"unknown name 'td_aug'.*td_aug_pointmaze"):
        run_command("td_aug")


@pytest.mark.parametrize("name", sorted({*RECIPES} - {"hilp"}))  # its one file imports JAX
def test_help_explains_every_option_without_loading_jax(name):
    def assert_documented(config):
        for field in fields(config):
            if is_dataclass(value := getattr(config, field.name)):
                assert_documented(value)
            elif "Suppress" not in repr(field.type):
                assert get_field_docstring(type(config), field.name, ()), field.name

    assert_documented(import_module(f"recipes.{name}").PRESETS["quick"])
    arguments = [sys.executable, "-X", "importtime", "-c", "from recipes.console import *; main()"]
    process = subprocess.run([*arguments, name, "--help"], capture_output=True, text=True)
    assert process.returncode == 0 and "--evaluate-only" in process.stdout
    assert " jax\n" not in process.stderr and " tyro\n" in process.stderr


def test_blocks_load_no_simulator_plotting_or_checkpoint_library():
    names = {module.name for module in pkgutil.iter_modules(toolkit.__path__)}
    imports = "; ".join(f"import toolkit.{name}" for name in names - {"envs", "run"})
    script = f"{imports}; import sys; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    heavy = {"gymnax", "gymnasium", "mujoco", "brax", "ogbench", "matplotlib", "orbax"}
    assert "toolkit.sf" in loaded and not loaded & heavy


def test_compare_pools_seeds_and_separates_different_settings(run_command):
    def finish_run(run, score):
        run.train("walk", make_stage(5))
        run.report({"success": score, "curves": {"test": {"return": [0, 10 * score]}}})

    with Seeds("pair", CONFIG | {"seed": 0}, count=2) as seeds:
        for seed, run in seeds.runs.items():
            finish_run(run, 1.0 + seed)
    for run_directory, change, score in (("third", {"seed": 2}, 3.0), ("a|$b$", {"rate": 1}, 7.0)):
        with Run(run_directory, CONFIG | change) as run:
            finish_run(run, score)
    shutil.copytree("third", "copy")
    assert run_command("compare", "pair", "a|$b$", "third", "copy").splitlines()[:5] == [
        r"|  | pair | a\|$b$ |",
        "| --- | --- | --- |",
        "| seeds | 3 | 1 |",
        "| success | 2 ± 2.5 | 7 |",
        "| curves.test.return | 20 ± 25 | 70 |",
    ]
    output = run_command("compare", "pair", "third")
    assert "pair pools the seeds in pair/seed0, pair/seed1, third" in output
    assert imread("comparison.png").std() > 0.05
    assert "success" not in run_command("compare", "pair", "--only", "return")
    with pytest.raises(SystemExit, match="nowhere is not a run directory"):
        run_command("compare", "nowhere")


@pytest.mark.parametrize(
    ("name", "load"),
    [
        ("td_aug", td_aug.load_policy),
        ("metabfm", metabfm.load_agent),
        ("zero_shot", zero_shot.load_agent),
    ],
)
def test_exported_model_matches_run(name, load, run_command):
    run_directory = ROOT / "tests/format_1" / name
    run_command("export", run_directory, "small")
    np.testing.assert_equal(
        *(jax.device_get(jax.tree.leaves(load(path))) for path in (run_directory, "small"))
    )
    assert not any(bytes(Path.cwd()) in content for content in read_files(Path("small")).values())
    with pytest.raises(SystemExit, match="small exists already"):
        run_command("export", run_directory, "small")


def test_compare_pools_no_runs_that_differ_in_more_than_the_seed(run_command):
    runs = {"a": (0, 0, 0.9), "b": (0, 0, 0.1), "c": (1, 0, 0.5), "other_data": (2, 1, 0.7)}
    for name, (seed, data, success) in runs.items():
        with Run(name, {"seed": seed}) as run:
            run.check_inputs(lambda data=data: {"data": fingerprint_arrays(data)})
            run.report({"success": success})
    assert "| success | 0.9 | 0.1 | 0.5 |" in run_command("compare", "a", "b", "c")
    assert "| success | 0.9 | 0.7 |" in run_command("compare", "a", "other_data")


@pytest.mark.parametrize("source", [pretrained.MAZE, pretrained.WIND, None])
def test_run_rejects_exported_model_directory_and_modifies_no_file(source, run_command):
    if source is None:
        run_command("export", ROOT / "tests/format_1/zero_shot", "model")
    else:
        shutil.copytree(source, "model")
    before = read_files(Path("model"))
    with pytest.raises(InputError, match="holds an exported model"):
        Run("model", read_config("model"))
    assert read_files(Path("model")) == before


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
@pytest.mark.parametrize(
    ("arguments", "expected"), [([], "compare"), (["td_aug_dataset", "--help"], "gamma")]
)
def test_help_prints_on_a_console_without_greek_letters(encoding, arguments, expected):
    command = [sys.executable, "-c", "from recipes.console import main; main()", *arguments]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": encoding})
    assert expected in output.decode(encoding) and b"\\u" not in output


@pytest.mark.slow
def test_wheel_runs_pointmaze_recipe_in_new_environment(tmp_path):
    def run_subprocess(*arguments):
        subprocess.run(arguments, check=True, cwd=tmp_path)

    uv = Path(sys.executable).with_name("uv")
    run_subprocess(uv, "build", "--quiet", "--wheel", "--out-dir", tmp_path, ROOT)
    run_subprocess(uv, "venv", "--quiet", "--python", sys.executable, "new")
    run_subprocess(uv, "pip", "install", "--quiet", "--python", "new", *tmp_path.glob("*.whl"))
    assert list(tmp_path.glob("new/lib/*/site-packages/toolkit/py.typed"))
    job = tmp_path / "new/bin/successor-toolkit", "td_aug_pointmaze", "smoke", "--out", "run"
    run_subprocess(*job)
    results = json.loads((tmp_path / "run/results.json").read_text())
    config = (tmp_path / "run/config.json").read_text()
    run_subprocess(*job, "--evaluate-only", "--policy.steps", "1000")
    assert (tmp_path / "run/config.json").read_text() == config
    assert json.loads((tmp_path / "run/results.json").read_text()) == results | {
        "resumed_from": 400
    }
