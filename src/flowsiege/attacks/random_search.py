"""A black-box optimizer: random search over squares and stripes.

Stripes are among the proposals because flow networks are vulnerable to repeating patterns.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flowsiege._utils.seeding import create_generator
from flowsiege.ops.stripes import create_stripes

WHOLE_PATCH_FRACTION = 0.3  # of the steps, in which proposals cover the whole patch
MAX_SIDE, MIN_SIDE = 0.6, 0.15  # of a later proposal, as fractions of the patch's
STRIPED_PROBABILITY = 0.75
APERIODIC_FRACTION = 0.1  # of the steps
PERIODIC_PROBABILITY = 0.85
PERIODS = 8, 16


class RandomSearch(torch.optim.Optimizer):
    """Repaints a part of each patch, and keeps that if the same closure then gives a lower loss.

    Args:
        variables: The (K,3,h,w) colors first. All are frozen, so that `optimize` computes no gradient.
        step_count: The steps to come.
        seeds: One for each of the K instances.
        is_aligned: Whether the patch keeps its alignment to the network's strides. Most later proposals then
            repeat with a period of such a stride, which leaves few variables to search.
    """

    def __init__(
        self, variables: Sequence[Tensor], step_count: int, seeds: Sequence[int], *, is_aligned: bool = False
    ):
        self.is_aligned = is_aligned
        super().__init__(variables[:1], {"lr": 0, "step_count": step_count, "seeds": list(seeds), "step": 0})
        for variable in variables:
            variable.requires_grad_(False)

    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        (colors,), losses = group["params"], closure()
        previous = colors.clone()
        for instance, seed in zip(colors, group["seeds"], strict=True):
            generator = create_generator(seed, "proposal", group["step"])
            progress = group["step"] / group["step_count"]
            if (
                self.is_aligned
                and progress > APERIODIC_FRACTION
                and generator.random() < PERIODIC_PROBABILITY
            ):
                _paint_periodic_proposal(instance, generator)
            else:
                _paint_proposal(instance, generator, progress)
        is_better = (closure() < losses).view(-1, 1, 1, 1)
        colors.copy_(torch.where(is_better, colors, previous))
        group["step"] += 1
        return losses


def _paint_periodic_proposal(colors: Tensor, generator: np.random.Generator) -> None:
    """Paint one rectangle in every tile of the patch."""
    period = int(generator.choice(PERIODS))
    rows, columns = (
        (torch.arange(side) + int(generator.integers(period))) % period
        < int(generator.choice([1, 2, 3, 4, 6, period]))
        for side in colors.shape[1:]
    )
    channel_count = 3 if generator.random() < 0.5 else 1
    color = torch.from_numpy(generator.integers(0, 2, (channel_count, 1, 1))).to(colors)
    colors.copy_(torch.where((rows[:, None] & columns).to(colors.device), color, colors))


def _paint_proposal(colors: Tensor, generator: np.random.Generator, progress: float) -> None:
    late_progress = max(0, progress - WHOLE_PATCH_FRACTION) / (1 - WHOLE_PATCH_FRACTION)
    side_fraction = MAX_SIDE * (MIN_SIDE / MAX_SIDE) ** late_progress if late_progress else 1
    size = np.array(colors.shape[1:])
    height, width = sides = np.ceil(size * side_fraction).astype(int)
    top, left = generator.integers(0, size - sides, endpoint=True)
    # The corners of the color cube, and for stripes two opposite ones: contrast causes the deviation.
    channel_count = 3 if generator.random() < 0.5 else 1
    color = torch.from_numpy(generator.integers(0, 2, (channel_count, 1, 1))).to(colors)
    weights = torch.ones(3, height, width)
    if not late_progress or generator.random() < STRIPED_PROBABILITY:
        angle = generator.uniform(0, 180) if generator.random() < 0.5 else 90 * int(generator.integers(2))
        weights = create_stripes(height, width, int(generator.choice([1, 2, 3, 4, 6, 8, 12])), angle)
    colors[:, top : top + height, left : left + width] = torch.lerp(1 - color, color, weights.to(colors))
