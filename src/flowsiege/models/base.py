"""`FlowModel`: the interface of every network."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flowsiege._utils.custom_code import has_hooks
from flowsiege._utils.memory import require_memory
from flowsiege.ops.geometry import divide_rounding_up
from flowsiege.structures.batch import check_frames
from flowsiege.structures.box import Box
from flowsiege.structures.diagnostic import Diagnostic


class FlowModel(nn.Module):
    """Maps two (B,3,H,W) RGB frames in [0,1] to (B,2,H,W) flow in pixels.

    A subclass implements `estimate_flow`, and declares the sizes that it needs.
    """

    name = "network"
    size_multiple = 1
    smallest_side = 1
    has_gradient = True
    # Whether this is a defense that was found to be a no-op on its network.
    is_no_op = False
    # The signatures of the pairs that `flowsiege train` trained it on.
    trained_on: frozenset[str] = frozenset()
    # Measured peak memory per input pixel, without and with a gradient.
    bytes_per_pixel = (0, 0)
    # The receptive field in pixels before the frames are compared, where that is defined.
    receptive_field: int | None = None
    # The layers just before and after the frames are compared, if there are any.
    matching: tuple[str, str] | None = None

    def __init__(self) -> None:
        super().__init__()
        self.caveats: list[Diagnostic] = []  # repeated in the diagnostics of every result

    def estimate_flow(self, frame1: Tensor, frame2: Tensor) -> Tensor:
        """Return the (B,2,H,W) flow of (B,3,H,W) `frame1` and `frame2`, which are already padded."""
        raise NotImplementedError

    def compute_predictions(self, frame1: Tensor, frame2: Tensor) -> list[Tensor]:
        """Return each supervised flow of padded `frame1` and `frame2` in pixels, the final one last."""
        return [self.estimate_flow(frame1, frame2)]

    def forward(self, frame1: Tensor, frame2: Tensor) -> Tensor:
        """Return the (B,2,H,W) flow from the first frame to the second, as x and y in pixels.

        Args:
            frame1: (B,3,H,W) RGB in [0,1], of any size.
            frame2: Likewise.
        """
        check_frames(frame1, frame2)
        self.check_input(
            frame1,
            gradient=torch.is_grad_enabled() and (frame1.requires_grad or frame2.requires_grad),
        )
        dtype = next(self.parameters(), frame1).dtype
        return self._estimate_padded(frame1.to(dtype), frame2.to(dtype))

    def compute_flow(self, frame1: Tensor, frame2: Tensor) -> Tensor:
        """Return `forward(frame1, frame2)` without the input checks, which synchronize with a GPU."""
        if self.intercepts_calls:
            return self(frame1, frame2)
        return self._estimate_padded(frame1, frame2)

    @property
    def intercepts_calls(self) -> bool:
        """Whether a hook or another `forward` makes calling the model differ from `estimate_flow`."""
        has_other_forward = getattr(self.forward, "__func__", None) is not FlowModel.forward
        return bool(self._forward_pre_hooks) or has_hooks(self) or has_other_forward

    def _estimate_padded(self, frame1: Tensor, frame2: Tensor) -> Tensor:
        flow = self.estimate_flow(self.pad_frames(frame1), self.pad_frames(frame2))
        return flow[self.get_unpadded_box(frame1).slices]

    def suspected(self, frames: Tensor) -> Tensor | None:
        """Return (B,1,H,W) in [0,1]: where a defense detects a patch in (B,3,H,W) `frames`, or None."""
        return None

    def check_input(self, frames: Tensor, *, gradient: bool) -> None:
        """Raise `InputError` if a pass on (B,3,H,W) `frames`, with or without `gradient`, would fail."""
        require_memory(self.bytes_per_pixel[gradient], frames, self.name)

    def get_unpadded_box(self, frames: Tensor) -> Box:
        """Return the centered box that `frames` occupy in `pad_frames(frames)`."""
        height, width = frames.shape[-2:]
        top, left = self._compute_padding(height) // 2, self._compute_padding(width) // 2
        return Box(top, left, top + height, left + width)

    def pad_frames(self, frames: Tensor) -> Tensor:
        """Pad (B,3,H,W) `frames` by replication to `size_multiple` and `smallest_side`."""
        rows, columns = (self._compute_padding(side) for side in frames.shape[-2:])
        if not rows and not columns:
            return frames
        top, left = self.get_unpadded_box(frames)[:2]
        return F.pad(frames, (left, columns - left, top, rows - top), mode="replicate")

    def _compute_padding(self, side: int) -> int:
        min_side = max(side, self.smallest_side)
        return divide_rounding_up(min_side, self.size_multiple) * self.size_multiple - side
