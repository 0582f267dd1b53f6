"""`AttackedBatch`: what a threat model makes of a batch."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class AttackedBatch:
    """Attacked frames, and which of their pixels matter.

    Attributes:
        frame1: (N,3,H,W) RGB in [0,1].
        frame2: Likewise.
        mask: (N,H,W) bool: the pixels whose flow counts, such as those outside a patch. None: all.
        footprint: (N,H,W) bool: the pixels that the threat can change, in either frame. None: all.
        patch_flow: (N,2,H,W) in pixels: the true flow outside `mask`. None: zero.
        reference: The two clean frames after the same frame transforms, if there are any.
    """

    frame1: Tensor
    frame2: Tensor
    mask: Tensor | None = None
    footprint: Tensor | None = None
    patch_flow: Tensor | None = None
    reference: tuple[Tensor, Tensor] | None = None
