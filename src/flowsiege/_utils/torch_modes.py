"""Isolating a command from the thread-local modes of its caller."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

AUTOCAST_DEVICE_TYPES = ("cpu", "cuda", "mps", "xpu")


@contextmanager
def use_default_modes() -> Iterator[None]:
    """Disable inference mode and autocast, and enable gradients. Also usable as a decorator."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for device_type in filter(torch.is_autocast_enabled, AUTOCAST_DEVICE_TYPES):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


@contextmanager
def use_eager_execution(model: nn.Module) -> Iterator[None]:
    """Bypass `torch.compile` in `model`: compiled code ignores hooks that are registered after tracing."""
    is_compiled = any(
        hasattr(part, "_orig_mod") or getattr(part, "_compiled_call_impl", None) for part in model.modules()
    )
    with ExitStack() as stack:
        if is_compiled:  # set_stance imports the compiler, which takes seconds
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield
