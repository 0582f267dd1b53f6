"""Cropping and resizing pairs together with their ground truth."""

import numpy as np
import torch.nn.functional as F

from flowsiege._utils.memory import MIN_BYTES_PER_PIXEL, create_placeholder_frames, require_memory
from flowsiege.errors import InputError
from flowsiege.structures.batch import Batch
from flowsiege.structures.box import Box


def crop_batch(batch: Batch, box: Box) -> Batch:
    """Return the pixels of `batch` inside `box`."""
    return batch.map_tensors(
        lambda tensor: tensor[box.slices].contiguous(), camera=batch.camera and batch.camera.crop_to(box)
    )


def center_crop(batch: Batch, size: tuple[int, int]) -> Batch:
    """Return the center of `batch`, of (H,W) `size`."""
    height, width = batch.size
    rows, columns = size
    if rows > height or columns > width:
        raise InputError(
            f"Pair {batch.ids[0]} is {height}x{width}, smaller than the crop {rows}x{columns}. "
            "Give a smaller --crop, as height x width."
        )
    top, left = (height - rows) // 2, (width - columns) // 2
    return crop_batch(batch, Box(top, left, top + rows, left + columns))


def resize_batch(batch: Batch, size: tuple[int, int]) -> Batch:
    """Resize `batch` to (H,W) `size`, and scale its ground truth accordingly."""
    if batch.size == size:
        return batch
    require_memory(MIN_BYTES_PER_PIXEL, create_placeholder_frames(size, batch.frame1.device), "Resizing")
    is_downsampling = size[0] < batch.size[0] or size[1] < batch.size[1]
    frame1, frame2 = (
        F.interpolate(frame, size, mode="bilinear", antialias=is_downsampling).clamp_(0, 1)
        for frame in (batch.frame1, batch.frame2)
    )
    camera = batch.camera and batch.camera.resize_to(size)
    if batch.truth is None or batch.valid is None:
        return Batch(frame1, frame2, batch.ids, camera=camera)
    # Each new pixel takes the one vector nearest its center: a blend would invent motion at
    # object edges, and mix unknown pixels into sparse ground truth.
    truth = F.interpolate(batch.truth, size, mode="nearest-exact")
    valid = F.interpolate(batch.valid[:, None].byte(), size, mode="nearest-exact")[:, 0].bool()
    ratio = truth.new_tensor([size[1] / batch.size[1], size[0] / batch.size[0]])
    return Batch(frame1, frame2, batch.ids, truth * ratio.view(2, 1, 1), valid, camera)


def sample_scaled_crop(
    batch: Batch, rng: np.random.Generator, size: tuple[int, int], scale: np.ndarray
) -> Batch:
    """Upsample, and crop at a random position.

    Args:
        batch: The pairs.
        rng: The source of randomness.
        size: Height and width of the crop.
        scale: The (2,) factors for height and width; larger ones are used if the frames are too small.
    """
    rows, columns = np.minimum(np.rint(size / scale), batch.size).astype(int).tolist()
    top, left = rng.integers(0, np.subtract(batch.size, (rows, columns)), endpoint=True).tolist()
    return resize_batch(crop_batch(batch, Box(top, left, top + rows, left + columns)), size)
