"""A reparameterization that makes FlowNetC converge faster, and that folds back into its plain layers."""

import copy
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from flowsiege.models.flownetc import FlowNetC
from flowsiege.models.hourglass import SLOPE

# Displacements (in steps of the correlation) at which conv3_1 has free weights: dense where
# precision matters, sparse far out, where examples are few.
KNOTS_X = (0, 1, 2, 3.3, 5, 7.2, 10)
KNOTS_Y = (0, 1, 2.3, 4.7, 10)


class InterpolatedCostConvolution(nn.Module):
    """conv3_1 with weights that are interpolated linearly between displacements.

    Args:
        full: The convolution that it replaces; only its channel counts are read.
        radius: The correlation's largest displacement, in its steps.
    """

    basis: Tensor

    def __init__(self, full: nn.Conv2d, radius: int):
        super().__init__()
        cost = torch.kron(
            _create_triangular_basis(KNOTS_Y, radius), _create_triangular_basis(KNOTS_X, radius)
        )
        basis = torch.block_diag(torch.eye(full.in_channels - cost.shape[1]), cost)
        self.register_buffer("basis", basis[..., None, None], persistent=False)
        self.conv = nn.Conv2d(len(basis), full.out_channels, 3, 1, 1)

    def forward(self, features: Tensor) -> Tensor:
        return self.conv(F.conv2d(features, self.basis))

    def expand_convolution(self) -> nn.Conv2d:
        """Return the equivalent convolution over all displacements."""
        full = nn.Conv2d(self.basis.shape[1], self.conv.out_channels, 3, 1, 1)
        full.weight = nn.Parameter(torch.einsum("okyx,ki->oiyx", self.conv.weight, self.basis[..., 0, 0]))
        full.bias = self.conv.bias
        return full


def _create_triangular_basis(knots: tuple[float, ...], radius: int) -> Tensor:
    """Return one triangular function of the displacement per knot, mirrored about zero."""
    mirrored = sorted({*knots, *(-knot for knot in knots)})
    rows = np.stack(
        [np.interp(np.arange(-radius, radius + 1), mirrored, row) for row in np.eye(len(mirrored))]
    )
    return torch.from_numpy(rows / np.linalg.norm(rows, axis=1, keepdims=True)).float()


def _list_encoder_blocks(network: FlowNetC) -> list[nn.Sequential]:
    """Only those before the correlation: after it, batch norm would subtract a batch's mean motion."""
    modules = (module for stage in network.stages for module in stage.modules())
    return [
        module for module in modules if isinstance(module, nn.Sequential) and isinstance(module[0], nn.Conv2d)
    ]


@torch.no_grad()
def add_reparameterization(network: FlowNetC) -> None:
    """Add batch norm and the interpolation to `network`, and initialize each level to the coarser flow."""
    for block in _list_encoder_blocks(network):
        block.insert(1, nn.BatchNorm2d(cast(nn.Conv2d, block[0]).out_channels, momentum=0.02))
    network.conv3_1[0] = InterpolatedCostConvolution(cast(nn.Conv2d, network.conv3_1[0]), network.corr.radius)
    for name, layer in network.named_modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d) and "flow" not in name:
            nn.init.kaiming_normal_(layer.weight, SLOPE)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)

    bilinear_kernel = torch.tensor([0.25, 0.75, 0.75, 0.25])
    for name, parameter in network.named_parameters():
        if name.startswith(("predict_flow", "upsampled_flow")):
            parameter.mul_(0.1 if name.endswith("weight") else 0)
            if name.startswith("upsampled_flow") and name.endswith("weight"):
                parameter.copy_(torch.eye(2)[..., None, None] * torch.outer(bilinear_kernel, bilinear_kernel))
            elif name.endswith("weight") and name != "predict_flow6.weight":
                parameter[:, -2:, 1, 1] = torch.eye(2)


@torch.no_grad()
def fold_reparameterization(network: FlowNetC) -> FlowNetC:
    """Return a plain FlowNetC that computes what the reparameterized `network` does in evaluation mode."""
    plain = copy.deepcopy(network).cpu().eval()
    plain.conv3_1[0] = cast(InterpolatedCostConvolution, plain.conv3_1[0]).expand_convolution().eval()
    for block in _list_encoder_blocks(plain):
        layer, norm = cast(nn.Conv2d, block[0]), cast(nn.BatchNorm2d, block.pop(1))
        block[0] = fuse_conv_bn_eval(layer, norm)
    return plain
