"""FlowNetC and Robust FlowNetC: two frames encoded separately, then compared by a local correlation."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flowsiege.models.flownet import PUBLISHED, FlowNet, Normalization, Normalize, Widths
from flowsiege.models.hourglass import SLOPE, create_conv_block
from flowsiege.ops.correlation import compute_correlation

COMPACT = Widths(encoder=(16, 48, 96), redirect=16, trunk=(96, 128, 160, 192), decoder=(96, 64, 48, 16))
DEEP_COMPACT = replace(COMPACT, encoder=(16, 32, 80))  # narrower, to pay for some of the depth


class CostVolume(nn.Module):
    """Local correlation with `radius` and `stride` as in `compute_correlation`, then leaky ReLU."""

    def __init__(self, radius: int, stride: int):
        super().__init__()
        self.radius, self.stride = radius, stride
        self.channels = (2 * radius + 1) ** 2

    def forward(self, features1: Tensor, features2: Tensor) -> Tensor:
        return F.leaky_relu(compute_correlation(features1, features2, self.radius, self.stride), SLOPE)


def create_stride2_layers(
    widths: Sequence[int], kernel: int = 5, dilation: int = 1
) -> dict[str, nn.Sequential]:
    """Return the three layers that take one frame to 1/8 of its size, by name.

    Args:
        widths: Their output channel counts.
        kernel: The kernel size of the second and third; the first has 7.
        dilation: The dilation of all three.
    """
    shapes = zip((3, *widths), widths, (7, kernel, kernel), strict=False)
    return {f"conv{level}": create_conv_block(*shape, 2, dilation) for level, shape in enumerate(shapes, 1)}


class FlowNetC(FlowNet):
    """FlowNetC, with the layer names of NVIDIA's published checkpoint.

    Args:
        widths: The channel counts.
        normalization: As for `Normalize`.
        retrained: Use the layout of Schrodi et al. 2022: upsampling without biases, and flow in pixels.
        dilation: The dilation of the default encoder.
        stages: Three encoder stages by name, which replace the default encoder.
    """

    def __init__(
        self,
        widths: Widths = PUBLISHED,
        *,
        normalization: Normalization = "mean",
        retrained: bool = False,
        dilation: int = 1,
        stages: dict[str, nn.Sequential] | None = None,
    ):
        super().__init__(widths, Normalize(normalization), deconv_bias=not retrained, flow_bias=not retrained)
        if retrained:
            self.flow_scale = 1.0
        stages = stages or create_stride2_layers(widths.encoder, dilation=dilation)
        self.stage_names = list(stages)
        self.matching = self.stage_names[-1], "corr"
        for name, stage in stages.items():
            self.add_module(name, stage)
        self.conv_redir = create_conv_block(widths.encoder[2], widths.redirect, 1)
        self.corr = CostVolume(radius=10, stride=2)
        self.conv3_1 = create_conv_block(widths.redirect + self.corr.channels, widths.trunk[0])

    @property
    def stages(self) -> list[nn.Module]:
        """The three stages of the encoder."""
        return [self.get_submodule(name) for name in self.stage_names]

    @property
    def receptive_field(self) -> int:  # type: ignore[override]
        """The encoder's receptive field in pixels."""
        size = total_stride = 1
        for layer in (module for stage in self.stages for module in stage.modules()):
            if isinstance(layer, nn.Conv2d):
                size += total_stride * layer.dilation[0] * (layer.kernel_size[0] - 1)
                total_stride *= layer.stride[0]
        return size

    def encode_frames(self, *inputs: Tensor) -> dict[int, Tensor]:
        first, second, third = self.stages
        skip = second(first(inputs[0]))
        features1, features2 = third(skip), third(second(first(inputs[1])))
        return {
            2: skip,
            3: self.conv3_1(torch.cat([self.conv_redir(features1), self.corr(features1, features2)], 1)),
        }


def create_robust_flownetc(
    widths: Widths = PUBLISHED,
    *,
    kernel: int = 3,
    depth: int = 3,
    dilation: int = 1,
    normalization: Normalization = "mean",
    retrained: bool = True,
) -> FlowNetC:
    """Return a FlowNetC with the deeper encoder of Schrodi et al. 2022.

    Args:
        widths: The channel counts.
        kernel: The encoder's kernel size after its first layer.
        depth: The number of layers that follow each stride-2 layer.
        dilation: The dilation of the stride-2 layers.
        normalization: As for `Normalize`.
        retrained: As for `FlowNetC`.
    """
    stride2_layers = create_stride2_layers(widths.encoder, kernel, dilation).values()
    stages = {
        f"convs{level}": nn.Sequential(
            layer, *(create_conv_block(width, width, kernel) for _ in range(depth))
        )
        for level, (layer, width) in enumerate(zip(stride2_layers, widths.encoder, strict=True), 1)
    }
    network = FlowNetC(widths, normalization=normalization, retrained=retrained, stages=stages)
    forward, backward = network.bytes_per_pixel
    network.bytes_per_pixel = forward, backward + 4 * depth * widths.encoder[0]
    return network
