"""What a patch is trained against, and how candidates are compared."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from flowsiege._utils.seeding import create_generator
from flowsiege.attacks.losses import LOSSES
from flowsiege.attacks.objective import Objective, Target
from flowsiege.attacks.pose_choice import PoseChoice
from flowsiege.backends.dispatch import cache_forward
from flowsiege.datasets.prefetch import prefetch_items
from flowsiege.datasets.sampling import RandomCropSampler
from flowsiege.models.base import FlowModel
from flowsiege.structures.flow_inputs import FlowFunction
from flowsiege.structures.threats import FixedPose, PlacedPatch
from flowsiege.threat_models.base import render_attack, sample_batch_parameters
from flowsiege.threat_models.patch import PatchThreatModel
from flowsiege.threat_models.placement import PatchPlacement
from flowsiege.transforms.base import TransformLike
from flowsiege.transforms.shapes import Area

NONFINITE_LOSS = 1e6


@dataclass(frozen=True)
class PatchProblem:
    """What a patch is trained against.

    Attributes:
        model: The attacked model.
        alpha: (1,h,w): the patch's shape.
        device: The model's.
        placement: Where the patch lies.
        target: As in `Objective`, and likewise `mask`.
        frame_transforms: As in `ThreatModel`.
        pose_choice: What the attacker chooses of a fixed pose. Default: the poses are those of `placement`.
    """

    model: FlowModel
    alpha: Tensor
    device: torch.device
    placement: PatchPlacement = field(default_factory=PatchPlacement)
    target: Target | None = None
    mask: Area | None = None
    frame_transforms: Sequence[TransformLike] = ()
    pose_choice: PoseChoice | None = None

    @property
    def size(self) -> tuple[int, int]:
        """The patch's height and width in pixels."""
        return self.alpha.shape[1], self.alpha.shape[2]

    @property
    def is_anchored(self) -> bool:
        """Whether it refers to positions in the frame, so that a crop would change its meaning."""
        position = self.pose_choice.position if self.pose_choice else self.placement.pose
        has_position = self.placement.region is not None or position is not None
        return has_position or Objective(target=self.target, mask=self.mask).is_anchored

    def add_alpha(self, colors: Tensor) -> Tensor:
        """Return the (4,h,w) patch of (3,h,w) `colors`, on the model's device."""
        return torch.cat([colors.to(self.device), self.alpha.to(self.device)])

    def create_threat_model(
        self, patches: Tensor, pose: FixedPose | None = None, **options: Any
    ) -> PatchThreatModel:
        """Return the threat model of patches, on the model's device.

        Args:
            patches: (K,4,h,w).
            pose: Of all of them. Default: the poses of `placement`.
            **options: Those of `PatchThreatModel`.
        """
        threat_model = PatchThreatModel(
            patches,
            placement=self.placement.fix_pose(pose),
            frame_transforms=self.frame_transforms,
            **options,
        )
        return threat_model.to(self.device)

    @torch.no_grad()
    def score_candidates(
        self,
        loss: str | FlowFunction,
        sampler: RandomCropSampler,
        patches: Sequence[PlacedPatch],
        crops: range,
    ) -> list[float]:
        """Return each patch's score at equal draws, on crops that no update has seen; higher is better.

        Args:
            loss: The recipe's. The score is the negated value of a function, or else the mean log deviation.
            sampler: The source of the crops.
            patches: The candidates.
            crops: The indices of the crops.
        """
        objective = Objective(loss if callable(loss) else LOSSES["log-endpoint"], self.target, self.mask)
        threat_models = [self.create_threat_model(patch[None], pose) for patch, pose in patches]
        totals = torch.zeros(len(patches), device=self.device)
        batches = prefetch_items(partial(sampler.sample_batch, "validation"), crops)
        for crop, clean in zip(crops, batches, strict=True):
            cached = cache_forward(self.model, clean.to(self.device))
            for index, threat_model in enumerate(threat_models):
                generators = [create_generator(sampler.seed, "validation pose", crop)] * len(clean)
                parameters = sample_batch_parameters(threat_model, generators, cached.clean)
                losses = objective.compute_losses(
                    cached, render_attack(threat_model, cached.clean, parameters)
                )
                totals[index] -= losses.mean().nan_to_num(NONFINITE_LOSS, NONFINITE_LOSS, NONFINITE_LOSS)
        return (totals / len(crops)).tolist()
