"""The examples import only public names, and learn."""

import ast
import runpy
from importlib import import_module
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


def run_example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"]()


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_example_imports_only_public_names(path):
    source = path.read_text("utf-8")
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("toolkit"):
            assert node.module.count(".") == 1
            module = import_module(node.module)
            public = getattr(module, "__all__", [n for n in vars(module) if n[0] != "_"])
            assert {alias.name for alias in node.names} <= set(public)


def test_bandit_regret_converges_to_zero():
    regret = run_example("bandit")
    assert regret["late"] < 0.01 * regret["random"] < regret["early"]


def test_exploration_learns_to_reach_goal():
    success_rates = run_example("exploration")
    assert success_rates["early"] < 0.3 and success_rates["late"] > 0.7


def test_planning_reaches_goal_after_training():
    distances = run_example("planning")
    assert distances["after"] < 0.3 < 0.6 < distances["before"]
