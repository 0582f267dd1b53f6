"""A short record of what a model computes. Code can change in ways that no hash sees."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from flowsiege._utils.seeding import create_generator, seed_torch
from flowsiege.models.base import FlowModel
from flowsiege.ops.stripes import create_stripes
from flowsiege.structures.batch import Batch

SKETCH_LENGTH = 16
PERTURBATION_RANGE = 8 / 255


class Probe(NamedTuple):
    """A model, one pair on its device, and whether to record the gradient with respect to the frames."""

    model: FlowModel
    pair: Batch
    with_gradient: bool


def probe_behavior(
    probes: Sequence[Probe], compute_outputs: Callable[[], dict[str, Tensor]]
) -> dict[str, Any]:
    """Run each of `probes` on its pair and on an attacked version of it, twice.

    Args:
        probes: The models.
        compute_outputs: Returns the outputs of other custom code, by name. It is called twice too.

    Returns:
        `sketches` of each output by name, the L2 distance between the two repetitions as `noise`, and the
        `platform`, which is None where rounding does not repeat. `is_same_behavior` compares two.
    """
    sketches, noise = {}, {}
    for index, (model, pair, with_gradient) in enumerate(probes):
        attacked = _create_attacked_frames(pair)
        first, second = (_sketch_outputs(model, pair, attacked, with_gradient) for _ in range(2))
        for name, sketch in first.items():
            sketches[f"{name} {index}"] = sketch
            noise[f"{name} {index}"] = math.dist(sketch, second[name])
    with torch.no_grad(), seed_torch(0, probes[0].pair.frame1.device):
        outputs, repeated = compute_outputs(), compute_outputs()
    for name, output in outputs.items():
        sketches[name] = _compute_sketch(output)
        noise[name] = math.dist(sketches[name], _compute_sketch(repeated[name]))
    platform = f"{torch.__version__} {torch.backends.cpu.get_cpu_capability()} {torch.get_num_threads()}"
    is_cpu = probes[0].pair.frame1.is_cpu
    return {"platform": platform if is_cpu else None, "sketches": sketches, "noise": noise}


def _create_attacked_frames(pair: Batch) -> Tensor:
    """Return (2,3,H,W): a noise patch, a striped patch, and a small perturbation everywhere."""
    rng = create_generator("behavior probe")
    height, width = pair.size
    frames = torch.cat([pair.frame1, pair.frame2])
    frames = (frames + PERTURBATION_RANGE * frames.new_tensor(rng.uniform(-1, 1, frames.shape))).clamp(0, 1)
    side = min(height, width) // 3
    rows = slice(height // 3, height // 3 + side)
    frames[..., rows, width // 6 :][..., :side] = frames.new_tensor(rng.random((3, side, side)))
    frames[..., rows, width // 2 :][..., :side] = create_stripes(side, side).to(frames)
    return frames


def _sketch_outputs(
    model: FlowModel, pair: Batch, attacked: Tensor, with_gradient: bool
) -> dict[str, list[float]]:
    frames = attacked.clone().requires_grad_(with_gradient)
    with seed_torch(0, frames.device):
        with torch.no_grad():
            clean_flow = model.compute_flow(pair.frame1, pair.frame2)
        with torch.set_grad_enabled(with_gradient):
            change = model.compute_flow(*frames.split(1)) - clean_flow
    outputs = {"flow": clean_flow, "flow change": change}
    if change.requires_grad and with_gradient:
        (outputs["gradient"],) = torch.autograd.grad(change, frames, change.detach(), materialize_grads=True)
    return {name: _compute_sketch(tensor) for name, tensor in outputs.items()}


def _compute_sketch(tensor: Tensor) -> list[float]:
    """Return a count sketch, in which L2 distances are preserved in expectation."""
    values = tensor.detach().flatten().double().nan_to_num(0, 0, 0).cpu()
    signs = torch.from_numpy(create_generator("sketch").integers(0, 2, len(values), "int8")) * 2 - 1
    return F.pad(values * signs, (0, -len(values) % SKETCH_LENGTH)).view(-1, SKETCH_LENGTH).sum(0).tolist()
