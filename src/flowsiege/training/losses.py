"""Each network's published supervised loss. All are means over the batch, so processes can average them."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from flowsiege.metrics.pixelwise import compute_masked_mean, compute_squared_error
from flowsiege.models.base import FlowModel
from flowsiege.models.flownet import PUBLISHED, FlowNet
from flowsiege.models.pwcnet import PWCNet
from flowsiege.models.spynet import STAGES, SPyNet

MAX_FLOW_NORM = 400.0  # pixels; ground truth with a larger norm is excluded from the loss
MATCH_SHARPNESS = 16.0  # logits per unit of correlation
# Levels 6 to 2. NVIDIA's two networks predict a twentieth of the flow, and PWC-Net's loss sums over pixels.
COMPACT_WEIGHTS = (0.1, 0.1, 0.15, 0.25, 1.0)
FLOWNET_WEIGHTS = tuple(weight / 20 for weight in (0.02, 0.04, 0.08, 0.16, 0.32))
RETRAINED_WEIGHTS = tuple(0.8**coarser for coarser in range(4, -1, -1))
PWC_WEIGHTS = (0.32 / 256, 0.08 / 64, 0.02 / 16, 0.01 / 4, 0.005)

Distance = Callable[[Tensor, Tensor], Tensor]


def _compute_l1_distance(flow: Tensor, ground_truth: Tensor) -> Tensor:
    return (flow - ground_truth).abs().mean(1)


def _compute_l2_distance(flow: Tensor, ground_truth: Tensor) -> Tensor:
    return (compute_squared_error(flow, ground_truth) + 1e-5).sqrt()


def _compute_root_distance(flow: Tensor, ground_truth: Tensor) -> Tensor:
    """The square root of the EPE, so that outliers do not dominate the gradient."""
    return ((compute_squared_error(flow, ground_truth) + 1e-4).sqrt() + 2).sqrt()


def compute_supervised_loss(
    network: FlowModel,
    flows: Sequence[Tensor],
    ground_truth: Tensor,
    valid: Tensor,
    *,
    gamma: float,
    is_quick: bool,
) -> Tensor:
    """Return the scalar loss that a network's authors use.

    Args:
        network: Its class selects the loss.
        flows: From its `compute_predictions`: each (B,2,h,w), in pixels of the frames.
        ground_truth: (B,2,H,W) in pixels, and zero where not valid.
        valid: (B,H,W) bool.
        gamma: The decay of RAFT's loss over its iterations.
        is_quick: Whether a FlowNet gets the quick recipe's loss, whatever its width.
    """
    if isinstance(network, FlowNet) and (is_quick or network.widths.trunk != PUBLISHED.trunk):
        return _sum_level_losses(
            flows, ground_truth, valid, COMPACT_WEIGHTS, _compute_root_distance, max_norm=300
        )
    if isinstance(network, FlowNet) and network.flow_scale == 1:
        return _sum_level_losses(flows, ground_truth, valid, RETRAINED_WEIGHTS, _compute_l2_distance)
    if isinstance(network, FlowNet):
        return _sum_level_losses(flows, ground_truth, valid, FLOWNET_WEIGHTS, _compute_l1_distance)
    if isinstance(network, PWCNet):
        return _sum_level_losses(flows, ground_truth, valid, PWC_WEIGHTS, _compute_l2_distance)
    if isinstance(network, SPyNet):  # each stage in its own pixels
        return _sum_level_losses(
            flows, ground_truth, valid, [0.5**n for n in reversed(range(STAGES))], _compute_l2_distance
        )
    # RAFT's, which for a single flow is FlowNet2's.
    return _sum_level_losses(
        flows, ground_truth, valid, [gamma**n for n in reversed(range(len(flows)))], _compute_l1_distance
    )


def downsample_to_level(ground_truth: Tensor, valid: Tensor, flow: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (B,2,h,w) mean of the valid ground truth in each cell, and its (B,h,w) valid fraction.

    Args:
        ground_truth: (B,2,H,W) in pixels, multiplied by `valid`.
        valid: (B,H,W): a mask, or valid fractions.
        flow: A (B,2,h,w) prediction, which gives the cells.
    """
    factor = ground_truth.shape[-1] // flow.shape[-1]
    valid_fraction = F.avg_pool2d(valid[:, None].float(), factor)
    return F.avg_pool2d(ground_truth, factor) / valid_fraction.clamp(min=1e-9), valid_fraction[:, 0]


