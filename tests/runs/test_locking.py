"""Locks on a file system without flock."""

import errno
import fcntl
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from flowsiege import InputError
from flowsiege.runs import locking
from flowsiege.runs.locking import hold_lock, lock_directory

HEARTBEAT_SECONDS, LEASE_SECONDS = 0.05, 1.5
OWNER = f"""
import errno, fcntl, socket, sys
from pathlib import Path
from flowsiege._utils.files import write_bytes
from flowsiege.runs import locking

def flock(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")

fcntl.flock = flock
if sys.argv[1] == "remote":
    socket.gethostname = lambda: "another-node"
locking.HEARTBEAT_SECONDS, locking.LEASE_SECONDS = {HEARTBEAT_SECONDS}, {LEASE_SECONDS}
with locking.lock_directory(Path("out")):
    print(flush=True)
    input()
    write_bytes(Path("out/result.json"), b"first owner")
"""


def disable_flock(monkeypatch, code):
    def raise_unsupported(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", raise_unsupported)
    monkeypatch.setattr(locking, "HEARTBEAT_SECONDS", HEARTBEAT_SECONDS)
    monkeypatch.setattr(locking, "LEASE_SECONDS", LEASE_SECONDS)


@contextmanager
def start_owner(host):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", OWNER, host], text=True, **pipes) as owner:
        try:
            assert owner.stdout.readline() == "\n"
            yield owner
        finally:
            owner.kill()


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_lock_is_exclusive_and_released(code, monkeypatch):
    disable_flock(monkeypatch, code)
    for _ in range(2):
        with (
            lock_directory(Path("out")),
            pytest.raises(InputError, match="Another run"),
            lock_directory(Path("out")),
        ):
            pass


@pytest.mark.parametrize("host", ["local", "remote"])
def test_live_owner_is_named_and_killed_owner_is_superseded(host, monkeypatch, capsys):
    disable_flock(monkeypatch, errno.ENOSYS)
    with (
        start_owner(host),
        pytest.raises(InputError, match=r"out/\.lock\.lease"),
        lock_directory(Path("out")),
    ):
        pass
    capsys.readouterr()
    start = time.monotonic()
    with hold_lock(Path("out/.lock"), blocking=True):
        seconds = time.monotonic() - start
    assert (seconds >= LEASE_SECONDS) == (host == "remote")
    assert (".lock.lease" in capsys.readouterr().err) == (host == "remote")


def test_suspended_owner_cannot_write_after_its_lease_expired(monkeypatch):
    disable_flock(monkeypatch, errno.ENOSYS)
    with start_owner("remote") as owner:
        owner.send_signal(signal.SIGSTOP)
        os.waitpid(owner.pid, os.WUNTRACED)
        with lock_directory(Path("out")):
            owner.send_signal(signal.SIGCONT)
            assert "lost the lock file" in owner.communicate("\n")[1]
            assert Path("out/.lock.lease").exists()
    assert not Path("out/result.json").exists()
