"""The encoder and decoder layers of the FlowNet family."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from flowsiege.ops.convolution import Conv, UpConv

SLOPE = 0.1


def create_conv_block(
    inputs: int, outputs: int, kernel: int = 3, stride: int = 1, dilation: int = 1
) -> nn.Sequential:
    """Return a padded convolution and a leaky ReLU, nested as in the published checkpoints.

    Args:
        inputs: The number of input channels.
        outputs: The number of output channels.
        kernel: The kernel size.
        stride: The convolution's stride.
        dilation: Its dilation.
    """
    layer = Conv(inputs, outputs, kernel, stride, dilation * (kernel // 2), dilation)
    return nn.Sequential(layer, nn.LeakyReLU(SLOPE, inplace=True))


class Hourglass(nn.Module):
    """Layers named by their level, whose resolution is 1/2**level."""

    def add_level(self, level: int, inputs: int, middle: int, outputs: int) -> None:
        """Add an encoder level: a stride-2 layer, then a stride-1 layer.

        Args:
            level: The index in the layers' names.
            inputs: The number of input channels.
            middle: The number of channels between the layers.
            outputs: The number of output channels.
        """
        self.add_module(f"conv{level}", create_conv_block(inputs, middle, stride=2))
        self.add_module(f"conv{level}_1", create_conv_block(middle, outputs))

    def add_decoder(
        self,
        skips: Sequence[int],
        widths: Sequence[int],
        coarsest: int,
        *,
        deconv_bias: bool = True,
        flow_bias: bool = True,
        has_inter_conv: bool = False,
    ) -> None:
        """Add the decoder, with a flow predictor at each level.

        Args:
            skips: The encoder's channel counts, from coarse to fine.
            widths: The decoder's channel counts, from coarse to fine.
            coarsest: The index of the coarsest level.
            deconv_bias: Whether the layers that upsample features have a bias.
            flow_bias: Whether the layers that upsample flow have a bias.
            has_inter_conv: Whether a convolution precedes each predictor.
        """
        self.coarsest = coarsest
        self.has_inter_conv = has_inter_conv
        stack = skips[0]
        self.add_module(f"predict_flow{coarsest}", Conv(stack, 2, 3, 1, 1))
        for steps, (skip, width) in enumerate(zip(skips[1:], widths, strict=True), 1):
            level = coarsest - steps
            upsampling = UpConv(stack, width, bias=deconv_bias)
            self.add_module(f"deconv{level}", nn.Sequential(upsampling, nn.LeakyReLU(SLOPE, inplace=True)))
            self.add_module(f"upsampled_flow{level + 1}_to_{level}", UpConv(2, 2, bias=flow_bias))
            stack = skip + width + 2
            if has_inter_conv:
                self.add_module(f"inter_conv{level}", nn.Sequential(Conv(stack, width, 3, 1, 1)))
            self.add_module(f"predict_flow{level}", Conv(width if has_inter_conv else stack, 2, 3, 1, 1))

    def descend_and_decode(self, features: dict[int, Tensor]) -> list[Tensor]:
        """Return the flows from coarse to fine, given the `features` of the finest levels by index."""
        layer = self.get_submodule
        for level in range(max(features) + 1, self.coarsest + 1):
            features[level] = layer(f"conv{level}_1")(layer(f"conv{level}")(features[level - 1]))
        stack = features[self.coarsest]
        flows = [layer(f"predict_flow{self.coarsest}")(stack)]
        level = self.coarsest - 1
        while hasattr(self, f"deconv{level}"):
            prior = layer(f"upsampled_flow{level + 1}_to_{level}")(flows[-1])
            stack = torch.cat([features[level], layer(f"deconv{level}")(stack), prior], 1)
            predictor_input = layer(f"inter_conv{level}")(stack) if self.has_inter_conv else stack
            flows.append(layer(f"predict_flow{level}")(predictor_input))
            level -= 1
        return flows
