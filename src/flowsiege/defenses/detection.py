"""The detection that LGS and ILP share: finding blocks with large derivatives."""

from collections.abc import Iterator, Sequence
from typing import Self

import torch
import torch.nn.functional as F
from pydantic import Field, model_validator
from torch import Tensor

from flowsiege._utils.settings import Settings
from flowsiege.defenses.base import BuiltInDefense
from flowsiege.errors import InputError
from flowsiege.ops.derivatives import compute_joint_magnitude


class DetectionSettings(Settings):
    """The settings of a `BlockDetector`, as `LGS` documents them."""

    block: int = Field(ge=1, le=4096)
    overlap: int = Field(ge=0)
    threshold: float = Field(ge=0, le=1)
    strength: float = Field(ge=0, le=1e6)

    @model_validator(mode="after")
    def _check_overlap(self) -> Self:
        if self.overlap >= self.block:
            raise ValueError(f"overlap ({self.overlap}) must be smaller than block ({self.block}).")
        return self


class BlockDetector(BuiltInDefense):
    """A defense that acts where a block's mean magnitude exceeds a threshold."""

    settings: DetectionSettings
    order: int
    differentiable_marks = True

    def compute_marks(self, kept: Tensor, strength: float) -> dict[str, Tensor]:
        """Return `marked` and any intermediate maps, each (B,1,H,W).

        Args:
            kept: (B,1,H,W): the normalized magnitude in suspicious blocks, and zero elsewhere.
            strength: The factor on `kept`.
        """
        raise NotImplementedError

    def apply_marks(self, frames: Tensor, marked: Tensor) -> Tensor:
        """Return (B,3,H,W) `frames` defended according to the (B,1,H,W) map `marked`."""
        raise NotImplementedError

    def forward(self, frames: Tensor) -> Tensor:
        return self.apply_marks(frames, self.maps(frames)["marked"])

    def maps(self, frames: Tensor) -> dict[str, Tensor]:
        """Return the normalized `magnitude` of `frames`, suspicious `blocks`, `kept` and the marks."""
        magnitude = self._compute_magnitude(frames)
        blocks = self._find_blocks(magnitude, self.settings.threshold)
        kept = magnitude * blocks
        marks = self.compute_marks(kept, self.settings.strength)
        return {"magnitude": magnitude, "blocks": blocks, "kept": kept} | marks

    def iterate_marks(
        self, frames: Tensor, thresholds: Sequence[float], strengths: Sequence[float]
    ) -> Iterator[Tensor]:
        """Yield the (B,1,H,W) map `marked` for a grid of settings, with the magnitude computed once.

        Args:
            frames: (B,3,H,W) RGB in [0,1].
            thresholds: The values of the outer loop.
            strengths: The values of the inner loop.
        """
        magnitude = self._compute_magnitude(frames)
        for threshold in thresholds:
            kept = magnitude * self._find_blocks(magnitude, threshold)
            yield from (self.compute_marks(kept, strength)["marked"] for strength in strengths)

    def _find_blocks(self, magnitude: Tensor, threshold: float) -> Tensor:
        block = self.settings.block
        return find_suspicious_blocks(magnitude.detach(), block, block - self.settings.overlap, threshold)

    def _compute_magnitude(self, frames: Tensor) -> Tensor:
        block = self.settings.block
        if min(frames.shape[-2:]) < max(block, 2):
            raise InputError(
                f"Frames of {frames.shape[-2]}x{frames.shape[-1]} are smaller than {self.name}'s block "
                f"of {block}. Set a smaller block, as in {self.name}:block=4,overlap=2."
            )
        with torch.set_grad_enabled(self.differentiable_marks and torch.is_grad_enabled()):
            return normalize_magnitude(compute_joint_magnitude(frames, self.order))


def normalize_magnitude(magnitude: Tensor) -> Tensor:
    """Min-max normalize each sample of (B,1,H,W) `magnitude` (equation 3.9); a constant one gives 0."""
    low, high = magnitude.amin((2, 3), keepdim=True), magnitude.amax((2, 3), keepdim=True)
    value_range = high - low
    # Below this, the range is rounding noise and not content.
    return (magnitude - low) * torch.where(value_range > 1e-6, 1 / value_range.clamp(min=1e-6), 0)


def find_suspicious_blocks(magnitude: Tensor, block: int, stride: int, threshold: float) -> Tensor:
    """Return (B,1,H,W): 1 in every block whose mean exceeds a threshold (equations 3.10 to 3.14).

    Args:
        magnitude: (B,1,H,W) in [0,1].
        block: The side of a block in pixels.
        stride: The distance between blocks in pixels.
        threshold: In [0,1].
    """
    height, width = magnitude.shape[-2:]
    rows, columns = (block - height) % stride, (block - width) % stride
    padding = (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2)
    padded = F.pad(magnitude, padding, mode="reflect") if rows or columns else magnitude
    sums = padded.unfold(2, block, stride).sum(-1).unfold(3, block, stride).sum(-1)
    is_suspicious = (sums / block**2 > threshold).to(magnitude.dtype)
    for axis, length, before in (3, width, columns // 2), (2, height, rows // 2):
        position = torch.arange(before, before + length, device=is_suspicious.device)
        first = ((position - block) // stride + 1).clamp(min=0)
        end = (position // stride + 1).clamp(max=is_suspicious.shape[axis])
        count = F.pad(is_suspicious.cumsum(axis), (1, 0) if axis == 3 else (0, 0, 1, 0))
        is_suspicious = count.index_select(axis, end).sub_(count.index_select(axis, first)).clamp_(max=1)
    return is_suspicious
