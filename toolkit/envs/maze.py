"""A maze's map: its cells, the distances between them, and its start–goal tasks."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
from jaxtyping import Array, Bool, Int
from scipy.sparse import coo_array
from scipy.sparse.csgraph import shortest_path

from toolkit.envs.layouts import MAPS, TASKS
from toolkit.errors import InputError, require
from toolkit.paths import expand_path

MAX_CELLS = 4096  # distances are kept for every pair of cells
NEIGHBOUR_OFFSETS = ((-1, 0), (0, -1), (1, 0), (0, 1))  # in the order that OGBench breaks ties

Tasks = Int[np.ndarray | Array, "tasks 2 2"]


@dataclass(frozen=True)
class Maze:
    """A grid of walls (#), floor (.), teleports (T) and teleport exits (X).

    Cells are (row, column) pairs, and a task is a (start, goal) pair of cells.

    >>> maze = Maze.parse('''
    ...     #####
    ...     #...#
    ...     #####''')
    >>> maze.cells.tolist(), int(maze.distances[0, 2])
    ([[1, 1], [1, 2], [1, 3]], 2)

    Attributes:
        rows: The map, one string per row.
        name: Which of OGBench's mazes this is, if any.
    """

    rows: tuple[str, ...]
    name: str | None = None

    def __post_init__(self) -> None:
        require(self.rows, "the map is empty")
        width = len(self.rows[0])
        for row_number, row in enumerate(self.rows, 1):
            for symbol in row:
                if symbol not in "#.TX":
                    raise InputError(
                        f"row {row_number} has {symbol!r}; use # or 1, . or 0, T and X"
                    )
            require(
                len(row) == width,
                f"row {row_number} has {len(row)} cells but row 1 has {width} "
                "(floor is '.', not ' ')",
            )
            border = row if row_number in (1, len(self.rows)) else row[:1] + row[-1:]
            require(set(border) == {"#"}, f"row {row_number} has a gap in the outer wall")
        size = width * len(self.rows)
        require(size <= MAX_CELLS, f"the map has {size} cells, and the limit is {MAX_CELLS}")
        require(len(self.exits) or not len(self.teleports), "a teleport (T) needs an exit (X)")
        require((self.distances > 0).any(), "the map needs two neighbouring floor cells")

    @staticmethod
    def parse(text: str, name: str | None = None) -> "Maze":
        """Parse a map.

        Args:
            text: One line per row, of `#` or 1 for a wall, `.` or 0 for floor, `T` and `X`.
            name: Name of the OGBench maze, if it is one. It selects the evaluation tasks.

        Returns:
            The maze.
        """
        text = re.sub(r"\b([01])\.0+([eE][+-]?0+)?\b", r"\1", text)  # as numpy.savetxt writes them
        text = re.sub(r'[ \t,;"]', "", text).replace("1", "#").replace("0", ".")
        return Maze(tuple(text.split()), name)

    @staticmethod
    def load(source: str | Path) -> "Maze":
        """Load a built-in maze or a map file.

        Args:
            source: "medium", "large", "giant", "teleport", or the path of a text file.

        Returns:
            The maze.
        """
        if isinstance(source, str) and source in MAPS:
            return Maze.parse(MAPS[source], source)
        path = expand_path(source)
        require(
            path.is_file(), f"unknown maze '{source}': give {', '.join(MAPS)} or a map file's path"
        )
        try:
            require(path.stat().st_size <= 64 * MAX_CELLS, f"the limit is {MAX_CELLS} cells")
            return Maze.parse(path.read_text(encoding="utf-8-sig"))
        except (OSError, UnicodeDecodeError, InputError) as error:
            raise InputError(f"cannot read the maze in {path}: {error}") from error

    @cached_property
    def _grid(self) -> np.ndarray:
        return np.array([list(row) for row in self.rows])

    @property
    def walls(self) -> Bool[np.ndarray, "rows columns"]:
        """Whether each cell of the grid is a wall."""
        return self._grid == "#"

    @property
    def cells(self) -> Int[np.ndarray, "cells 2"]:
        """The cells that are not walls."""
        return np.argwhere(~self.walls)

    @property
    def teleports(self) -> Int[np.ndarray, "teleports 2"]:
        """The (row, column) of each teleport."""
        return np.argwhere(self._grid == "T")

    @property
    def exits(self) -> Int[np.ndarray, "exits 2"]:
        """The (row, column) of each teleport exit."""
        return np.argwhere(self._grid == "X")

    @cached_property
    def index(self) -> Int[np.ndarray, "rows columns"]:
        """Each cell's index in `cells`, and −1 for a wall."""
        index = np.full(self.walls.shape, -1)
        index[~self.walls] = np.arange(len(self.cells))
        return index

    @cached_property
    def neighbours(self) -> Int[np.ndarray, "cells 4"]:
        """The indices of each cell's four neighbours. A wall is replaced by the cell itself."""
        row, column = self.cells.T
        indices = np.stack([self.index[row + i, column + j] for i, j in NEIGHBOUR_OFFSETS], axis=1)
        return np.where(indices < 0, self.index[row, column][:, None], indices)

    @cached_property
    def distances(self) -> Int[np.ndarray, "cells cells"]:
        """The path length between each pair of `cells`, ignoring teleports, or −1 with no path."""
        count = len(self.cells)
        edges = (np.repeat(np.arange(count), 4), self.neighbours.ravel())
        graph = coo_array((np.ones(4 * count), edges), shape=(count, count)).tocsr()
        return np.nan_to_num(shortest_path(graph, unweighted=True), posinf=-1).astype(np.int16)

    @cached_property
    def tasks(self) -> Tasks:
        """OGBench's five evaluation tasks or, on another map, five pairs of distant cells."""
        return (
            np.array(TASKS[self.name])
            if self.name
            else self._shuffle_pairs(self._find_distant_pairs(), seed=0)[:5]
        )

    def far_tasks(self, split: Literal["validation", "test"], count: int = 250) -> Tasks:
        """Select tasks whose start and goal are at least half the maze's diameter apart.

        The two splits share no pair with each other, nor with `tasks` in either direction, unless
        the map is too small for that. Choose settings on "validation".

        Args:
            split: "validation" or "test".
            count: Maximum number of tasks.

        Returns:
            Pairs of a start cell and a goal cell.
        """
        is_distant = self._find_distant_pairs()
        start, goal = self.index[self.tasks[..., 0], self.tasks[..., 1]].T
        is_distant[start, goal] = is_distant[goal, start] = False
        if is_distant.sum() < 2:
            return self.tasks
        halves = np.array_split(self._shuffle_pairs(is_distant, seed=1), 2)
        return halves[("validation", "test").index(split)][:count]

    def _find_distant_pairs(self) -> Bool[np.ndarray, "cells cells"]:
        # A task cannot start or end on a teleport.
        is_valid_endpoint = self._grid[~self.walls] != "T"
        distances = np.where(np.outer(is_valid_endpoint, is_valid_endpoint), self.distances, -1)
        return distances >= distances.max() / 2

    def _shuffle_pairs(self, pair_mask: Bool[np.ndarray, "cells cells"], seed: int) -> Tasks:
        """Return at most 20,000 of the pairs in `pair_mask`, in a random order set by `seed`."""
        pairs = np.random.default_rng(seed).permutation(np.flatnonzero(pair_mask))[:20_000]
        return self.cells[np.stack(np.divmod(pairs, len(pair_mask)), axis=1)]
