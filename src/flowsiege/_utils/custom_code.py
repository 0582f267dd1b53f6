"""Recognizing and calling users' code."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from flowsiege._utils.plugins import describe_exception
from flowsiege.errors import InputError


class CustomCodeAdapter:
    """Marks a built-in module whose job is to call a user's module."""


def has_hooks(module: nn.Module) -> bool:
    """Return whether a user's forward or backward hook is registered on `module` itself."""
    registries = (
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
    )
    hooks = (hook for registry in registries for hook in registry.values())
    return any(not str(getattr(hook, "__module__", "")).startswith("flowsiege.") for hook in hooks)


def is_customized(module: nn.Module) -> bool:
    """Return whether `module` itself has a user's class, a hook or a method replaced on the instance."""
    module_type = type(module)
    return (
        not module_type.__module__.startswith(("flowsiege.", "torch."))
        or has_hooks(module)
        or any(
            callable(value) and callable(getattr(module_type, name, None))
            for name, value in vars(module).items()
        )
    )


def is_built_in(model: nn.Module) -> bool:
    """Return whether neither `model` nor any submodule runs a user's code."""
    return not any(isinstance(part, CustomCodeAdapter) or is_customized(part) for part in model.modules())


@contextmanager
def convert_exceptions(context: str, hint: str = "") -> Iterator[None]:
    """Raise an exception from users' code as an `InputError` of the form "`context`: cause. `hint`"."""
    try:
        yield
    except (InputError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise InputError(f"{context}: {describe_exception(error)} {hint}".rstrip()) from error


def call_with_batch_fallback(function: Callable[..., Sequence[Tensor]], *batches: Tensor) -> Sequence[Tensor]:
    """Return `function(*batches)`, computed sample by sample if the whole batch raises `InputError`.

    Exported modules, and code written for OpenCV, often support only a batch size of 1.
    """
    try:
        return function(*batches)
    except InputError:
        if len(batches[0]) == 1:
            raise
    samples = zip(*(batch.split(1) for batch in batches), strict=True)
    outputs = [function(*sample) for sample in samples]
    return [torch.cat(column) for column in zip(*outputs, strict=True)]
