import hashlib
import os
from pathlib import Path

import pytest

from flowsiege import InputError
from flowsiege.io import hashing, memo
from flowsiege.io.hashing import hash_file


def test_hash_is_reused_by_a_later_process(monkeypatch):
    monkeypatch.setattr(hashing, "MIN_AGE_NANOSECONDS", -1)
    Path("file").write_bytes(b"content")
    hash_file(Path("file"))
    memo._load_memo.cache_clear()
    monkeypatch.setattr(hashlib, "file_digest", None)
    assert hash_file(Path("file")) == hashlib.sha256(b"content").hexdigest()


def test_rewrite_with_restored_modification_time_changes_hash(monkeypatch):
    monkeypatch.setattr(hashing, "MIN_AGE_NANOSECONDS", -1)
    path = Path("file")
    path.write_bytes(b"first")
    status = path.stat()
    hash_file(path)
    while path.stat().st_ctime_ns == status.st_ctime_ns:
        path.write_bytes(b"other")
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert hash_file(path) == hashlib.sha256(b"other").hexdigest()


def test_rewrite_within_timestamp_granularity_changes_hash(monkeypatch):
    path = Path("file")
    path.write_bytes(b"first")
    status = path.stat()
    monkeypatch.setattr(os, "fstat", lambda _: status)
    hash_file(path)
    path.write_bytes(b"other")
    assert hash_file(path) == hashlib.sha256(b"other").hexdigest()


def test_unusable_cache_directory_is_ignored(monkeypatch):
    monkeypatch.setattr(hashing, "MIN_AGE_NANOSECONDS", -1)
    Path("cache").write_bytes(b"not a directory")
    assert hash_file(Path("cache")) == hashlib.sha256(b"not a directory").hexdigest()


def test_missing_file_is_named():
    with pytest.raises(InputError, match="Cannot read absent"):
        hash_file(Path("absent"))


def test_memo_skips_torn_line_and_keeps_entries_of_concurrent_writers():
    path = Path("memo")
    first, second = memo.Memo(path), memo.Memo(path)
    first.set_value("a", "1")
    second.set_value("b", "2222222222")
    path.write_bytes(path.read_bytes()[:-12])
    second.set_value("c", "3")
    assert [memo.Memo(path).get_value(key) for key in "abc"] == ["1", None, "3"]
