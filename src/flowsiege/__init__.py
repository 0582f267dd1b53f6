"""How far can an attacker push an optical-flow network, and does a defense help?

The public names are in `__init__.pyi`. They load on first use, so that the command starts without
importing torch.
"""

from importlib import import_module as _import_module
from typing import Any as _Any

import lazy_loader

_get_listed, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__.remove("list")  # a star import must not hide the built-in


def __getattr__(name: str) -> _Any:
    """A command is a function as soon as it is in the registry."""
    if name not in __all__ and name in _import_module("flowsiege.config.commands").CONFIG_TYPES:
        return getattr(_import_module("flowsiege.api"), name)
    return _get_listed(name)
