"""Adversarial examples for each training step, against the network's current weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from flowsiege._utils.seeding import create_generator
from flowsiege.attacks.losses import LOSSES
from flowsiege.attacks.objective import Objective
from flowsiege.attacks.optimization import StepCallback, StepResult, optimize
from flowsiege.attacks.optimizers import SteepestDescent
from flowsiege.attacks.patterns import create_noise
from flowsiege.attacks.perturbation import STEP_SIZE
from flowsiege.attacks.registry import PERTURBATION_ATTACKS
from flowsiege.backends.dispatch import cache_forward
from flowsiege.models.base import FlowModel
from flowsiege.models.foreign import use_evaluation_mode
from flowsiege.ops.stripes import create_stripes
from flowsiege.structures.attacked_batch import AttackedBatch
from flowsiege.structures.batch import Batch
from flowsiege.threat_models.base import ThreatModel, sample_batch_parameters
from flowsiege.threat_models.patch import PatchThreatModel
from flowsiege.threat_models.perturbation import PerturbationThreatModel
from flowsiege.training.distributed import DistributedContext
from flowsiege.transforms.shapes import create_alpha

TRAINING_ATTACKS = (*PERTURBATION_ATTACKS, "universal", "patch")
RESTART_INTERVAL = 50  # training steps; a network soon learns to ignore any one patch
PATCH_LEARNING_RATE = 0.018  # for each of the pyramid's five levels


def perturb_batch(
    network: FlowModel,
    clean: Batch,
    attack: str,
    *,
    epsilon: float,
    steps: int,
    seed: int,
    callback: StepCallback,
    clean_flow: Tensor | None = None,
) -> AttackedBatch:
    """Attack each pair independently, to move its flow away from the ground truth.

    Args:
        network: The attacked model.
        clean: B labeled pairs on its device.
        attack: A key of `PERTURBATION_ATTACKS`.
        epsilon: The bound, on the scale of [0,1].
        steps: The step count; fgsm always takes one.
        seed: With the pairs' ids, it decides the randomness.
        callback: Gets the result of each step.
        clean_flow: The network's (B,2,H,W) flow for `clean`, which saves computing it.
    """
    ground_truth, valid = clean.labels
    result = PERTURBATION_ATTACKS[attack](
        network,
        clean.frame1,
        clean.frame2,
        epsilon=epsilon,
        steps=1 if attack == "fgsm" else steps,
        target="none",
        ground_truth=ground_truth,
        valid=valid,
        seed=seed,
        sample_ids=clean.ids,
        clean_flow=clean_flow,
        callback=callback,
    )
    return AttackedBatch(result.frame1, result.frame2)


@dataclass
class Adversary:
    """Attacks training batches. A patch or a universal perturbation persists between steps.

    Attributes:
        attack: One of `TRAINING_ATTACKS`.
        context: A persistent attack is averaged over its processes.
        steps: The attack's steps on each batch.
        epsilon: The bound of a perturbation, on the scale of [0,1].
        patch_size: The diameter of a patch in pixels.
        seed: Of all randomness.
        persistent: The (1,3,h,w) colors of the patch, or the (2,1,3,H,W) universal perturbation.
        pass_count: The attacked pairs that have gone through the network.
    """

    attack: str
    context: DistributedContext
    steps: int
    epsilon: float
    patch_size: int
    seed: int
    persistent: Tensor | None = None
    pass_count: int = 0

    def append_attacked(self, network: FlowModel, clean: Batch, step_index: int) -> Batch:
        """Return the clean batch followed by its attacked version, which has no ground truth under a patch.

        Args:
            network: The attacked model. Its mode and its gradients are kept.
            clean: Labeled pairs on its device.
            step_index: The global index of the training step.
        """
        if step_index % RESTART_INTERVAL == 0:
            self.persistent = None
        with _freeze_network(network):
            if self.attack == "patch":
                attacked = self._update_patch(network, clean, step_index)
            elif self.attack == "universal":
                attacked = self._update_perturbation(network, clean)
            else:
                attacked = perturb_batch(
                    network,
                    clean,
                    self.attack,
                    epsilon=self.epsilon,
                    steps=self.steps,
                    seed=self.seed,
                    callback=self._count_passes,
                )
        return Batch.concatenate_batches([clean, _attach_labels(clean, attacked)])

    def _update_patch(self, network: FlowModel, clean: Batch, step_index: int) -> AttackedBatch:
        colors = self._sample_colors(step_index) if self.persistent is None else self.persistent[0]
        patch = torch.cat([colors.to(clean.frame1), create_alpha(self.patch_size).to(clean.frame1)])
        threat_model = PatchThreatModel(patch[None], "pyramid")
        attacked = self._run_attack(network, clean, threat_model, Objective(), PATCH_LEARNING_RATE)
        self.persistent = self.context.average_tensor(threat_model.pixels.detach())
        return attacked

    def _sample_colors(self, step_index: int) -> Tensor:
        generator = create_generator(self.seed, "adversary", step_index)
        size = self.patch_size, self.patch_size
        stripes = create_stripes(*size, int(generator.integers(1, 9)), generator.uniform(0, 180))
        return stripes if generator.integers(2) else create_noise(*size, step_index)

    def _update_perturbation(self, network: FlowModel, clean: Batch) -> AttackedBatch:
        initial = self.persistent
        if initial is None or initial.shape[-2:] != clean.size:
            initial = torch.zeros(2, 1, 3, *clean.size)
        threat_model = PerturbationThreatModel(list(initial.to(clean.frame1)), self.epsilon)
        objective = Objective(replace(LOSSES["l2"], uses_ground_truth=True))
        attacked = self._run_attack(network, clean, threat_model, objective, STEP_SIZE)
        self.persistent = self.context.average_tensor(
            torch.stack(threat_model.compute_perturbations()).detach()
        )
        return attacked

    def _run_attack(
        self,
        network: FlowModel,
        clean: Batch,
        threat_model: ThreatModel,
        objective: Objective,
        learning_rate: float,
    ) -> AttackedBatch:
        """Optimize `threat_model` in place, and apply it to `clean` at new poses."""
        cached = cache_forward(network, clean)
        optimizer = SteepestDescent(threat_model.list_variables(), learning_rate, norm="linf")
        batches = [(index, cached) for index in range(self.steps)]
        for step in optimize(threat_model, objective, optimizer, batches, [self.seed]):
            self._count_passes(step)
        generators = [create_generator(self.seed, "final pose", pair_id) for pair_id in clean.ids]
        with torch.no_grad():
            return threat_model(clean, sample_batch_parameters(threat_model, generators, clean))

    def _count_passes(self, step: StepResult) -> None:
        self.pass_count += step.pass_count


def _attach_labels(clean: Batch, attacked: AttackedBatch) -> Batch:
    ground_truth, valid = clean.labels
    if attacked.mask is not None:
        valid = valid & attacked.mask
    return replace(
        clean,
        frame1=attacked.frame1,
        frame2=attacked.frame2,
        truth=ground_truth * valid[:, None],
        valid=valid,
    )


@contextmanager
def _freeze_network(network: FlowModel) -> Iterator[None]:
    """Use evaluation mode and no weight gradients, which also enables the CPU's input-gradient kernels."""
    trainable = [parameter for parameter in network.parameters() if parameter.requires_grad]
    for parameter in trainable:
        parameter.requires_grad_(False)
    try:
        with use_evaluation_mode(network):
            yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)
