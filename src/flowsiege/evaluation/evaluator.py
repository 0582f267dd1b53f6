"""Computing the metrics of one pair under one attack."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from flowsiege._utils.seeding import create_generator
from flowsiege.attacks.objective import Objective
from flowsiege.backends.base import CachedForward
from flowsiege.metrics.base import Metric
from flowsiege.metrics.registry import METRICS
from flowsiege.structures.attacked_batch import AttackedBatch
from flowsiege.structures.batch import Batch
from flowsiege.structures.flow_inputs import FlowInputs
from flowsiege.structures.records import Sample, Setting
from flowsiege.threat_models.base import ThreatModel, concatenate_parameters, render_attack
from flowsiege.transforms.base import Parameters

MAX_BATCHED_PIXELS = 2**22  # a GPU takes several draws together up to this; a CPU takes one at a time
BRIEF_METRICS = ("epe", "fl", "deviation", "cosine", "clean_epe")
PIXEL_COUNTS = ("pixels", "valid_pixels")


class Measurement(NamedTuple):
    """One flow field's metrics by name, and the tensors to save, each with a leading axis of length 1."""

    values: dict[str, float]
    tensors: Mapping[str, Tensor] = {}

    def add_values(self, **values: float) -> "Measurement":
        """Return a copy that also has `values`."""
        return self._replace(values=self.values | values)


