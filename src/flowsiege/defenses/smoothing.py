"""The global baselines: JPEG compression and total-variation smoothing."""

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from flowsiege._utils.settings import Settings
from flowsiege.defenses.base import BuiltInDefense
from flowsiege.io.images import recompress_jpeg, to_tensor, to_uint8

CHAMBOLLE_STEP = 0.25


class JPEGSettings(Settings):
    """The settings that `JPEG` documents."""

    quality: int = Field(ge=1, le=100)


class JPEG(BuiltInDefense):
    """Compresses each frame. The backward pass is the identity.

    Args:
        quality: The JPEG quality, from 1 to 100.
    """

    name = "jpeg"
    settings: JPEGSettings

    def __init__(self, *, quality: int = 30):
        super().__init__(JPEGSettings.from_values(quality=quality))

    def forward(self, frames: Tensor) -> Tensor:
        compressed = [to_tensor(recompress_jpeg(frame, self.settings.quality)) for frame in to_uint8(frames)]
        return torch.stack(compressed).to(frames) + (frames - frames.detach())


class TVSettings(Settings):
    """The settings that `TV` documents."""

    weight: float = Field(gt=0, le=1000)
    iterations: int = Field(ge=1, le=1000)


class TV(BuiltInDefense):
    """Total-variation denoising of each channel (Chambolle 2004). The gradient is exact.

    Args:
        weight: The weight of the total variation; a larger one smooths more.
        iterations: The number of projection steps.
    """

    name = "tv"
    settings: TVSettings

    def __init__(self, *, weight: float = 0.1, iterations: int = 10):
        super().__init__(TVSettings.from_values(weight=weight, iterations=iterations))

    def forward(self, frames: Tensor) -> Tensor:
        smooth = frames
        dual_y, dual_x = torch.zeros_like(frames), torch.zeros_like(frames)
        for _ in range(self.settings.iterations):
            gradient_y, gradient_x = (
                F.pad(smooth.diff(dim=2), (0, 0, 0, 1)),
                F.pad(smooth.diff(dim=3), (0, 1)),
            )
            magnitude = (gradient_y.square() + gradient_x.square() + 1e-12).sqrt()
            damping = 1 + magnitude * (CHAMBOLLE_STEP / self.settings.weight)
            dual_y, dual_x = (
                (dual_y - CHAMBOLLE_STEP * gradient_y) / damping,
                (dual_x - CHAMBOLLE_STEP * gradient_x) / damping,
            )
            smooth = frames - dual_y - dual_x + F.pad(dual_y, (0, 0, 1, -1)) + F.pad(dual_x, (1, -1))
        return smooth.clamp(0, 1)
