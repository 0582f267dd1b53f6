"""`CachedForward`: a model together with one clean batch and its flow."""

from collections.abc import Sequence

import torch
from torch import Tensor

from flowsiege.models.base import FlowModel
from flowsiege.structures.batch import Batch
from flowsiege.structures.box import Box


class CachedForward:
    """Calls the model on whole frames. Subclasses reuse the activations of the clean pass.

    Args:
        model: The network, with any defense.
        clean: B clean pairs.
        clean_flow: (B,2,H,W) in pixels: the model's flow for them.
    """

    is_incremental = False

    def __init__(self, model: FlowModel, clean: Batch, clean_flow: Tensor):
        self.model, self.clean, self.clean_flow = model, clean, clean_flow

    def __call__(self, frame1: Tensor, frame2: Tensor, footprint: Tensor | None = None) -> Tensor:
        """Return the (N,2,H,W) flow of attacked frames, which repeat the B clean pairs in order.

        Args:
            frame1: (N,3,H,W) RGB in [0,1].
            frame2: Likewise.
            footprint: (N,H,W) bool. Outside it, both frames equal the clean ones and need no gradient.
        """
        if footprint is None or not self.is_incremental or len(frame1) != len(self.clean):
            return self.recompute_boxes(frame1, frame2, None)
        return self.recompute_boxes(frame1, frame2, [Box.from_mask(mask) for mask in footprint])

    def recompute_boxes(self, frame1: Tensor, frame2: Tensor, boxes: Sequence[Box] | None) -> Tensor:
        """Return the flow of `frame1` and `frame2`; `boxes`, if given, hold each sample's footprint."""
        return self.model.compute_flow(frame1, frame2)


@torch.no_grad()
def run_clean_pass(model: FlowModel, clean: Batch) -> CachedForward:
    """Return `model` with its flow for the pairs `clean`, and keep no activations."""
    model.check_input(clean.frame1, gradient=False)
    return CachedForward(model, clean, model.compute_flow(clean.frame1, clean.frame2))
