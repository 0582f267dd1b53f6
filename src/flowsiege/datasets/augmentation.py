"""RAFT's augmentation of labeled pairs (Teed and Deng 2020)."""

from dataclasses import replace

import cv2
import numpy as np
import torch
from torch import Tensor

from flowsiege.datasets.transforms import sample_scaled_crop
from flowsiege.structures.batch import Batch

LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])


def augment_pair(
    pair: Batch,
    rng: np.random.Generator,
    size: tuple[int, int],
    log_scales: tuple[float, float],
    *,
    flip: bool = True,
) -> Batch:
    """Scale, crop, flip, recolor and occlude. The crop comes first, so the rest costs only its size.

    Args:
        pair: A batch of one, with ground truth.
        rng: The source of randomness.
        size: Height and width of the crop, in pixels.
        log_scales: The range of the scale, as powers of two.
        flip: Whether to flip horizontally and vertically at random.
    """
    scale = np.ones(2)
    if rng.random() < 0.8:
        scale = 2 ** (
            rng.uniform(min(log_scales), max(log_scales)) + rng.uniform(-0.2, 0.2, 2) * (rng.random() < 0.8)
        )
    pair = sample_scaled_crop(pair, rng, size, scale)
    for axis, probability in (-1, 0.5), (-2, 0.1):
        if flip and rng.random() < probability:
            pair = flip_pair(pair, axis)
    jitter = _sample_color_jitter(rng, pair.frame1)
    second = _apply_color_jitter(
        pair.frame2, _sample_color_jitter(rng, pair.frame2) if rng.random() < 0.2 else jitter
    )
    if rng.random() < 0.5:
        mean = second.mean((2, 3), keepdim=True)
        for _ in range(rng.integers(1, 3)):
            top, left = rng.integers(0, size)
            height, width = rng.integers(50, 100, 2)
            second[..., top : top + height, left : left + width] = mean
    return replace(pair, frame1=_apply_color_jitter(pair.frame1, jitter), frame2=second)


def flip_pair(pair: Batch, axis: int) -> Batch:
    """Mirror `pair` along `axis` -1 (x) or -2 (y), which negates that component of the ground truth."""
    truth, valid = (field.flip(axis) for field in pair.labels)
    truth[:, -1 - axis].neg_()
    return Batch(pair.frame1.flip(axis), pair.frame2.flip(axis), pair.ids, truth, valid)


def _sample_color_jitter(rng: np.random.Generator, frame: Tensor) -> tuple[np.ndarray, float]:
    """Brightness, contrast, saturation and a hue rotation about gray, as one matrix and one offset."""
    brightness, contrast, saturation = rng.uniform(0.6, 1.4, 3)
    hue_rotation = cv2.Rodrigues(np.full(3, 2 * np.pi * rng.uniform(-0.16, 0.16) / 3**0.5))[0]
    matrix = brightness * contrast * hue_rotation @ (saturation * np.eye(3) + (1 - saturation) * LUMA_WEIGHTS)
    return matrix, brightness * (1 - contrast) * float(LUMA_WEIGHTS @ frame.mean((0, 2, 3)).numpy())


def _apply_color_jitter(frame: Tensor, jitter: tuple[np.ndarray, float]) -> Tensor:
    colors = torch.from_numpy(jitter[0]).float() @ frame.reshape(3, -1)
    return colors.add_(jitter[1]).clamp_(0, 1).view(frame.shape)
