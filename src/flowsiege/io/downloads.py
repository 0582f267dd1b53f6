"""Downloading a file into the cache, where it appears only once it is complete and verified."""

import hashlib
import math
import os
import shutil
import tempfile
import zipfile
from collections.abc import Callable
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from flowsiege._utils.progress import track_progress
from flowsiege.errors import InputError

MEGABYTE = 2**20
MAX_BYTES = 2**32  # six times FlowNet2
TIMEOUT_SECONDS = 20


def get_cache_directory() -> Path:
    """Return `FLOWSIEGE_CACHE`, or flowsiege's directory in the user's cache."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "flowsiege")
    return Path(os.environ.get("FLOWSIEGE_CACHE") or default).expanduser()


def download_file(
    url: str,
    destination: Path,
    check: Callable[[Path], object],
    *,
    member: str | None = None,
    sha256: str = "",
    quiet: bool = False,
) -> None:
    """Download a file, verify it, and move it into place.

    Args:
        url: The source.
        destination: The file to create.
        check: Raises `InputError` if the downloaded file is invalid.
        member: The file to extract, if `url` is a zip archive.
        sha256: The expected digest in hexadecimal, or a prefix of it.
        quiet: Whether to hide the progress.
    """
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".download-", dir=destination.parent) as directory:
            file = Path(directory, destination.name)
            _fetch_url(url, file.with_suffix(".zip") if member else file, quiet)
            if member:
                _extract_member(file.with_suffix(".zip"), member, file)
            with file.open("rb") as content:
                digest = hashlib.file_digest(content, "sha256").hexdigest()
            if not digest.startswith(sha256):
                raise InputError(f"its SHA-256 starts with {digest[:8]}, not {sha256[:8]}")
            try:
                check(file)
            except InputError as error:
                raise InputError(
                    str(error).replace(str(file), "the downloaded file").partition(". ")[0]
                ) from error
            file.replace(destination)
    except (OSError, HTTPException, zipfile.BadZipFile, InputError) as error:
        extraction_hint = f", take {member} out of it," if member else ""
        raise InputError(
            f"Cannot download {destination.name}: {str(getattr(error, 'reason', error)).rstrip('.')}. Try "
            f"again, or fetch {url} yourself{extraction_hint} and save it as {destination}."
        ) from error


def _fetch_url(url: str, file: Path, quiet: bool) -> None:
    with urlopen(url, timeout=TIMEOUT_SECONDS) as response, file.open("wb") as sink:
        length = response.length
        total = math.ceil(length / MEGABYTE) if length else None
        with track_progress("Downloading (MB)", total, quiet=quiet) as advance:
            while chunk := response.read(MEGABYTE):
                sink.write(chunk)
                _check_length(max(sink.tell(), length or 0))
                advance()
        if length and sink.tell() < length:
            raise InputError(f"it was cut off after {sink.tell():,} of {length:,} bytes")


def _extract_member(archive: Path, member: str, file: Path) -> None:
    with zipfile.ZipFile(archive) as members:
        if member not in members.namelist():
            raise InputError(f"the archive lacks {member}")
        _check_length(members.getinfo(member).file_size)
        with members.open(member) as source, file.open("wb") as sink:
            shutil.copyfileobj(source, sink)


def _check_length(length: int) -> None:
    if length > MAX_BYTES:
        raise InputError(f"it is larger than the limit of {MAX_BYTES // 2**30} GB")
