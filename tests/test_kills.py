"""Both methods resume to identical results after 20 SIGKILLs at random times."""

import random
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import assert_identical

from toolkit.run import Checkpoints

pytestmark = pytest.mark.compile_bound

RECIPES = Path(__file__).parents[1] / "recipes"


def read_checkpoints(run_directory):
    stages = sorted(run_directory.glob("checkpoints/*"))
    return {stage.name: Checkpoints(stage).read() for stage in stages}


def count_saved_updates(run_directory):
    return sum(
        max(Checkpoints(stage).steps, default=0) for stage in run_directory.glob("checkpoints/*")
    )


def count_log_lines(run_directory):
    log = run_directory / "metrics.jsonl"
    return log.read_text().count("\n") if log.exists() else 0


@pytest.mark.slow
@pytest.mark.longest
@pytest.mark.parametrize("recipe", ["td_aug_pointmaze", "metabfm_wind"])
def test_run_is_identical_after_twenty_kills(recipe, tmp_path):
    """Half of the kills occur during startup, and the rest during training and saving."""
    command, rng = [sys.executable, RECIPES / f"{recipe}.py", "smoke", "--out"], random.Random(0)
    uninterrupted, killed = tmp_path / "uninterrupted", tmp_path / "killed"
    subprocess.run([*command, uninterrupted], check=True)
    for kill_index in range(20):
        saved_update_count = count_saved_updates(killed)
        with subprocess.Popen([*command, killed]) as process:
            target_line_count = (
                count_log_lines(uninterrupted) * (kill_index // 2 + rng.random()) / 10
            )
            while (
                kill_index % 2
                and process.poll() is None
                and count_log_lines(killed) < target_line_count
            ):
                time.sleep(0.005)
            time.sleep(rng.uniform(0, 0.3 if kill_index % 2 else 8))
            process.kill()
        assert count_saved_updates(killed) >= saved_update_count
    assert count_saved_updates(killed)
    subprocess.run([*command, killed], check=True)
    assert_identical(read_checkpoints(killed), read_checkpoints(uninterrupted))
    assert (killed / "metrics.jsonl").read_text() == (uninterrupted / "metrics.jsonl").read_text()
