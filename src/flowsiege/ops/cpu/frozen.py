"""Convolutions whose weights do not change, differentiated with respect to the input only."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from flowsiege.ops.cpu import kernels
from flowsiege.ops.geometry import Geometry

_CONSTANT_SCOPE: ContextVar[object | None] = ContextVar("constant_scope", default=None)
_PACKED_WEIGHTS = WeakIdKeyDictionary()


def is_applicable(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Return whether `apply_frozen_convolution` supports these operands.

    Args:
        x: (B,C,H,W).
        weight: As for `F.conv2d`, or `F.conv_transpose2d` if transposed.
        bias: One value for each output channel, or None.
    """
    return (
        x.is_cpu
        and x.dtype == weight.dtype == torch.float32
        and not weight.requires_grad
        and not (bias is not None and bias.requires_grad)
        and torch.backends.mkldnn.is_available()
        and bool(torch.backends.mkldnn.enabled)
        and not (torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling() or torch.jit.is_tracing())
    )


@contextmanager
def assume_constant_weights() -> Iterator[None]:
    """Assume that nothing writes to a weight through `.data` or NumPy, so that each is compared once."""
    token = _CONSTANT_SCOPE.set(object())
    try:
        yield
    finally:
        _CONSTANT_SCOPE.reset(token)


def apply_frozen_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    """Convolve with a packed copy of the weight, which is rebuilt if any value has changed.

    Args:
        x: (B,C,H,W).
        weight: As for `F.conv2d`, or `F.conv_transpose2d` if transposed.
        bias: One value for each output channel, or None.
        geometry: The kernel size, stride, padding and dilation.
    """
    packed = _PACKED_WEIGHTS.get(weight)
    scope = _CONSTANT_SCOPE.get()
    stamp = scope, 0 if weight.is_inference() else weight._version
    # Writing through `.data` does not change the version, so the values must be compared.
    is_verified = packed is not None and scope is not None and packed.stamp == stamp
    if packed is None or not (is_verified or _are_bits_equal(packed.weight, weight)):
        packed = _PACKED_WEIGHTS[weight] = _PackedWeight(weight)
    packed.stamp = stamp
    return _Convolution.apply(x, packed, bias, geometry)


def _are_bits_equal(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first.view(torch.int32), second.view(torch.int32))


class _PackedWeight:
    """A copy of one weight tensor, in every form that has been needed so far."""

    def __init__(self, weight: Tensor):
        self.weight = weight.detach().clone()
        self.stamp: object = None
        self.kernels: dict[object, kernels.Kernel] = {}

    def apply_kernel(
        self, x: Tensor, bias: Tensor | None, geometry: Geometry, output_padding: tuple[int, int] = (0, 0)
    ) -> Tensor:
        weight = self.weight
        flip = geometry.transposed and geometry.stride == (1, 1)
        if flip:  # without a stride, a transposed convolution is an ordinary one with the kernel flipped
            top, left = (
                dilation * (kernel - 1) - padding
                for kernel, padding, dilation in zip(
                    geometry.kernel, geometry.padding, geometry.dilation, strict=True
                )
            )
            weight = weight.transpose(0, 1)
            geometry = geometry._replace(padding=(top, left), transposed=False)
        create_kernel = kernels.select_kernel_factory(weight, geometry, x.shape[2:])
        key = create_kernel, geometry, flip, output_padding
        if key not in self.kernels:
            self.kernels[key] = create_kernel(weight.flip(2, 3) if flip else weight, geometry, output_padding)
        output = self.kernels[key](x.contiguous(memory_format=torch.channels_last), bias)
        return output.contiguous(memory_format=torch.channels_last).detach()


class _Convolution(torch.autograd.Function):
    """Keeps no input for the backward pass, which only the weights' gradient would need."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, packed: _PackedWeight, bias: Tensor | None, geometry: Geometry
    ) -> Tensor:
        ctx.packed, ctx.geometry, ctx.size = packed, geometry, x.shape[2:]
        return packed.apply_kernel(x, bias, geometry)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        geometry: Geometry = ctx.geometry
        # The last rows and columns, which a stride may leave unread.
        unread = (
            0 if geometry.transposed else (side + 2 * padding - dilation * (kernel - 1) - 1) % stride
            for side, kernel, stride, padding, dilation in zip(ctx.size, *geometry[:4], strict=True)
        )
        adjoint = geometry._replace(transposed=not geometry.transposed)
        return ctx.packed.apply_kernel(gradient, None, adjoint, tuple(unread)), None, None, None
