"""Writing to paths that the user chose, without replacing any file but flowsiege's own unmodified output.

A file is flowsiege's output if the digest of its name and content is recorded. The digest is recorded before
the file is renamed into place, so no interruption leaves an output without a record. Two records are kept:

- An extended attribute of the file, which needs no cache.
- An index in the cache, which needs no extended attributes and also covers copies. Only if neither can be
  written, the index is a hidden directory beside the file.
"""

import hashlib
import os
import sys
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from filecmp import cmp
from functools import cached_property
from pathlib import Path

from flowsiege._utils.files import replace_atomically
from flowsiege.errors import InputError
from flowsiege.io.downloads import get_cache_directory

ATTRIBUTE = "user.flowsiege.digest"
LOCAL_INDEX = ".flowsiege-outputs"
DIGEST_LENGTH = 32  # hexadecimal digits
SHARD_PREFIX_LENGTH = 3  # at most 4096 index files, of which a lookup reads one


class OutputWriter:
    """Checks and writes the output files of one command.

    Args:
        overwrite: Whether files that are not flowsiege's unmodified output may be replaced.
        inputs: The command's input files, which are never replaced. Values that are not paths are ignored.
    """

    def __init__(self, *, overwrite: bool = False, inputs: Iterable[object] = ()):
        self._overwrite = overwrite
        self._inputs = {Path(path).expanduser() for path in inputs if isinstance(path, str | Path)}

    def check_paths(self, paths: Iterable[Path]) -> None:
        """Raise `InputError` unless all `paths` may be written. Nothing is changed."""
        paths = list(paths)
        for directory in {path.parent for path in paths}:
            check_directory(directory)
        existing = [path for path in paths if os.path.lexists(path)]
        for path in existing:
            if _get_file_id(path) in self._input_ids:
                raise InputError(f"{path} is one of the inputs, and would be lost. Give another --out.")
            if path.exists() and not path.is_file():
                raise InputError(f"{path} exists and is not a regular file. Give another --out.")
        if self._overwrite:
            return
        if protected := [path for path in existing if not is_recorded_output(path)]:
            others = f" (and {len(protected) - 1} more)" if len(protected) > 1 else ""
            raise InputError(
                f"{protected[0]}{others} would be lost: flowsiege has no record of writing it, or it was "
                f"modified since. Give another --out, or --overwrite to replace it."
            )

    def write_files(self, contents: Mapping[Path, bytes]) -> None:
        """Check all paths in `contents`, then write each one's content atomically, in order."""
        self.check_paths(contents)
        for path, content in contents.items():
            with self._replace_and_record(path) as partial:
                partial.write_bytes(content)

    def move_file(self, source: Path, path: Path) -> None:
        """Check `path`, then rename the finished file `source`, which is on the same file system, to it."""
        self.check_paths([path])
        with self._replace_and_record(path) as partial:
            source.replace(partial)

    @contextmanager
    def _replace_and_record(self, path: Path) -> Iterator[Path]:
        with replace_atomically(path) as partial:
            yield partial
            # A defense may return its input unchanged. That input must not count as a copy of the output.
            same_named_inputs = self._inputs_by_name.get(normalize_name(path.name), [])
            is_input_copy = any(
                file.is_file() and cmp(partial, file, shallow=False) for file in same_named_inputs
            )
            portable_digest, local_digest = _compute_digests(partial, path)
            _store_digest(local_digest if is_input_copy else portable_digest, partial)

    @cached_property
    def _input_ids(self) -> set[tuple[int, int]]:
        return {file_id for file_id in map(_get_file_id, self._inputs) if file_id}

    @cached_property
    def _inputs_by_name(self) -> dict[str, list[Path]]:
        inputs: dict[str, list[Path]] = {}
        for path in self._inputs:
            inputs.setdefault(normalize_name(path.name), []).append(path)
        return inputs


def check_directory(directory: Path) -> None:
    """Raise `InputError` if `directory`, or the ancestor in which it would be created, is not a directory."""
    for path in directory, *directory.parents:
        if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises for a path that is too long or inaccessible)
            return
        if os.path.lexists(path):
            raise InputError(f"{path} exists and is not a directory. Give another --out.")


def normalize_name(name: str) -> str:
    """Return one string for all spellings of `name` that a case-insensitive file system treats as equal."""
    return unicodedata.normalize("NFC", name).casefold()


def is_recorded_output(path: Path) -> bool:
    """Return whether `path` is a regular file that flowsiege wrote under this name, and is unmodified."""
    if path.is_symlink() or not path.is_file():
        return False
    try:
        digests = _compute_digests(path, path)
    except OSError:
        return False
    if _read_attribute(path) in digests:
        return True
    return any(_is_indexed(digest, shard) for digest in digests for shard in _list_shards(digest, path))


def record_output(path: Path) -> None:
    """Record the existing file `path`, which the caller knows to be flowsiege's unmodified output."""
    _store_digest(_compute_digests(path, path)[0], path)


def _get_file_id(path: Path) -> tuple[int, int] | None:
    """Return the device and inode, which are equal for all links to a file and all spellings of its name."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _compute_digests(content_file: Path, path: Path) -> tuple[str, str]:
    """Return a digest that holds for the name of `path` in any directory, and one for `path` alone."""
    with content_file.open("rb") as file:
        content_digest = hashlib.file_digest(file, "sha256").digest()
    portable, local = (
        hashlib.sha256(content_digest + os.fsencode(name)).hexdigest()[:DIGEST_LENGTH]
        for name in (normalize_name(path.name), path.parent.resolve() / path.name)
    )
    return portable, local


def _store_digest(digest: str, file: Path) -> None:
    has_attribute = _write_attribute(file, digest)
    cache_shard, local_shard = _list_shards(digest, file)
    if not _add_to_index(digest, cache_shard) and not has_attribute:
        _add_to_index(digest, local_shard)


def _read_attribute(path: Path) -> str | None:
    if sys.platform == "linux":
        with suppress(OSError):
            return os.getxattr(path, ATTRIBUTE).decode(errors="replace")
    return None


def _write_attribute(path: Path, digest: str) -> bool:
    if sys.platform == "linux":
        with suppress(OSError):
            os.setxattr(path, ATTRIBUTE, digest.encode())
            return True
    return False


def _list_shards(digest: str, path: Path) -> tuple[Path, Path]:
    """Return the index files that can hold `digest`: in the cache, and beside `path`."""
    name = digest[:SHARD_PREFIX_LENGTH]
    return get_cache_directory() / "outputs" / name, path.parent / LOCAL_INDEX / name


def _is_indexed(digest: str, shard: Path) -> bool:
    with suppress(OSError):
        return digest.encode() in shard.read_bytes()  # a substring search also works after a truncated line
    return False


def _add_to_index(digest: str, shard: Path) -> bool:
    if _is_indexed(digest, shard):
        return True
    with suppress(OSError):
        shard.parent.mkdir(parents=True, exist_ok=True)
        with shard.open("ab") as file:
            file.write(f"{digest}\n".encode())
        return True
    return False
