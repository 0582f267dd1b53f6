"""A computed attribute that an instance or a subclass can override."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

Value = TypeVar("Value")


class _NonDataDescriptor:
    def __init__(self, getter: Callable[[Any], Any]):
        self.getter = getter
        self.__doc__ = getter.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else self.getter(instance)


def overridable_property(getter: Callable[[Any], Value]) -> Value:
    """Like `property(getter)`, but an assigned value replaces the computed one. Nothing is cached."""
    return cast(Value, _NonDataDescriptor(getter))
