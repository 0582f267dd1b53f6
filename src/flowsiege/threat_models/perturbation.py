"""The Lp-bounded threat models, which may change every pixel."""

from collections.abc import Callable, Iterable, Sequence
from typing import Literal, Self

import numpy as np
import torch
from torch import Tensor, nn

from flowsiege.structures.attacked_batch import AttackedBatch
from flowsiege.structures.batch import Batch
from flowsiege.threat_models.base import ThreatModel
from flowsiege.transforms.base import Parameters, TransformLike

Norm = Literal["linf", "l2"]
Frames = Literal["both", "first", "second", "shared"]

# For each frame, the index of the variable that is added to it.
VARIABLE_INDICES: dict[Frames, tuple[int | None, int | None]] = {
    "both": (0, 1),
    "first": (0, None),
    "second": (None, 0),
    "shared": (0, 0),
}


class PerturbationThreatModel(ThreatModel):
    """One additive perturbation per instance, each within its own bound.

    Args:
        initial: One (K,3,H,W) perturbation for each frame that changes; one in all for `shared`.
        epsilon: The bound, or (K,) bounds, on the scale of [0,1].
        norm: `linf`; or `l2`, the root mean square over the frames that change.
        frames: Which frames change.
        pairs: The K pairs that the instances belong to. Default: a perturbation is for any pair.
        frame_transforms: As in `ThreatModel`.
    """

    def __init__(
        self,
        initial: Sequence[Tensor],
        epsilon: float | Tensor,
        *,
        norm: Norm = "linf",
        frames: Frames = "both",
        pairs: Batch | None = None,
        frame_transforms: Iterable[TransformLike] = (),
    ):
        super().__init__(len(initial[0]), frame_transforms)
        self.norm, self.variable_indices = norm, VARIABLE_INDICES[frames]
        self.epsilon = torch.as_tensor(epsilon).to(initial[0]).expand(self.instance_count)
        self.variables = nn.ParameterList(perturbation.detach().clone() for perturbation in initial)
        radius = self.epsilon.view(-1, 1, 1, 1) if norm == "linf" else initial[0].new_ones(())
        self.bounds = [(-radius, radius)] * len(initial)
        # Where a variable belongs to one known frame, its bounds also keep that frame in [0,1].
        self.clean_frames: list[Tensor] = []
        if pairs is not None and frames != "shared":
            indexed_frames = zip((pairs.frame1, pairs.frame2), self.variable_indices, strict=True)
            self.clean_frames = [frame for frame, index in indexed_frames if index is not None]
            self.bounds = [
                (-frame.clamp(min=0).minimum(radius), (1 - frame).clamp(min=0).minimum(radius))
                for frame in self.clean_frames
            ]
        PerturbationThreatModel.project_(self)

    def _apply(self, function: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Move the bounds with the variables. As buffers they would be written to every checkpoint."""
        self.epsilon, self.clean_frames = function(self.epsilon), list(map(function, self.clean_frames))
        self.bounds = [(function(low), function(high)) for low, high in self.bounds]
        return super()._apply(function, recurse)

    def compute_perturbations(self) -> list[Tensor]:
        """Return one (K,3,H,W) perturbation for each variable."""
        return list(self.variables)

    def stack_perturbations(self) -> Tensor:
        """Return (K,2,3,H,W): what is added to each frame, detached."""
        perturbations = [perturbation.detach() for perturbation in self.compute_perturbations()]
        zeros = torch.zeros_like(perturbations[0])
        return torch.stack([zeros if n is None else perturbations[n] for n in self.variable_indices], 1)

    def forward(self, batch: Batch, parameters: Parameters) -> AttackedBatch:
        perturbations, frames = self.compute_perturbations(), [batch.frame1, batch.frame2]
        for position, index in enumerate(self.variable_indices):
            if index is not None:
                by_instance = frames[position].unflatten(0, (self.instance_count, -1))
                perturbed = (by_instance + perturbations[index][:, None]).flatten(0, 1)
                frames[position] = perturbed if self.clean_frames else perturbed.clamp(0, 1)
        return AttackedBatch(frames[0], frames[1])

    @torch.no_grad()
    def project_(self) -> None:
        for variable, (low, high) in zip(self.variables, self.bounds, strict=True):
            variable.clamp_(low, high)
        if self.norm == "l2":
            norms = compute_mean_square(list(self.variables)).sqrt().clamp(min=1e-30)
            for variable in self.variables:
                variable.mul_((self.epsilon / norms).clamp(max=1).view(-1, 1, 1, 1))


class PenalizedPerturbationThreatModel(PerturbationThreatModel):
    """PCFA's threat model: the L2 bound is a penalty, so that L-BFGS meets no projection.

    Args:
        start: Gives the initial perturbations, the bound, the pairs and the frame transforms.
        pairs: The pairs of `start`.
        frames: Which frames change.
        weight: The weight of the penalty.
        uses_tanh: Whether the variables are the frames' colors before a tanh, and not perturbations.
    """

    def __init__(
        self, start: PerturbationThreatModel, pairs: Batch, frames: Frames, weight: float, uses_tanh: bool
    ):
        super().__init__(list(start.variables), start.epsilon, norm="l2", frames=frames, pairs=pairs)
        self.weight, self.uses_tanh, self.frame_transforms = weight, uses_tanh, start.frame_transforms
        if uses_tanh:
            colors = [frame + v.detach() for frame, v in zip(self.clean_frames, self.variables, strict=True)]
            squashed = ((2 * color.clamp(0, 1) - 1) * (1 - 1e-6) for color in colors)
            self.variables = nn.ParameterList(values.atanh().contiguous() for values in squashed)

    def compute_perturbations(self) -> list[Tensor]:
        if self.uses_tanh:
            return [
                (v.tanh() + 1) / 2 - frame for v, frame in zip(self.variables, self.clean_frames, strict=True)
            ]
        return [v.clamp(low, high) for v, (low, high) in zip(self.variables, self.bounds, strict=True)]

    def compute_regularization(self) -> Tensor:
        return self.weight * (compute_mean_square(self.compute_perturbations()) - self.epsilon**2).relu()

    def project_(self) -> None:
        """Do nothing: the penalty stands in for the bound."""


def compute_mean_square(perturbations: Sequence[Tensor]) -> Tensor:
    """Return each instance's mean square, (K,).

    Args:
        perturbations: One (K,3,H,W) tensor for each frame that changes.
    """
    return torch.stack([perturbation.square().mean((1, 2, 3)) for perturbation in perturbations]).mean(0)


def sample_uniform_noise(
    generators: Sequence[np.random.Generator],
    like: Tensor,
    epsilon: float | Tensor,
    norm: Norm,
    frames: Frames,
) -> list[Tensor]:
    """Return uniform noise that fills the bound: one (K,3,H,W) tensor for each variable.

    Args:
        generators: One for each of the K instances.
        like: Frames that give the size, the dtype and the device.
        epsilon: The bound, or (K,) bounds, on the scale of [0,1].
        norm: Of that bound.
        frames: Which frames change.
    """
    shape = 2 if frames == "both" else 1, *like.shape[1:]
    values = torch.from_numpy(
        np.stack([generator.random(shape, dtype="float32") for generator in generators], 1)
    )
    radius = torch.as_tensor(epsilon).to(like).view(-1, 1, 1, 1) * (1 if norm == "linf" else 3**0.5)
    return list(values.to(like).mul_(2 * radius).sub_(radius))
