"""Notes on what lies beside the frames and is not used: images, ground truth and unreadable entries."""

import re
from collections.abc import Iterator
from pathlib import Path

from flowsiege.datasets.layouts import frames
from flowsiege.datasets.layouts.annotations import (
    FLOW_WORD,
    QUALIFIER_WORD,
    is_flow_directory,
    is_kitti_flow,
    list_frames,
)
from flowsiege.datasets.layouts.listing import (
    format_names,
    is_present,
    is_readable,
    list_broken_links,
    list_files,
    list_files_by_stem,
    list_subdirectories,
)
from flowsiege.datasets.layouts.names import split_words
from flowsiege.datasets.pairs import FilePairs, Pairs
from flowsiege.datasets.videos import VideoPairs
from flowsiege.io.images import IMAGE_SUFFIXES

FLOW_SUFFIXES = (".flo", ".flo5", ".pfm")
ARRAY_SUFFIXES = (".npy", ".npz", ".exr", ".h5", ".mat")  # flow only if the file or its directory says so
MAX_HEIGHT = 4  # from FlyingThings3D's frames up to their pass


def describe_unused_files(root: Path, pairs: Pairs, *, needs_ground_truth: bool) -> list[str]:
    """Return notes on what `pairs`, found in the directory `root`, leave unused.

    Args:
        root: The directory that the user gave.
        pairs: The pairs found in it.
        needs_ground_truth: Whether to report unused ground truth if no pair has any.
    """
    items = pairs.items if isinstance(pairs, FilePairs) else []
    used = {path for pair in items for path in (pair.first, pair.second)}
    if isinstance(pairs, VideoPairs):
        used = {video.path for video in pairs.videos}
    directories = sorted({path.parent for path in used})
    ancestors = {path for directory in directories for path in (directory, *directory.parents)}
    visited = sorted(path for path in ancestors if path.is_relative_to(root))
    children = [child for path in visited for child in list_subdirectories(path)]
    is_plain = pairs.name == frames.NAME

    images: list[Path] = []
    for directory in sorted({pair.first.parent for pair in items}):
        # A dataset's layout reports its own unpaired frames.
        accounted = used if is_plain else set(list_frames(directory).values())
        images += [path for path in list_files_by_stem(directory).values() if path not in accounted]
    flows: list[Path] = []
    if needs_ground_truth and not any(pair.truth for pair in items):
        nearby = [*directories, *filter(is_readable, children if is_plain else [])]
        flows = _find_ground_truth(directories, nearby, used)
    links = [link for path in visited for link in list_broken_links(path)]
    images = list(filter(is_present, images))
    unused = {
        "image(s) are masks, depth maps or flow, or have no adjacent frame, and are excluded": images,
        "flow file(s) are not used as ground truth, because no known layout assigns them to a pair": flows,
        "link(s) are broken and are excluded": links,
        "subdirectory(ies) cannot be read and are excluded": [c for c in children if not is_readable(c)],
    }
    return [
        f"{len(paths)} {description}: {format_names([_format_path(path, root) for path in paths])}."
        for description, paths in unused.items()
        if paths
    ]


def _format_path(path: Path, root: Path) -> str:
    return str(path.relative_to(root) if path.is_relative_to(root) else path)


def _find_ground_truth(directories: list[Path], nearby: list[Path], used: set[Path]) -> list[Path]:
    """Return the flow files in `nearby`, and those in the flow directories that parallel `directories`."""
    flows = [path for directory in dict.fromkeys(nearby) for path in _list_flow_files(directory, used)]
    # Outside the given directory, only a number in common ties flow files to these frames.
    frame_numbers = {number for path in used for number in _parse_numbers(path)}
    for directory in _find_flow_directories(directories):
        files = _list_flow_files(directory, used)
        if any(frame_numbers & _parse_numbers(path) for path in files):
            flows += files
    return list(dict.fromkeys(flows))


def _parse_numbers(path: Path) -> set[int]:
    return {int(number) for number in re.findall(r"[0-9]+", path.stem)}


def _find_flow_directories(directories: list[Path]) -> list[Path]:
    """Return the flow directories in or beside `directories`, or at the same path in another tree."""
    siblings: dict[Path, list[Path]] = {}
    found: list[Path] = []
    for directory in directories:
        for height, parent in enumerate([directory, *directory.parents][: MAX_HEIGHT + 2]):
            if parent not in siblings:
                children = list_subdirectories(parent) if is_readable(parent) else []
                siblings[parent] = [child for child in children if is_flow_directory(child.name)]
            parts = directory.relative_to(parent).parts
            for sibling in siblings[parent]:
                is_parallel = height <= 2 or is_readable(sibling / parts[1])
                if is_parallel and not directory.is_relative_to(sibling):
                    found += _walk_flow_directory(sibling, parts)
    return list(dict.fromkeys(found))


def _walk_flow_directory(directory: Path, parts: tuple[str, ...], depth: int = 0) -> Iterator[Path]:
    """Yield `directory` and its descendants that are named after `parts`, flow or a direction."""
    if not is_readable(directory) or depth > MAX_HEIGHT + 1:
        return
    yield directory
    for child in list_subdirectories(directory):
        words = split_words(child.name)
        is_direction = bool(words) and all(map(QUALIFIER_WORD.fullmatch, words))
        if child.name in parts or is_direction or is_flow_directory(child.name):
            yield from _walk_flow_directory(child, parts, depth + 1)


def _list_flow_files(directory: Path, used: set[Path]) -> list[Path]:
    flows, images = [], []
    holds_flow = is_flow_directory(directory.name)
    for path in list_files(directory):
        suffix = path.suffix.lower()
        is_named_flow = holds_flow or any(map(FLOW_WORD.fullmatch, split_words(path.stem)))
        if suffix in FLOW_SUFFIXES or (suffix in ARRAY_SUFFIXES and is_named_flow):
            flows.append(path)
        elif suffix in IMAGE_SUFFIXES and is_named_flow and path not in used:
            images.append(path)
    return flows + images if images and is_kitti_flow(images[0]) else flows
