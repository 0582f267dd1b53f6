"""The joint magnitude of an image's derivatives (Lis 2022, equations 3.8 and 3.17)."""

from typing import Any

import torch
from torch import Tensor

EPSILON = 1e-6  # keeps the root differentiable on flat areas
AXES = (-2, -1)


def compute_joint_magnitude(image: Tensor, order: int) -> Tensor:
    """Return (B,1,H,W): the L2 norm, over axes and channels, of the `order`-th derivatives of `image`."""
    return _JointMagnitude.apply(image, order)


def _compute_difference(image: Tensor, axis: int) -> Tensor:
    """Return the forward difference along `axis`, with reflection padding."""
    count = image.shape[axis] - 1
    result = torch.empty_like(image)
    torch.sub(
        image.narrow(axis, 1, count),
        image.narrow(axis, 0, count),
        out=result.narrow(axis, 0, count),
    )
    result.select(axis, count).copy_(-result.select(axis, count - 1))
    return result


def _add_transposed_difference(total: Tensor, gradient: Tensor, axis: int) -> Tensor:
    count = gradient.shape[axis] - 1
    total.sub_(gradient).narrow(axis, 1, count).add_(gradient.narrow(axis, 0, count))
    total.select(axis, count - 1).add_(gradient.select(axis, count))
    return total


class _JointMagnitude(torch.autograd.Function):
    """A custom backward pass, because autograd would make a full copy of the frame for every slice."""

    @staticmethod
    def forward(ctx: Any, image: Tensor, order: int) -> Tensor:
        derivatives = [image, image]
        for _ in range(order):
            derivatives = [
                _compute_difference(derivative, axis)
                for derivative, axis in zip(derivatives, AXES, strict=True)
            ]
        magnitude = torch.full_like(image[:, :1], EPSILON)
        for derivative in derivatives:
            for channel in derivative.split(1, dim=1):
                magnitude.addcmul_(channel, channel)
        ctx.order = order
        ctx.save_for_backward(magnitude.sqrt_(), *derivatives)
        return magnitude

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        magnitude, *derivatives = ctx.saved_tensors
        weight = gradient / magnitude
        total = torch.zeros_like(derivatives[0])
        for derivative, axis in zip(derivatives, AXES, strict=True):
            part = derivative * weight
            for _ in range(ctx.order - 1):
                part = _add_transposed_difference(torch.zeros_like(part), part, axis)
            _add_transposed_difference(total, part, axis)
        return total, None
