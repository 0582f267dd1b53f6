"""Exclusive access to an output directory or a job, also on file systems without `flock`."""

import errno
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from filelock import FileLock, SoftFileLease, Timeout

from flowsiege._utils.files import guard_writes
from flowsiege._utils.progress import log_message
from flowsiege.errors import InputError

# Reported on Lustre without the flock option, on NFS without a lock daemon, and on some FUSE mounts.
FLOCK_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP)
HEARTBEAT_SECONDS = 1.0
LEASE_SECONDS = 60.0  # without a heartbeat; all processes that share a lease must use the same value


@contextmanager
def lock_directory(path: Path) -> Iterator[None]:
    """Create the directory `path` and lock it. Raise `InputError` if a live process holds the lock."""
    with ExitStack() as stack:
        try:
            path.mkdir(parents=True, exist_ok=True)
            stack.enter_context(hold_lock(path / ".lock", blocking=False))
        except Timeout as error:
            raise InputError(
                f"Another run is using {path}: it holds the lock file {error.lock_file}. "
                f"Wait for it to end, or give another --out."
            ) from None
        except OSError as error:
            raise InputError(
                f"Cannot use {path} as a directory: {error.strerror}. Give another --out."
            ) from error
        yield


@contextmanager
def hold_lock(lock_file: Path, *, blocking: bool) -> Iterator[None]:
    """Hold `lock_file` with `flock`, or with a lease where the file system has no `flock`.

    Args:
        lock_file: The lock's path, in an existing directory.
        blocking: Whether to wait for a live owner. Otherwise a live owner raises `filelock.Timeout`.
    """
    with ExitStack() as stack:
        try:
            stack.enter_context(_hold_flock(lock_file, blocking=blocking))
        except OSError as error:
            if error.errno not in FLOCK_UNSUPPORTED:
                raise
            lease_file = lock_file.with_name(f"{lock_file.name}.lease")
            stack.enter_context(_hold_lease(lease_file, blocking=blocking))
        yield


@contextmanager
def _hold_flock(lock_file: Path, *, blocking: bool) -> Iterator[None]:
    # filelock's own fallback never recovers the marker of an owner that died on another host.
    lock = FileLock(lock_file, fallback_to_soft=False)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        if not blocking:
            raise
        log_message(f"Waiting for the process that holds the lock file {lock_file}.", quiet=False)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextmanager
def _hold_lease(lease_file: Path, *, blocking: bool) -> Iterator[None]:
    """Take over from a dead process of this host at once, and from any other owner after `LEASE_SECONDS`."""
    lease = SoftFileLease(
        lease_file, lease_duration=LEASE_SECONDS, heartbeat_interval=HEARTBEAT_SECONDS, thread_local=False
    )
    first_heartbeat = _read_heartbeat(lease_file)
    is_logged = False
    while not lease.is_locked:
        try:
            lease.acquire(timeout=2 * HEARTBEAT_SECONDS)
        except Timeout:
            if not blocking and _read_heartbeat(lease_file) != first_heartbeat:
                raise
            if not is_logged:
                log_message(
                    f"Waiting for the lock file {lease_file}. It expires after {LEASE_SECONDS:g} s "
                    f"without a heartbeat from its owner.",
                    quiet=False,
                )
                is_logged = True
    try:
        with guard_writes(lease_file.parent, partial(_check_lease, lease_file.absolute(), lease.token)):
            yield
    finally:
        lease.release()


def _read_heartbeat(lease_file: Path) -> int | None:
    """Return the modification time in nanoseconds. Opening the file bypasses NFS's attribute cache."""
    with suppress(FileNotFoundError), lease_file.open("rb") as file:
        return os.fstat(file.fileno()).st_mtime_ns
    return None


def _check_lease(lease_file: Path, token: str | None) -> None:
    """Stop an owner that was suspended until its lease expired, before it replaces its successor's files."""
    with suppress(FileNotFoundError):
        if token and token in lease_file.read_text(errors="replace"):
            return
    raise InputError(
        f"This run lost the lock file {lease_file}: it was deleted, or another run took it over after "
        f"{LEASE_SECONDS:g} s without a heartbeat. Run the same command again."
    )
