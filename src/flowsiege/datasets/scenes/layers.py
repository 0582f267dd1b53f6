"""Rendering textured planes, each moved by its own homography, into two frames and exact flow."""

from dataclasses import dataclass

import cv2
import numpy as np

from flowsiege.datasets.scenes import textures

SUBPIXEL_BITS = 4


@dataclass(frozen=True)
class Layer:
    """A flat surface as frame 1 sees it."""

    outline: np.ndarray  # (n,2) polygon in frame 1's pixels
    motion: np.ndarray  # homography from frame 1 to frame 2
    texture: int
    contrast: float
    brightness: float
    vertical_scale: float = 1.0  # foreshortening of the texture's vertical axis


def sample_layer(rng: np.random.Generator, outline: np.ndarray, motion: np.ndarray) -> Layer:
    """Return a layer with a random texture, contrast and brightness.

    Args:
        rng: The source of randomness.
        outline: The (n,2) polygon in frame 1, in pixels.
        motion: The (3,3) homography from frame 1 to frame 2.
    """
    contrast = 1.4 * rng.uniform(0.15, 1) ** 1.3
    return Layer(outline, motion, int(rng.integers(textures.TEXTURE_COUNT)), contrast, rng.uniform(25, 200))


def sample_blob(rng: np.random.Generator, center: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """Return a random (n,2) star-shaped polygon.

    Args:
        rng: The source of randomness.
        center: (2,) x and y.
        radii: (2,) maximum distances from `center` along x and y.
    """
    corners = int(rng.integers(4, 14))
    angles = (np.arange(corners) + rng.uniform(0, 1, corners)) * 2 * np.pi / corners
    distances = rng.uniform(rng.uniform(0.3, 1), 1, (corners, 1))
    return center + np.stack([np.cos(angles), np.sin(angles)], 1) * distances * radii


def create_rectangle(left: float, top: float, right: float, bottom: float) -> np.ndarray:
    """Return the (4,2) corners of a rectangle.

    Args:
        left: The minimum x.
        top: The minimum y.
        right: The maximum x.
        bottom: The maximum y.
    """
    return np.array([[left, top], [right, top], [right, bottom], [left, bottom]], np.float64)


def create_similarity(center: np.ndarray, angle: float, scale: float, shift: np.ndarray) -> np.ndarray:
    """Return the (3,3) homography that rotates and scales, then shifts.

    Args:
        center: (2,) the fixed point of rotation and scaling, in pixels.
        angle: In degrees.
        scale: The factor.
        shift: (2,) in pixels.
    """
    affine = cv2.getRotationMatrix2D((float(center[0]), float(center[1])), angle, scale)
    affine[:, 2] += shift
    return np.vstack([affine, [0, 0, 1]])


def render_layers(
    rng: np.random.Generator, layers: list[Layer], height: int, width: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return two (H,W,3) 8-bit frames and the (H,W,2) flow.

    Args:
        rng: The source of randomness.
        layers: From back to front.
        height: Of the frames, in pixels.
        width: Likewise.
    """
    frames = np.zeros((2, height, width, 3), np.uint8)
    grid = np.empty((height, width, 2), np.float32)
    grid[..., 0], grid[..., 1] = np.arange(width), np.arange(height)[:, None]
    targets = grid.copy()
    for layer in layers:
        angle = rng.uniform(0, 360) if rng.random() < 0.4 else 0.0
        texture_to_frame = np.diag([1, layer.vertical_scale, 1]) @ create_similarity(
            np.zeros(2), angle, rng.uniform(0.8, 2), layer.outline.mean(0) - rng.uniform(0, 400, 2)
        )
        gain = np.diag(layer.contrast * rng.normal(1, 0.06, 3))
        offset = layer.brightness * rng.normal(1, 0.08, (3, 1)) - 128 * layer.contrast
        for index, view in enumerate((np.eye(3), layer.motion)):
            outline = cv2.perspectiveTransform(layer.outline[None], view)[0]
            left, top = np.floor(outline.min(0)).clip(0).astype(int)
            right, bottom = np.minimum(np.ceil(outline.max(0)) + 1, (width, height)).astype(int)
            if right <= left or bottom <= top:
                continue
            region = np.s_[top:bottom, left:right]
            mask = np.zeros((bottom - top, right - left), np.uint8)
            corners = np.rint((outline - (left, top)) * 2**SUBPIXEL_BITS).astype(np.int32)
            cv2.fillPoly(mask, [corners], [1], shift=SUBPIXEL_BITS)
            texture_to_region = np.array([[1, 0, -left], [0, 1, -top], [0, 0, 1]]) @ view @ texture_to_frame
            warped = cv2.warpPerspective(
                textures.load_texture(layer.texture),
                texture_to_region,
                mask.shape[::-1],
                borderMode=cv2.BORDER_REFLECT,
            )
            cv2.copyTo(cv2.transform(warped, np.hstack([gain, offset])), mask, frames[index][region])
            if index == 0:
                moved = cv2.perspectiveTransform(grid[region], layer.motion)
                cv2.copyTo(moved, mask, targets[region])
    return frames[0], frames[1], targets - grid
