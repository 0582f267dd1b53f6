"""Memoized hashes of whole files."""

import hashlib
import os
import time
from pathlib import Path

from flowsiege.errors import InputError
from flowsiege.io.memo import open_memo

# Exceeds the coarsest timestamp granularity, FAT's 2 s.
MIN_AGE_NANOSECONDS = 3 * 10**9


def hash_file(path: Path) -> str:
    """Return the SHA-256 of the whole content of `path`, in hexadecimal.

    The result is memoized by path, size, inode, modification time and status change time. A file that
    changed in the last seconds is not memoized, since a further write could leave its timestamps equal.
    """
    memo = open_memo("file-hashes", path)
    try:
        # Opening makes an NFS client revalidate the attributes that it caches; `stat` alone does not.
        with path.open("rb") as file:
            now = time.time_ns()
            status = os.fstat(file.fileno())
            key = _build_key(path, status)
            if digest := memo.get_value(key):
                return digest
            digest = hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if min(abs(now - status.st_mtime_ns), abs(now - status.st_ctime_ns)) > MIN_AGE_NANOSECONDS:
        memo.set_value(key, digest)
    return digest


def _build_key(path: Path, status: os.stat_result) -> str:
    fields = path.name, status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns
    return hashlib.sha256(ascii(fields).encode()).hexdigest()[:32]
