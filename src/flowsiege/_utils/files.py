"""Reading with a clear error, and atomic writing."""

import io
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from flowsiege.errors import InputError

MAX_TEXT_BYTES = 2**24

_write_guards: list[tuple[Path, Callable[[], None]]] = []


def read_bytes(path: Path, count: int = -1) -> bytes:
    """Return the content of `path`, or its first `count` bytes."""
    try:
        with path.open("rb") as file:
            return file.read(count)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def read_text(path: Path) -> str:
    """Return the small UTF-8 file at `path`, with or without a byte-order mark, and with any line ends."""
    content = read_bytes(path, MAX_TEXT_BYTES + 1)
    if len(content) > MAX_TEXT_BYTES:
        raise InputError(f"{path} is larger than {MAX_TEXT_BYTES // 2**20} MB, the limit for text files.")
    try:
        return io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def write_bytes(path: Path, content: bytes) -> None:
    """Replace `path` by `content` atomically."""
    with replace_atomically(path) as partial:
        partial.write_bytes(content)


@contextmanager
def guard_writes(directory: Path, check: Callable[[], None]) -> Iterator[None]:
    """Call `check`, which may raise, just before `replace_atomically` renames a file below `directory`."""
    guard = directory.resolve(), check
    _write_guards.append(guard)
    try:
        yield
    finally:
        _write_guards.remove(guard)


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `path` on success and is deleted otherwise."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial{path.suffix}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            for directory, check in _write_guards.copy():
                if path.parent.resolve().is_relative_to(directory):
                    check()
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Fix that, then run the same command again."
        ) from error
