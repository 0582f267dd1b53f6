"""Several cached batches as one, with a surrogate gradient."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from flowsiege._utils.torch_modes import use_eager_execution
from flowsiege.backends.base import CachedForward
from flowsiege.ops.surrogates import Surrogate, use_surrogate
from flowsiege.structures.batch import Batch


class JointForward(CachedForward):
    """The concatenation of batches of one model. A part may occur repeatedly, and shares its clean pass.

    Args:
        parts: With equally many pairs.
        surrogate: The backward pass.
    """

    def __init__(self, parts: Sequence[CachedForward], surrogate: Surrogate):
        self.parts, self.surrogate = parts, surrogate
        clean = parts[0].clean if len(parts) == 1 else Batch.concatenate_batches([p.clean for p in parts])
        super().__init__(parts[0].model, clean, self._join_flows([part.clean_flow for part in parts]))

    def __call__(self, frame1: Tensor, frame2: Tensor, footprint: Tensor | None = None) -> Tensor:
        # Compiled code would be traced again, with a graph break at every hook.
        eager = nullcontext() if self.surrogate == "exact" else use_eager_execution(self.model)
        with eager, use_surrogate(self.surrogate):
            if footprint is None or not self.parts[0].is_incremental:
                return self.model.compute_flow(frame1, frame2)
            chunks = (tensor.chunk(len(self.parts)) for tensor in (frame1, frame2, footprint))
            return self._join_flows([part(*chunk) for part, *chunk in zip(self.parts, *chunks, strict=True)])

    def _join_flows(self, flows: Sequence[Tensor]) -> Tensor:
        """The flow of an ensemble is ordered by member first."""
        if len(flows) == 1:
            return flows[0]
        pair_count = len(self.parts[0].clean)
        return torch.cat([flow.unflatten(0, (-1, pair_count)) for flow in flows], 1).flatten(0, 1)
