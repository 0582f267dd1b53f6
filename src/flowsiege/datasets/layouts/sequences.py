"""Grouping the frames of one directory into sequences: one scene and one camera each, in temporal order."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from flowsiege.datasets.layouts.gaps import compute_steps, find_gaps, has_only_ordinals
from flowsiege.datasets.layouts.names import FrameName, parse_names, split_words
from flowsiege.errors import InputError
from flowsiege.io.images import read_image

CAMERA_WORDS = {"left", "right", "l", "r", "front", "rear", "back", "center", "side"}
# The text before a number that identifies a camera or a scene, or that counts frames.
IDENTIFIER_PREFIX = re.compile(
    r"(?<![a-z])(cam|camera|c|view|ch|channel|sensor|scene|seq|sequence|clip|video|vid|take|shot)[-_ ]?$"
)
INDEX_PREFIX = re.compile(r"(?<![a-z])(img|im|frame|t)[-_ ]?$")
# In these names the second field is the frame index, even if it is the same in every name.
CITYSCAPES_NAME = re.compile(r"\D+_\d{6}_\d{6}_(left|right)Img(8|16)bit.*")
KITTI_NAME = re.compile(r"\D*\d{6}_1[01]\D*")
CITYSCAPES_SNIPPET_LENGTH = 30
HASH_NAME = re.compile(r"(?=.*[a-f])[0-9a-f-]{16,}")
# The words that mark the first and the second frame of a pair.
ROLE_WORDS = (
    ("prev", "next"),
    ("prev", "curr"),
    ("prev", "cur"),
    ("previous", "next"),
    ("previous", "current"),
    ("first", "second"),
    ("before", "after"),
    ("source", "target"),
    ("src", "tgt"),
    ("src", "dst"),
    ("a", "b"),
)
MAX_CAMERA_COUNT = 12
SAMPLE_COUNT = 3


@dataclass(frozen=True)
class FrameSequence:
    """`stems` in temporal order. `gaps` holds each index whose frame is not adjacent to the next one."""

    pattern: str
    stems: list[str]
    gaps: set[int] = field(default_factory=set)
    is_irregular: bool = False  # the numbers give no stride, so gaps cannot be found


def find_sequences(frames: Mapping[str, Path]) -> list[FrameSequence]:
    """Return the sequences among `frames`, which maps stems in natural order to files."""
    names = parse_names(list(frames))
    groups = group_names(names, lambda name: name.template)
    if len(groups) > 1 and _are_mostly_singletons(groups):
        cameras = group_names(names, lambda name: frozenset(CAMERA_WORDS & {*split_words(name.stem)}))
        sequences = [sequence for camera in cameras for sequence in _order_unrelated_names(camera)]
    elif role_pairs := _pair_by_role(groups, frames):
        sequences = role_pairs
    else:
        sequences = [sequence for group in groups for sequence in _split_template(group, frames)]
    ranks = {stem: rank for rank, stem in enumerate(frames)}
    return sorted(sequences, key=lambda sequence: ranks[sequence.stems[0]])


def group_names(names: Iterable[FrameName], key: Callable[[FrameName], Hashable]) -> list[list[FrameName]]:
    """Group `names` by `key`, keeping their order."""
    groups = defaultdict(list)
    for name in names:
        groups[key(name)].append(name)
    return list(groups.values())


def _group_by_fields(names: Iterable[FrameName], indices: Sequence[int]) -> list[list[FrameName]]:
    return group_names(names, lambda name: tuple(name.fields[index].value for index in indices))


def _are_mostly_singletons(groups: Sequence[Sequence[FrameName]]) -> bool:
    return median(len(group) for group in groups for _ in group) == 1


def _create_singletons(names: Iterable[FrameName]) -> list[FrameSequence]:
    return [FrameSequence(name.stem, [name.stem]) for name in names]


def _order_unrelated_names(names: list[FrameName]) -> list[FrameSequence]:
    """Names without a common template are one sequence, unless they are one frame each of many scenes."""
    if all(HASH_NAME.fullmatch(name.stem) for name in names):
        return _create_singletons(names)
    if all(name.fields for name in names):
        value_count = len(_group_by_fields(names, [0]))
        if len({name.template[0] for name in names}) > 1:
            if value_count == 1 and len(names[0].fields[0].text) > 1:  # bear_00000, camel_00000
                return _create_singletons(names)
        elif value_count == len(names):  # 001_start, 002_turn
            return [_create_sequence(names, 0)]
    return [FrameSequence(names[0].stem, [name.stem for name in names])]


def _pair_by_role(groups: list[list[FrameName]], frames: Mapping[str, Path]) -> list[FrameSequence]:
    """Return one sequence per number if two templates are a pair's frames, as in 01_prev and 01_next."""
    if len(groups) != 2:
        return []
    roles = {"".join(split_words(group[0].suffix)): group for group in groups}
    order = next((words for words in ROLE_WORDS if set(words) == set(roles)), None)
    if order is None:
        return []
    scenes = group_names([*roles[order[0]], *roles[order[1]]], lambda name: name.fields)
    # a and b can also be two cameras.
    if order == ("a", "b") and not _are_much_more_similar(scenes, groups, frames):
        return []
    return [FrameSequence(scene[0].stem, [name.stem for name in scene]) for scene in scenes]


