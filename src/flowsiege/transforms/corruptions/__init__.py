"""The 15 common corruptions of Hendrycks and Dietterich (2019), with their parameters by severity.

Each maps an (H,W,3) float32 frame in [0,1] and a generator to a frame that may leave that range.
"""

import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flowsiege._utils.seeding import create_generator
from flowsiege.errors import InputError, create_unknown_name_error
from flowsiege.io.images import to_tensor, to_uint8
from flowsiege.structures.batch import check_frames
from flowsiege.transforms.corruptions import blur, sensor, weather

CORRUPTIONS: dict[str, tuple[Callable[..., np.ndarray], list[Any]]] = {
    "gaussian-noise": (sensor.add_gaussian_noise, [0.08, 0.12, 0.18, 0.26, 0.38]),
    "shot-noise": (sensor.add_shot_noise, [60, 25, 12, 5, 3]),
    "impulse-noise": (sensor.add_impulse_noise, [0.03, 0.06, 0.09, 0.17, 0.27]),
    "defocus-blur": (blur.apply_defocus_blur, [(3, 0.1), (4, 0.5), (6, 0.5), (8, 0.5), (10, 0.5)]),
    "glass-blur": (blur.apply_glass_blur, [(0.7, 1, 2), (0.9, 2, 1), (1, 2, 3), (1.1, 3, 2), (1.5, 4, 2)]),
    "motion-blur": (blur.apply_motion_blur, [(10, 3), (15, 5), (15, 8), (15, 12), (20, 15)]),
    "zoom-blur": (
        blur.apply_zoom_blur,
        [(1.11, 0.01), (1.16, 0.01), (1.21, 0.02), (1.26, 0.02), (1.31, 0.03)],
    ),
    "snow": (
        weather.add_snow,
        [
            (0.1, 3, 0.5, 10, 4, 0.8),
            (0.2, 2, 0.5, 12, 4, 0.7),
            (0.55, 4, 0.9, 12, 8, 0.7),
            (0.55, 4.5, 0.85, 12, 8, 0.65),
            (0.55, 2.5, 0.85, 12, 12, 0.55),
        ],
    ),
    "frost": (weather.add_frost, [(1, 0.4), (0.8, 0.6), (0.7, 0.7), (0.65, 0.7), (0.6, 0.75)]),
    "fog": (weather.add_fog, [(1.5, 2), (2, 2), (2.5, 1.7), (2.5, 1.5), (3, 1.4)]),
    "brightness": (sensor.adjust_brightness, [0.1, 0.2, 0.3, 0.4, 0.5]),
    "contrast": (sensor.adjust_contrast, [0.4, 0.3, 0.2, 0.1, 0.05]),
    "elastic": (blur.apply_elastic_transform, [12.5, 16.25, 21.25, 25, 30]),
    "pixelate": (sensor.apply_pixelation, [0.6, 0.5, 0.4, 0.3, 0.25]),
    "jpeg": (sensor.apply_jpeg, [25, 18, 15, 10, 7]),
}


def apply_corruption(
    frame: np.ndarray, name: str, severity: int, generator: np.random.Generator
) -> np.ndarray:
    """Return a frame under one corruption.

    Args:
        frame: (H,W,3) 8-bit RGB.
        name: A key of `CORRUPTIONS`.
        severity: From 1 to 5.
        generator: The only source of randomness.
    """
    function, levels = CORRUPTIONS[name]
    level = levels[severity - 1]
    result = function(
        frame.astype(np.float32) / 255, generator, *(level if isinstance(level, tuple) else [level])
    )
    return np.rint(result.clip(0, 1) * 255).astype(np.uint8)


def corrupt_frames(frames: Tensor, name: str, severity: int, *, seed: int = 0) -> Tensor:
    """Return frames under a common corruption, rounded to 8 bits. There is no gradient.

    Args:
        frames: (B,3,H,W) RGB in [0,1]. A frame's random draw depends on its content, not on its batch.
        name: One of the 15 of Hendrycks and Dietterich 2019, such as `fog` or `shot-noise`.
        severity: From 1 to 5.
        seed: Of the random draws.
    """
    check_frames(frames)
    if name not in CORRUPTIONS:
        raise create_unknown_name_error("corruption", name, CORRUPTIONS)
    if severity not in range(1, 6):
        raise InputError(f"severity must be from 1 to 5, got {severity}.")
    corrupted = [
        apply_corruption(image, name, severity, create_generator(seed, name, zlib.crc32(image)))
        for image in to_uint8(frames)
    ]
    return torch.stack([to_tensor(image) for image in corrupted]).to(frames)
