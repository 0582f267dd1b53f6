"""Noise controls: what a threat model does without optimization."""

import copy

import torch
from torch import Tensor

from flowsiege._utils.seeding import create_generator
from flowsiege.attacks.patterns import create_noise
from flowsiege.io.patches import round_to_8_bits
from flowsiege.structures.attacked_batch import AttackedBatch
from flowsiege.structures.batch import Batch
from flowsiege.threat_models.base import ThreatModel
from flowsiege.threat_models.perturbation import Frames, Norm, PerturbationThreatModel, sample_uniform_noise


def create_noise_patch(patch: Tensor, seed: int) -> Tensor:
    """Return uniform noise from `seed`, in the shape of the (4,h,w) `patch`."""
    colors = round_to_8_bits(create_noise(patch.shape[1], patch.shape[2], seed))
    return torch.cat([colors.to(patch), patch[3:]])


@torch.no_grad()
def create_randomized_copy(threat_model: ThreatModel, seed: int) -> ThreatModel:
    """Return a copy of the trained `threat_model`, after its `randomize_` with `seed`."""
    control = copy.deepcopy(threat_model)
    control.randomize_(create_generator(seed, "noise control"))
    return control


def randomize_signs(clean: Batch, attacked: AttackedBatch, seed: int) -> AttackedBatch:
    """Return `clean` with the perturbation of `attacked`, under random signs from `seed`."""
    generator, frames = create_generator(seed, "noise", clean.ids[0]), []
    for original, changed in (clean.frame1, attacked.frame1), (clean.frame2, attacked.frame2):
        signs = torch.from_numpy(generator.integers(0, 2, original.shape, "int8")).to(original) * 2 - 1
        frames.append((original + signs * (changed - original)).clamp(0, 1))
    return AttackedBatch(frames[0], frames[1], attacked.mask)


def sample_bounded_noise(
    clean: Batch, epsilon: float, norm: Norm, frames: Frames, seed: int
) -> AttackedBatch:
    """Return the pair `clean` with uniform noise from `seed` in its `frames`, within `epsilon` in `norm`."""
    noise = sample_uniform_noise(
        [create_generator(seed, "noise", clean.ids[0])], clean.frame1, epsilon, norm, frames
    )
    with torch.no_grad():
        return PerturbationThreatModel(noise, epsilon, norm=norm, frames=frames, pairs=clean)(clean, {})
