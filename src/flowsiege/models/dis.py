"""OpenCV's dense inverse search (Kroeger et al. 2016): a classical baseline, without a gradient."""

from typing import Any, Literal

import cv2
import numpy as np
import torch
from torch import Tensor

from flowsiege.errors import InputError
from flowsiege.io.images import to_uint8
from flowsiege.models.base import FlowModel

Preset = Literal["ultrafast", "fast", "medium"]
PRESETS = {
    "ultrafast": cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST,
    "fast": cv2.DISOPTICAL_FLOW_PRESET_FAST,
    "medium": cv2.DISOPTICAL_FLOW_PRESET_MEDIUM,
}
NO_GRADIENT_MESSAGE = (
    "dis has no gradient to train this attack with. Use a patch with --recipe auto, which then needs none, "
    "or transfer an attack from a network."
)


class DIS(FlowModel):
    """OpenCV's DIS flow. `preset` trades accuracy for speed."""

    smallest_side = 64
    has_gradient = False

    def __init__(self, *, preset: Preset = "medium"):
        super().__init__()
        self.preset = preset

    def check_input(self, frames: Tensor, *, gradient: bool) -> None:
        if gradient:
            raise InputError(NO_GRADIENT_MESSAGE)
        super().check_input(frames, gradient=False)

    def estimate_flow(self, frame1: Tensor, frame2: Tensor) -> Tensor:
        return _DenseInverseSearch.apply(frame1, frame2, PRESETS[self.preset])


class _DenseInverseSearch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, frame1: Tensor, frame2: Tensor, preset: int) -> Tensor:
        flows = []
        for pair in zip(to_uint8(frame1), to_uint8(frame2), strict=True):
            first, second = (cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in pair)
            flows.append(cv2.DISOpticalFlow.create(preset).calc(first, second, None))  # type: ignore[call-overload]
        return torch.from_numpy(np.stack(flows)).permute(0, 3, 1, 2).contiguous().to(frame1)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:
        raise InputError(NO_GRADIENT_MESSAGE)
