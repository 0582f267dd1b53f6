"""The CPU's backend: cache the clean activations, and recompute only those that depend on a patch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flowsiege.backends.base import CachedForward
from flowsiege.models.base import FlowModel
from flowsiege.ops.cpu.region_tensors import ActivationCache, RegionTensor
from flowsiege.structures.batch import Batch
from flowsiege.structures.box import Box

MAX_AREA_FRACTION = 0.6  # of the frame; a larger box takes the dense path


class RegionForward(CachedForward):
    """Runs a built-in network's ordinary forward pass on `RegionTensor`s.

    Args:
        model: A frozen network whose first layers are local.
        clean: The clean pairs, on the CPU.
    """

    def __init__(self, model: FlowModel, clean: Batch):
        model.check_input(clean.frame1, gradient=False)
        self.model = model
        self.unpadded_box = model.get_unpadded_box(clean.frame1)
        constants = [*model.parameters(), *model.buffers()]
        self.caches = [ActivationCache(constants) for _ in range(len(clean))]
        self.frames = [model.pad_frames(frame.detach()).split(1) for frame in (clean.frame1, clean.frame2)]
        flows = [
            self._estimate_flow(*(RegionTensor(cache, frames[index]) for frames in self.frames))
            for index, cache in enumerate(self.caches)
        ]
        super().__init__(model, clean, torch.cat(flows))
        self.is_incremental = not any(cache.is_full for cache in self.caches)
        if not self.is_incremental:
            self.caches = []

    def recompute_boxes(self, frame1: Tensor, frame2: Tensor, boxes: Sequence[Box] | None) -> Tensor:
        max_area = MAX_AREA_FRACTION * self.unpadded_box.area
        if not self.is_incremental or boxes is None or not all(0 < box.area <= max_area for box in boxes):
            return super().recompute_boxes(frame1, frame2, None)
        attacked = [self.model.pad_frames(frame) for frame in (frame1, frame2)]
        flows = []
        for index, cache in enumerate(self.caches):
            box = self._map_to_padded(boxes[index])
            regions = (
                RegionTensor(cache, clean[index], box, frames[index : index + 1][box.slices])
                for clean, frames in zip(self.frames, attacked, strict=True)
            )
            flows.append(self._estimate_flow(*regions))
        return flows[0] if len(flows) == 1 else torch.cat(flows)

    def _estimate_flow(self, *frames: Any) -> Tensor:
        return self.model.estimate_flow(*frames)[self.unpadded_box.slices]

    def _map_to_padded(self, box: Box) -> Box:
        """Padding repeats the edges, so a change at an edge extends to the padded one."""
        inner, outer = self.unpadded_box, Box.from_image(self.frames[0][0])
        moved = box.relative_to(Box(-inner.top, -inner.left, 0, 0)) & inner
        return Box(
            *(far if side == edge else side for side, edge, far in zip(moved, inner, outer, strict=True))
        )
