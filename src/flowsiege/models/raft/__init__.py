"""RAFT and RAFT-small (Teed and Deng 2020), with the layer names of the published checkpoints."""

from collections import OrderedDict, deque
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from flowsiege.models.base import FlowModel
from flowsiege.models.flownet import PUBLISHED
from flowsiege.models.flownetc import create_stride2_layers
from flowsiege.models.raft.encoder import Encoder, InstanceNorm
from flowsiege.models.raft.update import HookPoint, UpdateBlock
from flowsiege.ops.all_pairs import LEVELS, CorrelationPyramid
from flowsiege.ops.convolution import Conv
from flowsiege.ops.warp import create_pixel_grid


class Raft(FlowModel):
    """RAFT. The gradient is the published one: each iteration detaches the previous flow.

    Args:
        small: Whether to build RAFT-small.
        flownetc_encoder: Use FlowNetC's encoder, also for the context (Schrodi et al. 2022).
        iterations: The number of recurrent updates.
    """

    size_multiple = 8
    smallest_side = 128
    matching = ("fnet", "corr")

    def __init__(self, *, small: bool = False, flownetc_encoder: bool = False, iterations: int = 12):
        super().__init__()
        self.iterations = iterations
        # A gradient keeps every iteration's activations.
        base_bytes, iteration_bytes = (1500, 90) if small else (2800, 250)
        self.bytes_per_pixel = (500 if small else 700, base_bytes + iteration_bytes * iterations)
        self.radius, self.hidden = (3, 96) if small else (4, 128)
        self.fnet: nn.Module
        self.cnet: nn.Module | None = None
        if flownetc_encoder:
            self.fnet = nn.Sequential(OrderedDict(create_stride2_layers(PUBLISHED.encoder)))
            self.conv_redir = Conv(256, 256, 1)
        else:
            self.fnet = Encoder(128 if small else 256, InstanceNorm, small=small)
            self.cnet = Encoder(160 if small else 256, nn.Identity if small else nn.BatchNorm2d, small=small)
        self.corr, self.state = HookPoint(), HookPoint()
        self.update_block = UpdateBlock(LEVELS * (2 * self.radius + 1) ** 2, small=small)

    def estimate_flow(self, frame1: Tensor, frame2: Tensor) -> Tensor:
        return self.update_block.upsample_flow(*deque(self._iterate_refinements(frame1, frame2), maxlen=1)[0])

    def compute_predictions(self, frame1: Tensor, frame2: Tensor) -> list[Tensor]:
        return [
            self.update_block.upsample_flow(*state) for state in self._iterate_refinements(frame1, frame2)
        ]

    def _iterate_refinements(self, frame1: Tensor, frame2: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each iteration's flow and hidden state, at 1/8 of the size."""
        frame1, frame2 = frame1 * 2 - 1, frame2 * 2 - 1
        features = self.fnet(frame1)
        block = self.update_block
        # Under mixed precision, positions and their correlation must keep the weights' dtype.
        dtype = block.flow_head.conv2.weight.dtype
        pyramid = CorrelationPyramid(features.to(dtype), self.fnet(frame2).to(dtype), self.radius)
        context_features = self.conv_redir(features) if self.cnet is None else self.cnet(frame1)
        hidden, context = context_features.tensor_split([self.hidden], 1)
        hidden = hidden.tanh()
        passes = block.gru.create_passes(context.relu())

        flow = torch.zeros_like(hidden[:, :2], dtype=dtype)
        grid = create_pixel_grid(flow)
        for _ in range(self.iterations):
            flow = flow.detach()
            motion = block.encoder(self.corr(pyramid.look_up(grid + flow)), flow)
            for gru_pass in passes:
                hidden = gru_pass(hidden, motion)
            flow = flow + block.flow_head(self.state(hidden))
            yield flow, hidden
