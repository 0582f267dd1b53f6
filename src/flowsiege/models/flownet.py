"""FlowNetS, and what it shares with FlowNetC: the input's scale and everything coarser than 1/8."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flowsiege.models.base import FlowModel
from flowsiege.models.hourglass import Hourglass, create_conv_block

Normalization = Literal["mean", "pm1", "pairmean"]
MEAN = (0.40066648, 0.39482617, 0.3784785)
SIMPLE_MEAN = (0.4114511, 0.43205959, 0.45015125)


@dataclass(frozen=True)
class Widths:
    """Channel counts; the defaults are those of the published networks."""

    encoder: tuple[int, int, int] = (64, 128, 256)
    redirect: int = 32
    trunk: tuple[int, int, int, int] = (256, 512, 512, 1024)  # levels 3 to 6
    decoder: tuple[int, int, int, int] = (512, 256, 128, 64)  # levels 5 to 2


PUBLISHED = Widths()


class Normalize(nn.Module):
    """Normalizes a pair of frames.

    Args:
        normalization: `mean` subtracts a fixed mean, `pairmean` the pair's, and `pm1` scales to [-1,1].
        mean: The fixed mean of each RGB channel.
    """

    mean: Tensor

    def __init__(self, normalization: Normalization, mean: tuple[float, ...] = MEAN):
        super().__init__()
        self.normalization = normalization
        self.register_buffer("mean", torch.tensor(mean).view(3, 1, 1), persistent=False)

    def forward(self, frame1: Tensor, frame2: Tensor) -> tuple[Tensor, Tensor]:
        if self.normalization == "pm1":
            return frame1 * 2 - 1, frame2 * 2 - 1
        mean = self.mean
        if self.normalization == "pairmean":
            mean = (frame1 + frame2).mean((2, 3), keepdim=True) / 2
        return frame1 - mean, frame2 - mean


class FlowNet(FlowModel, Hourglass):
    """Dosovitskiy et al. 2015. A subclass supplies the features at 1/4 and 1/8 resolution.

    Args:
        widths: The channel counts.
        normalize: The input normalization.
        deconv_bias: Whether the layers that upsample features have a bias.
        flow_bias: Whether the layers that upsample flow have a bias.
    """

    size_multiple = 64
    flow_scale = 20.0

    def __init__(self, widths: Widths, normalize: Normalize, *, deconv_bias: bool, flow_bias: bool):
        super().__init__()
        self.widths = widths
        self.normalize = normalize
        self.bytes_per_pixel = (600, 1300) if widths == PUBLISHED else (200, 450)
        for level, inputs, width in zip((4, 5, 6), widths.trunk, widths.trunk[1:], strict=False):
            self.add_level(level, inputs, width, width)
        skips = (*widths.trunk[::-1], widths.encoder[1])
        self.add_decoder(skips, widths.decoder, 6, deconv_bias=deconv_bias, flow_bias=flow_bias)

    def encode_frames(self, *inputs: Tensor) -> dict[int, Tensor]:
        """Return the features of levels 2 and 3, given the normalized (B,C,H,W) `inputs`."""
        raise NotImplementedError

    def compute_predictions(self, frame1: Tensor, frame2: Tensor) -> list[Tensor]:
        levels = self.descend_and_decode(self.encode_frames(*self.normalize(frame1, frame2)))
        return [flow.float() * self.flow_scale for flow in levels]

    def estimate_from_normalized(self, *inputs: Tensor, upsampling_mode: str = "bilinear") -> Tensor:
        """Return the flow of normalized `inputs`, interpolated to their size with `upsampling_mode`."""
        finest = self.descend_and_decode(self.encode_frames(*inputs))[-1] * self.flow_scale
        return F.interpolate(finest.contiguous(), scale_factor=4, mode=upsampling_mode)

    def estimate_flow(self, frame1: Tensor, frame2: Tensor) -> Tensor:
        return self.estimate_from_normalized(*self.normalize(frame1, frame2))


class FlowNetS(FlowNet):
    """FlowNetS: the frames are concatenated, and there is no correlation layer.

    Args:
        inputs: The number of input channels.
        normalization: As for `Normalize`.
    """

    def __init__(self, inputs: int = 6, *, normalization: Normalization = "mean"):
        super().__init__(PUBLISHED, Normalize(normalization, SIMPLE_MEAN), deconv_bias=True, flow_bias=False)
        first, second, third = PUBLISHED.encoder
        self.conv1 = create_conv_block(inputs, first, 7, 2)
        self.conv2 = create_conv_block(first, second, 5, 2)
        self.conv3 = create_conv_block(second, third, 5, 2)
        self.conv3_1 = create_conv_block(third, third)

    def encode_frames(self, *inputs: Tensor) -> dict[int, Tensor]:
        skip = self.conv2(self.conv1(torch.cat(inputs, 1)))
        return {2: skip, 3: self.conv3_1(self.conv3(skip))}
