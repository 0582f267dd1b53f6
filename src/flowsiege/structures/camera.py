"""What is known of a pair's camera and scene, for patches that belong to the static world."""

from dataclasses import dataclass, replace

import numpy as np

from flowsiege.structures.box import Box


@dataclass(frozen=True)
class CameraGeometry:
    """The camera and scene of one pair.

    Attributes:
        intrinsics: (3,3) in pixels.
        motion: (4,4): maps a static point from the first camera's coordinates to the second's.
        inverse_depth: (H,W) in 1/m, zero where unknown.
    """

    intrinsics: np.ndarray
    motion: np.ndarray
    inverse_depth: np.ndarray

    def compute_homography(self, inverse_depth: float) -> np.ndarray:
        """Return the (3,3) homography, frame 1 to 2, of a fronto-parallel plane at `inverse_depth` (1/m)."""
        plane = self.motion[:3, :3] + np.outer(self.motion[:3, 3], (0, 0, inverse_depth))
        return self.intrinsics @ plane @ np.linalg.inv(self.intrinsics)

    def crop_to(self, box: Box) -> "CameraGeometry":
        """Return the geometry of the frames cropped to `box`."""
        shift = np.array([[1, 0, -box.left], [0, 1, -box.top], [0, 0, 1]])
        return replace(self, intrinsics=shift @ self.intrinsics, inverse_depth=self.inverse_depth[box.slices])

    def resize_to(self, size: tuple[int, int]) -> "CameraGeometry":
        """Return the geometry of the frames resized to (H,W) `size`."""
        y, x = np.divide(size, self.inverse_depth.shape)
        zoom = np.array([[x, 0, (x - 1) / 2], [0, y, (y - 1) / 2], [0, 0, 1]])
        rows, columns = (
            ((np.arange(n) + 0.5) / ratio).astype(int) for n, ratio in zip(size, (y, x), strict=True)
        )
        return replace(
            self, intrinsics=zoom @ self.intrinsics, inverse_depth=self.inverse_depth[np.ix_(rows, columns)]
        )
