"""The manual's Python snippets run as written."""

import re
import shutil
from dataclasses import fields
from pathlib import Path

import pytest

from recipes import metabfm, td_aug, zero_shot

pytestmark = pytest.mark.compile_bound

ROOT = Path(__file__).parents[1]
SNIPPETS = {
    f"{page.name}-{index}": code
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S))
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * ("own-env" in name)) for name in SNIPPETS],
)
def test_snippet_runs(name, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests/format_1/td_aug", tmp_path / "runs/large")
    shutil.copytree(ROOT / "tests/format_1/metabfm", tmp_path / "runs/wind")
    shutil.copytree(ROOT / "tests/format_1/zero_shot", tmp_path / "runs/walker")
    monkeypatch.chdir(tmp_path)
    assert SNIPPETS[name].count("\n") <= 40
    exec(SNIPPETS[name], {"__name__": __name__})


@pytest.mark.parametrize("method", [td_aug, metabfm, zero_shot])
def test_swapping_page_lists_every_component(method):
    name = method.__name__.removeprefix("recipes.")
    rows = [line.split("|") for line in (ROOT / "docs/swapping.md").read_text("utf-8").splitlines()]
    cells = [row[2] for row in rows if len(row) > 2 and f"`{name}`" in row[1]]
    listed = {field for cell in cells for field in re.findall(r"`(\w+)`", cell)}
    assert listed == {field.name for field in fields(method.Components)}
