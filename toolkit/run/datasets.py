"""Datasets that live outside a run directory: the user's, OGBench's, and the oracles' play."""

import re
from collections.abc import Callable, Sequence
from http.client import HTTPException
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from tqdm import tqdm

from toolkit import scripted_policies
from toolkit.data import Trajectories
from toolkit.data.archives import convert_read_errors
from toolkit.data.robomimic_files import find_split_masks
from toolkit.errors import InputError, require
from toolkit.paths import expand_path
from toolkit.run.files import atomic_path, get_cache_directory
from toolkit.run.processes import print_on_primary

Split = tuple[Trajectories, Trajectories | None]
OGBENCH_NAME = re.compile(r"[a-z0-9]+(-[a-z0-9]+)+-v\d+")


def find_dataset(source: str, needs_validation: bool = True) -> Path:
    """Resolve a path, or the name of an OGBench dataset, which is downloaded if need be.

    Args:
        source: The path or the name.
        needs_validation: Whether an OGBench dataset's NAME-val.npz must be there too.

    Returns:
        The path of the data.
    """
    path = expand_path(source)
    if path.exists() or not OGBENCH_NAME.fullmatch(source):
        return path
    scripted_policies.require_ogbench_extra()
    from ogbench.utils import DEFAULT_DATASET_DIR, download_datasets

    name = re.sub(r"-(oraclerep|singletask(-task\d)?)", "", source)
    path = expand_path(DEFAULT_DATASET_DIR) / f"{name}.npz"
    try:
        download_datasets([name] if needs_validation or not path.exists() else [])
    except (OSError, HTTPException) as error:
        if not path.exists():
            raise InputError(
                f"'{source}' is not a file, and OGBench's dataset of that name could not be "
                f"downloaded ({error}): put it at {path}, or pass the path of your own data"
            ) from error
        if needs_validation:
            raise InputError(
                f"the validation file of OGBench's '{source}' could not be downloaded ({error}): "
                f"put it at {_get_validation_path(path)}, or pass --data {path} to hold out a part "
                "of the training data"
            ) from error
    return path


def load_with_held_out(
    path: Path,
    fraction: float,
    cut_at: str | None = None,
    observation_parts: Sequence[str] | None = None,
    split: Callable[[Trajectories, float], Split] = Trajectories.split,
    mask: str | None = None,
) -> Split:
    """Load a dataset and its validation data.

    Args:
        path: The dataset. Its validation data are those of a robomimic file's `valid` mask, or
            OGBench's NAME-val file beside it.
        fraction: The fraction to hold out if there are neither. 0 disables validation.
        cut_at: Name of another array of flags, whose rows also end episodes.
        observation_parts: The keys of the arrays that make up an observation.
        split: `split(data, fraction)` returns the training and validation data.
        mask: The name of a robomimic file's list of episodes to use. None means all.

    Returns:
        The training data, and the validation data or None.
    """
    with convert_read_errors(path):
        split_masks = find_split_masks(path, mask) if fraction else None
    training_mask, validation_mask = split_masks or (mask, None)
    validation_path = path if split_masks else _get_validation_path(path)
    data = Trajectories.load(path, cut_at, observation_parts, training_mask)
    if not (fraction and validation_path.is_file()):
        return split(data, fraction)
    if split_masks:
        print_on_primary(f"Training on mask '{training_mask}', and holding out '{validation_mask}'")
    held_out = Trajectories.load(validation_path, cut_at, observation_parts, validation_mask)
    shapes = [(part.observations.shape[1:], part.actions.shape[1:]) for part in (data, held_out)]
    require(
        shapes[0] == shapes[1],
        f"the rows of {validation_mask or validation_path} are not shaped like those of {path}",
    )
    return data, held_out


def _get_validation_path(path: Path) -> Path:
    return path.parent / f"{path.stem}-val{path.suffix}"


def collect_play(name: str, episodes: int) -> Path:
    """Collect episodes of `scripted_policies.collect_play_episode` into the user's cache directory.

    They are collected on every core. Each is saved on arrival, so an interrupted call resumes.

    Args:
        name: An environment name in `scripted_policies.STACKING`.
        episodes: Number of episodes. Their seeds count from 0.

    Returns:
        The path of an .npz file with all the episodes.
    """
    scripted_policies.require_ogbench_extra()
    from joblib import Parallel, delayed

    directory = get_cache_directory() / "datasets" / name
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"cannot write to {directory}: set XDG_CACHE_HOME to a directory of yours"
        ) from error
    dataset_path = directory.with_name(f"{name}-play-{episodes}.npz")
    parts = [directory / f"{seed}.npz" for seed in range(episodes)]
    with FileLock(directory / ".lock"):  # a second run waits, then finds the episodes there
        if not dataset_path.exists():
            missing = [seed for seed, part in enumerate(parts) if not part.exists()]
            jobs = (delayed(scripted_policies.collect_play_episode)(name, seed) for seed in missing)
            results: Any = Parallel(n_jobs=-1, return_as="generator")(jobs)
            bar = tqdm(
                results, "collecting", episodes, initial=episodes - len(missing), mininterval=5
            )
            for arrays, seed in zip(bar, missing, strict=True):
                _save_arrays(parts[seed], arrays)
            saved = [_read_arrays(part) for part in parts]
            _save_arrays(
                dataset_path,
                {key: np.concatenate([episode[key] for episode in saved]) for key in saved[0]},
            )
    return dataset_path


def _save_arrays(path: Path, arrays: dict[str, np.ndarray]) -> None:
    with atomic_path(path) as temporary_path, temporary_path.open("wb") as stream:
        np.savez(stream, allow_pickle=False, **arrays)


def _read_arrays(path: Path) -> dict[str, np.ndarray]:
    with np.load(path) as file:
        return dict(file)
