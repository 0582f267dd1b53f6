"""`Memo`: values computed from files, kept in memory and in the cache directory."""

import hashlib
import os
import zlib
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from flowsiege.io.downloads import get_cache_directory

MAX_LOADED_MEMOS = 1024


class Memo:
    """A mapping between ASCII strings without whitespace, backed by the append-only file `path`.

    Jobs append without a lock. Each line ends in its checksum, so a line torn by a full disk or by
    concurrent appends on NFS is ignored. A file that cannot be read or written only costs recomputation.
    """

    def __init__(self, path: Path):
        self._path = path
        self._values: dict[str, str] = {}
        with suppress(OSError), path.open("rb") as file:
            for line in file:
                entry, _, checksum = line.rstrip(b"\n").rpartition(b" ")
                if checksum == _compute_checksum(entry):
                    key, _, value = entry.decode("ascii").partition(" ")
                    self._values[key] = value

    def get_value(self, key: str) -> str | None:
        """Return the value of `key`, or None."""
        return self._values.get(key)

    def set_value(self, key: str, value: str) -> None:
        """Store `value` under `key`, in memory and in the file."""
        self._values[key] = value
        entry = f"{key} {value}".encode("ascii")
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab") as file:
                # The leading newline terminates a torn previous line.
                file.write(b"\n" + entry + b" " + _compute_checksum(entry))


def open_memo(namespace: str, path: Path) -> Memo:
    """Return the memo of `namespace` for the directory of `path`, so that a job loads only its own data's."""
    directory_hash = hashlib.sha256(os.fsencode(path.absolute().parent)).hexdigest()[:16]
    return _load_memo(get_cache_directory() / namespace / directory_hash)


@lru_cache(MAX_LOADED_MEMOS)
def _load_memo(path: Path) -> Memo:
    return Memo(path)


def _compute_checksum(entry: bytes) -> bytes:
    return b"%08x" % zlib.crc32(entry)
