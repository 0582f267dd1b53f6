"""Naming a parameter as its caller does: `--train-data` on the command line, `train_data` in Python."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_USES_OPTION_NAMES = ContextVar("uses_option_names", default=False)
# A shell command in backticks or single quotes keeps its options.
_OPTION = re.compile(r"`[^`]*`|'(?:flowsiege|pip) [^']*'|(?<![^\s(])--([a-z][a-z0-9]*(?:-[a-z0-9]+)*)")


@contextmanager
def use_option_names() -> Iterator[None]:
    """Let messages name command-line options."""
    token = _USES_OPTION_NAMES.set(True)
    try:
        yield
    finally:
        _USES_OPTION_NAMES.reset(token)


def format_message(message: str) -> str:
    """Return `message`, which is written with command-line options, in the caller's terms."""
    if _USES_OPTION_NAMES.get():
        return message
    return _OPTION.sub(lambda match: f"`{match[1].replace('-', '_')}`" if match[1] else match[0], message)
