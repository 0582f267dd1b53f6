"""Evaluating one patch over a grid of positions on one pair."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from statistics import median

import numpy as np

from flowsiege._utils.seeding import create_generator
from flowsiege.backends.base import CachedForward
from flowsiege.evaluation.evaluator import Evaluator, Measurement, create_sample
from flowsiege.evaluation.position_search import (
    Cell,
    compute_grid_shape,
    list_coarse_cells,
    search_worst_cell,
)
from flowsiege.structures.records import Sample, Setting
from flowsiege.threat_models.patch import PatchThreatModel
from flowsiege.transforms.base import Parameters

POSITIONS_PER_CHECKPOINT = 64  # on a GPU, which evaluates them in batches


@dataclass
class PositionGrid:
    """The positions of an upright patch, and its metrics at those that were evaluated.

    Attributes:
        evaluator: Gives the seed and the metrics.
        cached: The model, and the clean pair.
        threat_model: The patch, with its motion and its region.
        stride: Pixels between positions.
        values: The metrics by row and column of the grid.
        on_position: Called after each evaluated position.
    """

    evaluator: Evaluator
    cached: CachedForward
    threat_model: PatchThreatModel
    stride: int
    values: dict[Cell, dict[str, float]] = field(default_factory=dict)
    on_position: Callable[[], None] = lambda: None

    @property
    def shape(self) -> Cell:
        """The rows and columns of the grid."""
        return compute_grid_shape(self.cached.clean.size, self.threat_model.size, self.stride)

    def sample_parameters(self, cell: Cell) -> Parameters:
        """Return the threat model's parameters at a `cell` of the grid."""
        clean, top, left = self.cached.clean, cell[0] * self.stride, cell[1] * self.stride
        generator = create_generator(self.evaluator.seed, "motion", clean.ids[0], top, left)
        threat_model = self.threat_model
        parameters = threat_model.placement.sample_parameters_at(
            generator, threat_model.size, clean, top, left
        )
        return parameters | threat_model.frame_transforms.sample_parameters(generator, clean)

    def evaluate_positions(self, cells: Sequence[Cell]) -> list[float]:
        """Return the deviation at each of `cells`, and evaluate those that are new."""
        new_cells = [cell for cell in cells if cell not in self.values]
        evaluator = replace(self.evaluator, is_brief=True, saved=())
        chunk_size = 1 if self.cached.clean.frame1.is_cpu else POSITIONS_PER_CHECKPOINT
        for start in range(0, len(new_cells), chunk_size):
            chunk = new_cells[start : start + chunk_size]
            draws = [self.sample_parameters(cell) for cell in chunk]
            measurements = evaluator.measure_attack(self.cached, self.threat_model, draws)
            for cell, measurement in zip(chunk, measurements, strict=True):
                self.values[cell] = measurement.values
                self.on_position()
        return [self.values[cell].get("deviation", 0) for cell in cells]

    def search_worst(self) -> None:
        """Evaluate a fifth of the positions, chosen to find the largest deviation."""
        search_worst_cell(self.shape, self.evaluate_positions)

    def create_sample(self, defense: str, attack: str, *, is_searched: bool, **settings: Setting) -> Sample:
        """Evaluate the grid, and return its maps and statistics. Tensors are saved at the worst position.

        Args:
            defense: The label of the defense.
            attack: The name of the attack.
            is_searched: Whether to search it instead. Mean and median are then those of the coarse lattice.
            **settings: What else distinguishes the condition.
        """
        if is_searched:
            uniform_cells = list_coarse_cells(self.shape)
            self.search_worst()
        else:
            uniform_cells = [(row, column) for row, column in np.ndindex(self.shape)]
            self.evaluate_positions(uniform_cells)
        measurements = [Measurement(self.values[cell]) for cell in uniform_cells]
        sample = create_sample(self.cached.clean, defense, attack, measurements, **settings)
        for name in "deviation", "epe":
            if sample[name] is not None:
                self._add_statistics(sample, name, uniform_cells)
        if self.evaluator.saved:
            draw = self.sample_parameters(
                max(self.values, key=lambda cell: self.values[cell].get("deviation", 0))
            )
            sample.tensors.update(
                self.evaluator.measure_attack(self.cached, self.threat_model, [draw])[0].tensors
            )
        return sample

    def _add_statistics(self, sample: Sample, name: str, uniform_cells: Sequence[Cell]) -> None:
        known = {
            cell: values[name]
            for cell, values in self.values.items()
            if math.isfinite(values.get(name, math.nan))
        }
        rows, columns = map(range, self.shape)
        setattr(sample, f"{name}_map", [[known.get((row, column)) for column in columns] for row in rows])
        setattr(sample, f"best_{name}", min(known.values()))
        setattr(sample, f"median_{name}", median(known[cell] for cell in uniform_cells if cell in known))
        setattr(sample, f"worst_{name}", max(known.values()))
