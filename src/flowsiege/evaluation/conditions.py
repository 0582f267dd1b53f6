"""Evaluating one pair under every defense and attack of a run."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from flowsiege.backends.base import CachedForward
from flowsiege.backends.dispatch import cache_forward
from flowsiege.evaluation.evaluator import Evaluator, Measurement, create_sample
from flowsiege.evaluation.positions import PositionGrid
from flowsiege.evaluation.setup import DefendedModel
from flowsiege.metrics.pixelwise import compute_endpoint_error, compute_masked_mean
from flowsiege.structures.attacked_batch import AttackedBatch
from flowsiege.structures.batch import Batch
from flowsiege.structures.records import Sample
from flowsiege.structures.threats import RANDOM_POSE
from flowsiege.threat_models.base import ThreatModel
from flowsiege.threat_models.patch import PatchThreatModel

MIN_SEARCH_STRIDE = 25  # pixels

Attacks = Mapping[str, ThreatModel]  # trained threat models, by the name of their rows


@dataclass(frozen=True)
class AttackGroup:
    """The attacks of one threat model, with its noise control.

    Attributes:
        attacks: The attacks, or a function that makes them for the pair in hand.
        threat: Names the threat model in the rows' settings.
        searched_attack: The patch whose worst position is searched for.
    """

    attacks: Attacks | Callable[[CachedForward], Attacks]
    threat: str = RANDOM_POSE
    searched_attack: str | None = None

    def get_attacks(self, cached: CachedForward) -> Attacks:
        """Return the attacks on the model and the pair in `cached`."""
        return self.attacks(cached) if callable(self.attacks) else self.attacks


@dataclass(frozen=True)
class Condition:
    """A defended model, and the attacks to evaluate on it."""

    target: DefendedModel
    groups: Sequence[AttackGroup] = ()


def evaluate_conditions(evaluator: Evaluator, conditions: Sequence[Condition], clean: Batch) -> list[Sample]:
    """Return what `evaluator` measures on the pair `clean` for each of `conditions`, with each attack.

    The samples are ordered by threat model. The clean ones are among those of the first.
    """
    by_threat: dict[int, list[Sample]] = defaultdict(list)
    undefended_flow = None
    for condition in conditions:
        cached, label = cache_forward(condition.target.model, clean), condition.target.label
        if condition.target.defense is None:
            undefended_flow = cached.clean_flow
        reference = None if condition.target.defense is None else undefended_flow
        by_threat[0].append(
            create_sample(clean, label, "none", [_measure_clean(evaluator, cached, reference)])
        )
        for index, group in enumerate(condition.groups):
            by_threat[index] += _evaluate_group(evaluator, cached, label, group)
    return [sample for samples in by_threat.values() for sample in samples]


def _measure_clean(
    evaluator: Evaluator, cached: CachedForward, undefended_flow: Tensor | None
) -> Measurement:
    unattacked = AttackedBatch(cached.clean.frame1, cached.clean.frame2)
    mask = evaluator.objective.build_inputs(cached, unattacked).mask
    references = {"flow_length": torch.zeros_like(cached.clean_flow), "shift": undefended_flow}
    distances = {
        name: compute_masked_mean(compute_endpoint_error(cached.clean_flow, reference), mask).item()
        for name, reference in references.items()
        if reference is not None
    }
    return evaluator.measure_clean(cached).add_values(**distances)


def _evaluate_group(
    evaluator: Evaluator, cached: CachedForward, label: str, group: AttackGroup
) -> Iterator[Sample]:
    for attack, threat_model in group.get_attacks(cached).items():
        measurements = evaluator.measure_attack(cached, threat_model)
        sample = create_sample(cached.clean, label, attack, measurements, threat=group.threat)
        if attack == group.searched_attack and sample.deviation is not None:
            sample.worst_deviation = _search_worst_deviation(evaluator, cached, threat_model, measurements)
        yield sample


def _search_worst_deviation(
    evaluator: Evaluator,
    cached: CachedForward,
    threat_model: ThreatModel,
    measurements: Sequence[Measurement],
) -> float:
    assert isinstance(threat_model, PatchThreatModel)
    grid = PositionGrid(evaluator, cached, threat_model, max(min(threat_model.size) // 2, MIN_SEARCH_STRIDE))
    grid.search_worst()
    evaluated = [*(measurement.values for measurement in measurements), *grid.values.values()]
    return max(filter(math.isfinite, (values.get("deviation", 0) for values in evaluated)))
