"""Choosing the backend of a model, and passing the changed boxes through ensembles and defenses."""

from collections.abc import Sequence

import torch
from torch import Tensor

from flowsiege._utils.custom_code import is_built_in
from flowsiege.backends.base import CachedForward, run_clean_pass
from flowsiege.backends.regions import RegionForward
from flowsiege.defenses.defended import Defended
from flowsiege.defenses.guard import GuardedModel
from flowsiege.models.base import FlowModel
from flowsiege.models.ensemble import Ensemble
from flowsiege.models.flownet import FlowNet
from flowsiege.models.flownet2 import FlowNet2
from flowsiege.models.pwcnet import PWCNet
from flowsiege.models.raft import Raft
from flowsiege.structures.batch import Batch
from flowsiege.structures.box import Box

LOCAL_NETWORKS = FlowNet, FlowNet2, PWCNet, Raft  # their first layers are convolutions
# Pixels around a patch whose gradient counts, although a defense leaves their values as they are.
GRADIENT_MARGIN = 1


@torch.no_grad()
def cache_forward(model: FlowModel, clean: Batch) -> CachedForward:
    """Compute the clean flow, and return a function for attacked versions of the batch.

    Args:
        model: The network, with any defense. Its weights must not change while the result is in use.
        clean: The clean pairs, on the model's device.
    """
    # A GPU does better with whole batches than with many small launches.
    if not clean.frame1.is_cpu or model.intercepts_calls:
        return run_clean_pass(model, clean)
    if type(model) is Ensemble:
        return _EnsembleForward(model, clean)
    if type(model) is Defended:
        return _DefendedForward(model, clean)
    if type(model) is GuardedModel:
        return _GuardedForward(model, clean)
    is_frozen = not model.training and not any(weight.requires_grad for weight in model.parameters())
    if isinstance(model, LOCAL_NETWORKS) and is_frozen and is_built_in(model):
        return RegionForward(model, clean)
    return run_clean_pass(model, clean)


class _EnsembleForward(CachedForward):
    def __init__(self, model: Ensemble, clean: Batch):
        self.members = [cache_forward(member, clean) for member in model.members]
        super().__init__(model, clean, torch.cat([member.clean_flow for member in self.members]))
        self.is_incremental = any(member.is_incremental for member in self.members)

    def recompute_boxes(self, frame1: Tensor, frame2: Tensor, boxes: Sequence[Box] | None) -> Tensor:
        return torch.cat([member.recompute_boxes(frame1, frame2, boxes) for member in self.members])


class _DefendedForward(CachedForward):
    model: Defended

    def __init__(self, model: Defended, clean: Batch):
        self.inner = cache_forward(
            model.model, Batch(*model.defend_frames(clean.frame1, clean.frame2), clean.ids)
        )
        super().__init__(model, clean, self.inner.clean_flow)
        self.is_incremental = self.inner.is_incremental

    def recompute_boxes(self, frame1: Tensor, frame2: Tensor, boxes: Sequence[Box] | None) -> Tensor:
        defended1, defended2 = self.model.defend_frames(frame1, frame2)
        if boxes is None or not self.is_incremental:
            return self.inner.recompute_boxes(defended1, defended2, None)
        # A patch that moves the frame's maximum changes what the defense does everywhere.
        clean, frame_box = self.inner.clean, Box.from_image(frame1)
        changed = ((defended1 != clean.frame1) | (defended2 != clean.frame2)).view(torch.uint8).amax(1)
        boxes = [
            (box.add_margin(GRADIENT_MARGIN) & frame_box).include_pixels(mask)
            for box, mask in zip(boxes, changed, strict=True)
        ]
        return self.inner.recompute_boxes(defended1, defended2, boxes)


class _GuardedForward(CachedForward):
    model: GuardedModel

    def __init__(self, model: GuardedModel, clean: Batch):
        with model.apply_limits(clean.frame1):
            self.inner = cache_forward(model.network, clean)
        super().__init__(model, clean, self.inner.clean_flow)
        self.is_incremental = self.inner.is_incremental

    def recompute_boxes(self, frame1: Tensor, frame2: Tensor, boxes: Sequence[Box] | None) -> Tensor:
        with self.model.apply_limits(frame1):
            return self.inner.recompute_boxes(frame1, frame2, boxes)
