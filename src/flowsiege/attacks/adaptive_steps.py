"""APGD (Croce and Hein 2020): projected steps with momentum, whose size halves when progress stalls."""

import math
from typing import Any

import torch
from torch import Tensor

from flowsiege.attacks.optimizers import broadcast_per_instance, compute_unit_direction
from flowsiege.attacks.perturbation import PerturbationMethod, PerturbationProblem, bind_method, run_method
from flowsiege.errors import InputError
from flowsiege.threat_models.perturbation import PerturbationThreatModel

FIRST_INTERVAL, INTERVAL_DECREASE, MIN_INTERVAL = 0.22, 0.03, 0.06  # fractions of the steps
MIN_SUCCESS_RATE = 0.75
NEW_STEP_WEIGHT = 0.75


def _list_check_intervals(step_count: int) -> dict[int, int]:
    """Return the steps at which progress is checked, each with the steps since the check before."""
    intervals = {}
    previous = 0
    progress = fraction = FIRST_INTERVAL
    while (step := math.ceil(round(progress * step_count, 6))) < step_count:
        if step > previous:
            intervals[step] = step - previous
            previous = step
        fraction = max(MIN_INTERVAL, fraction - INTERVAL_DECREASE)
        progress += fraction
    return intervals


class _AutoPGD(torch.optim.Optimizer):
    """Stacks the variables as (K,variables,3,H,W), so that every decision is one `where`."""

    def __init__(self, threat_model: PerturbationThreatModel, step_count: int):
        super().__init__(threat_model.list_variables(), {})
        self.threat_model = threat_model
        self.intervals = _list_check_intervals(step_count)
        self.step_index = 0
        self.previous = self.best = self.best_direction = self._stack_variables()
        self.step_sizes = 2 * threat_model.epsilon
        self.last_losses = self.best_losses = self.checked_losses = torch.full_like(
            self.step_sizes, torch.inf
        )
        self.successes = torch.zeros_like(self.step_sizes)
        self.was_halved = torch.ones_like(self.step_sizes, dtype=torch.bool)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        losses = closure()
        norm = self.threat_model.norm
        current = self._stack_variables()
        direction = torch.stack(
            [compute_unit_direction(v.grad, norm) for v in self.param_groups[0]["params"]], 1
        )
        self.best_direction = _select_instances(losses < self.best_losses, direction, self.best_direction)
        self.keep_best(losses)
        if self.step_index:
            self.successes += losses < self.last_losses
        self.last_losses = losses
        if self.step_index in self.intervals:
            is_stalled = self._halve_stalled_steps(self.intervals[self.step_index])
            current = _select_instances(is_stalled, self.best, current)
            direction = _select_instances(is_stalled, self.best_direction, direction)
            self.previous = _select_instances(is_stalled, self.best, self.previous)
        self.assign_variables(current - broadcast_per_instance(self.step_sizes, current) * direction)
        self.threat_model.project_()
        if self.step_index:
            with_momentum = torch.lerp(2 * current - self.previous, self._stack_variables(), NEW_STEP_WEIGHT)
            self.assign_variables(with_momentum)
        self.previous = current
        self.step_index += 1
        return losses

    def keep_best(self, losses: Tensor) -> None:
        """Store the variables of each instance whose value in the (K,) `losses` is its lowest so far."""
        is_best = losses < self.best_losses
        self.best = _select_instances(is_best, self._stack_variables(), self.best)
        self.best_losses = torch.where(is_best, losses, self.best_losses)

    def assign_variables(self, stacked: Tensor) -> None:
        """Copy the (K,variables,3,H,W) values `stacked` into the variables."""
        for variable, values in zip(self.param_groups[0]["params"], stacked.unbind(1), strict=True):
            variable.copy_(values)

    def _halve_stalled_steps(self, interval: int) -> Tensor:
        is_stalled = self.successes < MIN_SUCCESS_RATE * interval
        is_stalled |= ~self.was_halved & (self.best_losses >= self.checked_losses)
        self.step_sizes = torch.where(is_stalled, self.step_sizes / 2, self.step_sizes)
        self.was_halved = is_stalled
        self.checked_losses = self.best_losses
        self.successes.zero_()
        return is_stalled

    def _stack_variables(self) -> Tensor:
        return torch.stack([variable.detach() for variable in self.param_groups[0]["params"]], 1)


def _select_instances(condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    return torch.where(condition.view(-1, 1, 1, 1, 1), if_true, if_false)


def _solve_apgd(problem: PerturbationProblem) -> PerturbationThreatModel:
    if problem.step_size is not None:
        raise InputError("apgd chooses its own step size. Leave out step_size.")
    threat_model = problem.create_threat_model(is_random=True)
    optimizer = _AutoPGD(threat_model, problem.steps)
    for _ in problem.run_steps(threat_model, optimizer):
        pass
    with torch.no_grad():
        optimizer.keep_best(problem.compute_losses(threat_model, problem.steps))
        optimizer.assign_variables(optimizer.best)
    return threat_model


apgd = bind_method(
    run_method,
    PerturbationMethod("apgd", "PGD with an adaptive step size (Croce and Hein 2020).", _solve_apgd),
)
