"""Evaluating patches over a grid of positions on every pair, as `locate` and `patterns` do."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from flowsiege._utils.progress import track_progress
from flowsiege.backends.dispatch import cache_forward
from flowsiege.commands.shared.placement import place_patches
from flowsiege.commands.shared.samples import create_evaluator, evaluate_pairs
from flowsiege.config.studies import GridConfig
from flowsiege.datasets.transformed import TransformedDataset
from flowsiege.evaluation.evaluator import create_sample
from flowsiege.evaluation.position_search import Cell, compute_grid_shape, count_searched_cells
from flowsiege.evaluation.positions import PositionGrid
from flowsiege.evaluation.setup import EvaluationSetup
from flowsiege.runs.directory import RunDirectory
from flowsiege.runs.parts import ResultPart
from flowsiege.runs.record import Cost
from flowsiege.structures.batch import Batch
from flowsiege.structures.records import Sample, Setting

POSITIONS_CHECKPOINT = "positions"


@dataclass(frozen=True)
class GridPatch:
    """One patch to evaluate over the grid.

    Attributes:
        attack: The name of its row.
        patch: (4,h,w) RGBA in [0,1].
        is_searched: Whether to search for its worst position, instead of evaluating every position.
        settings: What else distinguishes its row.
    """

    attack: str
    patch: Tensor
    is_searched: bool
    settings: dict[str, Setting] = field(default_factory=dict)

    def count_positions(self, frame_size: Sequence[int], stride: int) -> int:
        """Return the number of evaluated positions, `stride` pixels apart, in frames of `frame_size`."""
        shape = compute_grid_shape(frame_size, self.patch.shape[1:], stride)
        return count_searched_cells(shape) if self.is_searched else math.prod(shape)


def evaluate_position_maps(
    run: RunDirectory,
    config: GridConfig,
    setup: EvaluationSetup,
    dataset: TransformedDataset,
    grid_patches: Sequence[GridPatch],
) -> ResultPart:
    """Return the samples of every pair, clean and under each patch, and their cost.

    Args:
        run: Keeps the checkpoints, which include the evaluated positions of an unfinished pair.
        config: Gives the stride, the motion and the metrics.
        setup: With one target.
        dataset: The evaluation set.
        grid_patches: In the order of their rows.
    """
    (target,) = setup.targets
    evaluator = create_evaluator(config, setup.components)
    threat_models = [
        place_patches(config, setup.components, {item.attack: item.patch})[item.attack]
        for item in grid_patches
    ]
    stored = run.load_checkpoint(POSITIONS_CHECKPOINT) or {"grids": [], "position_count": 0, "seconds": 0.0}
    values_by_grid: dict[tuple[str, int], dict[Cell, dict[str, float]]] = {
        (pair_id, patch_index): {(row, column): values for (row, column), values in cells}
        for pair_id, patch_index, cells in stored["grids"]
    }
    position_count = stored["position_count"]
    started_at = time.perf_counter() - stored["seconds"]

    def get_checkpoint() -> dict[str, Any]:
        grids = [[*key, list(values.items())] for key, values in values_by_grid.items()]
        return {"grids": grids, "position_count": position_count, "seconds": time.perf_counter() - started_at}

    def record_position() -> None:
        nonlocal position_count
        position_count += 1
        run.save_checkpoint(POSITIONS_CHECKPOINT, get_checkpoint)
        advance()

    def evaluate_pair(clean: Batch) -> Iterator[Sample]:
        cached = cache_forward(target.model, clean)
        yield create_sample(clean, target.label, "none", [evaluator.measure_clean(cached)])
        for index, (item, threat_model) in enumerate(zip(grid_patches, threat_models, strict=True)):
            values = values_by_grid.setdefault((clean.ids[0], index), {})
            grid = PositionGrid(evaluator, cached, threat_model, config.stride, values, record_position)
            yield grid.create_sample(target.label, item.attack, is_searched=item.is_searched, **item.settings)
        for index in range(len(grid_patches)):
            del values_by_grid[clean.ids[0], index]

    frame_size = dataset.read(0).size
    total = len(dataset) * sum(item.count_positions(frame_size, config.stride) for item in grid_patches)
    with track_progress("Positions", total, position_count, quiet=config.quiet) as advance:
        evaluated = evaluate_pairs(run, dataset, evaluate_pair, setup.device, quiet=True)
    run.save_checkpoint(POSITIONS_CHECKPOINT, get_checkpoint, now=True)
    seconds_per_step = (time.perf_counter() - started_at) / position_count
    cost = Cost(steps=position_count, seconds_per_step=seconds_per_step, passes=position_count)
    return evaluated + ResultPart(cost=cost)
