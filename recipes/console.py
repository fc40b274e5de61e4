"""The `successor-toolkit` command: it lists and launches the recipes, and works with saved runs."""

import runpy
import sys
from pathlib import Path
from typing import Annotated, Any

import tyro

from toolkit.cli import report_errors
from toolkit.errors import require
from toolkit.paths import expand_path
from toolkit.terminal import transliterate_output


def compare(
    runs: Annotated[list[Path], tyro.conf.Positional],
    only: tuple[str, ...] = (),
    out: Path = Path("comparison.png"),
) -> None:
    """Print the runs' scores as one table, and plot their curves in one figure.

    Args:
        runs: The run directories. Runs that differ only in the seed are pooled, with 95% intervals.
        only: Keep the scores whose names have all these words.
        out: The figure's path, a PNG file.
    """
    from toolkit.run.comparison import (
        describe_pools,
        format_score_table,
        group_runs,
        plot_comparison,
    )

    out = expand_path(out)
    require(
        out.suffix == ".png" and out.parent.is_dir(), f"{out} must be a .png file in a directory"
    )
    groups = group_runs(runs)
    print(format_score_table(groups, only))
    for line in describe_pools(groups):
        print(f"\n{line}")
    plot_comparison(out, groups)
    print(f"\nThe curves are in {out}")


def export(
    run: Annotated[Path, tyro.conf.Positional], out: Annotated[Path, tyro.conf.Positional]
) -> None:
    """Copy a run's newest policy or agent, without its data, replay and optimiser.

    Args:
        run: The run's directory.
        out: A new directory, which `load_policy` or `load_agent` then opens.
    """
    from toolkit.run import export_model

    export_model(run, out)


COMMANDS: dict[str, Any] = {"compare": compare, "export": export}


# Listing the recipes imports none of them.
RECIPES = {
    "bfm_humanoid": "Train a humanoid to track motion capture, under unobserved wind and gravity.",
    "hilp": "Learn to reach goals and solve rewards from a dataset, with HILP's features.",
    "metabfm_colorgrid": "Train a MetaBFM agent to find the best cell of unseen shuffled grids.",
    "metabfm_metaworld": "Train a MetaBFM agent on MetaWorld, and test it on held-out tasks.",
    "metabfm_wind": "Train a MetaBFM agent to find hidden goals in hidden winds.",
    "td_aug_dataset": "Train a goal-reaching policy on your own trajectories, with TD-Aug.",
    "td_aug_manipulation": "Learn multi-step tasks from single picks or presses, with TD-Aug.",
    "td_aug_pointmaze": "Learn to cross a maze from episodes of four cells, with TD-Aug.",
    "td_aug_visual": "Learn to cross a maze from 64 × 64 frames alone, with TD-Aug.",
    "zero_shot_control": "Train a walker without rewards, then have it stand, walk, run and spin.",
}


def main() -> None:
    """Run the recipe or command that `sys.argv[1]` names, or list them all."""
    transliterate_output()
    name = "".join(sys.argv[1:2])
    sys.argv = [f"successor-toolkit {name}", *sys.argv[2:]]
    if name in RECIPES:
        runpy.run_module(f"recipes.{name}", run_name="__main__")
    elif name in COMMANDS:
        with report_errors():
            tyro.cli(COMMANDS[name], prog=sys.argv[0])
    elif name in ("", "-h", "--help"):
        tools = {name: command.__doc__ for name, command in COMMANDS.items()}
        for usage, entries in (("[smoke|quick|full|paper] [options]", RECIPES), ("RUN …", tools)):
            print(f"successor-toolkit NAME {usage}\n")
            for entry_name, text in entries.items():
                print(f"  {entry_name:21}{text.splitlines()[0]}")
            print()
        print("successor-toolkit NAME --help explains each option.")
    else:
        sys.exit(f"error: unknown name '{name}': choose from {', '.join([*RECIPES, *COMMANDS])}")
