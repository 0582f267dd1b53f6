"""Keeping the training set disjoint from the evaluation set."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from math import ceil

from flowsiege.datasets.identification import PairIdentifier, is_identifiable
from flowsiege.datasets.in_memory import IndexedPairs
from flowsiege.datasets.layouts.kitti import find_overlapping_drive, get_drive_frame
from flowsiege.datasets.layouts.listing import format_names
from flowsiege.datasets.pairs import FilePair, FilePairs, Pairs, ScenePairs
from flowsiege.datasets.signatures import FrameIndex
from flowsiege.datasets.videos import VideoPairs
from flowsiege.errors import InputError

SCENE_SIZE = (320, 768)
MAX_VALIDATION_PAIRS = 200

# A training set is decoded in advance if it is small, in absolute terms or relative to the evaluation set.
MAX_DECODED_PAIRS = 500
MAX_DECODED_RATIO = 4
# So is a larger one, if so many of its probed pairs overlap that drawing could fail to find another.
PROBE_COUNT = 32
MAX_OVERLAPPING_PROBES = 3


def create_evaluation_scenes(count: int, size: tuple[int, int] | None) -> Pairs:
    """Return `count` generated scenes, the default data, large enough for a crop of (H,W) `size`."""
    return ScenePairs("generated scenes", "scored", range(count), _fit_scene_size(size))


def create_training_scenes(size: tuple[int, int] | None) -> Pairs:
    """Return generated scenes that are never evaluated, large enough for a crop of (H,W) `size`."""
    return ScenePairs("generated scenes", "training", range(10**6), _fit_scene_size(size))


def _fit_scene_size(size: tuple[int, int] | None) -> tuple[int, int]:
    height, width = size or SCENE_SIZE
    return max(height, SCENE_SIZE[0]), max(width, SCENE_SIZE[1])


def split_dataset(
    pairs: Pairs, limit: int | None, every: int = 1, *, quiet: bool = True
) -> tuple[Pairs, Pairs]:
    """Return (training, evaluated): the first half is evaluated, or less under a `limit`.

    The parts are contiguous, because neighboring frames of a video are nearly the same. The notes of
    `pairs` go to the evaluated part; those of the training part count the duplicates that it lost.

    Args:
        pairs: The dataset.
        limit: The maximum number of evaluated pairs.
        every: The stride of the evaluated pairs.
        quiet: Whether to hide the progress.
    """
    count = min((limit or len(pairs)) * every, ceil(len(pairs) / 2))
    evaluated = pairs.select_pairs(slice(0, count, every))
    if limit and len(evaluated) < limit:
        note = f"Only {len(evaluated)} pair(s) are evaluated, since the other half is trained on."
        evaluated = evaluated.add_notes(note)
    # Pairs at the boundary share a frame by construction, which needs no note.
    training = pairs.select_pairs(slice(count + 1 if isinstance(pairs, VideoPairs) else count, None))
    if isinstance(training, FilePairs) and isinstance(evaluated, FilePairs):
        locations = {location for pair in evaluated.items for location in _get_locations(pair)}
        items = [pair for pair in training.items if locations.isdisjoint(_get_locations(pair))]
        training = replace(training, items=items)
    return exclude_overlap(replace(training, notes=()), evaluated, quiet=quiet), evaluated


def _get_locations(pair: FilePair) -> list[Hashable]:
    return [get_drive_frame(path) or path for path in (pair.first, pair.second)]


def hold_out_validation(pairs: Pairs) -> tuple[Pairs, Pairs]:
    """Split `pairs` into (training, validation): at most `MAX_VALIDATION_PAIRS` of the first fifth."""
    count = max(1, len(pairs) // 5)
    every = ceil(count / MAX_VALIDATION_PAIRS)
    training, validation = split_dataset(pairs, count // every, every)
    if not len(training):
        raise InputError(
            "Choosing among seeds and learning rates needs more training pairs, to hold some out."
        )
    return training.add_notes(*pairs.notes), validation


def exclude_overlap(
    training: Pairs, evaluated: Pairs, *, decode_all: bool = False, quiet: bool = True
) -> Pairs:
    """Return `training` without the pairs that share a frame or the ground truth with `evaluated`.

    Identical files and the other stereo view are found without decoding. Copies in another encoding are
    found by their signatures: now, or through `Pairs.excluded_frames` when a large set's pair is drawn.

    Args:
        training: The pairs to filter. A note of the result counts the excluded ones.
        evaluated: The evaluation set.
        decode_all: Whether to compare every pair now, however many there are.
        quiet: Whether to hide the progress.
    """
    if not (is_identifiable(training) and is_identifiable(evaluated)):
        return training
    identifier = PairIdentifier(training)
    evaluated_identifier = PairIdentifier(evaluated)
    keys = {key for index in range(len(evaluated)) for key in evaluated_identifier.get_source_keys(index)}
    indices = [index for index in range(len(training)) if keys.isdisjoint(identifier.get_source_keys(index))]
    if indices:
        frames = FrameIndex(evaluated_identifier.collect_signatures(quiet=quiet))
        is_small = len(indices) <= max(MAX_DECODED_PAIRS, MAX_DECODED_RATIO * len(evaluated))
        if decode_all or is_small or _is_overlap_frequent(identifier, indices, frames):
            matches = map(frames.match_pair, identifier.stream_signatures(indices, quiet=quiet))
            indices = [index for index, match in zip(indices, matches, strict=True) if not match]
        else:
            training = replace(training, excluded_frames=(*training.excluded_frames, frames))
    excluded_count = len(training) - len(indices)
    if not excluded_count:
        return training
    note = f"{excluded_count} training pair(s) share a frame with the evaluated data and are excluded."
    return _select_pairs(training, indices).add_notes(note)


def _is_overlap_frequent(identifier: PairIdentifier, indices: Sequence[int], frames: FrameIndex) -> bool:
    probes = indices[:: ceil(len(indices) / PROBE_COUNT)]
    matches = map(frames.match_pair, identifier.stream_signatures(probes))
    return sum(map(bool, matches)) > MAX_OVERLAPPING_PROBES


def _select_pairs(pairs: Pairs, indices: Sequence[int]) -> Pairs:
    if isinstance(pairs, VideoPairs):
        return replace(pairs, numbers=[pairs.numbers[index] for index in indices])
    if isinstance(pairs, IndexedPairs):
        return replace(pairs, indices=[pairs.indices[index] for index in indices])
    assert isinstance(pairs, FilePairs)
    return replace(pairs, items=[pairs.items[index] for index in indices])


def exclude_kitti2015_drives(training: Pairs) -> Pairs:
    """Return `training` without the raw drives that KITTI 2015 was cut from."""
    if not isinstance(training, FilePairs):
        return training
    drives = [find_overlapping_drive(pair.first) for pair in training.items]
    names = sorted(set(filter(None, drives)))
    if not names:
        return training
    kept = [pair for pair, drive in zip(training.items, drives, strict=True) if not drive]
    note = (
        f"{len(names)} drive(s) that KITTI 2015 was cut from are excluded from training: "
        f"{format_names(names)}."
    )
    if not kept:
        raise InputError(f"{note} No other drive remains; add drives, or give --keep-overlap.")
    return replace(training, items=kept).add_notes(note)
