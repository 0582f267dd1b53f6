"""Searching a grid of positions for the one at which a patch causes the largest deviation."""

import math
from collections.abc import Callable, Sequence

import numpy as np

SEARCH_FRACTION = 0.2  # of the grid's cells
MIN_SEARCHED_CELLS = 4
COARSE_FRACTION = 0.45  # of the searched cells
GOLDEN_RATIO_CONJUGATE = 0.618034
# The Gaussian process: its kernel's length scale in steps of the coarse lattice, its noise variance, and the
# weight of the standard deviation in the upper confidence bound.
LENGTH_SCALE = 1.3
NOISE_VARIANCE = 0.05
EXPLORATION_WEIGHT = 0.5
# Only the neighborhood of the best cells is modeled, so that the cost does not grow with the grid.
MAX_BEST_CELLS = 12
MAX_CANDIDATES = 300
MAX_OBSERVATIONS = 150

Cell = tuple[int, int]  # row and column
EvaluateCells = Callable[[Sequence[Cell]], list[float]]


def compute_grid_shape(size: Sequence[int], patch_size: Sequence[int], stride: int) -> Cell:
    """Return the rows and columns of the grid of Schrodi et al. 2022.

    Args:
        size: The frames' height and width in pixels.
        patch_size: Likewise the patch's.
        stride: The top-left corner takes each multiple of it strictly below `size - patch_size`, and 0.
    """
    rows, columns = (
        max(1, math.ceil((side - patch_side) / stride))
        for side, patch_side in zip(size, patch_size, strict=True)
    )
    return rows, columns


def count_searched_cells(shape: Cell) -> int:
    """Return how many cells a search evaluates in a grid of `shape` rows and columns."""
    cell_count = shape[0] * shape[1]
    return max(min(cell_count, MIN_SEARCHED_CELLS), int(SEARCH_FRACTION * cell_count))


def list_coarse_cells(shape: Cell) -> list[Cell]:
    """Return the cells of a golden-ratio lattice, which covers a grid of `shape` uniformly."""
    count = max(1, round(COARSE_FRACTION * count_searched_cells(shape)))
    long_axis = (np.arange(count) + 0.5) / count
    short_axis = (np.arange(count) * GOLDEN_RATIO_CONJUGATE + 0.5) % 1
    lattice = np.column_stack((short_axis, long_axis) if shape[0] <= shape[1] else (long_axis, short_axis))
    return list(dict.fromkeys((row, column) for row, column in (lattice * shape).astype(int).tolist()))


def search_worst_cell(shape: Cell, evaluate_cells: EvaluateCells) -> dict[Cell, float]:
    """Maximize `evaluate_cells` over a grid of `shape`, and return the value of each evaluated cell.

    The coarse lattice comes first, then one cell at a time by a Gaussian process's upper confidence bound.
    """
    coarse_cells = list_coarse_cells(shape)
    values = dict(zip(coarse_cells, evaluate_cells(coarse_cells), strict=True))
    cells = np.indices(shape).reshape(2, -1).T
    length_scale = LENGTH_SCALE * (len(cells) / len(values)) ** 0.5
    while len(values) < count_searched_cells(shape):
        cell = _select_next_cell(cells, values, length_scale)
        (values[cell],) = evaluate_cells([cell])
    return values


def _select_next_cell(cells: np.ndarray, values_by_cell: dict[Cell, float], length_scale: float) -> Cell:
    evaluated = np.array(list(values_by_cell))
    values = np.nan_to_num(list(values_by_cell.values()))
    best_cells = evaluated[np.argsort(-values)[:MAX_BEST_CELLS]]
    new_cells = cells[~np.isin(cells @ (2**20, 1), evaluated @ (2**20, 1))]  # each cell as one integer
    candidates = new_cells[_find_nearest(new_cells, best_cells, MAX_CANDIDATES)]
    observed = _find_nearest(evaluated, best_cells, MAX_OBSERVATIONS)
    standardized = ((values - values.mean()) / (values.std() + 1e-12))[observed]
    covariance = np.exp(-_compute_distances(evaluated[observed], evaluated[observed]) / length_scale)
    cross_covariance = np.exp(-_compute_distances(candidates, evaluated[observed]) / length_scale)
    weights = np.linalg.solve(covariance + NOISE_VARIANCE * np.eye(len(covariance)), cross_covariance.T).T
    standard_deviation = np.sqrt((1 - (weights * cross_covariance).sum(1)).clip(0))
    upper_bound = weights @ standardized + EXPLORATION_WEIGHT * standard_deviation
    row, column = candidates[np.argmax(upper_bound)].tolist()
    return row, column


def _find_nearest(cells: np.ndarray, references: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of the `count` `cells` that are nearest to any of `references`."""
    return np.argsort(_compute_distances(cells, references).min(1), kind="stable")[:count]


def _compute_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.hypot(first[:, None, 0] - second[:, 0], first[:, None, 1] - second[:, 1])
