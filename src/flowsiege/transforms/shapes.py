"""The outlines of patches, and areas of frames."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from flowsiege.errors import InputError
from flowsiege.io.patches import create_disc

Shape = Literal["disc", "rectangle"]
Area = Tensor | tuple[int, int, int, int]  # an (H,W) mask; or top, left, bottom, right, the ends excluded


def create_alpha(size: int | Sequence[int], shape: Shape | Tensor | None = None) -> Tensor:
    """Return the (1,h,w) alpha of a patch.

    Args:
        size: A side, or height and width, in pixels. A tensor as `shape` has its own size.
        shape: `disc`, `rectangle`, or an (h,w) alpha in [0,1]. Default: disc for one side, else rectangle.
    """
    if isinstance(shape, Tensor):
        alpha = shape.detach().float().cpu()
        if alpha.shape[:-2] not in ((), (1,)) or alpha.ndim < 2 or not 0 <= alpha.min() <= alpha.max() <= 1:
            raise InputError(f"shape must be an (h,w) alpha in [0,1], got shape {tuple(alpha.shape)}.")
        if not alpha.any():
            raise InputError("shape is transparent everywhere. Give an alpha with values above 0.")
        return alpha.reshape(1, *alpha.shape[-2:])
    if shape not in (None, "disc", "rectangle"):
        raise InputError(f"shape must be 'disc', 'rectangle' or an alpha tensor, got {shape!r}.")
    height, width = (size, size) if isinstance(size, int) else size
    if min(height, width) < 4:
        raise InputError(f"size must be 4 pixels or more, got {size}.")
    is_disc = shape == "disc" or (shape is None and isinstance(size, int))
    return create_disc(height, width) if is_disc else torch.ones(1, height, width)


def create_area_mask(area: Area, frame_size: Sequence[int], name: str) -> Tensor:
    """Return an area as a bool mask whose last two axes have `frame_size`.

    Args:
        area: A mask that is nonzero inside; or top, left, bottom and right in pixels, the ends excluded.
        frame_size: Height and width in pixels.
        name: The parameter to name in an error.
    """
    height, width = frame_size
    if isinstance(area, np.ndarray) and area.ndim > 1:
        area = torch.from_numpy(area.copy())
    if isinstance(area, Tensor):
        if area.shape[-2:] != (height, width):
            raise InputError(
                f"{name} has shape {tuple(area.shape)}, but the frames are {height}x{width}. "
                "It applies after any crop or resize."
            )
        return area.bool()
    if isinstance(area, str | Path):
        raise InputError(f"{name} must be a tensor here, not a file. Give read_image(path).amax(0) > 0.")
    if len(area) != 4:
        raise InputError(f"{name} must be a tensor, or top, left, bottom, right; got {len(area)} values.")
    top, left, bottom, right = (round(float(side)) for side in area)
    if not (0 <= top < bottom <= height and 0 <= left < right <= width):
        raise InputError(
            f"{name} must be top, left, bottom, right inside frames of {height}x{width}, got {tuple(area)}."
        )
    mask = torch.zeros(height, width, dtype=torch.bool)
    mask[top:bottom, left:right] = True
    return mask
