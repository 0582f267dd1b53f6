"""Blurs and distortions."""

import cv2
import numpy as np
from numpy.random import Generator


def apply_defocus_blur(frame: np.ndarray, _: Generator, radius: int, sigma: float) -> np.ndarray:
    """Convolve with a smoothed disc.

    Args:
        frame: (H,W,3) float32 RGB in [0,1].
        _: The generator, unused.
        radius: Of the disc, in pixels.
        sigma: Of its Gaussian smoothing, in pixels.
    """
    axis = np.arange(-radius - 2, radius + 3)
    disc = (np.hypot(axis[:, None], axis) <= radius).astype(np.float32)
    side = 3 if radius <= 8 else 5
    return cv2.filter2D(frame, -1, cv2.GaussianBlur(disc / disc.sum(), (side, side), sigma))


def _displace_pixels(frame: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    """Read each pixel at its position plus (2,H,W) shifts along y and x."""
    y, x = (np.indices(frame.shape[:2], np.float32) + shifts).astype(np.float32)
    return cv2.remap(frame, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)


def apply_glass_blur(
    frame: np.ndarray, generator: Generator, sigma: float, radius: int, pass_count: int
) -> np.ndarray:
    """Blur, give every pixel a random neighbor's value simultaneously, and blur again.

    Args:
        frame: (H,W,3) float32 RGB in [0,1].
        generator: The only source of randomness.
        sigma: Of the Gaussian blur, in pixels.
        radius: The largest distance to that neighbor along each axis, in pixels.
        pass_count: How often the pixels are shuffled.
    """
    frame = cv2.GaussianBlur(frame, (0, 0), sigma)
    for _ in range(pass_count):
        frame = _displace_pixels(
            frame, generator.integers(-radius, radius, (2, *frame.shape[:2]), np.int8, endpoint=True)
        )
    return cv2.GaussianBlur(frame, (0, 0), sigma)


def apply_streaks(frame: np.ndarray, radius: int, sigma: float, degrees: float) -> np.ndarray:
    """Blur to one side, along 2 * radius + 1 taps of falling weight.

    Args:
        frame: (H,W) or (H,W,3) float32.
        radius: Half the streak's length, in pixels.
        sigma: Of the Gaussian weights, in pixels.
        degrees: The streak's direction.
    """
    taps, angle = np.arange(2 * radius + 1), np.radians(degrees)
    y, x = (np.rint(taps * part).astype(int) for part in (np.sin(angle), np.cos(angle)))
    kernel = np.zeros((np.ptp(y) + 1, np.ptp(x) + 1), np.float32)
    np.add.at(kernel, (y - y.min(), x - x.min()), np.exp(-(taps**2) / (2 * sigma**2)))
    anchor = -int(x.min()), -int(y.min())
    return cv2.filter2D(frame, -1, kernel / kernel.sum(), anchor=anchor, borderType=cv2.BORDER_REPLICATE)


def apply_motion_blur(frame: np.ndarray, generator: Generator, radius: int, sigma: float) -> np.ndarray:
    """Apply streaks in a random direction within 45° of the horizontal.

    Args:
        frame: (H,W,3) float32 RGB in [0,1].
        generator: The only source of randomness.
        radius: As in `apply_streaks`, and likewise `sigma`.
    """
    return apply_streaks(frame, radius, sigma, generator.uniform(-45, 45))


def zoom_center(frame: np.ndarray, factor: float) -> np.ndarray:
    """Return `frame` scaled by `factor` about its center, at the same size."""
    height, width = frame.shape[:2]
    matrix = cv2.getRotationMatrix2D(((width - 1) / 2, (height - 1) / 2), 0, factor)
    return cv2.warpAffine(frame, matrix, (width, height), borderMode=cv2.BORDER_REPLICATE)


def apply_zoom_blur(frame: np.ndarray, _: Generator, end: float, step: float) -> np.ndarray:
    """Average the frame over several zoom factors.

    Args:
        frame: (H,W,3) float32 RGB in [0,1].
        _: The generator, unused.
        end: The factors run from 1 up to this.
        step: Their spacing.
    """
    total, factors = frame.copy(), np.arange(1, end, step)
    for factor in factors:
        total += zoom_center(frame, float(factor))
    return total / (len(factors) + 1)


def apply_elastic_transform(frame: np.ndarray, generator: Generator, gain: float) -> np.ndarray:
    """Displace the pixels by a smooth random field.

    Args:
        frame: (H,W,3) float32 RGB in [0,1].
        generator: The only source of randomness.
        gain: Multiplies that field.
    """
    height, width = frame.shape[:2]
    noise = (generator.random((2, height, width), np.float32) - 0.5) * 0.01 * height
    smooth = [cv2.GaussianBlur(part, (0, 0), 0.01 * width, sigmaY=0.01 * height) for part in noise]
    return _displace_pixels(frame, gain * np.stack(smooth))
