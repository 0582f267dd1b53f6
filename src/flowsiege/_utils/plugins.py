"""Users' code, by `module:callable` or through an entry point."""

import inspect
import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import reduce
from importlib.metadata import entry_points
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from flowsiege._utils.source_files import Imports
from flowsiege._utils.user_code import ImportScope, UserCode, import_user_code
from flowsiege.errors import InputError, create_unknown_name_error


def list_entry_points(kind: str) -> dict[str, str]:
    """Return the entry points of the group flowsiege.`kind`, as name -> module:callable."""
    return {
        point.name.lower(): f"{point.module}:{point.attr}"
        for point in entry_points(group=f"flowsiege.{kind}")
    }


@dataclass(frozen=True)
class Plugin:
    """The object that a reference names, and the code that defines it."""

    target: Any
    code: UserCode


@dataclass(frozen=True)
class Origin:
    """The code that built a module, and what that imports."""

    code: UserCode
    imports: Imports


ORIGINS = WeakIdKeyDictionary()  # nn.Module -> Origin


def import_plugin(reference: str) -> Plugin:
    """Import the object that `reference` names, as `package.module:name` or `path/file.py:name`."""
    source, _, name = reference.rpartition(":")
    first, *rest = name.split(".")
    try:
        code = import_user_code(source)
    except Exception as error:  # the user's code may raise anything
        raise InputError(f"Cannot import {source}: {describe_exception(error)}") from error
    with suppress(KeyError, AttributeError):
        return Plugin(reduce(getattr, rest, code.namespace[first]), code)
    raise InputError(f"{source} has no '{name}'. Name a class or function in it.")


def call_with_options(
    name: str, build: Callable[..., Any], options: dict[str, Any], also: Iterable[str] = ()
) -> Any:
    """Return `build(**options)`; raise InputError for an unknown option.

    Args:
        name: What is built, for messages.
        build: The callable.
        options: Its keyword arguments.
        also: Further option names that an error message lists.
    """
    known = inspect.signature(build).parameters
    accepts_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values())
    unknown = [key for key in options if key not in known]
    if unknown and not accepts_any:
        raise create_unknown_name_error(f"{name} setting", unknown[0], [*known, *also])
    return build(**options)


def call_plugin(
    reference: str,
    plugin: Plugin,
    build: Callable[..., Any],
    options: dict[str, Any],
    also: Iterable[str] = (),
) -> Any:
    """Return `build(**options)`, with exceptions converted to InputError.

    Args:
        reference: The plugin's name, for messages.
        plugin: Provides the import scope of the call.
        build: The callable.
        options: Its keyword arguments; numbers and Booleans may be text.
        also: Further option names that an error message lists.
    """
    try:
        with plugin.code.scope.record_imports():
            return call_with_options(reference, build, parse_literals(options), also)
    except InputError:
        raise
    except Exception as error:  # the user's code may raise anything
        raise InputError(
            f"{reference}() failed: {describe_exception(error)} Its arguments can follow, as in "
            f"{reference}:KEY=VALUE."
        ) from error


def parse_literals(options: dict[str, Any]) -> dict[str, Any]:
    """Return `options` with each text that reads as a number or a Boolean converted."""
    return {key: _parse_literal(value) for key, value in options.items()}


def build_module(
    reference: str, plugin: Plugin, options: dict[str, Any], also: Iterable[str] = ()
) -> nn.Module:
    """Return the module that a plugin builds, or a copy if it is one.

    Args:
        reference: The plugin's name, for messages.
        plugin: A module, or a callable that returns one.
        options: The callable's keyword arguments.
        also: Further option names that an error message lists.
    """
    target, scope = plugin.target, plugin.code.scope
    build = (lambda: deepcopy(target)) if isinstance(target, nn.Module) else target
    module = call_plugin(reference, plugin, build, options, also)
    if not isinstance(module, nn.Module):
        raise InputError(f"{reference}() returned a {type(module).__name__}. Return an nn.Module.")
    origin = ORIGINS[module] = Origin(plugin.code, plugin.code.find_imports())
    if origin.imports.has_deferred_import and not isinstance(module, torch.jit.ScriptModule):
        module.register_forward_pre_hook(_create_activation_hook(scope))
    return module


def activate_imports(module: nn.Module) -> None:
    """Let imports inside the methods of `module` find its own files; needed where its hooks do not run."""
    if (origin := ORIGINS.get(module)) and origin.imports.has_deferred_import:
        origin.code.scope.activate_modules()


def _create_activation_hook(scope: ImportScope) -> Callable[..., None]:
    """Return a function, since `deepcopy` would copy the scope behind a bound method."""
    return lambda *_: scope.activate_modules()


def _parse_literal(value: Any) -> Any:
    try:
        return json.loads(value.lower()) if isinstance(value, str) else value
    except ValueError:
        return value


def describe_exception(error: Exception) -> str:
    """Return the type and first line of `error`, as a sentence."""
    return f"{type(error).__name__}: {next(iter(str(error).splitlines()), '').rstrip('.')}."
