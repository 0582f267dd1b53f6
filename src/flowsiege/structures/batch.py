"""`Batch`: frame pairs as every layer above `io` sees them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from flowsiege.errors import InputError
from flowsiege.structures.camera import CameraGeometry

# Interpolation and color conversions overshoot a little; frames in 0-255 or [-1,1] do so by far.
RANGE_SLACK = 0.25


@dataclass(frozen=True)
class Batch:
    """Frame pairs of one size.

    Attributes:
        frame1: (B,3,H,W) RGB in [0,1].
        frame2: Likewise.
        ids: One for each pair.
        truth: (B,2,H,W) ground truth in pixels, zero where not `valid`.
        valid: (B,H,W) bool: where `truth` is known.
        camera: The geometry of a single pair, if it is known.
    """

    frame1: Tensor
    frame2: Tensor
    ids: tuple[str, ...] = ()
    truth: Tensor | None = None
    valid: Tensor | None = None
    camera: CameraGeometry | None = None

    def __len__(self) -> int:
        return len(self.frame1)

    @property
    def size(self) -> tuple[int, int]:
        """Height and width in pixels."""
        return self.frame1.shape[-2], self.frame1.shape[-1]

    @property
    def labels(self) -> tuple[Tensor, Tensor]:
        """`truth` and `valid`; raises InputError if there is no ground truth."""
        if self.truth is None or self.valid is None:
            raise InputError(f"Pair {', '.join(self.ids)} has no ground truth. Give a labeled dataset.")
        return self.truth, self.valid

    def to(self, device: torch.device) -> "Batch":
        """Return the batch with its tensors on `device`."""
        return self.map_tensors(lambda tensor: tensor.to(device))

    def map_tensors(self, function: Callable[[Tensor], Tensor], **fields: Any) -> "Batch":
        """Return a batch with `function` applied to each tensor, and with other `fields` replaced."""
        changed: dict[str, Any] = {k: function(v) for k, v in vars(self).items() if isinstance(v, Tensor)}
        return replace(self, **changed, **fields)

    def split_pairs(self) -> list["Batch"]:
        """Split into batches of one."""
        tensors = {k: v.split(1) for k, v in vars(self).items() if isinstance(v, Tensor)}
        return [
            replace(self, ids=self.ids[n : n + 1], **{k: v[n] for k, v in tensors.items()})
            for n in range(len(self))
        ]

    def repeat_pair(self, count: int) -> "Batch":
        """Return a view in which the one pair of this batch appears `count` times."""
        return self.map_tensors(lambda tensor: tensor.expand(count, *tensor.shape[1:]), ids=self.ids * count)

    @staticmethod
    def concatenate_batches(batches: Sequence["Batch"]) -> "Batch":
        """Concatenate `batches` of one size; the ground truth is kept if all have it."""
        if len(batches) == 1:
            return batches[0]
        columns = {k: [vars(b)[k] for b in batches] for k in ("frame1", "frame2", "truth", "valid")}
        tensors = {k: torch.cat(v) for k, v in columns.items() if all(t is not None for t in v)}
        return Batch(ids=tuple(name for batch in batches for name in batch.ids), camera=None, **tensors)


def check_frames(*frames: Tensor) -> None:
    """Raise InputError unless all `frames` are equally shaped (B,3,H,W) floats in [0,1]."""
    for frame in frames:
        if not isinstance(frame, Tensor):
            raise InputError(f"Frames must be torch tensors, not {type(frame).__name__}.")
        shape = tuple(frame.shape)
        if frame.ndim != 4 or shape[1] != 3 or not frame.numel():
            hint = ""
            if shape[-1:] == (3,):
                hint = " They are in HWC order: use .movedim(-1, -3)."
            if frame.ndim == 3:
                hint += " Add a batch axis with [None]."
            raise InputError(f"Frames must have shape (B,3,H,W), not {shape}.{hint}")
        if shape != frames[0].shape:
            raise InputError(f"The frames differ in shape: {tuple(frames[0].shape)} and {shape}.")
        if not frame.is_floating_point():
            raise InputError(f"Frames must be floats in [0,1], not {frame.dtype} in 0-255: divide by 255.")
        low, high = torch.stack([frame.detach().amin(), frame.detach().amax()]).tolist()
        if not -float("inf") < low <= high < float("inf"):
            raise InputError("The frames hold NaN or infinity. Give finite values in [0,1].")
        if low < -RANGE_SLACK or high > 1 + RANGE_SLACK:
            hint = "If that is 0-255, divide by 255." if low >= 0 else "Remove the normalization."
            raise InputError(f"Frames must be in [0,1], but span {low:.3g} to {high:.3g}. {hint}")
