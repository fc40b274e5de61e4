"""Atomic checkpoints that any number of devices can open."""

import re
import shutil
import sys
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from toolkit.errors import InputError, StorageError, require
from toolkit.paths import expand_path
from toolkit.run.checkpoint_formats import read_checkpoint, write_checkpoint
from toolkit.run.devices import from_data, to_data
from toolkit.run.files import PARTIAL
from toolkit.run.migrations import upgrade_arrays
from toolkit.run.optimization import TrainState

KEEP = 3
_LEFTOVER = re.compile(r"\d+\.(old|partial|orbax-checkpoint-tmp.*)")


class Checkpoints:
    """The newest three checkpoints of a PyTree, in subdirectories named by their update count.

    Each holds a flat map from a leaf's path to its value. Only arrays are stored, so loading runs
    no code: you supply the structure.

    Args:
        folder: The directory of the checkpoints. The first save creates it.
    """

    def __init__(self, folder: str | Path) -> None:
        self.directory = expand_path(folder).absolute()

    @classmethod
    def of(cls, run: str | Path, stage: str) -> "Checkpoints":
        """Open the checkpoints of one stage of a run.

        Args:
            run: The run directory.
            stage: Name of the stage.

        Returns:
            The checkpoints in RUN/checkpoints/STAGE.
        """
        return cls(expand_path(run) / "checkpoints" / stage)

    @property
    def steps(self) -> list[int]:
        """The complete checkpoints, oldest first. Each gets its name once it is verified."""
        return sorted(int(path.name) for path in self.directory.glob("*") if path.name.isdecimal())

    def save(self, step: int, tree: PyTree) -> None:
        """Write a checkpoint and read it back. Only then are older checkpoints removed.

        Args:
            step: The update count, which has no checkpoint yet.
            tree: Any PyTree. Its array leaves are saved.

        Raises:
            StorageError: The new checkpoint could not be read back.
        """
        require(
            step not in self.steps, f"{self.directory} has a checkpoint of update {step} already"
        )
        partial_path = self.directory / f"{step}{PARTIAL}"
        try:
            partial_path.mkdir(parents=True, exist_ok=True)
            write_checkpoint(partial_path, get_named_arrays(tree))
            if read_checkpoint(partial_path) is None:
                raise StorageError(
                    f"the checkpoint of update {step} could not be read back from "
                    f"{self.directory}, so the earlier checkpoints were kept"
                )
            partial_path.rename(self.directory / str(step))
            for old_step in self.steps[:-KEEP]:  # renamed first, so that deletion is atomic
                (self.directory / str(old_step)).rename(self.directory / f"{old_step}.old")
        finally:
            for path in self.directory.glob("*"):
                if _LEFTOVER.fullmatch(path.name):
                    shutil.rmtree(path, ignore_errors=True)

    def read(self) -> dict[str, np.ndarray]:
        """Return the arrays of the newest valid checkpoint, by key path."""
        return self.read_newest()[1]

    def read_newest(self) -> tuple[int, dict[str, np.ndarray]]:
        """Read the newest valid checkpoint. Skipping a corrupt one is reported on standard error.

        Returns:
            Its update count, and its arrays by key path.

        Raises:
            InputError: There is no valid checkpoint.
        """
        steps = self.steps
        require(steps, f"there is no checkpoint in {self.directory}")
        message = f"the checkpoint {self.directory / str(steps[-1])} is damaged"
        for step in reversed(steps):
            if (arrays := read_checkpoint(self.directory / str(step))) is not None:
                if step != steps[-1]:
                    print(f"Using update {step}, since {message}.", file=sys.stderr)
                return step, arrays
        raise InputError(f"{message}, and there is no earlier valid checkpoint")

    def rename_damaged(self, after: int) -> None:
        """Rename newer checkpoints to STEP.damaged, so that those steps can be saved again.

        Args:
            after: The last update count to keep.
        """
        for step in self.steps:
            if step > after:
                shutil.rmtree(
                    damaged_path := self.directory / f"{step}.damaged", ignore_errors=True
                )
                (self.directory / str(step)).rename(damaged_path)

    def restore(self, like: PyTree, arrays: Mapping[str, np.ndarray] | None = None) -> PyTree:
        """Load saved arrays into a PyTree, by key path.

        Args:
            like: A tree with the expected structure and shapes. It may be part of the saved tree.
            arrays: Result of `read`. By default the newest valid checkpoint is read.

        Returns:
            `like`, with its arrays replaced.

        Raises:
            InputError: An array is missing or has a different shape.
        """
        saved = self.read() if arrays is None else arrays
        if isinstance(like, TrainState):
            saved = upgrade_arrays(saved, dict(_list_arrays(like)))
        names = _name_leaves(like, saved)

        def fill(path: Any, leaf: Any) -> Any:
            if not eqx.is_array(leaf):
                return leaf
            name, shape = names[path], to_data(leaf).shape
            require(
                name in saved and saved[name].shape == shape,
                f"the checkpoint in {self.directory} has no array {name} of shape {shape}",
            )
            return from_data(saved[name], leaf)

        return jax.tree.map_with_path(fill, like)


def get_named_arrays(tree: PyTree) -> dict[str, np.ndarray]:
    """Return the array leaves of `tree` as NumPy arrays, under their names in a checkpoint."""
    return {name: np.asarray(to_data(leaf)) for name, leaf in _list_arrays(tree)}


def _list_arrays(tree: PyTree) -> list[tuple[str, Any]]:
    names = _name_leaves(tree)
    leaves = jax.tree.leaves_with_path(eqx.filter(tree, eqx.is_array))
    return [(names[path], leaf) for path, leaf in leaves]


def _name_leaves(tree: PyTree, saved_names: Collection[str] = ()) -> dict[Any, str]:
    """Map each array's key path to its dotted name, or to `['a']['b']` if those collide.

    A part of a saved tree may have no collision, so `saved_names` are checked too.
    """
    paths = [path for path, _ in jax.tree.leaves_with_path(eqx.filter(tree, eqx.is_array))]
    dotted = [jax.tree_util.keystr(path, simple=True, separator=".") or "root" for path in paths]
    counts, names = Counter(dotted), {}
    for path, name in zip(paths, dotted, strict=True):
        full_name = jax.tree_util.keystr(path)
        names[path] = full_name if counts[name] > 1 or full_name in saved_names else name
    require(len(set(names.values())) == len(paths), "two arrays of the tree have the same key path")
    return names
