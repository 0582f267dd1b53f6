"""The losses, gradients and cost of an attack's steps."""

import time
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from flowsiege.attacks.optimization import StepResult
from flowsiege.diagnostics.attacks import diagnose_gradients
from flowsiege.runs.parts import ResultPart
from flowsiege.runs.record import Cost, Curve

CURVE_POINTS = 500


def create_curve(name: str, quantity: str, values: Tensor, seconds_per_step: float) -> Curve:
    """Return a curve of the means over up to `CURVE_POINTS` intervals of steps.

    Args:
        name: Its label in the legend.
        quantity: The label of its axis.
        values: (steps,) values. An interval with a nonfinite one is skipped.
        seconds_per_step: The mean duration of an update.
    """
    groups = torch.arange(len(values)).tensor_split(min(CURVE_POINTS, len(values)))
    points = {int(g[-1]) + 1: float(values[g].mean()) for g in groups if values[g].isfinite().all()}
    return Curve(
        name=name,
        quantity=quantity,
        steps=list(points),
        values=list(points.values()),
        seconds_per_step=seconds_per_step,
    )


@dataclass
class OptimizationLog:
    """Recent steps stay on the device until they are needed."""

    values: Tensor = field(default_factory=lambda: torch.zeros(0, 2))  # loss, largest gradient
    passes: int = 0
    comparison_steps: int = 0
    validation_passes: int = 0
    seconds: float = 0.0  # of the updates
    comparison_seconds: float = 0.0

    def __post_init__(self) -> None:
        self._recent: list[Tensor] = []
        self._last_time = time.perf_counter()

    def add_step(self, step: StepResult) -> None:
        """Record `step`: the mean loss and the largest gradient over its instances."""
        self._recent.append(torch.stack([step.losses.mean(), step.max_gradients.max()]))
        self.passes += step.pass_count
        self.seconds += self._measure_interval()

    def add_comparison(self, batch_count: int, batch_size: int, *, counts_as_steps: bool) -> None:
        """Record the forward passes that compared patches since the last step.

        Args:
            batch_count: The number of batches.
            batch_size: Pairs in each batch.
            counts_as_steps: Whether each batch counts as a step, and not as validation.
        """
        self.comparison_seconds += self._measure_interval()
        if counts_as_steps:
            self.comparison_steps += batch_count
            self.passes += batch_count * batch_size
        else:
            self.validation_passes += batch_count * batch_size

    def state_dict(self) -> dict[str, Any]:
        """Return the keyword arguments that restore this log."""
        if self._recent:
            self.values = torch.cat([self.values, torch.stack(self._recent).cpu()])
            self._recent = []
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def summarize_steps(self, name: str, quantity: str, *, repetitions: int = 1) -> ResultPart:
        """Return the curve, the cost and any diagnostic.

        Args:
            name: Of the attack, in a sentence.
            quantity: Of the loss.
            repetitions: The log holds this many optimizations. If of equal length, they are averaged.
        """
        losses, gradients = self.state_dict()["values"].T
        if not len(losses):
            return ResultPart()
        mean_losses = losses if len(losses) % repetitions else losses.reshape(repetitions, -1).mean(0)
        steps = len(losses) + self.comparison_steps
        cost = Cost(
            steps=steps,
            seconds_per_step=(self.seconds + self.comparison_seconds) / steps,
            passes=self.passes,
            validation_passes=self.validation_passes,
        )
        curve = create_curve(name, quantity, mean_losses, self.seconds / len(losses))
        return ResultPart(curves=[curve], diagnostics=diagnose_gradients(name, gradients), cost=cost)

    def _measure_interval(self) -> float:
        previous, self._last_time = self._last_time, time.perf_counter()
        return self._last_time - previous
