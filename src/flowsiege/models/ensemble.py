"""Several networks that one attack is trained on at once."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from flowsiege.models.base import FlowModel


class Ensemble(FlowModel):
    """Concatenates the flows of its `members` along the batch axis."""

    def __init__(self, members: Sequence[FlowModel]):
        super().__init__()
        self.members = list(members)
        self.layers = nn.ModuleList(members)
        self.name = " + ".join(member.name for member in members)
        self.has_gradient = all(member.has_gradient for member in members)
        self.caveats = [caveat for member in members for caveat in member.caveats]

    def check_input(self, frames: Tensor, *, gradient: bool) -> None:
        for member in self.members:
            member.check_input(frames, gradient=gradient)

    def estimate_flow(self, frame1: Tensor, frame2: Tensor) -> Tensor:
        return torch.cat([member.compute_flow(frame1, frame2) for member in self.members])
