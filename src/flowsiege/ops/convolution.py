"""The convolution layers of the built-in networks: faster when frozen, and applicable to `RegionTensor`s."""

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function_unary

from flowsiege.ops.cpu import frozen
from flowsiege.ops.geometry import Geometry


def apply_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    """Return a convolution with zero padding and one group.

    Args:
        x: (B,C,H,W).
        weight: As for `F.conv2d`, or `F.conv_transpose2d` if transposed.
        bias: One value for each output channel, or None.
        geometry: The kernel size, stride, padding and dilation.
    """
    if has_torch_function_unary(x):
        return handle_torch_function(apply_convolution, (x,), x, weight, bias, geometry)
    if frozen.is_applicable(x, weight, bias):
        return frozen.apply_frozen_convolution(x, weight, bias, geometry)
    _, stride, padding, dilation, transposed = geometry
    # Autocast on a CPU skips `torch.convolution`.
    convolve = F.conv_transpose2d if transposed else F.conv2d
    return convolve(x, weight, bias, stride, padding, dilation=dilation)


class _Layer:
    weight: Tensor
    bias: Tensor | None

    def forward(self, x: Tensor) -> Tensor:
        settings = (
            getattr(self, name) for name in ("kernel_size", "stride", "padding", "dilation", "transposed")
        )
        return apply_convolution(x, self.weight, self.bias, Geometry(*settings))


class Conv(_Layer, nn.Conv2d):
    """`nn.Conv2d` with zero padding and one group."""


class UpConv(_Layer, nn.ConvTranspose2d):  # type: ignore[misc]
    """Upsamples by 2, with kernel 4, stride 2 and padding 1.

    Args:
        inputs: The number of input channels.
        outputs: The number of output channels.
        bias: Whether to add a bias.
    """

    def __init__(self, inputs: int, outputs: int, *, bias: bool = True):
        super().__init__(inputs, outputs, 4, 2, 1, bias=bias)
