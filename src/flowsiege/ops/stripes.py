"""The stripe pattern, which causes false matches in flow networks."""

import math

import torch
from torch import Tensor


def create_stripes(height: int, width: int, stripe_width: int = 2, angle: float = 0) -> Tensor:
    """Return (3,height,width) stripes, white first, then black (Schrodi et al. 2022).

    Args:
        height: In pixels.
        width: In pixels.
        stripe_width: The width of one stripe in pixels.
        angle: The rotation in degrees; 0 gives vertical stripes.
    """
    y, x = torch.arange(height)[:, None] + 0.5, torch.arange(width) + 0.5
    across = x * math.cos(math.radians(angle)) + y * math.sin(math.radians(angle))
    return (across // stripe_width % 2 == 0).float().repeat(3, 1, 1)
