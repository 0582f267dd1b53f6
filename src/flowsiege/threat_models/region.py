"""The part of a frame in which a patch may lie."""

from collections.abc import Sequence

import cv2
import numpy as np
from torch import Tensor

from flowsiege.transforms.poses import compute_bounds


class Region:
    """Answers whether a patch's bounding box lies inside a mask, in constant time per position.

    Args:
        mask: (H,W) bool.
    """

    def __init__(self, mask: Tensor):
        self.size = tuple(mask.shape)
        self.integral = cv2.integral(mask.byte().cpu().numpy())

    def contains_patch(self, pose: np.ndarray, patch_size: Sequence[int]) -> bool:
        """Return whether a patch of `patch_size` at the (3,3) `pose` lies inside."""
        top, left, bottom, right = compute_bounds(pose, patch_size)
        if min(top, left) < 0 or bottom > self.size[0] or right > self.size[1]:
            return False
        corners = self.integral[np.ix_((top, bottom), (left, right))]
        return bool(np.diff(np.diff(corners), axis=0).item() == (bottom - top) * (right - left))

    def list_positions(self, pose: np.ndarray, patch_size: Sequence[int]) -> np.ndarray:
        """Return the (count,2) row and column shifts that put a patch of `patch_size` at `pose` inside."""
        top, left, bottom, right = compute_bounds(pose, patch_size)
        height, width = bottom - top, right - left
        by_rows = self.integral[height:] - self.integral[:-height]
        areas = by_rows[:, width:] - by_rows[:, :-width]
        return np.argwhere(areas == height * width) - (top, left)
