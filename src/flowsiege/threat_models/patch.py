"""The patch threat model: a shape whose colors the attacker chooses."""

import math
from collections.abc import Iterable
from typing import Literal, get_args

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flowsiege.errors import InputError, create_unknown_name_error
from flowsiege.ops.derivatives import compute_joint_magnitude
from flowsiege.structures.attacked_batch import AttackedBatch
from flowsiege.structures.batch import Batch
from flowsiege.threat_models.base import ThreatModel
from flowsiege.threat_models.placement import PatchPlacement
from flowsiege.transforms.base import Parameters, TransformLike

Parameterization = Literal["clip", "tanh", "pyramid", "smooth"]
PyramidLevel = Literal["rows", "columns", "half", "quarter"]

PYRAMID_LEVELS: tuple[PyramidLevel, ...] = ("rows", "columns", "half", "quarter")
SATURATION = 0.02  # keeps black and white where tanh still has a slope
BLUR_COUNT, CONTRAST = 3, 1.5


class PatchThreatModel(ThreatModel):
    """One patch per instance, at poses that the attacker does not control.

    Args:
        patches: (K,4,h,w) RGBA in [0,1]: the initial colors, and the alpha, which stays fixed.
        parameterization: `clip` holds the colors directly, and `tanh` squashes them. `pyramid` also moves
            the `levels`, so that shapes form as fast as pixels. `smooth` is a pyramid seen through a blur.
        placement: Where the patch lies. Default: static, at a random pose.
        frame_transforms: As in `ThreatModel`.
        smoothness: The weight of the mean derivative in the loss (Lis 2022, equations 3.36 and 3.37).
        derivative_order: 1 or 2, of that derivative.
        overlay: (4,h,w) RGBA that lies on top and never changes.
        levels: Of a pyramid. Whole rows and columns average out the gradient's noise, and form stripes.
    """

    alpha: Tensor
    overlay: Tensor | None

    def __init__(
        self,
        patches: Tensor,
        parameterization: Parameterization = "clip",
        *,
        placement: PatchPlacement | None = None,
        frame_transforms: Iterable[TransformLike] = (),
        smoothness: float = 0,
        derivative_order: int = 1,
        overlay: Tensor | None = None,
        levels: Iterable[PyramidLevel] = PYRAMID_LEVELS,
    ):
        super().__init__(len(patches), frame_transforms)
        if parameterization not in get_args(Parameterization):
            raise create_unknown_name_error("parameterization", parameterization, get_args(Parameterization))
        if patches.ndim != 4 or patches.shape[1] != 4:
            raise InputError(f"patches must have shape (K,4,h,w), got {tuple(patches.shape)}.")
        self.parameterization = parameterization
        self.smoothness = smoothness
        self.derivative_order = derivative_order
        self.placement = placement or PatchPlacement()
        self.size = height, width = patches.shape[2], patches.shape[3]
        colors = patches[:, :3].detach().clone()
        if parameterization == "tanh":
            colors = torch.atanh(2 * colors.clamp(SATURATION, 1 - SATURATION) - 1)
        level_sizes = {
            "rows": (height, 1),
            "columns": (1, width),
            "half": (math.ceil(height / 2), math.ceil(width / 2)),
            "quarter": (math.ceil(height / 4), math.ceil(width / 4)),
        }
        used_levels = levels if parameterization in ("pyramid", "smooth") else ()
        self.pixels = nn.Parameter(colors)
        self.levels = nn.ParameterList(colors.new_zeros(len(colors), 3, *level_sizes[n]) for n in used_levels)
        self.register_buffer("alpha", patches[:, 3:].detach().clone())
        self.register_buffer("overlay", overlay)

    def compute_patches(self) -> Tensor:
        """Return the (K,4,h,w) RGBA patches that the variables stand for."""
        colors = self._sum_levels()
        if self.parameterization == "tanh":
            colors = (colors.tanh() + 1) / 2
        elif self.parameterization == "smooth":
            for _ in range(BLUR_COUNT):
                colors = F.avg_pool2d(colors, 3, 1, 1, count_include_pad=False)
            # Saturated colors keep their gradient, but only a steady one moves them.
            colors = ((colors.detach() - 0.5) * CONTRAST + 0.5).clamp(0, 1) + (colors - colors.detach())
        if self.overlay is not None:
            colors = torch.lerp(colors, self.overlay[:3], self.overlay[3:])
        return torch.cat([colors, self.alpha], 1)

    def sample_parameters(self, generator: np.random.Generator, batch: Batch) -> Parameters:
        return self.placement.sample_parameters(generator, self.size, batch)

    def sample_evaluation_parameters(
        self, generator: np.random.Generator, batch: Batch, count: int
    ) -> list[Parameters]:
        """Return `count` draws from `generator` for the one pair of `batch`, spread as a Latin hypercube."""
        if self.placement.pose is not None:
            is_random = self.placement.patch_transforms or self.frame_transforms
            return [self.sample_parameters(generator, batch) for _ in range(count if is_random else 1)]
        bands = np.column_stack([generator.permutation(count), generator.permutation(count)])
        quantiles = (bands + generator.random((count, 2))) / count
        return [self.placement.sample_parameters(generator, self.size, batch, pair) for pair in quantiles]

    def forward(self, batch: Batch, parameters: Parameters) -> AttackedBatch:
        return self.placement(self.compute_patches(), batch, parameters)

    def compute_regularization(self) -> Tensor | None:
        if not self.smoothness:
            return None
        magnitude = compute_joint_magnitude(self.compute_patches()[:, :3], self.derivative_order)
        return self.smoothness * (magnitude * self.alpha).sum((1, 2, 3)) / self.alpha.sum((1, 2, 3))

    @torch.no_grad()
    def project_(self) -> None:
        """Fold the levels into the pixels, and clip them."""
        if self.parameterization != "tanh":
            self.pixels.copy_(self._sum_levels().clamp(0, 1))
            for level in self.levels:
                level.zero_()

    def list_variables(self) -> list[nn.Parameter]:
        """Return the pixels and the levels, also while a black-box search has frozen them."""
        return [self.pixels, *self.levels]

    def randomize_(self, generator: np.random.Generator) -> None:
        """Fill the patches with uniform noise from `generator`."""
        self.parameterization = "clip"
        self.overlay = None
        self.levels = nn.ParameterList()
        self.pixels.copy_(torch.from_numpy(generator.random(self.pixels.shape)))

    def _sum_levels(self) -> Tensor:
        colors: Tensor = self.pixels
        for level in self.levels:
            colors = colors + F.interpolate(level, self.size, mode="bilinear")
        return colors
