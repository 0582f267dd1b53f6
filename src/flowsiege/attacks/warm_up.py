"""Taking control of the flow on the patch first, and then spreading it.

Far from a patch, the gradient of the deviation mostly reflects the current pair. On the patch it is the same
for all pairs, so a few steps find the pattern that moves the flow.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from flowsiege.attacks.losses import LOG_FLOOR
from flowsiege.attacks.objective import Objective, compute_loss
from flowsiege.backends.base import CachedForward
from flowsiege.metrics.pixelwise import compute_endpoint_error, compute_masked_mean
from flowsiege.ops.warp import create_pixel_grid
from flowsiege.structures.attacked_batch import AttackedBatch

# In radii of a disc with the patch's area.
FINAL_RADIUS = 2.0
RANKING_RADIUS = 1.5
CONSTANT_FRACTION = 0.3  # of the warm-up, before the disc grows


def compute_warm_up_radius(progress: float) -> float:
    """Return the disc's radius at the fraction `progress` of the warm-up, or 0 after it."""
    if progress >= 1:
        return 0
    return FINAL_RADIUS ** max(0, (progress - CONSTANT_FRACTION) / (1 - CONSTANT_FRACTION))


@dataclass(frozen=True, kw_only=True)
class WarmUpObjective(Objective):
    """Has the values of its loss, and the gradient that pushes the flow in a disc around one patch.

    Attributes:
        settings: (N,3): each sample's direction as x and y, and its radius; 0 gives the loss's gradient.
        is_ranking: Whether to subtract from the values the logarithm of the error on and near the patch,
            which shows progress sooner.
    """

    settings: Tensor
    is_ranking: bool = False

    def compute_losses(self, cached: CachedForward, attacked: AttackedBatch) -> Tensor:
        assert attacked.mask is not None
        assert attacked.patch_flow is not None
        flow = cached(attacked.frame1, attacked.frame2, attacked.footprint)
        inputs = self.build_inputs(cached, attacked)
        member_count = len(flow) // len(attacked.frame1)
        distances = _compute_relative_distances(~attacked.mask).repeat(member_count, 1, 1)
        directions, radii = self.settings.repeat(member_count, 1)[..., None, None].split([2, 1], 1)
        push = compute_masked_mean((flow * directions).sum(1), distances < radii[:, 0])
        losses = compute_loss(self.loss, flow, inputs)
        minimized = torch.where(radii.flatten() > 0, -push, losses)
        if self.is_ranking:
            patch_flow = attacked.patch_flow.repeat(member_count, 1, 1, 1)
            reference = torch.where(inputs.mask[:, None], inputs.clean_flow, patch_flow)
            errors = compute_endpoint_error(flow.detach(), reference)
            losses = losses - (compute_masked_mean(errors, distances < RANKING_RADIUS) + LOG_FLOOR).log()
        return (losses.detach() + (minimized - minimized.detach())).view(member_count, -1).mean(0)


def _compute_relative_distances(covered: Tensor) -> Tensor:
    """Return (N,H,W): the distance to the centroid of `covered`, in radii of a disc of its area."""
    weights = covered[:, None].float()
    grid, area = create_pixel_grid(weights), weights.sum((2, 3), keepdim=True).clamp(min=1)
    centroid = (grid * weights).sum((2, 3), keepdim=True) / area
    return torch.hypot(*(grid - centroid).unbind(1)) / (area[:, 0] / math.pi).sqrt()
