"""Backward passes that an optimization may use instead of the exact one. Values never change."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from flowsiege.ops.cpu.region_tensors import RegionTensor

# `smooth`: every ReLU has a ramp as its derivative. `bpda`: in addition, a defense has the identity.
Surrogate = Literal["exact", "smooth", "bpda"]

RAMP_WIDTH = 1.25  # standard deviations of the activation's input
RECTIFIERS = {F.relu, F.relu_, torch.relu, Tensor.relu, Tensor.relu_, F.leaky_relu, F.leaky_relu_}
DEFAULT_LEAK = 0.01  # of `leaky_relu`

uses_bpda = ContextVar("uses_bpda", default=False)


@contextmanager
def use_surrogate(surrogate: Surrogate) -> Iterator[None]:
    """Give the graph that is built inside this context the backward pass of `surrogate`."""
    with ExitStack() as stack:
        if surrogate != "exact":
            stack.enter_context(_SmoothRectifiers())
        stack.callback(uses_bpda.reset, uses_bpda.set(surrogate == "bpda"))
        yield


def add_identity_gradient(output: Tensor, frames: Tensor) -> Tensor:
    """Return the values of `output`, with the identity added to their derivative by `frames`."""
    return output + (frames - frames.detach())


class _SmoothRectifiers(TorchFunctionMode):
    """Units that are just inactive get a gradient too, so that it depends less on the current pair."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function not in RECTIFIERS or not args:
            return function(*args, **kwargs)
        inputs = args[0]
        if isinstance(inputs, RegionTensor):
            with self:  # a mode is inactive in its own handler
                return RegionTensor.__torch_function__(function, types, args, kwargs)
        # In place on a view, the node that gets the hook would belong to the view's base.
        if not (torch.is_grad_enabled() and inputs.requires_grad) or inputs._is_view() or inputs.ndim < 2:
            return function(*args, **kwargs)
        leak = 0.0
        if function in (F.leaky_relu, F.leaky_relu_):
            leak = args[1] if len(args) > 1 else kwargs.get("negative_slope", DEFAULT_LEAK)
        slopes = _compute_ramp(inputs.detach(), leak)
        outputs = function(*args, **kwargs)
        outputs.grad_fn.register_hook(
            lambda _, gradients: (None if gradients[0] is None else gradients[0] * slopes,)
        )
        return outputs


def _compute_ramp(inputs: Tensor, leak: float) -> Tensor:
    """Return slopes that rise from `leak` to 1 around zero, scaled for each sample."""
    subsampled = inputs[..., ::4] if inputs.ndim > 2 else inputs
    spread = subsampled.float().std(tuple(range(1, inputs.ndim)), correction=0, keepdim=True)
    factor = 1 / (RAMP_WIDTH * spread).clamp(min=1e-4)
    return (inputs * factor.to(inputs.dtype)).add_((1 + leak) / 2).clamp_(leak, 1)
