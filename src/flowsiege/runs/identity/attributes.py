"""Python values as JSON that is equal between processes, and changes with any setting."""

import dataclasses
import hashlib
from argparse import Namespace
from collections.abc import Mapping, Sequence, Set
from enum import Enum
from functools import partial
from inspect import isclass, ismethod, ismodule
from pathlib import PurePath
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn

from flowsiege.runs.identity.shared_variables import (
    is_user_class,
    is_user_function,
    list_shared_variables,
    list_user_methods,
)

MAX_DEPTH = 8
MAX_ARRAY_ELEMENTS = 256  # larger arrays are caches or weights, which the behavior covers
PLAIN_TYPES = (type(None), int, float, complex, str, bytes, range, slice, PurePath, Enum, np.generic)
HOOK_ATTRIBUTES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
MODULE_INTERNALS = frozenset(vars(nn.Module())) | {"caveats", "trained_on"}


def describe_module_attributes(module: nn.Module, *, is_unused: bool = False) -> dict[str, Any]:
    """Return the class, hooks, attributes and global variables of one module, without its children.

    Args:
        module: A network, a defense or one of their submodules.
        is_unused: Whether it was never called. It then has no caches, so buffers and large arrays count too.
    """
    attributes = {name: value for name, value in vars(module).items() if name not in MODULE_INTERNALS}
    attributes |= {
        name: list(hooks.values()) for name in HOOK_ATTRIBUTES if (hooks := vars(module).get(name))
    }
    attributes |= list_shared_variables([type(module), *attributes.values()])
    if is_unused:
        attributes |= dict(module.named_buffers(recurse=False))
    described = {name: describe_value(value, (), is_unused) for name, value in attributes.items()}
    return described | {"__class__": describe_class(type(module))}


def describe_class(kind: type) -> list[Any]:
    """Return the name of `kind`, and the bytecode of the methods that the user wrote."""
    methods = [
        [name, _describe_code(function.__code__), describe_value(function.__defaults__)]
        for name, function in list_user_methods(kind)
    ]
    return [kind.__qualname__, methods]


def describe_value(value: Any, ancestors: tuple[int, ...] = (), hashes_arrays: bool = False) -> Any:
    """Return the settings that a value holds, or None. Objects of libraries count by their type only.

    Args:
        value: Any object.
        ancestors: The ids of the objects that contain it, which end a cycle.
        hashes_arrays: Whether arrays of more than `MAX_ARRAY_ELEMENTS` count too.
    """
    if isinstance(value, PLAIN_TYPES):
        return repr(value)
    if (
        id(value) in ancestors
        or len(ancestors) > MAX_DEPTH
        or isinstance(value, nn.Module)
        or ismodule(value)
    ):
        return None
    if isinstance(value, Tensor | np.ndarray):
        return _describe_array(value, hashes_arrays)
    describe = partial(describe_value, ancestors=(*ancestors, id(value)), hashes_arrays=hashes_arrays)
    if isinstance(value, Mapping):
        described = {str(describe(key)): describe(item) for key, item in value.items()}
        return {key: item for key, item in described.items() if item is not None}
    if isinstance(value, Set):
        return sorted(str(describe(item)) for item in value)
    if isinstance(value, Sequence):
        return [describe(item) for item in value]
    return describe(_list_parts(value))


def _list_parts(value: Any) -> Any:
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if ismethod(value):
        return [value.__func__, value.__self__]
    if isinstance(value, FunctionType) and is_user_function(value):
        return [
            _describe_code(value.__code__),
            value.__defaults__,
            value.__kwdefaults__,
            _read_closure(value),
        ]
    if isclass(value) and is_user_class(value):
        return {name: item for name, item in vars(value).items() if not name.startswith(("__", "_abc_"))}
    if isinstance(value, Namespace | SimpleNamespace | BaseModel) or is_user_class(type(value)):
        slots = {name: getattr(value, name, None) for name in getattr(type(value), "__slots__", ())}
        return getattr(value, "__dict__", slots)
    if dataclasses.is_dataclass(value) and not isclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return (
        value.__qualname__ if isclass(value) or isinstance(value, FunctionType) else type(value).__qualname__
    )


def _describe_code(code: CodeType) -> list[Any]:
    constants = [_describe_code(c) if isinstance(c, CodeType) else describe_value(c) for c in code.co_consts]
    return [code.co_code.hex(), code.co_names, constants]


def _read_closure(function: FunctionType) -> list[Any]:
    values = []
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # the variable is not assigned yet
            values.append(None)
    return values


def _describe_array(array: Tensor | np.ndarray, hashes_arrays: bool) -> str | None:
    if isinstance(array, Tensor) and (array.is_meta or array.is_sparse or nn.parameter.is_lazy(array)):
        return None
    if np.prod(array.shape) <= MAX_ARRAY_ELEMENTS:
        return repr(array.tolist())
    if not hashes_arrays or array.dtype == object:
        return None
    if isinstance(array, Tensor):
        array = array.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy()
    return hashlib.sha256(array.tobytes()).hexdigest()
