"""Snow, frost and fog."""

import cv2
import numpy as np
from numpy.random import Generator

from flowsiege.transforms.corruptions.blur import apply_streaks, zoom_center

PIXELS_PER_CRYSTAL = 900
ICE = np.array([0.86, 0.95, 1.0], np.float32)


def add_snow(
    frame: np.ndarray,
    generator: Generator,
    mean: float,
    zoom: float,
    threshold: float,
    radius: int,
    sigma: float,
    weight: float,
) -> np.ndarray:
    """Whiten the frame, and add streaked flakes.

    Args:
        frame: (H,W,3) float32 RGB in [0,1].
        generator: The only source of randomness.
        mean: Of the noise that the flakes are made from.
        zoom: The flakes' size, in pixels.
        threshold: Noise below it gives no flake.
        radius: As in `apply_streaks`, and likewise `sigma`.
        weight: Of the frame, against its whitened version.
    """
    flakes = zoom_center(mean + 0.3 * generator.standard_normal(frame.shape[:2], np.float32), zoom)
    flakes = apply_streaks(
        np.minimum(flakes, 1) * (flakes >= threshold), radius, sigma, generator.uniform(-135, -45)
    )
    whitened = np.maximum(frame, 1.5 * cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY)[..., None] + 0.5)
    return weight * frame + (1 - weight) * whitened + (flakes + flakes[::-1, ::-1])[..., None]


def add_fog(frame: np.ndarray, generator: Generator, strength: float, decay: float) -> np.ndarray:
    """Add a plasma fractal.

    Args:
        frame: (H,W,3) float32 RGB in [0,1].
        generator: The only source of randomness.
        strength: Multiplies the fractal.
        decay: As in `generate_plasma`.
    """
    brightest = frame.max()
    return (
        (frame + strength * generate_plasma(generator, len(frame), frame.shape[1], decay)[..., None])
        * brightest
        / (brightest + strength)
    )


def generate_plasma(generator: Generator, height: int, width: int, decay: float) -> np.ndarray:
    """Return the (H,W) top left of a diamond-square fractal, in [0,1].

    Args:
        generator: The only source of randomness.
        height: In pixels.
        width: Likewise.
        decay: The noise falls by its square per level.
    """
    field, amplitude = np.zeros((1, 1), np.float32), 1.0

    def average_with_noise(*neighbors: np.ndarray) -> np.ndarray:
        return sum(neighbors) / 4 + amplitude * (2 * generator.random(field.shape, np.float32) - 1)

    while len(field) < max(height, width, 2):
        below, right = np.roll(field, -1, 0), np.roll(field, -1, 1)
        centers = average_with_noise(field, below, right, np.roll(below, -1, 1))
        finer = np.empty((2 * len(field), 2 * len(field)), np.float32)
        finer[::2, ::2], finer[1::2, 1::2] = field, centers
        finer[::2, 1::2] = average_with_noise(field, right, centers, np.roll(centers, 1, 0))
        finer[1::2, ::2] = average_with_noise(field, below, centers, np.roll(centers, 1, 1))
        field, amplitude = finer, amplitude / decay**2
    return (field[:height, :width] - field.min()) / np.ptp(field)


def add_frost(
    frame: np.ndarray, generator: Generator, frame_weight: float, frost_weight: float
) -> np.ndarray:
    """Blend the frame with a generated texture of ice.

    Args:
        frame: (H,W,3) float32 RGB in [0,1].
        generator: The only source of randomness.
        frame_weight: Multiplies the frame.
        frost_weight: Multiplies the texture.
    """
    return (
        frame_weight * frame
        + frost_weight * _generate_frost_texture(generator, *frame.shape[:2])[..., None] * ICE
    )


def _generate_frost_texture(generator: Generator, height: int, width: int) -> np.ndarray:
    """Feathery crystals on an uneven film of ice. The imagecorruptions package uses photographs."""
    count = 1 + height * width // PIXELS_PER_CRYSTAL
    roots = generator.random((count, 1)) * width + 1j * generator.random((count, 1)) * height
    stems = generator.uniform(12, 70, (count, 1)) * np.exp(2j * np.pi * generator.random((count, 1)))
    along = np.linspace(0.1, 0.9, 12)
    barbs = stems * 0.35 * (1.1 - along) * np.exp(1j * np.pi / 3 * (-1) ** np.arange(len(along)))
    starts = np.hstack([roots, roots + along * stems])
    ends = np.stack([starts, starts + np.hstack([stems, barbs])], -1)
    lines = np.stack([ends.real, ends.imag], -1).astype(np.int32)
    crystals = np.zeros((height, width), np.uint8)
    for level, group in zip((120, 180, 255), np.array_split(lines, 3), strict=True):
        cv2.polylines(crystals, list(group.reshape(-1, 2, 2)), False, (level,), 1, cv2.LINE_AA)
    ice = crystals.astype(np.float32) / 255
    film = cv2.resize(
        generator.random((2 + height // 90, 2 + width // 90), np.float32),
        (width, height),
        interpolation=cv2.INTER_CUBIC,
    )
    grain = generator.standard_normal((height, width), np.float32)
    texture = (
        0.3 + 0.3 * film + (0.3 + 0.4 * film) * ice + 0.5 * cv2.GaussianBlur(ice, (0, 0), 3) + 0.06 * grain
    )
    return cv2.GaussianBlur(texture, (0, 0), 0.6).clip(0, 1)
