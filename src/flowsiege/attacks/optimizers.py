"""Optimizers whose norms, momentum and learning rate are per instance: along the variables' first axis."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from flowsiege.errors import InputError, create_unknown_name_error
from flowsiege.threat_models.perturbation import Norm

OptimizerName = Literal["clipped", "sign", "adam", "normalized-adam"]
OptimizerFactory = Callable[..., torch.optim.Optimizer]  # called with the variables and `lr`

DEFAULT_LEARNING_RATES = {"clipped": 1000.0, "sign": 0.004, "adam": 0.05, "normalized-adam": 0.1}
ANNEALING_FRACTION = 0.4  # of the steps
ADAM_BETAS = 0.5, 0.9  # a short memory, since an attack has few steps
NORMALIZED_ADAM_BETAS = 0.7, 0.95
TINY = 1e-30


def broadcast_per_instance(values: float | Tensor, variable: Tensor) -> Tensor:
    """Return a number, or (K,) `values`, in a shape that broadcasts along the first axis of `variable`."""
    values = values.to(variable) if isinstance(values, Tensor) else variable.new_full((), values)
    return values.view(-1, *[1] * (variable.ndim - 1))


def compute_unit_direction(gradient: Tensor, norm: Norm) -> Tensor:
    """Return each instance's steepest direction for `gradient`, of length 1 in `norm`."""
    if norm == "linf":
        return gradient.sign()
    rows = gradient.reshape(len(gradient), -1)
    rows = rows / rows.abs().amax(1, keepdim=True).clamp(min=TINY)  # or the squares could underflow
    return (rows / rows.square().mean(1, keepdim=True).sqrt().clamp(min=TINY)).view_as(gradient)


class SteepestDescent(torch.optim.Optimizer):
    """Gradient descent in a norm; with `linf` it is SignSGD.

    Args:
        variables: Each with a leading axis of K instances.
        lr: The learning rate, or (K,) of them.
        norm: Scale each direction to length 1 in this norm. Default: take the gradient as it is.
        momentum: The decay of a running average of L1-normalized gradients, as in MI-FGSM.
        clip: The largest change of an element in one step.
    """

    def __init__(
        self,
        variables: Sequence[Tensor],
        lr: float | Tensor,
        *,
        norm: Norm | None = None,
        momentum: float = 0,
        clip: float | None = None,
    ):
        super().__init__(variables, {"lr": lr, "norm": norm, "momentum": momentum, "clip": clip})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            losses = closure()
        (group,) = self.param_groups
        for variable in group["params"]:
            direction = variable.grad
            if group["momentum"]:
                l1_norms = direction.abs().reshape(len(direction), -1).sum(1).clamp(min=TINY)
                average = self.state[variable].setdefault("average", torch.zeros_like(direction))
                normalized = direction / broadcast_per_instance(l1_norms, variable)
                direction = average.lerp_(normalized, 1 - group["momentum"])
            if group["norm"]:
                direction = compute_unit_direction(direction, group["norm"])
            learning_rate = broadcast_per_instance(group["lr"], variable)
            if group["clip"]:
                variable.sub_((direction * learning_rate).clamp_(-group["clip"], group["clip"]))
            else:
                variable.addcmul_(direction, learning_rate, value=-1)
        return losses


class InstanceAdam(torch.optim.Adam):
    """Adam with a learning rate for each instance.

    Args:
        variables: Each with a leading axis of K instances.
        lr: The learning rate, or (K,) of them.
        normalizes: Whether to scale each gradient to unit norm, so that every pair counts alike.
    """

    def __init__(self, variables: Sequence[Tensor], lr: float | Tensor, *, normalizes: bool = False):
        super().__init__(variables, betas=NORMALIZED_ADAM_BETAS if normalizes else ADAM_BETAS, eps=1e-12)
        self.param_groups[0].update(lr=lr, normalizes=normalizes)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        with torch.enable_grad():
            losses = closure()
        if group["normalizes"]:
            for variable in group["params"]:
                variable.grad.copy_(compute_unit_direction(variable.grad, "l2"))
        previous = [variable.clone() for variable in group["params"]]
        learning_rate = group["lr"]
        group["lr"] = 1.0  # the update is linear in it
        super().step()
        group["lr"] = learning_rate
        for variable, before in zip(group["params"], previous, strict=True):
            variable.copy_(before.lerp(variable, broadcast_per_instance(learning_rate, variable)))
        return losses


def create_optimizer(
    optimizer: OptimizerName | OptimizerFactory,
    variables: Sequence[Tensor],
    learning_rate: float | Tensor,
    clip: float = 1 / 255,
) -> torch.optim.Optimizer:
    """Return an optimizer for `optimize`.

    Args:
        optimizer: `sign`, `clipped`, `adam`, `normalized-adam`, or a class such as `torch.optim.SGD`.
        variables: What it updates.
        learning_rate: One, or for the named optimizers (K,) of them.
        clip: The largest change per step of `clipped`.
    """
    if callable(optimizer):
        if isinstance(learning_rate, Tensor) and learning_rate.numel() > 1:
            raise InputError("Several values of learning_rate need optimizer='sign', 'clipped' or 'adam'.")
        return optimizer(variables, lr=learning_rate)
    if optimizer in ("adam", "normalized-adam"):
        return InstanceAdam(variables, learning_rate, normalizes=optimizer == "normalized-adam")
    if optimizer == "clipped":
        return SteepestDescent(variables, learning_rate, clip=clip)
    if optimizer == "sign":
        return SteepestDescent(variables, learning_rate, norm="linf")
    raise create_unknown_name_error("optimizer", optimizer, DEFAULT_LEARNING_RATES)


def compute_annealed_rate(learning_rate: float | Tensor, step_count: int, step: int) -> float | Tensor:
    """Return a learning rate that is constant, and falls to zero over the last 40 % of the steps.

    Args:
        learning_rate: The peak, or (K,) of them.
        step_count: The steps in all.
        step: The step's index.
    """
    return learning_rate * min(1, (1 - step / step_count) / ANNEALING_FRACTION)
