"""Telling frames from the masks, depth maps and flow images that are stored beside them."""

import re
from collections.abc import Mapping
from pathlib import Path

import cv2
import numpy as np

from flowsiege._utils.files import read_bytes
from flowsiege.datasets.layouts.listing import list_files_by_stem
from flowsiege.datasets.layouts.names import parse_names, split_words
from flowsiege.datasets.layouts.sequences import group_names
from flowsiege.errors import InputError
from flowsiege.io.images import decode_image

ANNOTATION_WORD = re.compile(
    r"(mask|depth|depthmap|disp|disparity|disparities|occ|occlusion|segmentation|semantic|annotation|matte)s?"
)
FLOW_WORD = re.compile(r"(optical|opt|gt)?flows?|flo|gt|(ground)?truth")
# These also occur in the names of scenes: traffic_flow_001.png is a frame.
AMBIGUOUS_WORD = re.compile(
    rf"{FLOW_WORD.pattern}|(mb|noc|seg|label|instance|normal|valid|invalid|alpha|conf|confidence|vi[sz])s?"
)
QUALIFIER_WORD = re.compile(
    r"optical|ground|true|pred|other|hd|k|maps?|fwd?|bwd?|forward|backward|into|future|past|left|right"
)
MAX_SAMPLED_TEMPLATES = 16
MAX_MASK_LEVELS = 4
PNG_16_BIT_RGB = b"\x10\x02"  # bit depth and color type, at offset 24


def _is_marker(word: str) -> bool:
    return bool(ANNOTATION_WORD.fullmatch(word) or AMBIGUOUS_WORD.fullmatch(word))


def _split_words_after_number(stem: str) -> list[str]:
    return split_words(re.sub(r"^\D*", "", stem))


def has_annotation_suffix(stem: str) -> bool:
    """Return whether a word after the first number marks `stem` as an annotation, as in frame_01_mask."""
    return any(map(ANNOTATION_WORD.fullmatch, _split_words_after_number(stem)))


def list_frames(directory: Path) -> dict[str, Path]:
    """Return the images of `directory` by stem, without those whose names mark them as annotations."""
    images = list_files_by_stem(directory)
    words = {stem: split_words(stem) for stem in images}
    if not words:
        return {}
    common_words = set.intersection(*map(set, words.values()))
    markers = set(
        filter(_is_marker, {word for stem_words in words.values() for word in stem_words} - common_words)
    )
    frame_words = {
        word for stem_words in words.values() if markers.isdisjoint(stem_words) for word in stem_words
    } | common_words

    def is_annotation(stem: str) -> bool:
        stem_markers = markers.intersection(words[stem])
        if not stem_markers:
            return False
        words_after_number = _split_words_after_number(stem)
        if any(ANNOTATION_WORD.fullmatch(word) or word in words_after_number for word in stem_markers):
            return True
        return all(QUALIFIER_WORD.fullmatch(word) for word in set(words[stem]) - markers - frame_words)

    return {stem: path for stem, path in images.items() if not is_annotation(stem)}


def exclude_annotations_by_content(frames: Mapping[str, Path]) -> dict[str, Path]:
    """Return `frames` without KITTI flow images and masks, judged by three files of each name template."""
    groups = group_names(parse_names(list(frames)), lambda name: name.template)
    if len(groups) > MAX_SAMPLED_TEMPLATES:
        return dict(frames)
    flows, masks = set(), set()
    for group in groups:
        stems = [name.stem for name in group]
        samples = [frames[stem] for stem in {stems[0], stems[len(stems) // 2], stems[-1]}]
        if all(map(is_kitti_flow, samples)):
            flows.update(stems)
        elif len(groups) > 1 and len(stems) > 1 and all(map(_is_mask, samples)):
            masks.update(stems)
    # Synthetic frames have few levels too, so a mask needs other images beside it.
    excluded = flows | masks if len(flows | masks) < len(frames) else flows
    return {stem: path for stem, path in frames.items() if stem not in excluded}


def is_kitti_flow(path: Path) -> bool:
    """Return whether `path` is a 16-bit RGB PNG whose third channel is a validity mask."""
    try:
        if read_bytes(path, 26)[24:26] != PNG_16_BIT_RGB:
            return False
        return bool(decode_image(path, cv2.IMREAD_UNCHANGED)[..., 2].max() == 1)
    except InputError:
        return False  # The file is reported if its pair is read.


def _is_mask(path: Path) -> bool:
    try:
        return len(np.unique(decode_image(path, cv2.IMREAD_UNCHANGED))) <= MAX_MASK_LEVELS
    except InputError:
        return False


def is_annotation_directory(name: str) -> bool:
    """Return whether a directory's `name` says that it holds annotations, as masks or flow_occ does."""
    words = [word for word in split_words(name) if not QUALIFIER_WORD.fullmatch(word)]
    return bool(words) and all(map(_is_marker, words))


def is_flow_directory(name: str) -> bool:
    """Return whether a directory's `name` says that it holds flow or ground truth."""
    return is_annotation_directory(name) and any(map(FLOW_WORD.fullmatch, split_words(name)))
