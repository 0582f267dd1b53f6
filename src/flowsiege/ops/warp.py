"""Bilinear sampling at pixel positions."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor


def create_pixel_grid(like: Tensor) -> Tensor:
    """Return (1,2,H,W) x and y coordinates, with the size, dtype and device of `like`."""
    y, x = (torch.arange(side, dtype=like.dtype, device=like.device) for side in like.shape[-2:])
    return torch.stack(torch.meshgrid(x, y, indexing="xy"))[None]


def sample_bilinear(
    image: Tensor, x: Tensor, y: Tensor, padding: Literal["zeros", "border"] = "zeros"
) -> Tensor:
    """Return (B,C,h,w) samples of an image, with pixel centers at integer coordinates.

    Args:
        image: (B,C,H,W).
        x: Columns, broadcastable to (B,h,w).
        y: Rows, likewise.
        padding: The values outside the image.
    """
    height, width = image.shape[-2:]
    x, y = torch.broadcast_tensors((2 * x + 1) / width - 1, (2 * y + 1) / height - 1)
    return F.grid_sample(image, torch.stack([x, y], -1), padding_mode=padding, align_corners=False)


def warp_image(
    image: Tensor, flow: Tensor, padding: Literal["zeros", "border"], *, skewed: bool = False
) -> Tensor:
    """Sample an image at each pixel's position plus its flow.

    Args:
        image: (B,C,H,W).
        flow: (B,2,H,W) in pixels.
        padding: The values outside the image.
        skewed: Reproduce code written before PyTorch 1.3 changed the default of `align_corners`.
    """
    flow = flow.to(torch.promote_types(flow.dtype, torch.float32))  # 16 bits cannot hold a position
    x, y = (create_pixel_grid(flow) + flow).unbind(1)
    if not skewed:
        return sample_bilinear(image, x, y, padding)
    last_y, last_x = (side - 1 for side in image.shape[-2:])
    if padding == "border":
        x, y = x.clamp(0, last_x), y.clamp(0, last_y)
    return sample_bilinear(image, x * (1 + 1 / max(last_x, 1)) - 0.5, y * (1 + 1 / max(last_y, 1)) - 0.5)
