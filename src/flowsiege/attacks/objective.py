"""What an attack aims at: a loss, a target flow, and the pixels that count."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor

from flowsiege._utils.custom_code import convert_exceptions
from flowsiege.attacks.losses import LOSSES, DistanceLoss
from flowsiege.backends import CachedForward
from flowsiege.errors import InputError
from flowsiege.structures.attacked_batch import AttackedBatch
from flowsiege.structures.batch import Batch
from flowsiege.structures.flow_inputs import FlowFunction, FlowInputs
from flowsiege.transforms.shapes import Area, create_area_mask

Target = Literal["zero", "negated"] | Tensor | Callable[[Batch], Tensor]


@dataclass(frozen=True)
class Objective:
    """The part of an attack that is independent of the threat model.

    Attributes:
        loss: Minimized; maps flow and `FlowInputs` to one value per sample.
        target: `zero`, the `negated` clean flow, or (2,H,W) or (N,2,H,W) flow with NaN where it is free;
            or a function from the clean batch to such flow.
        mask: The pixels that count: (H,W) or (N,H,W), or top, left, bottom and right. Default: all.
    """

    loss: FlowFunction = LOSSES["log-endpoint"]
    target: Target | None = None
    mask: Area | None = None
    _masks: dict[object, Tensor] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        target = self.target
        if isinstance(target, Tensor):
            is_valid = target.ndim in (3, 4) and target.shape[-3] == 2
        elif isinstance(target, str):
            is_valid = target in ("zero", "negated")
        else:
            is_valid = target is None or callable(target)
        if not is_valid:
            found = f"shape {tuple(target.shape)}" if isinstance(target, Tensor) else repr(target)
            raise InputError(f"target must be 'zero', 'negated' or flow of shape (2,H,W), got {found}.")

    @property
    def is_targeted(self) -> bool:
        """Whether it has a target or a custom loss, and so does not maximize a distance to a reference."""
        return self.target is not None or not isinstance(self.loss, DistanceLoss)

    @property
    def is_anchored(self) -> bool:
        """Whether it refers to positions in the frame, so that a random crop would change its meaning."""
        return self.mask is not None or not isinstance(self.target, str | None)

    def build_inputs(self, cached: CachedForward, attacked: AttackedBatch) -> FlowInputs:
        """Return the inputs without a target for `attacked`, whose N samples repeat the pairs of `cached`.

        For an ensemble of M networks, every tensor has the M * N rows of its flow.
        """
        clean, sample_count = cached.clean, len(attacked.frame1)
        member_count = len(cached.clean_flow) // len(clean)
        if attacked.reference:
            with torch.no_grad():
                clean_flow = cached(*attacked.reference)
        else:
            by_member = cached.clean_flow.unflatten(0, (member_count, 1, -1))
            clean_flow = by_member.expand(-1, sample_count // len(clean), -1, -1, -1, -1).flatten(0, 2)
        mask = torch.ones_like(clean_flow[:, 0], dtype=torch.bool)
        for other in attacked.mask, self._get_mask(clean):
            if other is not None:
                mask = mask & _repeat_rows(other.bool().reshape(-1, *clean.size), len(mask))
        if clean.truth is None or clean.valid is None:
            return FlowInputs(clean_flow, mask, camera=clean.camera)
        ground_truth, valid = (_repeat_rows(tensor, len(mask)) for tensor in (clean.truth, clean.valid))
        return FlowInputs(clean_flow, mask, ground_truth, valid, camera=clean.camera)

    def add_target(self, inputs: FlowInputs, clean: Batch) -> FlowInputs:
        """Return `inputs` with the target for the pairs `clean`; its free pixels leave the mask."""
        clean_flow = inputs.clean_flow
        if self.target is None:
            return inputs
        if isinstance(self.target, str):
            return replace(
                inputs, target=-clean_flow if self.target == "negated" else torch.zeros_like(clean_flow)
            )
        target = self.target(clean) if callable(self.target) else self.target
        if target.shape[-2:] != clean_flow.shape[-2:]:
            raise InputError(
                f"target has shape {tuple(target.shape)}, but the flow has {tuple(clean_flow.shape[1:])}."
            )
        target = _repeat_rows(target.to(clean_flow).reshape(-1, *clean_flow.shape[1:]), len(clean_flow))
        return replace(inputs, target=target.nan_to_num(0, 0, 0), mask=inputs.mask & target.isfinite().all(1))

    def _get_mask(self, clean: Batch) -> Tensor | None:
        key = clean.size, clean.frame1.device
        if self.mask is not None and key not in self._masks:
            self._masks[key] = create_area_mask(self.mask, clean.size, "mask").to(clean.frame1.device)
        return self._masks.get(key)

    def compute_losses(self, cached: CachedForward, attacked: AttackedBatch) -> Tensor:
        """Run the model of `cached` on `attacked`, and return the (N,) losses; of an ensemble, their mean."""
        flow = cached(attacked.frame1, attacked.frame2, attacked.footprint)
        inputs = self.add_target(self.build_inputs(cached, attacked), cached.clean)
        return compute_loss(self.loss, flow, inputs).view(-1, len(attacked.frame1)).mean(0)


def compute_loss(loss: FlowFunction, flow: Tensor, inputs: FlowInputs) -> Tensor:
    """Return the (N,) values of a loss, or raise InputError if it fails or returns another shape.

    Args:
        loss: The function to call.
        flow: (N,2,H,W) in pixels.
        inputs: Its second argument.
    """
    with convert_exceptions("The loss failed"):
        losses = loss(flow, inputs) if isinstance(loss, DistanceLoss) else loss(flow.clone(), inputs.clone())
    if not isinstance(losses, Tensor) or losses.shape != (len(flow),):
        found = f"shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else type(losses).__name__
        raise InputError(f"loss must return one value per sample, of shape ({len(flow)},), got {found}.")
    return losses


def _repeat_rows(tensor: Tensor, row_count: int) -> Tensor:
    if row_count % len(tensor):
        raise InputError(f"A mask or target for {len(tensor)} pairs does not fit a batch of {row_count}.")
    return tensor.expand(row_count // len(tensor), *tensor.shape).flatten(0, 1)
