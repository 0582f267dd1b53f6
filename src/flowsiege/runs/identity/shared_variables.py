"""The class attributes and global variables that a user's methods can read."""

from collections.abc import Iterable, Iterator
from functools import partial
from inspect import isclass, ismethod, ismodule, unwrap
from sys import modules
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from flowsiege._utils.source_files import is_installed


def list_shared_variables(roots: Iterable[Any]) -> dict[str, list[Any]]:
    """Return the variables that the users' code in `roots` refers to, directly or through its calls.

    Args:
        roots: Classes, functions and other objects. What a constructor reads is skipped, since it ends up
            in instance attributes.
    """
    variables: dict[str, list[Any]] = {}
    pending = list(roots)
    visited = {}
    while pending:
        value = pending.pop()
        if id(value) in visited:
            continue
        visited[id(value)] = value  # the reference keeps the id unique
        if isinstance(value, FunctionType) and is_user_function(value):
            found = [(f"global {name}", item) for name, item in _list_globals(value)]
        elif isclass(value):
            found = [(f"class attribute {name}", item) for name, item in _list_class_attributes(value)]
            pending += [method for name, method in list_user_methods(value) if name != "__init__"]
        else:
            found = []
            pending += _list_callable_parts(value)
        for name, item in found:
            variables.setdefault(name, []).append(item)
            pending.append(item)
    return variables


def list_user_methods(kind: type) -> list[tuple[str, FunctionType]]:
    """Return the methods and property getters that the user wrote for `kind` and its bases, with names."""
    members = ((name, _unwrap_method(member)) for base in kind.__mro__ for name, member in vars(base).items())
    return [(name, f) for name, f in members if isinstance(f, FunctionType) and is_user_function(f)]


def is_user_class(kind: type) -> bool:
    """Return whether `kind` was defined outside Python, the installed packages and flowsiege."""
    if kind.__module__ not in modules or kind.__module__ == "__main__":
        return kind.__module__ in ("__main__", "<run_path>")
    return _is_user_file(vars(modules[kind.__module__]).get("__file__"))


def is_user_function(function: FunctionType) -> bool:
    """Return whether `function` was defined outside Python, the installed packages and flowsiege."""
    file = function.__code__.co_filename
    return not file.startswith(("<frozen", "<eval_with_key>")) and not is_installed(file)


def _unwrap_method(member: Any) -> Any:
    if isinstance(member, staticmethod | classmethod):
        member = member.__func__
    elif isinstance(member, property):
        member = member.fget
    return unwrap(member) if isinstance(member, FunctionType) else member


def _list_class_attributes(kind: type) -> Iterator[tuple[str, Any]]:
    for base in filter(is_user_class, kind.__mro__):
        for name, member in vars(base).items():
            if not name.startswith(("__", "_abc_")) and not isinstance(_unwrap_method(member), FunctionType):
                yield name, member


def _list_callable_parts(value: Any) -> list[Any]:
    if isinstance(value, partial):
        return [value.func]
    if ismethod(value):
        return [value.__func__]
    if isinstance(value, FunctionType):  # a library's decorator
        return [unwrap(value)]
    if isinstance(value, list | tuple):
        return [item for item in value if callable(item)]
    return [type(value)] if is_user_class(type(value)) and not isinstance(value, nn.Module) else []


def _list_globals(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """Yield the globals that `function` names; of a user's module, the attributes that it names."""
    names = sorted(set(_list_names(function.__code__)))
    namespaces = [function.__globals__]
    visited = {id(function.__globals__)}
    while namespaces:
        namespace = namespaces.pop()
        for name in names:
            if name not in namespace or name.startswith("__"):
                continue
            value = namespace[name]
            if not ismodule(value):
                yield name, value
            elif id(vars(value)) not in visited and _is_user_file(vars(value).get("__file__")):
                visited.add(id(vars(value)))
                namespaces.append(vars(value))


def _is_user_file(file: object) -> bool:
    return isinstance(file, str) and not is_installed(file)


def _list_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _list_names(constant)
