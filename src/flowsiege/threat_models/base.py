"""The contract of a threat model: what an attacker may change."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from flowsiege.errors import InputError
from flowsiege.structures.attacked_batch import AttackedBatch
from flowsiege.structures.batch import Batch
from flowsiege.transforms.base import Compose, Parameters, TransformLike


class ThreatModel(nn.Module):
    """The attacker's variables, as `nn.Parameter`s, and how they change a batch.

    Every variable has a leading axis of `instance_count` independent instances. A batch of N samples is
    split evenly among them, in order. A subclass writes `forward`, and any other method that it needs.

    Args:
        instance_count: The length of that axis.
        frame_transforms: Applied after `forward` to the attacked frames, and to the clean reference.
    """

    def __init__(self, instance_count: int = 1, frame_transforms: Iterable[TransformLike] = ()):
        super().__init__()
        self.instance_count = instance_count
        self.frame_transforms = Compose(frame_transforms, "frame_transform")

    def sample_parameters(self, generator: np.random.Generator, batch: Batch) -> Parameters:
        """Return what the attacker does not control, such as a pose, as CPU tensors of leading length 1.

        Args:
            generator: The only source of randomness.
            batch: The one pair.
        """
        return {}

    def sample_evaluation_parameters(
        self, generator: np.random.Generator, batch: Batch, count: int
    ) -> list[Parameters]:
        """Return several draws of `sample_parameters`. A subclass may stratify them.

        Args:
            generator: The only source of randomness.
            batch: The one pair.
            count: The number of draws.
        """
        return [self.sample_parameters(generator, batch) for _ in range(count)]

    def forward(self, batch: Batch, parameters: Parameters) -> AttackedBatch:
        """Return the attacked frames, without randomness and without reading a value to the host.

        Args:
            batch: N clean pairs.
            parameters: What `sample_parameters` returned, concatenated over the N pairs.
        """
        raise NotImplementedError

    def project_(self) -> None:
        """Bring the variables back into the allowed set, in place. It is called without gradients."""

    def compute_regularization(self) -> Tensor | None:
        """Return an (instance_count,) term of the loss that depends on the variables alone, or None."""
        return None

    def randomize_(self, generator: np.random.Generator) -> None:
        """Make this the noise control: shuffle the values of each variable, and project them.

        That keeps their magnitudes and destroys their structure. It is called without gradients.

        Args:
            generator: The only source of randomness.
        """
        for variable in self.list_variables():
            order = torch.from_numpy(generator.permutation(variable.numel())).to(variable.device)
            variable.copy_(variable.flatten()[order].view_as(variable))
        self.project_()

    def get_instance(self, index: int) -> "ThreatModel":
        """Return the threat model that draws the parameters of the instance `index`."""
        return self

    def find_max_magnitudes(self, gradients: Sequence[Tensor]) -> Tensor:
        """Return (instance_count,): the largest magnitude in the variables' `gradients`."""
        rows = [gradient.reshape(self.instance_count, -1) for gradient in gradients]
        return torch.stack([extreme for row in rows for extreme in (row.amin(1), row.amax(1))]).abs().amax(0)

    def add_frame_transforms(self, transforms: Iterable[TransformLike]) -> None:
        """Apply `transforms` after the present frame transforms."""
        self.frame_transforms.stages.extend(Compose(transforms).stages)

    def list_variables(self) -> list[nn.Parameter]:
        """Return what an attack optimizes: the parameters that are not frozen or of a transform."""
        of_transforms = {p for part in self.modules() if isinstance(part, Compose) for p in part.parameters()}
        return [
            parameter
            for parameter in self.parameters()
            if parameter.requires_grad and parameter not in of_transforms
        ]


class FixedFrames(ThreatModel):
    """The finished frames of an attack on given pairs, for evaluation.

    Args:
        attacked: What `forward` returns, for every draw.
        frame_transforms: As in `ThreatModel`.
    """

    def __init__(self, attacked: AttackedBatch, frame_transforms: Iterable[TransformLike] = ()):
        super().__init__(frame_transforms=frame_transforms)
        self.attacked = attacked

    def forward(self, batch: Batch, parameters: Parameters) -> AttackedBatch:
        tensors: dict[str, Any] = {k: v for k, v in vars(self.attacked).items() if isinstance(v, Tensor)}
        return replace(self.attacked, **{k: v.expand(len(batch), *v.shape[1:]) for k, v in tensors.items()})


def sample_batch_parameters(
    threat_model: ThreatModel, generators: Sequence[np.random.Generator], batch: Batch
) -> Parameters:
    """Return the parameters of a threat model and its frame transforms, on the batch's device.

    Args:
        threat_model: Whose parameters to draw.
        generators: One for each pair, so that a pair's draw does not depend on the others.
        batch: N pairs.
    """
    draws = [
        threat_model.get_instance(index * threat_model.instance_count // len(batch)).sample_parameters(
            generator, pair
        )
        | threat_model.frame_transforms.sample_parameters(generator, pair)
        for index, (generator, pair) in enumerate(zip(generators, batch.split_pairs(), strict=True))
    ]
    return concatenate_parameters(draws, batch.frame1.device)


def concatenate_parameters(draws: Sequence[Parameters], device: torch.device) -> Parameters:
    """Return the parameters of several samples as those of one batch.

    Args:
        draws: One for each sample, with equal keys.
        device: Where to put them.
    """
    return {
        name: torch.cat([draw[name] for draw in draws]).to(device, non_blocking=True) for name in draws[0]
    }


def apply_threat_model(threat_model: ThreatModel, batch: Batch, parameters: Parameters) -> AttackedBatch:
    """Return `threat_model(batch, parameters)`. A user's one gets a copy of `batch`, to work in place."""
    is_built_in_type = type(threat_model).__module__.startswith("flowsiege.")
    return threat_model(batch if is_built_in_type else batch.map_tensors(torch.clone), parameters)


def render_attack(threat_model: ThreatModel, batch: Batch, parameters: Parameters) -> AttackedBatch:
    """Apply a threat model, then its frame transforms to the attacked and to the clean frames.

    Args:
        threat_model: What to apply.
        batch: N clean pairs.
        parameters: From `sample_batch_parameters`.
    """
    attacked = apply_threat_model(threat_model, batch, parameters)
    if not isinstance(attacked, AttackedBatch) or attacked.frame1.shape != batch.frame1.shape:
        raise InputError(
            f"{type(threat_model).__name__}.forward must return an AttackedBatch with frames of shape "
            f"{tuple(batch.frame1.shape)}."
        )
    if not threat_model.frame_transforms:
        return attacked
    frame1, frame2, clean1, clean2 = (
        threat_model.frame_transforms(frames.clone(), parameters)
        for frames in (attacked.frame1, attacked.frame2, batch.frame1, batch.frame2)
    )
    return replace(attacked, frame1=frame1, frame2=frame2, footprint=None, reference=(clean1, clean2))
