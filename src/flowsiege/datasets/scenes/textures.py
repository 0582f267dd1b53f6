"""Surfaces for generated scenes: freely licensed photographs, clutter and fractal noise."""

from functools import cache

import cv2
import numpy as np

from flowsiege._utils.seeding import create_generator
from flowsiege.io.photographs import PHOTOGRAPHS, read_photograph

SIDE = 512
GENERATED_COUNT = 54
TEXTURE_COUNT = len(PHOTOGRAPHS) + GENERATED_COUNT
ROAD_SURFACES = range(len(PHOTOGRAPHS), TEXTURE_COUNT, 3)


@cache
def load_texture(index: int) -> np.ndarray:
    """Return texture `index` in [0, `TEXTURE_COUNT`), as 8-bit RGB."""
    if index < len(PHOTOGRAPHS):
        return read_photograph(PHOTOGRAPHS[index])
    rng = create_generator("texture", index)
    generate = (_generate_asphalt, _generate_dead_leaves, _generate_facade)[(index - len(PHOTOGRAPHS)) % 3]
    return generate(rng).clip(0, 255).astype(np.uint8)


def _generate_fractal_noise(rng: np.random.Generator, slope: float) -> np.ndarray:
    """Gray noise of unit variance, (SIDE,SIDE,1); a higher slope gives more weight to coarse detail."""
    field: np.ndarray = np.zeros((2, 2), np.float32)
    for side in (4, 8, 16, 32, 64, 128, 256, SIDE):
        field = cv2.resize(field, (side, side), interpolation=cv2.INTER_CUBIC)
        field += rng.standard_normal((side, side), np.float32) * side**-slope
    return ((field - field.mean()) / field.std())[..., None]


def _sample_color(rng: np.random.Generator) -> list[float]:
    return list((rng.uniform(10, 245) + rng.normal(0, 22, 3)).clip(0, 255))


def _generate_asphalt(rng: np.random.Generator) -> np.ndarray:
    """Fine grain with hard-edged shadows."""
    grain = 140 + _generate_fractal_noise(rng, rng.uniform(0, 0.5)) * rng.uniform(6, 30)
    shadow = ((_generate_fractal_noise(rng, 0.8) - rng.uniform(0, 2)) * 6).clip(0, 1)
    return grain * (1 - shadow * np.array([0.65, 0.6, 0.5], np.float32))


def _generate_dead_leaves(rng: np.random.Generator) -> np.ndarray:
    """Overlapping shapes of all sizes, which have the statistics of natural images."""
    canvas = np.full((SIDE, SIDE, 3), _sample_color(rng), np.uint8)
    for radius in np.sort(rng.uniform(2.5, 6) / np.sqrt(rng.uniform(0.002, 1, 1500)))[::-1]:
        corners = rng.uniform(0, SIDE, 2) + rng.normal(0, radius, (5, 2))
        cv2.fillPoly(canvas, [corners.astype(np.int32)], _sample_color(rng), cv2.LINE_AA)
    return canvas + _generate_fractal_noise(rng, 0.3) * rng.uniform(3, 25)


def _generate_facade(rng: np.random.Generator) -> np.ndarray:
    """Flat panels, long edges and repeated windows, where matching is ambiguous."""
    canvas = np.full((SIDE, SIDE, 3), _sample_color(rng), np.uint8)
    for max_size in np.geomspace(300, 15, 70):
        corner, size = rng.uniform(-30, SIDE, 2), rng.uniform(2, max_size, 2)
        color, gap = _sample_color(rng), np.array([size[0] * rng.uniform(1.4, 3), 0])
        for repeat in range(rng.choice([1, 1, 1, 4])):
            start = corner + repeat * gap
            cv2.rectangle(canvas, start.astype(int).tolist(), (start + size).astype(int).tolist(), color, -1)
    return cv2.GaussianBlur(canvas, (3, 3), 0.6) + _generate_fractal_noise(rng, 0.6) * rng.uniform(3, 18)
