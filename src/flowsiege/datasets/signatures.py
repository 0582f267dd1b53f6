"""Signatures of decoded frames, which survive re-encoding and resizing, and the rule that compares them."""

import base64
import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Self

import cv2
import numpy as np
from torch import Tensor

THUMBNAIL_SIDE = 16
DIGEST_ROW_STEP = 4  # hashing every row would dominate the time of a signature
LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)  # ITU-R BT.601
MIN_CONTRAST = 0.1 / 255  # standard deviation of a thumbnail's luma, below which the frame is uniform

# Differences between thumbnails are in levels, of which a thumbnail's standard deviation has this many.
LEVELS_PER_DEVIATION = 32
MAX_RMS_DIFFERENCE = 6.0
MAX_NOISE_PEAK = 12  # the largest difference in one cell that lossy compression of real frames causes
MAX_PEAK_TO_RMS = 5.5  # compression noise is spread over the frame, whereas a moving object is local
MIN_MOTION = 1.0  # below this, the frames of a pair differ by noise only
MAX_MOTION_FRACTION = 0.75
MAX_MOTION_FRACTION_IN_SEQUENCE = 0.4

MAX_RECORDED_THUMBNAILS = 20_000  # 7 MB; further frames are recorded by their digests alone
ENCODED_SIGNATURE = re.compile(r"([0-9a-f]{16}):([0-9a-f]{8}):([A-Za-z0-9+/]{342}==)?:(\d+\.\d\d)")


class Match(IntEnum):
    """How a frame relates to the frames of a `FrameIndex`."""

    NONE = 0
    SIMILAR = 1  # from another sequence, and equal up to compression noise: a copy, or a static scene
    COPY = 2


@dataclass(frozen=True, slots=True)
class FrameSignature:
    """The identity of one frame of a pair.

    Attributes:
        digest: A hash of the exact pixel values of every fourth row.
        sequence: A hash that identifies the video or the numbered image files that the frame belongs to.
        thumbnail: The standardized luma as 16x16 int8 levels; empty for a uniform frame.
        motion: The RMS difference in levels from the thumbnail of the pair's other frame.
    """

    digest: str
    sequence: str
    thumbnail: bytes
    motion: float = 0.0

    def encode(self) -> str:
        """Return ASCII text without whitespace."""
        return f"{self.digest}:{self.sequence}:{base64.b64encode(self.thumbnail).decode()}:{self.motion:.2f}"

    @classmethod
    def decode(cls, text: str) -> Self | None:
        """Invert `encode`; return None for `text` of another format."""
        match = ENCODED_SIGNATURE.fullmatch(text)
        if match is None:
            return None
        return cls(match[1], match[2], base64.b64decode(match[3] or ""), float(match[4]))

    def get_levels(self) -> np.ndarray:
        """Return the thumbnail as (256,) float32."""
        return np.frombuffer(self.thumbnail, np.int8).astype(np.float32)


def compute_signature(frame: Tensor, sequence: str) -> FrameSignature:
    """Return the signature of a (3,H,W) RGB `frame` in [0,1] on the CPU; `sequence` is 8 hex digits."""
    planes = frame.contiguous().numpy()
    digest = hashlib.sha256(planes[:, ::DIGEST_ROW_STEP].tobytes()).hexdigest()[:16]
    luma = np.einsum("c,chw->hw", LUMA_WEIGHTS, planes)
    cells = cv2.resize(luma, (THUMBNAIL_SIDE, THUMBNAIL_SIDE), interpolation=cv2.INTER_AREA)
    if cells.std() < MIN_CONTRAST:
        return FrameSignature(digest, sequence, b"")
    levels = (cells - cells.mean()) / cells.std() * LEVELS_PER_DEVIATION
    return FrameSignature(digest, sequence, levels.round().clip(-127, 127).astype(np.int8).tobytes())


def add_motion(first: FrameSignature, second: FrameSignature) -> list[FrameSignature]:
    """Return the signatures `first` and `second` of a pair's frames with their `motion`.

    Uniform frames are omitted, because unrelated videos share them, as in a fade to black.
    """
    signatures = [signature for signature in (first, second) if signature.thumbnail]
    if len(signatures) < 2:
        return signatures
    motion = round(float(np.sqrt(np.square(first.get_levels() - second.get_levels()).mean())), 2)
    return [replace(signature, motion=motion) for signature in signatures]


def encode_record(signatures: Iterable[FrameSignature]) -> frozenset[str]:
    """Return a training record, in which at most `MAX_RECORDED_THUMBNAILS` `signatures` keep a thumbnail."""
    ordered = sorted(set(signatures), key=FrameSignature.encode)
    complete = ordered[:MAX_RECORDED_THUMBNAILS]
    reduced = [replace(signature, thumbnail=b"") for signature in ordered[MAX_RECORDED_THUMBNAILS:]]
    return frozenset(signature.encode() for signature in complete + reduced)


class FrameIndex:
    """Finds copies of a frame among `signatures`. Memory and query time are linear in their number.

    Frames of a static camera differ less than a frame and its re-encoded copy, so no fixed threshold
    separates the two. A frame is a copy of another if it is closer to that one than either is to its
    neighbor in time. Without motion, frames of one sequence are distinct unless their digests are equal.
    """

    def __init__(self, signatures: Iterable[FrameSignature]):
        distinct = set(signatures)
        indexed = [signature for signature in distinct if signature.thumbnail]
        self._digests = {signature.digest for signature in distinct}
        self._sequences = np.array([signature.sequence for signature in indexed], str)
        self._motions = np.array([signature.motion for signature in indexed])
        thumbnails = np.frombuffer(b"".join(signature.thumbnail for signature in indexed), np.int8)
        self._levels = thumbnails.reshape(-1, THUMBNAIL_SIDE**2).astype(np.float32)
        self._squared_norms = np.einsum("nc,nc->n", self._levels, self._levels)

    def match_pair(self, signatures: Iterable[FrameSignature]) -> Match:
        """Return the closest relation that one of a pair's `signatures` has to an indexed frame."""
        return max(map(self._match_frame, signatures), default=Match.NONE)

    def _match_frame(self, signature: FrameSignature) -> Match:
        if signature.digest in self._digests:
            return Match.COPY
        levels = signature.get_levels()
        # These are integers below 2**24, so float32 is exact in any order of summation.
        squared_distances = self._squared_norms + levels @ levels - 2 * (self._levels @ levels)
        candidates = np.flatnonzero(squared_distances <= MAX_RMS_DIFFERENCE**2 * levels.size)
        rms = np.sqrt(squared_distances[candidates] / levels.size)
        peak = np.abs(self._levels[candidates] - levels).max(axis=1)
        motion = np.minimum(self._motions[candidates], signature.motion)
        in_sequence = self._sequences[candidates] == signature.sequence

        max_rms = motion * np.where(in_sequence, MAX_MOTION_FRACTION_IN_SEQUENCE, MAX_MOTION_FRACTION)
        max_peak = np.maximum(MAX_NOISE_PEAK, MAX_PEAK_TO_RMS * rms)
        if np.any((motion >= MIN_MOTION) & (rms <= max_rms) & (peak <= max_peak)):
            return Match.COPY
        if np.any(~in_sequence & (peak <= MAX_NOISE_PEAK)):
            return Match.SIMILAR
        return Match.NONE
