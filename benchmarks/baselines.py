"""The attacks that flowsiege's own are compared with. Each returns a (4,h,w) patch for one fixed pose."""

import torch
import torch.nn.functional as F

from flowsiege.attacks import LOSSES, Objective
from flowsiege.attacks.context import iterate_batches, prepare_model
from flowsiege.attacks.initialization import create_gray_colors
from flowsiege.attacks.optimization import sample_step_parameters
from flowsiege.io.patches import add_disc_alpha, round_to_8_bits
from flowsiege.threat_models import PatchPlacement, PatchThreatModel, render_attack

STEPS_PER_PAIR = 4
BADPART_TRIALS, BADPART_NOISE = 20, 0.1
BADPART_SQUARE_FRACTION = 0.16  # of the patch's side


def create_gray_patch(size, pose, seed, device):
    patch = add_disc_alpha(create_gray_colors((size, size), seed))
    return PatchThreatModel(patch[None], placement=PatchPlacement().fix_pose(pose)).to(device)


def attack_pair(threat_model, cached):
    return render_attack(
        threat_model, cached.clean, sample_step_parameters(threat_model, cached.clean, [0], 0)
    )


def compute_loss(threat_model, cached):
    return Objective(LOSSES["endpoint"]).compute_losses(cached, attack_pair(threat_model, cached)).sum()


def train_with_adam(model, sampler, size, pose, pass_count, device):
    """Plain Adam on the pixels, with unit gradients and a learning rate that falls over the second half."""
    threat_model = create_gray_patch(size, pose, sampler.seed, device)
    pixels = threat_model.pixels
    optimizer = torch.optim.Adam([pixels], betas=(0.5, 0.9))
    with prepare_model(model) as network:
        for step, cached in iterate_batches(network, [sampler], range(pass_count), STEPS_PER_PAIR, device):
            (gradient,) = torch.autograd.grad(compute_loss(threat_model, cached), pixels)
            pixels.grad = gradient / gradient.norm().clamp(min=1e-30)
            optimizer.param_groups[0]["lr"] = 0.1 * min(1, 2 * (1 - step / pass_count))
            optimizer.step()
            threat_model.project_()
    return round_to_8_bits(threat_model.compute_patches()[0])


def train_with_badpart(model, sampler, size, pose, pass_count, device):
    """After BadPart (Cheng et al. 2024): Adam on one square's gradient, estimated from noise trials."""
    threat_model = create_gray_patch(size, pose, sampler.seed, device)
    pixels, side = threat_model.pixels.requires_grad_(False), round(BADPART_SQUARE_FRACTION * size)
    generator = torch.Generator().manual_seed(sampler.seed)
    pixels.copy_(torch.randint(2, (3, 1, size), generator=generator))  # vertical stripes
    passes_per_square = BADPART_TRIALS + 1
    with prepare_model(model) as network, torch.no_grad():
        for _, cached in iterate_batches(
            network, [sampler], range(pass_count // passes_per_square), 1, device
        ):
            attacked = attack_pair(threat_model, cached)
            errors = (cached(attacked.frame1, attacked.frame2, attacked.footprint) - cached.clean_flow).norm(
                dim=1
            )
            reference = -errors[attacked.mask].mean()
            top, left = pose.position
            weights = F.avg_pool2d(errors[:, top : top + size, left : left + size], side, 1).flatten().cpu()
            row, column = divmod(
                int(torch.multinomial(weights + 1e-9, 1, generator=generator)), size - side + 1
            )
            square = pixels[..., row : row + side, column : column + side]
            original, gradient = square.clone(), torch.zeros_like(square)
            for _ in range(BADPART_TRIALS):
                noise = BADPART_NOISE * (2 * torch.randint(2, square.shape, generator=generator) - 1).to(
                    device
                )
                square.copy_((original + noise).clamp(0, 1))
                gradient += (compute_loss(threat_model, cached) - reference) * noise
            # The first step of Adam on a new square is its learning rate times the sign.
            square.copy_((original - 0.1 * gradient.sign()).clamp(0, 1))
    return round_to_8_bits(threat_model.compute_patches()[0])
