"""Inputs on which users' networks and defenses are tested before a run."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from flowsiege._utils.seeding import create_generator
from flowsiege.ops.stripes import create_stripes
from flowsiege.structures.batch import Batch

# Maps two (B,3,H,W) frames to a flow, or to two defended frames.
PairFunction = Callable[[Tensor, Tensor], Tensor | Sequence[Tensor]]

NOISE_AMPLITUDE = 2 / 255


def sample_uniform(reference: Tensor, key: int) -> Tensor:
    """Return the values in [0,1) that belong to `key`, with the shape, dtype and device of `reference`."""
    values = create_generator("probe", key).random(tuple(reference.shape), dtype="float32")
    return torch.from_numpy(values).to(reference)


def create_attacked_pair(pair: Batch, patch_size: int) -> Batch:
    """Return `pair` with faint noise, so that no frame is flat, and a striped square of `patch_size` px."""
    frames = []
    for index, frame in enumerate((pair.frame1, pair.frame2)):
        noisy = (frame + NOISE_AMPLITUDE * (2 * sample_uniform(frame, index) - 1)).clamp(0, 1)
        if side := min(patch_size, *pair.size):
            top, left = ((length - side) // 2 for length in pair.size)
            noisy[..., top : top + side, left : left + side] = create_stripes(side, side)
        frames.append(noisy)
    return Batch(frames[0], frames[1], pair.ids)


def create_different_pair(pair: Batch) -> Batch:
    """Return a pair of the same size that differs from `pair` in content, brightness and motion."""
    frame = 0.5 * pair.frame1.flip(2, 3) + 0.2 * sample_uniform(pair.frame1, 2)
    return Batch(frame, frame.roll((3, -5), (2, 3)), pair.ids)


def compute_output(function: PairFunction, pair: Batch) -> Tensor:
    """Return the outputs of `function` on `pair`, joined along the channels; non-finite values become 0."""
    with torch.no_grad():
        output = function(pair.frame1, pair.frame2)
    return torch.cat([output] if isinstance(output, Tensor) else [*output], 1).nan_to_num(0, 0, 0)


def measure_difference(actual: Tensor, expected: Tensor) -> float:
    """Return the mean absolute difference of `actual`, relative to the mean magnitude of `expected`."""
    return float((actual - expected).abs().mean() / (expected.abs().mean() + 1e-3))
