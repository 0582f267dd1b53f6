"""Poses: 3x3 homographies from a patch's pixels (x, y, 1) to a frame's."""

import math
from collections.abc import Sequence

import numpy as np

from flowsiege.errors import InputError


def create_pose(
    patch_size: Sequence[int], top: float, left: float, angle: float = 0.0, scale: float = 1.0
) -> np.ndarray:
    """Return the (3,3) pose of a patch.

    Args:
        patch_size: Its height and width in pixels.
        top: The row of the upright patch's first pixel.
        left: The column of that pixel.
        angle: A clockwise rotation about its center, in degrees.
        scale: A scaling about its center.
    """
    cos, sin = scale * math.cos(math.radians(angle)), scale * math.sin(math.radians(angle))
    rotation, center = np.array([[cos, -sin], [sin, cos]]), (np.array(patch_size[::-1]) - 1) / 2
    translation = np.array([left, top]) + center - rotation @ center
    return np.vstack([np.column_stack([rotation, translation]), (0, 0, 1)])


def compute_bounds(pose: np.ndarray, patch_size: Sequence[int]) -> tuple[int, int, int, int]:
    """Return top, left, bottom and right of the pixels that a patch can touch; the ends are excluded.

    Args:
        pose: (3,3).
        patch_size: The patch's height and width in pixels.
    """
    height, width = patch_size
    corners = pose @ np.array([[-1, width, -1, width], [-1, -1, height, height], [1, 1, 1, 1]])
    rows_and_columns = (corners[1::-1] / corners[2].clip(1e-6)).round(6)
    top, left = (np.floor(rows_and_columns.min(1)) + 1).astype(int).tolist()
    bottom, right = np.ceil(rows_and_columns.max(1)).astype(int).tolist()
    return top, left, bottom, right


def compute_canvas_size(patch_size: Sequence[int], max_angle: float, max_scale: float) -> tuple[int, int]:
    """Return the height and width of a canvas that holds a patch at any pose within the limits.

    Args:
        patch_size: The patch's height and width in pixels.
        max_angle: The largest rotation, in degrees.
        max_scale: The largest scaling.
    """
    # Bilinear sampling reaches one pixel beyond each edge, and the canvas's corner is rounded.
    height, width = (max_scale * (side + 1) for side in patch_size)
    diagonal, sin = math.hypot(height, width), math.sin(math.radians(min(abs(max_angle), 90)))
    rows, columns = min(diagonal, height + width * sin), min(diagonal, width + height * sin)
    return math.ceil(rows) + 1, math.ceil(columns) + 1


def check_patch_size(patch_size: Sequence[int], frame_size: Sequence[int]) -> None:
    """Raise InputError if the patch is larger than the frames.

    Args:
        patch_size: Height and width in pixels.
        frame_size: Likewise.
    """
    if patch_size[0] > frame_size[0] or patch_size[1] > frame_size[1]:
        raise InputError(
            f"A patch of {patch_size[0]}x{patch_size[1]} is larger than the frames of "
            f"{frame_size[0]}x{frame_size[1]}. Use a smaller patch or larger frames."
        )
