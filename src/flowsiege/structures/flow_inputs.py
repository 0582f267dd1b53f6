"""`FlowInputs`: what a loss or metric gets beside the flow."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from flowsiege.structures.camera import CameraGeometry


@dataclass(frozen=True)
class FlowInputs:
    """The second argument of every loss and metric. Flows are (N,2,H,W), in pixels.

    Attributes:
        clean_flow: The same model's flow without the attack.
        mask: (N,H,W) bool: the pixels that count.
        ground_truth: Zero where not `valid`; None if the pairs have none.
        valid: (N,H,W) bool: where `ground_truth` is known.
        target: The flow that a targeted attack aims at, or None.
        camera: The geometry of a single pair, if it is known.
    """

    clean_flow: Tensor
    mask: Tensor
    ground_truth: Tensor | None = None
    valid: Tensor | None = None
    target: Tensor | None = None
    camera: CameraGeometry | None = None

    def clone(self) -> "FlowInputs":
        """Return a copy of every tensor, for code that may work in place."""
        tensors: dict[str, Any] = {k: v.clone() for k, v in vars(self).items() if isinstance(v, Tensor)}
        return replace(self, **tensors)


FlowFunction = Callable[[Tensor, FlowInputs], Tensor]  # a loss or a metric: one value per sample, (N,)
