"""Temporary changes to users' modules, which are undone afterwards."""

import copy
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin


def set_training_mode(module: nn.Module, mode: bool) -> None:
    """Call `module.train(mode)`, skipping the submodules from `torch.export`, whose mode is fixed."""
    try:
        module.train(mode)
    except NotImplementedError:
        module.training = mode
        for child in module.children():
            set_training_mode(child, mode)


@contextmanager
def replace_inference_tensors(*modules: nn.Module) -> Iterator[None]:
    """Replace the inference tensors in `modules`, which autograd rejects, by normal copies."""
    copies: dict[int, Tensor] = {}  # by id of the original, so that tied weights stay tied

    def convert_value(value: Any) -> Any:
        if type(value) in (list, tuple):
            items = [convert_value(item) for item in value]
            is_unchanged = all(new is old for new, old in zip(items, value, strict=True))
            return value if is_unchanged else type(value)(items)
        if not isinstance(value, Tensor) or nn.parameter.is_lazy(value) or not value.is_inference():
            return value
        if id(value) not in copies:
            clone = value.detach().clone()
            is_parameter = isinstance(value, nn.Parameter)
            copies[id(value)] = nn.Parameter(clone, value.requires_grad) if is_parameter else clone
        return copies[id(value)]

    with ExitStack() as stack:
        for part in nn.ModuleList(modules).modules():
            attribute_dicts = [value for value in vars(part).values() if type(value) is dict]
            mappings: list[Any] = [vars(part), part._parameters, part._buffers, *attribute_dicts]
            for mapping in mappings:
                for name, value in list(mapping.items()):
                    converted = convert_value(value)
                    if converted is not value:
                        mapping[name] = converted
                        stack.callback(mapping.__setitem__, name, value)
        yield


@contextmanager
def preserve_state(model: nn.Module) -> Iterator[None]:
    """Undo what calls of `model` do to the attributes and buffers of its submodules from outside flowsiege.

    Containers, tensors and arrays that are attributes are restored in place. Other objects are not entered.
    """
    with ExitStack() as stack:
        for part in model.modules():
            if type(part).__module__.startswith("flowsiege.") or isinstance(part, LazyModuleMixin):
                continue
            for value in (vars(part), *vars(part).values(), *part.buffers(recurse=False)):
                if isinstance(value, Tensor):
                    stack.callback(_restore_tensor, value, value.detach().clone())
                elif isinstance(value, np.ndarray) and value.flags.writeable:
                    stack.callback(np.copyto, value, value.copy())
                elif isinstance(value, dict | set | list | deque):
                    stack.callback(_restore_container, value, copy.copy(value))
        yield


def _restore_tensor(tensor: Tensor, saved: Tensor) -> None:
    if tensor.layout == torch.strided and tensor.shape == saved.shape and not torch.equal(tensor, saved):
        tensor.data.copy_(saved)


def _restore_container(container: Any, saved: Any) -> None:
    container.clear()
    if isinstance(container, dict | set):
        container.update(saved)
    else:
        container.extend(saved)