def _split_template(names: list[FrameName], frames: Mapping[str, Path]) -> list[FrameSequence]:
    """Split `names` of one template by the fields that identify a scene or a camera."""
    if all(CITYSCAPES_NAME.fullmatch(name.stem) or KITTI_NAME.fullmatch(name.stem) for name in names):
        scenes = _group_by_fields(names, [0])
        return [_create_sequence(scene, 1, CITYSCAPES_SNIPPET_LENGTH - 1) for scene in scenes]
    fields = names[0].fields
    varying = [index for index in range(len(fields)) if len(_group_by_fields(names, [index])) > 1]
    if not varying:
        return _create_singletons(names)
    identifiers = [index for index in varying if IDENTIFIER_PREFIX.search(fields[index].prefix)]
    if identifiers == varying:
        # video_0001 counts frames; cam0 and scene1_0001 do not.
        widths = {index: max(len(name.fields[index].text) for name in names) for index in varying}
        time_index = max(reversed(varying), key=widths.__getitem__)
        is_camera = fields[time_index].prefix.endswith(("cam", "camera"))
        if widths[time_index] <= 2 and (len(fields) > 1 or is_camera):
            return _create_singletons(names)
        identifiers.remove(time_index)
    candidates = [index for index in varying if index not in identifiers]
    # The first field that tells the remaining frames apart is the time; any after it are metadata.
    while len(candidates) > 1:
        if _are_mostly_singletons(_group_by_fields(names, [*identifiers, candidates[0]])):
            break
        if len(candidates) == 2 and _is_time_then_camera(names, identifiers, *candidates, frames=frames):
            candidates.reverse()
        identifiers.append(candidates.pop(0))
    return [_create_sequence(group, candidates[0]) for group in _group_by_fields(names, identifiers)]


def _is_time_then_camera(
    names: list[FrameName], identifiers: list[int], outer: int, inner: int, *, frames: Mapping[str, Path]
) -> bool:
    """Tell TIME_CAMERA from SCENE_TIME, given the indices of the `outer` and `inner` fields."""
    inner_count = len(_group_by_fields(names, [inner]))
    if inner_count > MAX_CAMERA_COUNT or INDEX_PREFIX.search(names[0].fields[inner].prefix):
        return False
    outer_field = names[0].fields[outer]
    is_unix_time = outer_field.is_timestamp and not outer_field.is_date_time
    if is_unix_time and len(_group_by_fields(names, [outer])) > inner_count:
        return True
    cameras = _group_by_fields(names, [*identifiers, inner])
    return _are_much_more_similar(cameras, _group_by_fields(names, [*identifiers, outer]), frames)


def _are_much_more_similar(
    groups: list[list[FrameName]], default_groups: list[list[FrameName]], frames: Mapping[str, Path]
) -> bool:
    """Decide ambiguous names by content: consecutive frames differ much less than cameras or scenes do."""
    return _measure_difference(groups, frames) < _measure_difference(default_groups, frames) / 2


def _measure_difference(groups: list[list[FrameName]], frames: Mapping[str, Path]) -> float:
    """Return the typical absolute difference of the first two frames of `groups`; inf if incomparable."""
    differences = []
    for group in [group for group in groups if len(group) > 1][:SAMPLE_COUNT]:
        try:
            first, second = (read_image(frames[name.stem]) for name in group[:2])
        except InputError:
            continue  # The file is reported if its pair is read.
        differences.append(float((first - second).abs().mean() if first.shape == second.shape else "inf"))
    return median(differences or [float("inf")])


def _create_sequence(names: list[FrameName], time_index: int, max_step: int | None = None) -> FrameSequence:
    """Order `names` by the field at `time_index`. A step above `max_step` is always a gap."""
    names = sorted(names, key=lambda name: name.fields[time_index].value)
    times = [name.fields[time_index] for name in names]
    pattern, stems = names[0].format_pattern(time_index), [name.stem for name in names]
    gaps = find_gaps(times)
    if gaps and has_only_ordinals(times):
        return FrameSequence(pattern, stems, is_irregular=True)
    if max_step:
        gaps |= {index for index, step in enumerate(compute_steps(times)) if step > max_step}
    # A timestamp after a consecutive index still shows dropped frames.
    for column in list(zip(*(name.fields for name in names), strict=False))[time_index + 1 :]:
        if all(field.is_timestamp for field in column) and all(step > 0 for step in compute_steps(column)):
            gaps |= find_gaps(column)
    return FrameSequence(pattern, stems, gaps)
