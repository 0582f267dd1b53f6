"""The stages of a training run, its steps, and the learning rate of each step."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

FINAL_FRACTION = 0.15  # of a stage's steps, on its final crop
QUICK_WARMUP_FRACTION, QUICK_DECAY_FRACTION = 0.01, 0.7  # of a stage's steps


@dataclass(frozen=True)
class TrainingStage:
    """One cycle of the learning rate.

    Attributes:
        steps: The count of optimizer steps.
        batch_size: Pairs per step and process.
        learning_rate: The peak of the cycle.
        weight_decay: Decoupled, as in AdamW.
        crop: Height and width of the training crops, in pixels.
        final_crop: Those of the last steps, which take half the batch and freeze batch norm.
        log_scale_range: The minimum and maximum of the augmentation's scale, as powers of two.
        gamma: The decay of RAFT's loss over its iterations.
        freezes_batch_norm: Whether batch norm is in evaluation mode in all steps.
        uses_flips: Whether the augmentation flips pairs.
    """

    steps: int
    batch_size: int
    learning_rate: float
    weight_decay: float
    crop: tuple[int, int]
    final_crop: tuple[int, int] | None
    log_scale_range: tuple[float, float]
    gamma: float
    freezes_batch_norm: bool
    uses_flips: bool


@dataclass(frozen=True)
class Step:
    """One optimizer step.

    Attributes:
        global_index: Its index in the run.
        index: Its index in `stage`.
        stage: The stage that it belongs to.
        stage_index: That stage's index in the run.
    """

    global_index: int
    index: int
    stage: TrainingStage
    stage_index: int = 0

    @property
    def progress(self) -> float:
        """The fraction of the stage's steps before this one."""
        return self.index / self.stage.steps

    @property
    def is_final(self) -> bool:
        """Whether it uses the stage's final crop."""
        return self.stage.final_crop is not None and self.progress >= 1 - FINAL_FRACTION

    @property
    def size(self) -> tuple[int, int]:
        """Height and width of its crops, in pixels."""
        return self.stage.final_crop if self.stage.final_crop and self.is_final else self.stage.crop

    @property
    def batch_size(self) -> int:
        """Its pairs per process."""
        return math.ceil(self.stage.batch_size / 2) if self.is_final else self.stage.batch_size

    def compute_learning_rate(self, *, is_quick: bool) -> float:
        """Return the quick recipe's rate if `is_quick`; otherwise RAFT's, whose cycle is 100 steps longer."""
        steps = self.stage.steps
        if is_quick:
            warmup = (self.index + 1) / (QUICK_WARMUP_FRACTION * steps)
            factor = min(1, warmup, (1 - self.progress) / QUICK_DECAY_FRACTION)
        else:
            knots = 0, 0.05 * (steps + 100) - 1, steps + 99
            factor = float(np.interp(self.index, knots, (1 / 25, 1, 1 / 25e4)))
        return self.stage.learning_rate * factor


def iterate_steps(stages: Sequence[TrainingStage], start: int = 0) -> Iterator[Step]:
    """Yield the steps of `stages`, from the global index `start` on."""
    offset = 0
    for stage_index, stage in enumerate(stages):
        for index in range(max(0, start - offset), stage.steps):
            yield Step(offset + index, index, stage, stage_index)
        offset += stage.steps
