"""Noise, exposure and coding."""

import cv2
import numpy as np
from numpy.random import Generator
from PIL import Image

from flowsiege.io.images import recompress_jpeg


def add_gaussian_noise(frame: np.ndarray, generator: Generator, sigma: float) -> np.ndarray:
    """Add normal noise.

    Args:
        frame: (H,W,3) float32 RGB in [0,1].
        generator: The only source of randomness.
        sigma: Its standard deviation.
    """
    return frame + sigma * generator.standard_normal(frame.shape, np.float32)


def add_shot_noise(frame: np.ndarray, generator: Generator, photons: float) -> np.ndarray:
    """Replace each value by a Poisson count.

    Args:
        frame: (H,W,3) float32 RGB in [0,1].
        generator: The only source of randomness.
        photons: The expected count of a white pixel.
    """
    return generator.poisson(frame * photons).astype(np.float32) / photons


def add_impulse_noise(frame: np.ndarray, generator: Generator, fraction: float) -> np.ndarray:
    """Set random values to 0 or 1.

    Args:
        frame: (H,W,3) float32 RGB in [0,1].
        generator: The only source of randomness.
        fraction: Of the values that are replaced.
    """
    draws = generator.random(frame.shape, np.float32)
    return np.where(draws < fraction, draws < fraction / 2, frame)


def adjust_brightness(frame: np.ndarray, _: Generator, offset: float) -> np.ndarray:
    """Raise the value channel in HSV.

    Args:
        frame: (H,W,3) float32 RGB in [0,1].
        _: The generator, unused.
        offset: Added to that channel.
    """
    hsv = cv2.cvtColor(frame, cv2.COLOR_RGB2HSV)
    hsv[..., 2] = np.minimum(hsv[..., 2] + offset, 1)
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)


def adjust_contrast(frame: np.ndarray, _: Generator, factor: float) -> np.ndarray:
    """Move each channel toward its mean.

    Args:
        frame: (H,W,3) float32 RGB in [0,1].
        _: The generator, unused.
        factor: Multiplies the difference from the mean.
    """
    return factor * frame + (1 - factor) * np.array(cv2.mean(frame)[:3], np.float32)


def _convert_to_uint8(frame: np.ndarray) -> np.ndarray:
    return np.rint(frame * 255).astype(np.uint8)


def apply_pixelation(frame: np.ndarray, _: Generator, factor: float) -> np.ndarray:
    """Downsample, and upsample by repeating pixels.

    Args:
        frame: (H,W,3) float32 RGB in [0,1].
        _: The generator, unused.
        factor: The ratio of the small size to the frame's.
    """
    image = Image.fromarray(_convert_to_uint8(frame))
    small = image.resize(
        (max(1, int(image.width * factor)), max(1, int(image.height * factor))), Image.Resampling.BOX
    )
    return np.asarray(small.resize(image.size, Image.Resampling.NEAREST), np.float32) / 255


def apply_jpeg(frame: np.ndarray, _: Generator, quality: int) -> np.ndarray:
    """Encode as JPEG and decode.

    Args:
        frame: (H,W,3) float32 RGB in [0,1].
        _: The generator, unused.
        quality: From 1 to 100.
    """
    return recompress_jpeg(_convert_to_uint8(frame), quality).astype(np.float32) / 255
