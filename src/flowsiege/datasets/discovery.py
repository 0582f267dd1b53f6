"""`open_data`: finding the pairs at a path, or in a user's dataset."""

import os
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from flowsiege.datasets.in_memory import open_in_memory
from flowsiege.datasets.layouts import benchmarks, kitti
from flowsiege.datasets.layouts.annotations import is_annotation_directory
from flowsiege.datasets.layouts.frames import pair_frames
from flowsiege.datasets.layouts.listing import (
    Selection,
    format_names,
    is_readable,
    list_subdirectories,
    require_readable,
)
from flowsiege.datasets.layouts.unused import describe_unused_files
from flowsiege.datasets.pairs import Pairs
from flowsiege.datasets.videos import create_video_pairs, open_video_directory
from flowsiege.errors import InputError
from flowsiege.io.images import IMAGE_SUFFIXES
from flowsiege.io.videos import Video

LAYOUTS = (
    kitti.open_kitti_flow,
    kitti.open_kitti_raw,
    benchmarks.open_sintel,
    benchmarks.open_flying_chairs,
    benchmarks.open_flying_things,
    benchmarks.open_middlebury,
    benchmarks.open_hd1k,
    benchmarks.open_spring,
    benchmarks.open_chairs_sdhom,
)
MAX_SEARCH_DEPTH = 3  # archives unpack into a directory or two of their own
MAX_DIRECTORY_COUNT = 5000


def open_data(path: Any, truth: str | None = "occ", *, training: bool = False) -> Pairs:
    """Return the pairs of a dataset. They have a length, and indexing them gives tuples of (C,H,W) tensors.

    Args:
        path: A dataset's directory, a directory of frames or videos, a video, or a torch `Dataset` or list
            of (frame1, frame2[, flow[, valid]]), which must not change while the result is in use.
        truth: KITTI's ground truth, `occ` or `noc`. None reads no ground truth files, and implies `training`.
        training: Whether to select the training part of a dataset that has a published split.
    """
    if isinstance(path, Pairs):
        return path
    if not isinstance(path, str | os.PathLike):
        return open_in_memory(path)
    # Not `resolve`: a link keeps its own name, which may be the one that the layout needs.
    path = Path(os.path.normpath(Path(path).expanduser().absolute()))
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    if path.suffix.lower() in IMAGE_SUFFIXES and path.is_file():
        raise InputError(
            f"{path} is one image. Give a dataset's directory, a directory of frames or a video."
        )
    if path.is_dir():
        if pairs := _search_directory(path, Selection(truth, training or not truth)):
            return pairs.add_notes(*describe_unused_files(path, pairs, needs_ground_truth=bool(truth)))
    elif pairs := create_video_pairs([Video(path)]):
        return pairs
    raise InputError(
        f"{path} holds no pair of frames. Give a directory with two or more consecutive frames of one scene "
        "and camera (masks, depth maps and flow images do not count), a video, or a dataset that "
        "'flowsiege list' names."
    )


def _search_directory(root: Path, selection: Selection) -> Pairs | None:
    """Prefer a known layout, even further down, to loose frames in a subdirectory.

    An unreadable directory that is no deeper than the result could hold other data, so it raises.
    """
    levels: list[list[Path]] = []
    level = [root]
    while level and len(levels) <= MAX_SEARCH_DEPTH:
        levels.append(level)
        readable = list(filter(is_readable, level))
        if found := {path: pairs for path in readable if (pairs := _open_layout(path, selection))}:
            require_readable(chain(*levels))
            return _get_only_result(root, found)
        if len(levels) == 1 and readable and (frames := pair_frames(root)):
            return frames
        level = [child for path in readable for child in list_subdirectories(path)][:MAX_DIRECTORY_COUNT]
    return _search_loose_files(root, [*levels, level])


def _search_loose_files(root: Path, levels: list[list[Path]]) -> Pairs | None:
    """Return the frames or videos nearest to `root`. Directories of annotations are a last resort."""
    annotations: dict[Path, Pairs] = {}
    for level in levels:
        require_readable(level)
        found = {path: pairs for path in level if (pairs := pair_frames(path) or open_video_directory(path))}
        for path in list(found):
            if any(map(is_annotation_directory, path.relative_to(root).parts)):
                annotations[path] = found.pop(path)
        if not found:
            continue
        result = _get_only_result(root, found)
        if names := [str(path.relative_to(root)) for path in annotations]:
            return result.add_notes(
                f"{len(names)} directory(ies) of annotations are excluded: {format_names(names)}."
            )
        return result
    if not annotations:
        return None
    note = f"The frames are read from {next(iter(annotations))}, whose name suggests annotations."
    return _get_only_result(root, annotations).add_notes(note)


def _open_layout(directory: Path, selection: Selection) -> Pairs | None:
    for path in filter(is_readable, (directory / "training", directory)):
        for layout in LAYOUTS:
            if pairs := layout(path, selection):
                return pairs
    return None


def _get_only_result(root: Path, found: Mapping[Path, Pairs]) -> Pairs:
    if len(found) > 1:
        names = format_names([f"{path.relative_to(root)} ({pairs.name})" for path, pairs in found.items()])
        raise InputError(f"{root} holds several sets of frames: {names}. Give one of them.")
    return next(iter(found.values()))
