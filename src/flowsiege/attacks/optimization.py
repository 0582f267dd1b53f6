"""The one attack loop."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from flowsiege._utils.seeding import create_generator
from flowsiege.attacks.objective import Objective
from flowsiege.backends import CachedForward
from flowsiege.errors import InputError
from flowsiege.structures.batch import Batch
from flowsiege.threat_models.base import ThreatModel, render_attack, sample_batch_parameters
from flowsiege.transforms.base import Parameters


@dataclass(frozen=True)
class StepResult:
    """What one step found. The tensors stay on the device, so that the loop never waits for it.

    Attributes:
        step: Its index.
        losses: (K,): each instance's loss before the update, without the regularization.
        max_gradients: (K,): the largest magnitude in that loss's gradient; 1 if none is computed.
        pass_count: The attacked pairs that went through the model.
    """

    step: int
    losses: Tensor
    max_gradients: Tensor
    pass_count: int


StepCallback = Callable[[StepResult], None]


def optimize(
    threat_model: ThreatModel,
    objective: Objective,
    optimizer: torch.optim.Optimizer,
    batches: Iterable[tuple[int, CachedForward]],
    seeds: Sequence[int],
    schedule: Callable[[int], float | Tensor] | None = None,
) -> Iterator[StepResult]:
    """Update a threat model once for each batch, and yield after each update.

    Args:
        threat_model: With K instances. Its variables are changed in place.
        objective: What to minimize.
        optimizer: Of those variables. It is stepped with a closure that returns the (K,) losses.
        batches: Each step's index with its clean pairs, which are split evenly among the instances.
        seeds: One for each instance. A pair's random parameters follow from seed, pair id and step.
        schedule: Maps a step's index to its learning rate.
    """
    variables = threat_model.list_variables()
    for step, cached in batches:
        if schedule:
            for group in optimizer.param_groups:
                group["lr"] = schedule(step)
        parameters = sample_step_parameters(threat_model, cached.clean, seeds, step)
        closure = _Closure(threat_model, variables, objective, cached, parameters)
        optimizer.step(closure)  # type: ignore[arg-type]
        with torch.no_grad():
            threat_model.project_()
        yield StepResult(step, *closure.evaluations[0], len(closure.evaluations) * len(cached.clean))


def sample_step_parameters(
    threat_model: ThreatModel, clean: Batch, seeds: Sequence[int], step: int
) -> Parameters:
    """Return the random parameters of one step.

    Args:
        threat_model: With K instances.
        clean: The step's pairs, which are split evenly among the instances.
        seeds: One for each instance.
        step: The step's index.
    """
    pairs_per_instance, remainder = divmod(len(clean), threat_model.instance_count)
    if remainder or len(seeds) != threat_model.instance_count:
        raise InputError(
            f"{threat_model.instance_count} instances need one seed each and equally many pairs, "
            f"got {len(seeds)} seeds and {len(clean)} pairs."
        )
    generators = [
        create_generator(seeds[n // pairs_per_instance], "pose", pair_id, step, n % pairs_per_instance)
        for n, pair_id in enumerate(clean.ids)
    ]
    return sample_batch_parameters(threat_model, generators, clean)


class _Closure:
    """Computes the losses and sets the variables' gradients. The model's own weights get none."""

    def __init__(
        self,
        threat_model: ThreatModel,
        variables: Sequence[Tensor],
        objective: Objective,
        cached: CachedForward,
        parameters: Parameters,
    ):
        self.threat_model, self.objective = threat_model, objective
        self.cached, self.parameters = cached, parameters
        self.variables = [variable for variable in variables if variable.requires_grad]
        self.evaluations: list[tuple[Tensor, Tensor]] = []

    def __call__(self) -> Tensor:
        with torch.set_grad_enabled(bool(self.variables)):
            attacked = render_attack(self.threat_model, self.cached.clean, self.parameters)
            losses = self.objective.compute_losses(self.cached, attacked)
            losses = losses.view(self.threat_model.instance_count, -1).mean(1)
            regularization = self.threat_model.compute_regularization()
            max_gradients = self._set_gradients(losses) if self.variables else torch.ones_like(losses)
            self.evaluations.append((losses.detach(), max_gradients))
            if regularization is None:
                return losses.detach()
            if regularization.requires_grad:
                regularization.sum().backward(inputs=self.variables)
            return (losses + regularization).detach()

    def _set_gradients(self, losses: Tensor) -> Tensor:
        """Return each instance's largest magnitude, which is zero if the model detached its input."""
        if losses.requires_grad:
            gradients = torch.autograd.grad(losses.sum(), self.variables, materialize_grads=True)
        else:
            gradients = tuple(torch.zeros_like(variable) for variable in self.variables)
        for variable, gradient in zip(self.variables, gradients, strict=True):
            variable.grad = torch.nan_to_num(gradient.detach(), 0, 0, 0, out=torch.empty_like(variable))
        return self.threat_model.find_max_magnitudes(gradients)
