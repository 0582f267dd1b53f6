"""SPyNet (Ranjan and Black 2017): a small network per pyramid stage refines the coarser flow."""

from itertools import pairwise
from pathlib import Path
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flowsiege.errors import InputError
from flowsiege.io.weights import read_tensors
from flowsiege.models.base import FlowModel
from flowsiege.models.foreign import IMAGENET
from flowsiege.ops.convolution import Conv
from flowsiege.ops.warp import warp_image

STAGES = 6
WIDTHS = (8, 32, 64, 32, 16, 2)
Convention = Literal["official", "attack2019", "attack2022"]
Variant = Literal["F", "C", "K", "3", "4"]


class Stage(nn.Module):
    """Predicts the residual flow of one pyramid level."""

    def __init__(self) -> None:
        super().__init__()
        layers = [
            layer
            for inputs, outputs in pairwise(WIDTHS)
            for layer in (Conv(inputs, outputs, 7, 1, 3), nn.ReLU(inplace=True))
        ]
        self.moduleBasic = nn.Sequential(*layers[:-1])

    def forward(self, stack: Tensor) -> Tensor:
        return self.moduleBasic(stack.contiguous(memory_format=torch.channels_last))


class SPyNet(FlowModel):
    """SPyNet with six stages at every size, as in the attack papers.

    `convention` selects the warping of the official code or of an attack paper's.
    """

    size_multiple = 32
    bytes_per_pixel = (700, 1400)
    smallest_side = 64
    mean: Tensor
    deviation: Tensor

    def __init__(self, *, convention: Convention = "official"):
        super().__init__()
        self.convention = convention
        self.moduleBasic = nn.ModuleList(Stage() for _ in range(STAGES))
        for name, values in zip(("mean", "deviation"), IMAGENET, strict=True):
            self.register_buffer(name, torch.tensor(values).view(3, 1, 1), persistent=False)

    def estimate_flow(self, frame1: Tensor, frame2: Tensor) -> Tensor:
        return self._estimate_stage_flows(frame1, frame2, detach_prior=False)[-1]

    def compute_predictions(self, frame1: Tensor, frame2: Tensor) -> list[Tensor]:
        """Return each stage's flow of `frame1` and `frame2`, with the coarser flow detached."""
        flows = self._estimate_stage_flows(frame1, frame2, detach_prior=True)
        return [flow * 2 ** (STAGES - stage) for stage, flow in enumerate(flows, 1)]

    def _estimate_stage_flows(self, frame1: Tensor, frame2: Tensor, *, detach_prior: bool) -> list[Tensor]:
        pyramid = [[(frame - self.mean) / self.deviation for frame in (frame1, frame2)]]
        while len(pyramid) < STAGES:
            pyramid.insert(0, [F.avg_pool2d(frame, 2) for frame in pyramid[0]])
        flows = [torch.zeros_like(pyramid[0][0][:, :2])]
        for stage, (first, second) in zip(self.moduleBasic, pyramid, strict=True):
            aligned = self.convention == "official"
            flow = flows[-1].detach() if detach_prior else flows[-1]
            prior = 2 * F.interpolate(flow, first.shape[-2:], mode="bilinear", align_corners=aligned)
            warped = warp_image(second, prior, "border", skewed=self.convention == "attack2022")
            flows.append(prior + stage(torch.cat([first, warped, prior], 1)))
        return flows[1:]


def read_layer_files(directory: Path, variant: Variant | None) -> dict[str, Tensor]:
    """Return a state dict from the one-tensor files in `directory`.

    `variant` defaults to the only one present, or else to F.
    """
    present = {file.name[8] for file in directory.glob("modelL1_?-1-weight.pth.tar")}
    if not present:
        raise InputError(f"{directory} holds no SPyNet files such as modelL1_F-1-weight.pth.tar.")
    letter: str = variant or ("F" if len(present) > 1 else "".join(present))
    if letter not in present:
        raise InputError(
            f"{directory} holds SPyNet variants {', '.join(sorted(present))}, not {letter}. "
            f"Choose one, as in --model spynet:variant={min(present)}."
        )
    last_stage = STAGES - 1 if letter in "34" else STAGES  # the Chairs variants reuse their fifth stage
    return {
        f"moduleBasic.{stage}.moduleBasic.{2 * layer}.{part}": read_tensors(
            directory / f"modelL{min(stage + 1, last_stage)}_{letter}-{layer + 1}-{part}.pth.tar"
        )
        for stage in range(STAGES)
        for layer in range(len(WIDTHS) - 1)
        for part in ("weight", "bias")
    }
