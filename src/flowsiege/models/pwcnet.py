"""PWC-Net (Sun et al. 2018), with the layer names of NVIDIA's published checkpoints."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from flowsiege.models.base import FlowModel
from flowsiege.models.flownetc import CostVolume
from flowsiege.models.hourglass import create_conv_block
from flowsiege.ops.convolution import Conv, UpConv
from flowsiege.ops.warp import warp_image

Convention = Literal["official", "attack2019", "attack2022"]
PYRAMID = (3, 16, 32, 64, 96, 128, 196)
ESTIMATOR = (128, 128, 96, 64, 32)
CONTEXT = ((128, 1), (128, 2), (128, 4), (96, 8), (64, 16), (32, 1))  # width, dilation
FLOW_SCALE = 20


def _list_layer_names(level: int) -> list[str]:
    return [f"conv{level}{suffix}" for suffix in (("aa", "a", "b") if level == 6 else ("a", "aa", "b"))]


def warp_and_mask(features: Tensor, flow: Tensor, convention: Convention) -> Tensor:
    """Warp features, and zero the values that are sampled outside the map.

    Args:
        features: (B,C,H,W).
        flow: (B,2,H,W) in pixels of the map.
        convention: Selects the sampling grid and the mask's threshold.
    """
    skewed = convention == "attack2022"
    inside = warp_image(torch.ones_like(flow[:, :1]), flow.detach(), "zeros", skewed=skewed)
    is_valid = inside >= (0.9999 if convention == "official" else 0.0001)
    return warp_image(features, flow, "zeros", skewed=skewed) * is_valid


class PWCNet(FlowModel):
    """PWC-Net. `convention` selects the warping of the official code or of an attack paper's."""

    size_multiple = 64
    bytes_per_pixel = (600, 1500)
    matching = ("conv6b", "corr")

    def __init__(self, *, convention: Convention = "official"):
        super().__init__()
        self.convention = convention
        self.corr = CostVolume(radius=4, stride=1)
        for level, width in enumerate(PYRAMID[1:], 1):
            stride2_name, *rest = _list_layer_names(level)
            self.add_module(stride2_name, create_conv_block(PYRAMID[level - 1], width, stride=2))
            for name in rest:
                self.add_module(name, create_conv_block(width, width))
        for level in range(6, 1, -1):
            stack = self.corr.channels + (0 if level == 6 else PYRAMID[level] + 4)
            for index, width in enumerate(ESTIMATOR):
                self.add_module(f"conv{level}_{index}", create_conv_block(stack, width))
                stack += width
            self.add_module(f"predict_flow{level}", Conv(stack, 2, 3, 1, 1))
            self.add_module(f"deconv{level}", UpConv(2, 2))  # the checkpoints hold level 2's, unused
            if level > 2:
                self.add_module(f"upfeat{level}", UpConv(stack, 2))
        for index, (width, dilation) in enumerate(CONTEXT, 1):
            self.add_module(f"dc_conv{index}", create_conv_block(stack, width, dilation=dilation))
            stack = width
        self.dc_conv7 = Conv(stack, 2, 3, 1, 1)

    def _compute_pyramid(self, frame: Tensor) -> dict[int, Tensor]:
        levels = {}
        features = torch.flip(frame, [1])  # it was trained on BGR
        for level in range(1, len(PYRAMID)):
            for name in _list_layer_names(level):
                features = self.get_submodule(name)(features)
            levels[level] = features
        return levels

    def estimate_flow(self, frame1: Tensor, frame2: Tensor) -> Tensor:
        return F.interpolate(
            self.compute_predictions(frame1, frame2)[-1].contiguous(), scale_factor=4, mode="bilinear"
        )

    def compute_predictions(self, frame1: Tensor, frame2: Tensor) -> list[Tensor]:
        pyramid1, pyramid2 = self._compute_pyramid(frame1), self._compute_pyramid(frame2)
        layer = self.get_submodule
        stack = self.corr(pyramid1[6], pyramid2[6])
        coarser = []
        for level in range(6, 1, -1):
            for index in range(len(ESTIMATOR)):
                stack = torch.cat([layer(f"conv{level}_{index}")(stack), stack], 1)
            flow = layer(f"predict_flow{level}")(stack)
            if (finer := level - 1) > 1:
                coarser.append(flow)
                prior, upsampled = layer(f"deconv{level}")(flow), layer(f"upfeat{level}")(stack)
                warped = warp_and_mask(pyramid2[finer], prior * (FLOW_SCALE / 2**finer), self.convention)
                stack = torch.cat([self.corr(pyramid1[finer], warped), pyramid1[finer], prior, upsampled], 1)
        for index in range(1, len(CONTEXT) + 2):
            stack = layer(f"dc_conv{index}")(stack)
        return [FLOW_SCALE * level for level in (*coarser, flow + stack)]
