"""RAFT's recurrent update."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flowsiege.ops.convolution import Conv, apply_convolution
from flowsiege.ops.geometry import Geometry

GruPass = Callable[[Tensor, Tensor], Tensor]


def _create_conv(inputs: int, outputs: int, kernel: tuple[int, int] = (3, 3)) -> Conv:
    return Conv(inputs, outputs, kernel, padding=(kernel[0] // 2, kernel[1] // 2))


class HookPoint(nn.Identity):
    """Exposes to hooks a value that is not the output of a layer."""


class MotionEncoder(nn.Module):
    """Encodes the flow and `lookup` correlation channels; `small` selects RAFT-small's layout."""

    def __init__(self, lookup: int, *, small: bool):
        super().__init__()
        self.convc1 = _create_conv(lookup, 96 if small else 256, (1, 1))
        self.convc2 = None if small else _create_conv(256, 192)
        self.convf1 = _create_conv(2, 64 if small else 128, (7, 7))
        self.convf2 = _create_conv(64, 32) if small else _create_conv(128, 64)
        self.conv = _create_conv(128, 80) if small else _create_conv(256, 126)

    def forward(self, lookup: Tensor, flow: Tensor) -> Tensor:
        matches = self.convc1(lookup).relu_()
        if self.convc2 is not None:
            matches = self.convc2(matches).relu_()
        motion = self.convf2(self.convf1(flow).relu_()).relu_()
        return torch.cat([self.conv(torch.cat([matches, motion], 1)).relu_(), flow], 1)


class Gru(nn.Module):
    """A convolutional GRU. Each gate reads [hidden, context, motion].

    Args:
        hidden: The number of hidden channels.
        inputs: The number of context and motion channels.
        small: Whether to use one 3x3 pass instead of a horizontal and a vertical one.
    """

    def __init__(self, hidden: int, inputs: int, *, small: bool):
        super().__init__()
        self.kernels = {"": (3, 3)} if small else {"1": (1, 5), "2": (5, 1)}
        for suffix, kernel in self.kernels.items():
            for gate in "zrq":
                self.add_module(f"conv{gate}{suffix}", _create_conv(hidden + inputs, hidden, kernel))

    def create_passes(self, context: Tensor) -> list[GruPass]:
        """Return the passes for (B,C,h,w) `context`, as functions of the hidden state and the motion."""
        return [self._create_pass(suffix, context) for suffix in self.kernels]

    def _create_pass(self, suffix: str, context: Tensor) -> GruPass:
        weight, bias = (
            torch.cat([self.get_parameter(f"conv{gate}{suffix}.{part}") for gate in "zrq"])
            for part in ("weight", "bias")
        )
        width = len(weight) // 3
        kernel = self.kernels[suffix]
        geometry = Geometry(kernel, (1, 1), (kernel[0] // 2, kernel[1] // 2))
        hidden_weight, context_weight, motion_weight = weight.tensor_split(
            (width, width + context.shape[1]), 1
        )
        # The context never changes, so its term in the gates is computed once.
        context_term = apply_convolution(context, context_weight.contiguous(), bias, geometry)
        context_gates, context_candidate = (
            part.contiguous(memory_format=torch.channels_last) for part in context_term.split(2 * width, 1)
        )
        gates, candidate = torch.cat([hidden_weight, motion_weight], 1).split(2 * width)

        def update_hidden(hidden: Tensor, motion: Tensor) -> Tensor:
            gate_logits = apply_convolution(torch.cat([hidden, motion], 1), gates, None, geometry)
            update, reset = gate_logits.add_(context_gates).sigmoid_().chunk(2, 1)
            proposal = apply_convolution(torch.cat([reset * hidden, motion], 1), candidate, None, geometry)
            return torch.lerp(hidden, proposal.add_(context_candidate).tanh_(), update)

        return update_hidden


class FlowHead(nn.Module):
    """Predicts a flow update from `hidden` channels, through a layer of `width` channels."""

    def __init__(self, hidden: int, width: int):
        super().__init__()
        self.conv1, self.conv2 = _create_conv(hidden, width), _create_conv(width, 2)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.conv2(self.conv1(hidden).relu_())


class UpdateBlock(nn.Module):
    """One iteration's layers for `lookup` correlation channels; `small` selects RAFT-small's layout."""

    def __init__(self, lookup: int, *, small: bool):
        super().__init__()
        self.encoder = MotionEncoder(lookup, small=small)
        self.gru = Gru(96, 146, small=True) if small else Gru(128, 256, small=False)
        self.flow_head = FlowHead(96, 128) if small else FlowHead(128, 256)
        self.mask = (
            None
            if small
            else nn.Sequential(_create_conv(128, 256), nn.ReLU(), _create_conv(256, 576, (1, 1)))
        )

    def upsample_flow(self, flow: Tensor, hidden: Tensor) -> Tensor:
        """Upsample (B,2,h,w) `flow` 8 times, with convex weights from `hidden` if there is a mask head."""
        if self.mask is None:
            return F.interpolate(8 * flow.contiguous(), scale_factor=8, mode="bilinear", align_corners=True)
        batch, _, height, width = flow.shape
        weights = (0.25 * self.mask(hidden)).reshape(batch, 1, 9, 64, height, width).softmax(2)
        neighbors = F.unfold(8 * flow, 3, padding=1).view(batch, 2, 9, 1, height, width)
        return F.pixel_shuffle((weights * neighbors).sum(2).flatten(1, 2), 8)
