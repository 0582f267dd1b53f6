"""`Metric`: a function of the flow, with what a table needs to know of it."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from flowsiege._utils.custom_code import convert_exceptions
from flowsiege.errors import InputError
from flowsiege.structures.flow_inputs import FlowFunction, FlowInputs

Reduction = Literal["mean", "pooled", "max"]
Requirement = Literal["ground_truth", "target", "partial_mask"]


@dataclass(frozen=True)
class Metric:
    """Callable as `metric(flow, inputs)`, which returns one value per sample.

    Attributes:
        name: Its key in a result's rows and samples.
        function: Maps (N,2,H,W) flow in pixels and `FlowInputs` to (N,) values.
        unit: Shown beside its name, as in "px".
        higher_is_better: Which direction is better for the network.
        reduction: Over pairs: the `mean`; `pooled`, which weights a pair by its pixels; or the `max`.
        requires: It is omitted without `ground_truth`, without a `target`, or without a `partial_mask`, which
            an attack that covers pixels gives.
    """

    name: str
    function: FlowFunction
    unit: str = ""
    higher_is_better: bool = False
    reduction: Reduction = "mean"
    requires: tuple[Requirement, ...] = ()

    def __call__(self, flow: Tensor, inputs: FlowInputs) -> Tensor:
        with convert_exceptions(f"The metric {self.name} failed"):
            values = self.function(flow, inputs)
        if not isinstance(values, Tensor) or values.shape != (len(flow),):
            found = f"shape {tuple(values.shape)}" if isinstance(values, Tensor) else type(values).__name__
            raise InputError(
                f"The metric {self.name} must return one value per sample, of shape ({len(flow)},), "
                f"got {found}."
            )
        return values
