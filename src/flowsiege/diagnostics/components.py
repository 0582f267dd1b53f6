"""Calling users' losses, metrics, transforms and threat models once, before a run relies on them."""

import copy
from collections.abc import Iterable

import torch
from torch import Tensor

from flowsiege._utils.custom_code import convert_exceptions
from flowsiege._utils.seeding import create_generator
from flowsiege.attacks.objective import Objective, compute_loss
from flowsiege.backends.base import CachedForward
from flowsiege.diagnostics.probes import sample_uniform
from flowsiege.errors import InputError
from flowsiege.evaluation.setup import Components
from flowsiege.models.base import FlowModel
from flowsiege.structures.attacked_batch import AttackedBatch
from flowsiege.structures.batch import Batch
from flowsiege.threat_models.base import concatenate_parameters, render_attack, sample_batch_parameters
from flowsiege.transforms.base import Compose
from flowsiege.transforms.shapes import create_area_mask

FLOW_RANGE = 20  # pixels


def probe_components(components: Components, pair: Batch) -> dict[str, Tensor]:
    """Return the output of each of `components` by name, on synthetic flow and the frames of `pair`.

    Raises:
        InputError: If one fails, or returns a value of the wrong shape.
    """
    outputs = {}
    clean_flow, flow = (FLOW_RANGE * (sample_uniform(pair.frame1[:, :2], key) - 0.5) for key in (4, 5))
    objective = Objective(target=components.target, mask=components.mask)
    inputs = objective.build_inputs(
        CachedForward(FlowModel(), pair, clean_flow), AttackedBatch(pair.frame1, pair.frame2)
    )
    inputs = objective.add_target(inputs, pair)
    is_missing = {"ground_truth": inputs.ground_truth is None, "target": inputs.target is None}
    for metric in components.metrics:
        if not any(is_missing.get(requirement) for requirement in metric.requires):
            outputs[f"metric {metric.name}"] = metric(flow.clone(), inputs.clone())
    if components.loss:
        with torch.enable_grad():
            outputs["loss"] = losses = compute_loss(components.loss, flow.requires_grad_(), inputs)
            if losses.requires_grad:
                (outputs["loss gradient"],) = torch.autograd.grad(losses.sum(), flow, materialize_grads=True)
    if transforms := Compose([*components.patch_transforms, *components.frame_transforms]):
        with convert_exceptions("A transform failed"):
            drawn = transforms.sample_parameters(create_generator("probe"), pair)
            parameters = concatenate_parameters([drawn], pair.frame1.device)
            outputs["transforms"], repeated = (transforms(pair.frame1.clone(), parameters) for _ in range(2))
        if not torch.allclose(outputs["transforms"], repeated, atol=1e-4, equal_nan=True):
            raise InputError(
                "A transform gave different output for the same images, which would count as deviation. "
                "Subclass flowsiege.Transform, and draw its random values in sample_parameters."
            )
    for name, original in components.threat_models.items():
        with convert_exceptions(f"The threat model {name} failed"):
            threat_model = copy.deepcopy(original).to(pair.frame1.device)
            parameters = sample_batch_parameters(threat_model, [create_generator("probe")], pair)
            attacked = render_attack(threat_model, pair, parameters)
        outputs[f"threat {name}"] = torch.cat([attacked.frame1, attacked.frame2])
    return outputs


def check_areas(components: Components, frame_sizes: Iterable[tuple[int, int]]) -> None:
    """Raise InputError unless the mask and the region of `components` fit each of `frame_sizes`."""
    for size in frame_sizes:
        for name, area in ("mask", components.mask), ("region", components.region):
            if area is not None:
                create_area_mask(area, size, name)
