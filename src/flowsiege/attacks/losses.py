"""What an attack minimizes. A loss maps (N,2,H,W) flow and `FlowInputs` to (N,) values."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from flowsiege.errors import create_unknown_name_error
from flowsiege.metrics.pixelwise import (
    compute_cosine,
    compute_endpoint_error,
    compute_masked_mean,
    compute_squared_error,
)
from flowsiege.structures.flow_inputs import FlowFunction, FlowInputs

LOG_FLOOR = 1e-3  # pixels

Distance = Callable[[Tensor, Tensor], Tensor]  # two flows -> (N,H,W)


@dataclass(frozen=True)
class DistanceLoss:
    """The mean distance to the target or, without a target, the negated distance to the reference.

    Attributes:
        distance: Maps two (N,2,H,W) flows to (N,H,W).
        uses_ground_truth: Whether the reference is the ground truth, for pairs that have any. Otherwise it is
            the clean flow.
        is_weighted: Whether to favor the pixels that have far to go, as CosPGD does.
        is_logarithmic: Whether relative gains count alike, so that a few fragile pairs cannot steer a batch.
    """

    distance: Distance
    uses_ground_truth: bool = False
    is_weighted: bool = False
    is_logarithmic: bool = False

    def __call__(self, flow: Tensor, inputs: FlowInputs) -> Tensor:
        reference, mask = self._select_reference(inputs)
        distances = self.distance(flow, reference)
        if self.is_weighted:
            similarity = compute_cosine(flow.detach().softmax(1), reference.softmax(1))
            # Rounding can take the cosine above 1, and a negative weight would reverse the gradient.
            distances = distances * (similarity if inputs.target is None else (1 - similarity).clamp(min=0))
        values = compute_masked_mean(distances, mask)
        if self.is_logarithmic:
            values = (values + LOG_FLOOR).log()
        return -values if inputs.target is None else values

    def _select_reference(self, inputs: FlowInputs) -> tuple[Tensor, Tensor]:
        if inputs.target is not None:
            return inputs.target, inputs.mask
        if not self.uses_ground_truth or inputs.ground_truth is None or inputs.valid is None:
            return inputs.clean_flow, inputs.mask
        is_unlabeled = ~inputs.valid.flatten(1).any(1)[:, None, None]
        reference = torch.where(is_unlabeled[:, None], inputs.clean_flow, inputs.ground_truth)
        return reference, inputs.mask & (inputs.valid | is_unlabeled)


LOSSES = {
    "cosine": DistanceLoss(lambda flow, reference: 1 - compute_cosine(flow, reference)),
    "endpoint": DistanceLoss(compute_endpoint_error),
    "squared": DistanceLoss(compute_squared_error),
    "log-endpoint": DistanceLoss(compute_endpoint_error, is_logarithmic=True),
    "l2": DistanceLoss(compute_endpoint_error),
    "l1": DistanceLoss(lambda flow, reference: (flow - reference).abs().sum(1)),
}


def is_custom_loss(loss: object) -> bool:
    """Return whether `loss` is given, and is not a key of `LOSSES`."""
    return loss is not None and not (isinstance(loss, str) and loss in LOSSES)


def resolve_loss(loss: str | FlowFunction) -> FlowFunction:
    """Return a loss as a function.

    Args:
        loss: A key of `LOSSES`, or such a function.
    """
    if callable(loss):
        return loss
    if loss not in LOSSES:
        raise create_unknown_name_error("loss", str(loss), LOSSES)
    return LOSSES[loss]
