"""Inpainting with Laplacian Prior (Anand et al. 2020; Lis 2022, section 3.2.4)."""

from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from flowsiege.defenses.detection import BlockDetector, DetectionSettings
from flowsiege.io.images import to_uint8


class InpaintingSettings(DetectionSettings):
    """The settings that `ILP` documents."""

    radius: int = Field(ge=1, le=100)


class ILP(BlockDetector):
    """Inpaints the pixels of suspicious blocks whose second derivative is large.

    Unmarked pixels keep their value and their gradient; marked ones get no gradient.

    Args:
        block: The side of a block in pixels.
        overlap: The overlap of adjacent blocks in pixels.
        threshold: A block is suspicious if its mean normalized magnitude, in [0,1], exceeds this.
        strength: A pixel is marked if its magnitude times this exceeds 0.5.
        radius: The radius of Telea's inpainting in pixels.
    """

    name = "ilp"
    order = 2
    differentiable_marks = False
    settings: InpaintingSettings

    def __init__(
        self,
        *,
        block: int = 16,
        overlap: int = 8,
        threshold: float = 0.15,
        strength: float = 15,
        radius: int = 5,
    ):
        super().__init__(
            InpaintingSettings.from_values(
                block=block, overlap=overlap, threshold=threshold, strength=strength, radius=radius
            )
        )

    def compute_marks(self, kept: Tensor, strength: float) -> dict[str, Tensor]:
        raw = strength * kept > 0.5  # equation 3.20
        closed = ~_dilate_mask(~_dilate_mask(raw))
        return {"raw_mask": raw.to(kept.dtype), "marked": closed.to(kept.dtype)}

    def apply_marks(self, frames: Tensor, marked: Tensor) -> Tensor:
        def inpaint_frame(frame: np.ndarray, mask: np.ndarray) -> np.ndarray:
            return cv2.inpaint(frame, mask, self.settings.radius, cv2.INPAINT_TELEA)

        masks = marked[:, 0].to(torch.uint8)
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            inpainted = np.stack(list(pool.map(inpaint_frame, to_uint8(frames), masks.cpu().numpy())))
        planes = torch.from_numpy(inpainted).to(frames.device).permute(0, 3, 1, 2).contiguous()
        return torch.where(masks[:, None].bool(), planes.to(frames.dtype) / 255, frames)


def _dilate_mask(mask: Tensor) -> Tensor:
    """Dilate `mask` with a 3x3 kernel and zero padding."""
    padded = F.pad(mask, (1, 1, 1, 1))
    rows = padded[..., :-2, :] | padded[..., 1:-1, :] | padded[..., 2:, :]
    return rows[..., :-2] | rows[..., 1:-1] | rows[..., 2:]
