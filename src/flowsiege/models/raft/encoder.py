"""RAFT's feature and context encoders."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flowsiege.ops.convolution import Conv

Norm = Callable[[int], nn.Module]


class InstanceNorm(nn.Module):
    """As `nn.InstanceNorm2d(channels)`, but preserves the channels-last layout."""

    def __init__(self, channels: int):
        super().__init__()

    def forward(self, features: Tensor) -> Tensor:
        samples = [F.batch_norm(sample, None, None, training=True) for sample in features.split(1)]
        return samples[0] if len(samples) == 1 else torch.cat(samples)


class Block(nn.Module):
    """A residual block.

    Args:
        inputs: The number of input channels.
        width: The number of output channels.
        stride: The block's total stride.
        norm: Builds a normalization layer from a channel count.
        bottleneck: Whether to use the small network's bottleneck instead of two 3x3 convolutions.
    """

    def __init__(self, inputs: int, width: int, stride: int, norm: Norm, bottleneck: bool):
        super().__init__()
        narrow = width // 4
        layers = [(inputs, width, 3, stride), (width, width, 3, 1)]
        if bottleneck:
            layers = [(inputs, narrow, 1, 1), (narrow, narrow, 3, stride), (narrow, width, 1, 1)]
        self.depth = len(layers)
        for index, (in_channels, out_channels, kernel, layer_stride) in enumerate(layers, 1):
            self.add_module(
                f"conv{index}", Conv(in_channels, out_channels, kernel, layer_stride, kernel // 2)
            )
            self.add_module(f"norm{index}", norm(out_channels))
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.extend([Conv(inputs, width, 1, stride), norm(width)])
            # The published checkpoints hold this norm under both names.
            self.add_module(f"norm{self.depth + 1}", self.downsample[1])

    def forward(self, features: Tensor) -> Tensor:
        branch = features
        layer = self.get_submodule
        for index in range(1, self.depth + 1):
            branch = F.relu(layer(f"norm{index}")(layer(f"conv{index}")(branch)), inplace=True)
        return F.relu(self.downsample(features) + branch, inplace=True)


class Encoder(nn.Module):
    """Maps a (B,3,H,W) frame to (B,outputs,H/8,W/8) features.

    Args:
        outputs: The number of output channels.
        norm: Builds a normalization layer from a channel count.
        small: Whether to use RAFT-small's layout.
    """

    def __init__(self, outputs: int, norm: Norm, *, small: bool):
        super().__init__()
        first, second, third = (32, 64, 96) if small else (64, 96, 128)

        def create_stage(inputs: int, width: int, stride: int) -> nn.Sequential:
            return nn.Sequential(
                Block(inputs, width, stride, norm, small), Block(width, width, 1, norm, small)
            )

        self.conv1, self.norm1 = Conv(3, first, 7, 2, 3), norm(first)
        self.layer1 = create_stage(first, first, 1)
        self.layer2 = create_stage(first, second, 2)
        self.layer3 = create_stage(second, third, 2)
        self.conv2 = Conv(third, outputs, 1)

    def forward(self, frame: Tensor) -> Tensor:
        features = F.relu(self.norm1(self.conv1(frame)), inplace=True)
        return self.conv2(self.layer3(self.layer2(self.layer1(features))))