@dataclass(frozen=True)
class Evaluator:
    """How attacked flow is measured.

    Attributes:
        objective: Gives the target and the mask of the pixels that count.
        custom_metrics: Computed beside the built-in ones.
        counts_patch_area: Whether a patch's own pixels count, against its own motion.
        seed: Of the draws of a threat model's parameters.
        draw_count: The draws on each pair.
        saved: Which of `flows`, `poses` and `frames` a measurement keeps.
        is_brief: Whether to skip the built-in metrics that no table shows.
    """

    objective: Objective = field(default_factory=Objective)
    custom_metrics: Sequence[Metric] = ()
    counts_patch_area: bool = False
    seed: int = 0
    draw_count: int = 1
    saved: Collection[str] = ()
    is_brief: bool = False

    def sample_draws(self, threat_model: ThreatModel, clean: Batch) -> list[Parameters]:
        """Return the parameters at which `threat_model` meets the pair `clean`.

        They depend on the seed and the pair alone, so that differences between attacks are paired.
        """
        generator = create_generator(self.seed, "scored poses", clean.ids[0])
        draws = threat_model.sample_evaluation_parameters(generator, clean, self.draw_count)
        draws = [draw | threat_model.frame_transforms.sample_parameters(generator, clean) for draw in draws]
        return draws if draws[0] else draws[:1]

    def measure_clean(self, cached: CachedForward) -> Measurement:
        """Return the measurement of the clean flow in `cached`."""
        unattacked = AttackedBatch(cached.clean.frame1, cached.clean.frame2)
        (measurement,) = self.measure_flow(cached, unattacked, cached.clean_flow)
        return measurement.add_values(deviation=0.0)

    def measure_attack(
        self, cached: CachedForward, threat_model: ThreatModel, draws: Sequence[Parameters] | None = None
    ) -> list[Measurement]:
        """Run the model on one attacked pair, and return a measurement for each draw.

        Args:
            cached: The model, and the clean pair.
            threat_model: With one instance.
            draws: Its parameters. Default: those of `sample_draws`.
        """
        clean, measurements = cached.clean, list[Measurement]()
        draws = self.sample_draws(threat_model, clean) if draws is None else draws
        chunk_size = 1 if clean.frame1.is_cpu else max(1, MAX_BATCHED_PIXELS // math.prod(clean.size))
        for start in range(0, len(draws), chunk_size):
            chunk = draws[start : start + chunk_size]
            parameters = concatenate_parameters(chunk, clean.frame1.device)
            attacked = render_attack(threat_model, clean.repeat_pair(len(chunk)), parameters)
            flow = cached(attacked.frame1, attacked.frame2, attacked.footprint)
            measurements += self.measure_flow(cached, attacked, flow, parameters)
        return measurements

    def measure_flow(
        self,
        cached: CachedForward,
        attacked: AttackedBatch,
        flow: Tensor,
        parameters: Parameters | None = None,
    ) -> list[Measurement]:
        """Return a measurement for each flow. A metric without any pixel is omitted.

        Args:
            cached: The model, and the clean pair.
            attacked: N attacked versions of that pair.
            flow: (N,2,H,W) in pixels: the model's flow for them.
            parameters: Those that `attacked` was rendered with, to be saved as its poses.
        """
        columns = self._compute_metrics(cached, attacked, flow)
        rows = torch.stack([values.float() for values, _ in columns.values()], 1).tolist()
        kept = {"flows": {"flow": flow}, "frames": {"frame1": attacked.frame1, "frame2": attacked.frame2}}
        kept["poses"] = parameters or {}
        tensors = {name: tensor.detach().cpu() for kind in self.saved for name, tensor in kept[kind].items()}
        measurements = []
        for index, row in enumerate(rows):
            values = dict(zip(columns, row, strict=True))
            defined = {
                name: values[name] for name, (_, count) in columns.items() if not count or values[count]
            }
            measurements.append(Measurement(defined, {k: v[index : index + 1] for k, v in tensors.items()}))
        return measurements

    def _compute_metrics(
        self, cached: CachedForward, attacked: AttackedBatch, flow: Tensor
    ) -> dict[str, tuple[Tensor, str | None]]:
        """Return each metric's (N,) values, with the name of the count of the pixels that it covers."""
        inputs = self._build_inputs(cached, attacked)
        targeted = self.objective.add_target(inputs, cached.clean)
        inputs = replace(inputs, target=targeted.target)
        columns: dict[str, tuple[Tensor, str | None]] = {"pixels": (_count_pixels(inputs.mask), None)}
        if inputs.valid is not None:
            columns["valid_pixels"] = _count_pixels(inputs.mask & inputs.valid), None
        is_available = {
            "ground_truth": inputs.ground_truth is not None,
            "target": inputs.target is not None,
            "partial_mask": attacked.mask is not None and not self.counts_patch_area,
        }
        built_in = [m for m in METRICS.values() if not self.is_brief or m.name in BRIEF_METRICS]
        for metric in *built_in, *self.custom_metrics:
            if all(is_available[requirement] for requirement in metric.requires):
                arguments = flow, targeted if "target" in metric.requires else inputs
                if metric.name not in METRICS:  # it may work in place
                    arguments = flow.clone(), arguments[1].clone()
                values = metric(*arguments)
                columns[metric.name] = (
                    values,
                    "valid_pixels" if "ground_truth" in metric.requires else "pixels",
                )
        return columns

    def _build_inputs(self, cached: CachedForward, attacked: AttackedBatch) -> FlowInputs:
        if not self.counts_patch_area or attacked.mask is None:
            return self.objective.build_inputs(cached, attacked)
        inputs = self.objective.build_inputs(cached, replace(attacked, mask=None))
        is_scene = attacked.mask[:, None]
        patch_flow = inputs.clean_flow.new_zeros(()) if attacked.patch_flow is None else attacked.patch_flow
        inputs = replace(inputs, clean_flow=torch.where(is_scene, inputs.clean_flow, patch_flow))
        if inputs.ground_truth is None or inputs.valid is None:
            return inputs
        ground_truth = torch.where(is_scene, inputs.ground_truth, patch_flow)
        return replace(inputs, ground_truth=ground_truth, valid=inputs.valid | ~attacked.mask)


def _count_pixels(mask: Tensor) -> Tensor:
    return mask.float().sum((1, 2))


def create_sample(
    clean: Batch, defense: str, attack: str, measurements: Sequence[Measurement], **settings: Setting
) -> Sample:
    """Return the mean of one condition's measurements. Flow that is not finite leaves no metrics.

    Args:
        clean: The pair.
        defense: The label of the defense.
        attack: The name of the attack.
        measurements: One for each draw.
        **settings: What else distinguishes the condition.
    """
    names = dict.fromkeys(name for measurement in measurements for name in measurement.values)
    means = {name: fmean(m.values[name] for m in measurements if name in m.values) for name in names}
    is_finite = all(math.isfinite(value) for name, value in means.items() if name in Sample.model_fields)
    kept = {k: v for k, v in means.items() if math.isfinite(v) and (is_finite or k in PIXEL_COUNTS)}
    identifiers = {"id": clean.ids[0], "defense": defense, "attack": attack, "settings": settings}
    sample = Sample.model_validate(identifiers | kept)
    for name in measurements[0].tensors:
        sample.tensors[name] = torch.cat([measurement.tensors[name] for measurement in measurements])
    return sample
