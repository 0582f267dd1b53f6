"""Muon (Jordan et al. 2024) for convolutions; `torch.optim.Muon` takes matrices only, from 2.9 on."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_STEPS = 5
MOMENTUM = 0.95


class Muon(torch.optim.Optimizer):
    """Nesterov momentum whose update is orthogonalized, then scaled to the size of Adam's.

    Args:
        parameters: Convolution weights, each (out,in,h,w).
        lr: The learning rate.
        weight_decay: Decoupled, as in AdamW.
        dtype: Of the orthogonalization.
    """

    def __init__(self, parameters: Iterable[Tensor], lr: float, weight_decay: float, dtype: torch.dtype):
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                if not self.state[weight]:
                    self.state[weight]["average"] = torch.zeros_like(weight)
                average = self.state[weight]["average"].lerp_(weight.grad, 1 - MOMENTUM)
                # Channels last, which is the weights' memory layout.
                update = weight.grad.lerp(average, MOMENTUM).permute(0, 2, 3, 1)
                # Inputs are mostly positive, so a shift of a whole filter would deactivate its unit.
                centered = update - update.mean((1, 2, 3), keepdim=True)
                matrix = _orthogonalize_matrix(centered.flatten(1).to(self.dtype))
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.permute(0, 2, 3, 1).add_(
                    matrix.reshape(update.shape),
                    alpha=-0.2 * max(matrix.shape) ** 0.5 * group["lr"],
                )


def _orthogonalize_matrix(matrix: Tensor) -> Tensor:
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=b, alpha=c), matrix, beta=a)
    return matrix
