"""Checking a user's network on a known shift, before a long run rests on it."""

import copy
import math
from contextlib import suppress
from typing import get_args

import cv2
import torch
from torch import Tensor

from flowsiege.io.images import to_tensor
from flowsiege.io.photographs import read_photograph
from flowsiege.models.foreign import Foreign, InputRange

SHIFT = (6, -2)  # u, v: unequal in size and sign, so that every wrong convention shows
MAX_EPE = 1.5  # px
MIN_SIDE = 32  # px; smaller frames have too little context to judge a network by


def check_convention(network: Foreign, size: tuple[int, int], device: torch.device) -> str | None:
    """Return a warning, with the likely cause, if `network` misreads a shift at `size` on `device`."""
    if min(size) < MIN_SIDE:
        return None
    (height, width), (u, v) = size, SHIFT
    photo = to_tensor(cv2.resize(read_photograph("coffee.png"), (width + u, height - v))).to(device)[None]
    frames = photo[..., :v, u:].contiguous(), photo[..., -v:, :-u].contiguous()
    expected = torch.tensor(SHIFT, device=device).float()

    def compute_vectors(**changes: str) -> Tensor:
        variant = copy.copy(network)
        vars(variant).update(changes)
        return variant.compute_flow(*frames)[0].flatten(1).float().nan_to_num(0).T

    def compute_epe(vectors: Tensor) -> float:
        return float((vectors - expected).norm(dim=1).mean())

    vectors = compute_vectors()
    actual, epe = vectors.median(0).values, compute_epe(vectors)
    prefix = f"The convention of {network.name} looks wrong: on a known shift of {SHIFT} px"
    if epe > MAX_EPE:
        scale = (actual / expected).mean()
        mistakes = {
            "points from frame 2 to frame 1": -actual,
            "has u and v swapped": actual.flip(0),
            "has v pointing up": actual * actual.new_tensor([1, -1]),
            "is not in pixels of the frame": actual / scale.clamp(min=1e-9),
        }
        for mistake, corrected in mistakes.items():
            if (corrected - expected).norm() < MAX_EPE / 3 < (actual - expected).norm():
                return f"{prefix} it gives ({actual[0]:.3g}, {actual[1]:.3g}). Its flow probably {mistake}."
    epe_by_range = {network.input_range: epe}
    for name in set(get_args(InputRange)) - {network.input_range}:
        with suppress(Exception):  # a network that checks its input raises for the other ranges
            epe_by_range[name] = compute_epe(compute_vectors(input_range=name))
    best = min(epe_by_range, key=lambda name: epe_by_range[name])
    if epe_by_range[best] < min(epe / 2, epe - 0.1, MAX_EPE):
        return f"{prefix} its error is {epe:.2f} px, but {epe_by_range[best]:.2f} px with input_range={best}."
    if epe > math.hypot(*SHIFT) / 2:  # less may only be a weak network on the image's flat parts
        return f"{prefix} its error is {epe:.2f} px. Check its weights, input_range and channels."
    return None
