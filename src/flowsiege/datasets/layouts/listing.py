"""Listing directories in natural order without system files, and reporting missing files."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from flowsiege.datasets.pairs import FilePair, FilePairs
from flowsiege.errors import InputError
from flowsiege.io.images import IMAGE_SUFFIXES

MAX_NAMED = 5
IGNORED_PREFIXES = (".", "__MACOSX", "@eaDir", "lost+found", "$RECYCLE.BIN", "System Volume Information")

Candidate = tuple[str, Path | None, Path | None, Path | None]  # id, first frame, second frame, ground truth


class Selection(NamedTuple):
    """The kind of ground `truth` to read, if any, and whether to take a published split's `training` part."""

    truth: str | None
    training: bool


def get_natural_key(name: str) -> tuple[list[int | str], str]:
    """Return a sort key for `name` that puts frame2 before frame10."""
    parts = re.split(r"([0-9]+)", name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def _list_entries(directory: Path, predicate: Callable[[os.DirEntry[str]], bool]) -> list[Path]:
    """Return the entries that satisfy `predicate` in natural order; none if `directory` does not exist."""
    try:
        with os.scandir(directory) as entries:
            names = [
                entry.name
                for entry in entries
                if not entry.name.startswith(IGNORED_PREFIXES) and predicate(entry)
            ]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise InputError(f"Cannot read {directory}: {error.strerror}.") from error
    return [directory / name for name in sorted(names, key=get_natural_key)]


def _is_broken_link(entry: os.DirEntry[str]) -> bool:
    return entry.is_symlink() and not is_present(Path(entry))


def is_present(path: Path) -> bool:
    """Return whether `path` exists, following links. A target that may not be accessed does not."""
    return os.path.exists(path)  # noqa: PTH110 (Path.exists raises PermissionError)


def is_readable(directory: Path) -> bool:
    """Return whether `directory` can be listed and entered."""
    return os.access(directory, os.R_OK | os.X_OK)


def require_readable(directories: Iterable[Path]) -> None:
    """Raise `InputError` if any of `directories` is unreadable."""
    if unreadable := [str(path) for path in directories if not is_readable(path)]:
        raise InputError(
            f"Cannot read {format_names(unreadable)}. Ask for access, or give a directory without it."
        )


def list_files(directory: Path) -> list[Path]:
    """Return the files in `directory`, in natural order."""
    return _list_entries(directory, lambda entry: not _is_broken_link(entry) and entry.is_file())


def list_broken_links(directory: Path) -> list[Path]:
    """Return the links in `directory` whose targets are missing."""
    return _list_entries(directory, _is_broken_link)


def list_subdirectories(directory: Path) -> list[Path]:
    """Return the subdirectories of `directory`, readable or not."""
    return _list_entries(directory, lambda entry: not _is_broken_link(entry) and entry.is_dir())


def list_scenes(directory: Path) -> list[Path]:
    """Return the subdirectories of `directory`. An unreadable one raises: skipping it changes metrics."""
    scenes = list_subdirectories(directory)
    require_readable(scenes)
    return scenes


def list_files_by_stem(directory: Path, suffixes: Sequence[str] = IMAGE_SUFFIXES) -> dict[str, Path]:
    """Return the files in `directory` with one of `suffixes` in natural order, including broken links."""
    files: dict[str, Path] = {}
    for path in _list_entries(directory, lambda entry: _is_broken_link(entry) or entry.is_file()):
        if path.suffix.lower() in suffixes and files.setdefault(path.stem, path) is not path:
            raise InputError(
                f"{directory} holds both {files[path.stem].name} and {path.name}. Keep one of each frame."
            )
    return {stem: files[stem] for stem in sorted(files, key=get_natural_key)}


def format_names(names: Sequence[str]) -> str:
    """Return the first `MAX_NAMED` of `names`, and the count of the rest."""
    rest = f" and {len(names) - MAX_NAMED} more" if len(names) > MAX_NAMED else ""
    return ", ".join(names[:MAX_NAMED]) + rest


def gather_pairs(
    name: str,
    candidates: Iterable[Candidate],
    *,
    truth: str | None,
    truth_step: int = 1,
) -> FilePairs | None:
    """Return the complete pairs with notes on missing files, or None if there is none.

    Args:
        name: The kind of dataset.
        candidates: Each pair's id and files.
        truth: The name of the expected ground truth, or None to ignore it.
        truth_step: The stride at which the ground truth is subsampled.
    """
    pairs, incomplete = [], []
    for pair_id, first, second, flow in candidates:
        if first and second and is_present(first) and is_present(second):
            ground_truth = flow if truth and flow and is_present(flow) else None
            pairs.append(FilePair(pair_id, first, second, ground_truth, truth_step))
        else:
            incomplete.append(pair_id)
    unlabeled = [pair.id for pair in pairs if not pair.truth]
    notes = []
    if incomplete:
        notes.append(
            f"{name}: {len(incomplete)} pair(s) lack a frame and are excluded: {format_names(incomplete)}."
        )
    if truth and unlabeled:
        notes.append(
            f"{name}: {len(unlabeled)} of {len(pairs)} pairs have no {truth}, so they count toward "
            f"deviation but not EPE: {format_names(unlabeled)}."
        )
    return FilePairs(name, pairs, notes=tuple(notes)) if pairs else None


def increment_stem(stem: str) -> str:
    """Return `stem` with its last number incremented: frame_0009 gives frame_0010."""
    return re.sub(r"[0-9]+(?=[^0-9]*$)", lambda n: f"{int(n[0]) + 1:0{len(n[0])}d}", stem)


def pair_consecutive(
    frames: dict[str, Path], expected: Iterable[str] = ()
) -> list[tuple[str, Path | None, Path | None]]:
    """Pair each of `frames` but the last, and each `expected` stem, with the next frame or None."""
    stems = sorted({*list(frames)[:-1], *expected}, key=get_natural_key)
    return [(stem, frames.get(stem), frames.get(increment_stem(stem))) for stem in stems]
