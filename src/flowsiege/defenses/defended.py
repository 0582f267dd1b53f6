"""`Defended`: a network with a defense."""

from typing import Any

import torch
from torch import Tensor, nn

from flowsiege._utils.attributes import overridable_property
from flowsiege.defenses.base import Preprocessing
from flowsiege.defenses.chain import as_preprocessing
from flowsiege.models.base import FlowModel
from flowsiege.models.foreign import as_flow_model
from flowsiege.ops.surrogates import add_identity_gradient, uses_bpda


class Defended(FlowModel):
    """A network whose frames pass through a defense (Lis 2022, equation 3.5).

    Args:
        model: A `FlowModel`, or any module that maps two frames to flow.
        defense: A `Preprocessing`, or any module that maps (B,3,H,W) frames in [0,1] to frames.

    Attributes:
        defense: The module that was given. Assigning another one takes effect.
        preprocessing: `defense` as a `Preprocessing`.
        model: The network that gets the defended frames, as `preprocessing.around` returns it. Assigning
            another network applies `around` to it.
    """

    defense: nn.Module
    preprocessing: Preprocessing
    model: FlowModel
    _network: FlowModel

    def __init__(self, model: nn.Module, defense: nn.Module):
        super().__init__()
        self._assemble_model(model, defense)

    def _assemble_model(self, model: nn.Module, defense: nn.Module) -> None:
        network = as_flow_model(model)
        preprocessing = as_preprocessing(defense)
        self.preprocessing = preprocessing
        super().__setattr__("model", preprocessing.around(network))
        vars(self).update(defense=defense, _network=network)  # not registered a second time as submodules
        self.caveats = self.model.caveats
        self.has_gradient = self.model.has_gradient

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "defense":
            self._assemble_model(self._network, value)
        elif name == "model":
            self._assemble_model(value, self.defense)
        else:
            super().__setattr__(name, value)

    @overridable_property
    def name(self) -> str:
        return f"{self.model.name} behind {self.preprocessing.format_settings()}"

    @overridable_property
    def is_no_op(self) -> bool:
        return self.model.is_no_op and self.preprocessing.preserves_frames

    @torch.no_grad()
    def suspected(self, frames: Tensor) -> Tensor:
        marked = self.preprocessing.maps(frames)["marked"]
        inner_marks = self.model.suspected(self.preprocessing(frames))
        return marked if inner_marks is None else marked.maximum(inner_marks)

    def check_input(self, frames: Tensor, *, gradient: bool) -> None:
        self.model.check_input(frames, gradient=gradient)

    def estimate_flow(self, frame1: Tensor, frame2: Tensor) -> Tensor:
        return self.model.compute_flow(*self.defend_frames(frame1, frame2))

    def defend_frames(self, frame1: Tensor, frame2: Tensor) -> tuple[Tensor, Tensor]:
        """Return what the network gets for (B,3,H,W) `frame1` and `frame2`."""
        if not uses_bpda.get():
            return self.preprocessing.pair(frame1, frame2)
        with torch.no_grad():
            defended1, defended2 = self.preprocessing.pair(frame1.detach(), frame2.detach())
        return add_identity_gradient(defended1, frame1), add_identity_gradient(defended2, frame2)
