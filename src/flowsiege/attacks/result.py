"""`AttackResult`: what every attack returns."""

from dataclasses import dataclass

from torch import Tensor

from flowsiege.structures.threats import FixedPose
from flowsiege.threat_models.base import ThreatModel


@dataclass(frozen=True)
class AttackResult:
    """An attack fills the fields that apply to it. The tensors are detached.

    Attributes:
        frame1: Of an attack on given pairs: (B,3,H,W) RGB in [0,1].
        frame2: Likewise.
        mask: (B,H,W) bool: the pixels of those frames whose flow counts. None: all.
        patch: Of a patch attack: (4,h,w) RGBA in [0,1], or (K,4,h,w) for K instances.
        pose: Of a patch at a chosen pose: its `position` and `shift`; for K instances, a list.
        perturbation: Of a universal attack: (2,3,H,W), added to the two frames.
        threat_model: Of an attack that was trained on a dataset: it applies the attack to other pairs.
            Instances with different poses have none.
        losses: (steps,K): each instance's loss before each update.
        is_targeted: Whether it minimized a target distance or a custom loss, and so not the deviation.
    """

    frame1: Tensor | None = None
    frame2: Tensor | None = None
    mask: Tensor | None = None
    patch: Tensor | None = None
    perturbation: Tensor | None = None
    threat_model: ThreatModel | None = None
    losses: Tensor | None = None
    is_targeted: bool = False
    pose: FixedPose | list[FixedPose] | None = None
