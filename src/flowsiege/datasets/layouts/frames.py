"""A plain directory of frames."""

from itertools import pairwise
from pathlib import Path

from flowsiege.datasets.layouts.annotations import (
    exclude_annotations_by_content,
    has_annotation_suffix,
    list_frames,
)
from flowsiege.datasets.layouts.listing import format_names, is_present
from flowsiege.datasets.layouts.sequences import FrameSequence, find_sequences
from flowsiege.datasets.pairs import FilePair, FilePairs

NAME = "folder of frames"  # stored in results as `provenance.data.kind`


def pair_frames(directory: Path) -> FilePairs | None:
    """Pair consecutive frames of `directory`, never across a scene, a camera, a gap or a missing file."""
    frames = exclude_annotations_by_content(list_frames(directory))
    sequences = find_sequences(frames)
    pairs, gaps = [], []
    for sequence in sequences:
        for index, (first, second) in enumerate(pairwise(sequence.stems)):
            if index in sequence.gaps or not (is_present(frames[first]) and is_present(frames[second])):
                gaps.append(f"{first} to {second}")
            else:
                pairs.append(FilePair(first, frames[first], frames[second]))
    if not pairs:
        return None
    notes = _describe_sequences(sequences, gaps)
    if all(has_annotation_suffix(pair.id) for pair in pairs):
        notes.append(f"The frames are named like annotations: {format_names([pair.id for pair in pairs])}.")
    return FilePairs(NAME, pairs, notes=tuple(notes))


def _describe_sequences(sequences: list[FrameSequence], gaps: list[str]) -> list[str]:
    notes = []
    patterns = [sequence.pattern for sequence in sequences if len(sequence.stems) > 1]
    if len(patterns) > 1:
        notes.append(f"Frames are paired only within sequences of like names: {format_names(patterns)}.")
    if gaps:
        notes.append(
            f"{len(gaps)} pair(s) span a gap or a missing file and are excluded: {format_names(gaps)}."
        )
    if irregular := [sequence.pattern for sequence in sequences if sequence.is_irregular]:
        notes.append(
            f"The frame numbers of {format_names(irregular)} have no regular step. The frames are "
            "paired in numeric order, so a pair may span a gap."
        )
    return notes
