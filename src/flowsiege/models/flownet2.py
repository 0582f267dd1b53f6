"""FlowNet2 (Ilg et al. 2017): a stack for large motion and a network for small motion, fused."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from flowsiege.models.base import FlowModel
from flowsiege.models.flownet import FlowNetS, Normalization, Normalize
from flowsiege.models.flownetc import FlowNetC
from flowsiege.models.hourglass import Hourglass, create_conv_block
from flowsiege.ops.limiting import compute_norms
from flowsiege.ops.warp import warp_image

LEVELS = ((64, 128), (128, 128), (256, 256), (512, 512), (512, 512), (1024, 1024))
FLOW_SCALE = 20


class FineHourglass(Hourglass):
    """The small-displacement network and the fusion network, which begin at full resolution.

    Args:
        inputs: The number of input channels.
        depth: The number of stride-2 levels.
        decoder: The decoder's channel counts, from coarse to fine.
    """

    def __init__(self, inputs: int, depth: int, decoder: Sequence[int]):
        super().__init__()
        self.conv0 = create_conv_block(inputs, 64)
        skips = [64]
        for level, (middle, outputs) in enumerate(LEVELS[:depth], 1):
            self.add_level(level, skips[0], middle, outputs)
            skips.insert(0, outputs)
        self.add_decoder(skips[: len(decoder) + 1], decoder, depth, has_inter_conv=True)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.descend_and_decode({0: self.conv0(torch.cat(inputs, 1))})[-1]


class FlowNet2(FlowModel):
    """FlowNet2, with the layer names of NVIDIA's checkpoint. `normalization` is as for `Normalize`."""

    size_multiple = 64
    bytes_per_pixel = (3000, 5200)
    matching = ("flownetc.conv3", "flownetc.corr")

    def __init__(self, *, normalization: Normalization = "mean"):
        super().__init__()
        self.normalize = Normalize(normalization)
        self.flownetc = FlowNetC()
        self.flownets_1, self.flownets_2 = FlowNetS(12), FlowNetS(12)
        self.flownets_d = FineHourglass(6, 6, (512, 256, 128, 64))
        self.flownetfusion = FineHourglass(11, 2, (32, 16))

    def estimate_flow(self, frame1: Tensor, frame2: Tensor) -> Tensor:
        first, second = self.normalize(frame1, frame2)
        large = self.flownetc.estimate_from_normalized(first, second)
        for network, upsampling_mode in (self.flownets_1, "bilinear"), (self.flownets_2, "nearest"):
            warped = warp_image(second, large, "border")
            inputs = first, second, warped, large / FLOW_SCALE, compute_norms(first - warped)
            large = network.estimate_from_normalized(*inputs, upsampling_mode=upsampling_mode)
        small = F.interpolate(self.flownets_d(first, second) / FLOW_SCALE, scale_factor=4, mode="nearest")
        errors = (compute_norms(first - warp_image(second, flow, "border")) for flow in (small, large))
        return self.flownetfusion(first, small, large, compute_norms(small), compute_norms(large), *errors)
