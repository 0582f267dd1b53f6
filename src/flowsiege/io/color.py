"""Flow as an image, on the Middlebury color wheel."""

import numpy as np
import torch
from torch import Tensor

CORNERS = ((255, 0, 0), (255, 255, 0), (0, 255, 0), (0, 255, 255), (0, 0, 255), (255, 0, 255))
RAMP_STEPS = (15, 6, 4, 11, 13, 6)
MIN_SCALE = 2.0  # pixels; a network's noise on a static scene must stay unsaturated


def _create_color_wheel() -> Tensor:
    ramps = [
        start + np.sign(end - start) * (255 * np.arange(steps)[:, None] // steps)
        for start, end, steps in zip(np.array(CORNERS), np.roll(CORNERS, -1, 0), RAMP_STEPS, strict=True)
    ]
    return torch.from_numpy(np.concatenate(ramps) / 255).float()


def compute_color_scale(*flows: Tensor) -> float:
    """Return the norm in pixels at which colors saturate: the largest 99th percentile of (2,H,W) `flows`."""
    norms = [torch.hypot(*flow.detach().cpu()).nan_to_num(0).numpy() for flow in flows]
    return max(MIN_SCALE, *(float(np.percentile(norm, 99)) for norm in norms))


def render_flow(flow: Tensor, scale: float | None = None) -> np.ndarray:
    """Return (2,H,W) `flow` as (H,W,3) 8-bit RGB that saturates at `scale` pixels (default: automatic).

    Zero flow is white, rightward flow red, and unknown flow black.
    """
    flow = flow.detach().cpu()
    u, v = flow.nan_to_num(0, 0, 0) / (scale or compute_color_scale(flow))
    norm = torch.hypot(u, v)[..., None]
    wheel = _create_color_wheel()
    position = (torch.atan2(-v, -u) / torch.pi + 1) / 2 * (len(wheel) - 1)
    lower_index = position.long()
    hue = torch.lerp(
        wheel[lower_index], wheel[(lower_index + 1) % len(wheel)], (position - lower_index)[..., None]
    )
    color = torch.where(norm <= 1, 1 - norm * (1 - hue), 0.75 * hue)
    return (255 * color * flow.isfinite().all(0)[..., None]).to(torch.uint8).numpy()
