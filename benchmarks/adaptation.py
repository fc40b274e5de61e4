"""MetaBFM's score table. It is resumable."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tyro

from recipes import metabfm_colorgrid, metabfm_wind
from toolkit.run import write_json

RECIPES: dict[str, Any] = {"wind": metabfm_wind, "colorgrid": metabfm_colorgrid}


def format_metrics(runs: list[dict[str, list[float]]], last_episode_count: int) -> str:
    """Format each metric's mean in episode 1, episode 3 and the last episodes (also per seed)."""
    cells = []
    for metric in runs[0]:
        format_spec = ".1f" if metric == "return" else ".2f"
        values = np.array([run[metric] for run in runs])
        final_means = values[:, -last_episode_count:].mean(axis=1)
        means = values[:, 0].mean(), values[:, 2].mean(), final_means.mean()
        per_seed = ", ".join(format(value, format_spec) for value in final_means)
        cells.append(
            f"{metric} {' → '.join(format(mean, format_spec) for mean in means)} ({per_seed})"
        )
    return " | ".join(cells)


def compute_auto_return_ratio(modes: dict[str, dict[str, list[float]]]) -> float:
    totals = {mode: sum(curves["return"]) for mode, curves in modes.items()}
    return totals.pop("auto") / max(totals.values())


def main(
    domain: Literal["wind", "colorgrid"] = "wind",
    preset: Literal["smoke", "quick", "full", "paper"] = "quick",
    method: Literal["metabfm", "meta_rl", "meta_rl_lcl", "bfm", "bfm_lcl"] = "metabfm",
    seeds: tuple[int, ...] = (0, 1, 2),
    late: int = 1,
    out: Path = Path("runs/scores"),
) -> None:
    """Score a method on the held-out tasks, and print the rows of a Markdown table.

    Args:
        domain: Which recipe.
        preset: The recipe's preset.
        method: MetaBFM or a baseline.
        seeds: One run each.
        late: How many of the last episodes to average.
        out: Directory with one JSON file per run. A run whose file exists is skipped.
    """
    out.mkdir(parents=True, exist_ok=True)
    recipe, runs = RECIPES[domain], []
    for seed in seeds:
        path = out / f"{preset}-{domain}-{method}-seed{seed}.json"
        if not path.exists():
            results = recipe.main(replace(recipe.PRESETS[preset], method=method, seed=seed))
            held_out_results = {
                name: {split: values for split, values in results[name].items() if split != "train"}
                for name in ("curves", "dynamics_error")
                if name in results
            }
            write_json(
                path,
                json.loads(json.dumps(held_out_results), parse_float=lambda x: round(float(x), 3)),
            )
        runs.append(json.loads(path.read_text()))
    for split, modes in runs[0]["curves"].items():
        for mode in modes:
            curves = [run["curves"][split][mode] for run in runs]
            print(f"| `{split}` | `{mode}` | {format_metrics(curves, late)} |")
        if "auto" in modes:
            ratios = ", ".join(
                f"{compute_auto_return_ratio(run['curves'][split]):.1%}" for run in runs
            )
            print(f"| `{split}` | `auto`, over the best fixed mode | total return {ratios} |")
    for split in runs[0].get("dynamics_error", ()):
        errors = [{"dynamics_error": run["dynamics_error"][split]} for run in runs]
        print(f"| `{split}` | random actions | {format_metrics(errors, late)} |")


if __name__ == "__main__":
    tyro.cli(main)
