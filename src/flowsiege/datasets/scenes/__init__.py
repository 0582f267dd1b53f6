"""Generated scenes with exact flow."""

import cv2
import numpy as np

from flowsiege.datasets.scenes.layers import render_layers
from flowsiege.datasets.scenes.layouts import sample_drifting_shapes, sample_street

STREET_PROBABILITY = 0.7


def generate_scene(
    rng: np.random.Generator, height: int, width: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return two (H,W,3) 8-bit RGB frames and the (H,W,2) flow between them.

    Args:
        rng: The source of randomness.
        height: Of the frames, in pixels.
        width: Likewise.
    """
    sample_layout = sample_street if rng.random() < STREET_PROBABILITY else sample_drifting_shapes
    first, second, flow = render_layers(rng, sample_layout(rng, height, width), height, width)
    blur, noise = rng.uniform(0.3, 0.9), rng.uniform(0, 3)
    # Mixing towards gray covers monochrome cameras and washed-out color alike.
    saturation = 0 if rng.random() < 0.15 else rng.uniform(0.5, 1.5)
    color = (saturation * np.eye(3) + (1 - saturation) / 3) * np.exp(rng.normal(-0.05, 0.2))

    def apply_camera(frame: np.ndarray) -> np.ndarray:
        exposed = cv2.transform(cv2.GaussianBlur(frame, (3, 3), blur), color * rng.normal(1, 0.02))
        gray = np.frombuffer(rng.bytes(height * width), np.uint8).reshape(height, width)
        grain = cv2.cvtColor(gray, cv2.COLOR_GRAY2RGB)
        return cv2.addWeighted(exposed, 1, grain, noise / 74, -127.5 * noise / 74)  # 74: a byte's σ

    return apply_camera(first), apply_camera(second), flow
