"""A run's directory: its owner, its artifacts, and the checkpoints from which it resumes."""

import itertools
import json
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from flowsiege._utils.files import read_bytes, write_bytes
from flowsiege.errors import InputError
from flowsiege.runs.cache_key import CacheKey, find_difference, hash_cache_key
from flowsiege.runs.checkpoints import encode_state, load_state, merge_states
from flowsiege.runs.locking import lock_directory

CHECKPOINT_SECONDS = 10
OUTPUT_NAMES = (
    "result.json",
    "report.html",
    "patch.png",
    "weights.safetensors",
    "patches",
    "pictures",
    "figures",
    "perturbations",
    "tensors",
    "checkpoints",
)


class RunDirectory:
    """An opened, locked run in the directory `path`."""

    def __init__(self, path: Path):
        self.path = path
        self.artifacts: dict[str, str] = {}
        self.shard_directories: list[Path] = []  # finished runs over consecutive ranges of this one's pairs
        self._started_at = time.monotonic()
        self._first_due_at = self._started_at + CHECKPOINT_SECONDS
        self._due_at: dict[str, float] = {}

    def write_artifact(self, name: str, file: str, content: bytes) -> None:
        """Store an artifact.

        Args:
            name: Its key in the result's `artifacts`.
            file: Its path, relative to the run's directory.
            content: The file's content.
        """
        write_bytes(self.path / file, content)
        self.artifacts[name] = file

    def load_checkpoint(self, part: str) -> Any:
        """Return the last saved state of one `part` of the work, or None."""
        files = [
            RunDirectory(directory)._get_checkpoint_path(part)
            for directory in self.shard_directories or [self.path]
        ]
        if not all(file.exists() for file in files):
            return None
        stored = merge_states([load_state(file) for file in files])
        # Time that earlier attempts spent counts toward the run's cost.
        self._started_at = min(self._started_at, time.monotonic() - stored["seconds"])
        return stored["state"]

    def is_due(self, part: str) -> bool:
        """Return whether it is time for a checkpoint of one `part` of the work."""
        return time.monotonic() > self._due_at.get(part, self._first_due_at)

    def save_checkpoint(self, part: str, state: Callable[[], Any], *, now: bool = False) -> None:
        """Save a checkpoint if one is due.

        Args:
            part: Names the part of the work, and its file.
            state: Returns what to save. It is called only if a checkpoint is saved.
            now: Whether to save although none is due.
        """
        before = time.monotonic()
        if now or self.is_due(part):
            write_bytes(
                self._get_checkpoint_path(part), encode_state({"seconds": self.seconds, "state": state()})
            )
            after = time.monotonic()
            # However large the state or slow the disk, saving takes a thirtieth of the time at most.
            self._due_at[part] = after + max(CHECKPOINT_SECONDS, 30 * (after - before))

    def drop_checkpoint(self, part: str) -> None:
        """Delete the checkpoint of one `part` of the work."""
        self._get_checkpoint_path(part).unlink(missing_ok=True)

    def drop_checkpoints(self) -> None:
        """Delete all checkpoints."""
        shutil.rmtree(self.path / "checkpoints", ignore_errors=True)

    @property
    def seconds(self) -> float:
        """The run's duration so far, with that of earlier attempts."""
        return time.monotonic() - self._started_at

    def _get_checkpoint_path(self, part: str) -> Path:
        return self.path / "checkpoints" / f"{part}.safetensors"


@contextmanager
def open_run(out: Path | None, key: CacheKey, *, reuses_finished: bool = True) -> Iterator[RunDirectory]:
    """Lock the directory of the run with this cache key.

    Args:
        out: The directory, or None for one in runs/ that is named after `key`.
        key: All that decides the result.
        reuses_finished: Whether a default directory may be one that holds a finished run.
    """
    path = out or _choose_default_directory(key, reuses_finished)
    _check_owner(path, key)
    with lock_directory(path):
        _check_owner(path, key)  # again, now that no one else can claim it
        if not (path / "run.json").exists():
            write_bytes(path / "run.json", json.dumps(key, indent=1).encode())
        try:
            yield RunDirectory(path)
        except Exception:
            if not any((path / name).exists() for name in OUTPUT_NAMES):
                # Nothing can be resumed, so a corrected command may use the directory.
                (path / "run.json").unlink()
            raise


def _choose_default_directory(key: CacheKey, reuses_finished: bool) -> Path:
    stem = f"{key['command']}-{hash_cache_key(key)[:8]}"
    paths = (Path("runs", f"{stem}-{n}" if n > 1 else stem) for n in itertools.count(1))
    return next(
        path
        for path in paths
        if not _find_conflict(path, key) and (reuses_finished or not (path / "result.json").exists())
    )


def _check_owner(path: Path, key: CacheKey) -> None:
    if conflict := _find_conflict(path, key):
        raise InputError(f"{path} {conflict}. Nothing was changed; give another --out.")


def _find_conflict(path: Path, key: CacheKey) -> str | None:
    """Return why the run with this key may not write to `path`, or None."""
    if not (path / "run.json").exists():
        taken = [name for name in OUTPUT_NAMES if (path / name).exists()]
        return f"already holds {taken[0]}" if taken else None
    try:
        difference = find_difference(dict(json.loads(read_bytes(path / "run.json"))), key)
    except (ValueError, TypeError, KeyError):
        return "holds a run.json that flowsiege cannot read"
    return difference and f"holds a different run ({difference})"