def _sum_level_losses(
    flows: Sequence[Tensor],
    ground_truth: Tensor,
    valid: Tensor,
    weights: Sequence[float],
    distance: Distance,
    max_norm: float = MAX_FLOW_NORM,
) -> Tensor:
    """As in RAFT, a pixel without ground truth counts as zero but stays in the divisor."""
    total = ground_truth.new_zeros(())
    valid_fraction = valid.float()
    for weight, flow in zip(reversed(weights), reversed(flows), strict=True):
        if flow.shape != ground_truth.shape:
            ground_truth, valid_fraction = downsample_to_level(
                ground_truth * valid_fraction[:, None], valid_fraction, flow
            )
        pixel_weights = valid_fraction * (ground_truth.square().sum(1) < max_norm**2)
        total = total + weight * (distance(flow, ground_truth) * pixel_weights).mean()
    return total


@torch.no_grad()
def compute_batch_epe(flow: Tensor, ground_truth: Tensor, valid: Tensor) -> Tensor:
    """Return the mean EPE of a batch, in pixels.

    Args:
        flow: The last (B,2,h,w) prediction, in pixels of the frames.
        ground_truth: (B,2,H,W) in pixels, and zero where not valid.
        valid: (B,H,W) bool.
    """
    ground_truth, valid_fraction = downsample_to_level(ground_truth, valid, flow)
    pixel_weights = valid_fraction * (ground_truth.square().sum(1) < MAX_FLOW_NORM**2)
    return compute_masked_mean(_compute_l2_distance(flow, ground_truth), pixel_weights).mean()


def compute_matching_loss(
    cost: Tensor, ground_truth: Tensor, valid: Tensor, radius: int, stride: int
) -> Tensor:
    """Return the cross-entropy of the cost volume against the true displacement.

    It gives the encoder a useful gradient long before the decoder does.

    Args:
        cost: The (B,(2*radius+1)**2,h,w) cost volume.
        ground_truth: (B,2,H,W) in pixels.
        valid: (B,H,W) bool.
        radius: The correlation's largest displacement, in its steps.
        stride: The length of such a step, in cells of `cost`.
    """
    factor = ground_truth.shape[-1] // cost.shape[-1]
    span = 2 * radius + 1
    # Neighboring cells are nearly redundant, so every other one is used.
    logits = cost[..., ::2, ::2].permute(0, 2, 3, 1).float() * MATCH_SHARPNESS
    flow, known = (field[..., :: 2 * factor, :: 2 * factor] for field in (ground_truth, valid))
    u, v = (flow / (factor * stride)).unbind(1)
    offsets = torch.arange(-radius, radius + 1, device=cost.device)
    along_x, along_y = ((1 - (d[..., None] - offsets).abs()).clamp(min=0) for d in (u, v))
    target = (along_y[..., None] * along_x[..., None, :]).view(*u.shape, span * span)

    x = torch.arange(u.shape[2], device=cost.device) * 2 * factor + flow[:, 0]
    y = torch.arange(u.shape[1], device=cost.device)[:, None] * 2 * factor + flow[:, 1]
    in_view = known & (x >= 0) & (x < ground_truth.shape[3]) & (y >= 0) & (y < ground_truth.shape[2])
    return -((logits.log_softmax(-1) * target).sum(-1) * in_view).mean()
