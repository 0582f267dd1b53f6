"""Identifying the pairs of a dataset by their files' hashes and by their memoized frame signatures."""

import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from pathlib import Path

from flowsiege._utils.progress import track_progress
from flowsiege.datasets.in_memory import IndexedPairs
from flowsiege.datasets.layouts.kitti import get_drive_frame
from flowsiege.datasets.layouts.listing import list_files
from flowsiege.datasets.pairs import FilePairs, Pairs
from flowsiege.datasets.prefetch import prefetch_items
from flowsiege.datasets.signatures import FrameSignature, add_motion, compute_signature
from flowsiege.datasets.videos import VideoPairs
from flowsiege.errors import InputError
from flowsiege.io.hashing import hash_file
from flowsiege.io.images import read_image
from flowsiege.io.memo import open_memo
from flowsiege.structures.batch import Batch

# Another release may decode a file to other pixels, or number a video's frames differently.
MEMO_NAMESPACE = f"frame-signatures-{version('flowsiege')}"
MIN_PAIRS_WITH_PROGRESS = 1000
LAST_NUMBER = re.compile(r"\d+(?=\D*$)")


def is_identifiable(pairs: Pairs) -> bool:
    """Return whether `pairs` are a user's. Generated scenes of different purposes never overlap."""
    return isinstance(pairs, FilePairs | VideoPairs | IndexedPairs)


class PairIdentifier:
    """Identifies each pair of `pairs`. It assumes that the files do not change during its lifetime."""

    def __init__(self, pairs: Pairs):
        self.pairs = pairs
        self.is_needed = False  # whether a reader of the pairs should compute their signatures on the way
        self._hash_file = cache(hash_file)
        self._find_first_files = cache(_find_first_files)

    def get_source_keys(self, index: int) -> set[Hashable]:
        """Return keys, found without decoding, that pair `index` shares with pairs of one file or view."""
        keys: set[Hashable] = set()
        if isinstance(self.pairs, FilePairs):
            pair = self.pairs.items[index]
            keys.update(map(self._hash_file, pair.files))
            keys.update(filter(None, map(get_drive_frame, (pair.first, pair.second))))
        elif isinstance(self.pairs, VideoPairs):
            keys.update(key for _, key, _ in self._locate_frames(index))
        return keys

    def compute_signatures(self, index: int, batch: Batch | None = None) -> list[FrameSignature]:
        """Return the signatures of the frames of pair `index` that are not uniform.

        Args:
            index: The pair's index in `pairs`.
            batch: The result of `pairs.read(index)`, if the caller has it; this saves decoding.
        """
        if not is_identifiable(self.pairs):
            return []
        if isinstance(self.pairs, IndexedPairs):
            return self.pairs.reader.compute_signatures(self.pairs.indices[index], batch)
        signatures = []
        for position, (path, key, sequence) in enumerate(self._locate_frames(index)):
            memo = open_memo(MEMO_NAMESPACE, path)
            signature = FrameSignature.decode(memo.get_value(key) or "")
            if signature is None:
                if batch is None and isinstance(self.pairs, VideoPairs):
                    batch = self.pairs.read(index)
                frame = read_image(path) if batch is None else (batch.frame1, batch.frame2)[position][0]
                signature = compute_signature(frame, sequence)
                memo.set_value(key, signature.encode())
            signatures.append(replace(signature, sequence=sequence))
        return add_motion(*signatures)

    def stream_signatures(
        self, indices: Sequence[int] | None = None, *, quiet: bool = True
    ) -> Iterator[list[FrameSignature]]:
        """Yield the signatures of each pair of `indices` (default: all); `quiet` hides the progress.

        An unreadable pair has none.
        """

        def compute_or_skip(index: int) -> list[FrameSignature]:
            try:
                return self.compute_signatures(index)
            except InputError:  # reported when the pair is read for training or evaluation
                return []

        if not is_identifiable(self.pairs):
            return
        indices = range(len(self.pairs)) if indices is None else indices
        quiet = quiet or len(indices) < MIN_PAIRS_WITH_PROGRESS
        with track_progress("Identifying the frames", len(indices), quiet=quiet) as advance:
            for signatures in prefetch_items(compute_or_skip, indices):
                yield signatures
                advance()

    def collect_signatures(self, *, quiet: bool = True) -> list[FrameSignature]:
        """Return the signatures of the frames of all readable pairs; `quiet` hides the progress."""
        return [signature for signatures in self.stream_signatures(quiet=quiet) for signature in signatures]

    def _locate_frames(self, index: int) -> list[tuple[Path, str, str]]:
        """Return the file, the content key and the sequence hash of both frames."""
        if isinstance(self.pairs, VideoPairs):
            video, frame_index = self.pairs.locate_pair(index)
            digest = self._hash_file(video.path)
            return [(video.path, f"{digest}/{frame_index + offset}", digest[:8]) for offset in (0, 1)]
        assert isinstance(self.pairs, FilePairs)
        pair = self.pairs.items[index]
        return [
            (path, self._hash_file(path), self._hash_sequence(path)) for path in (pair.first, pair.second)
        ]

    def _hash_sequence(self, path: Path) -> str:
        """Identify the files whose names differ in their last number only, by the content of the first."""
        first_files = self._find_first_files(path.parent)
        return self._hash_file(first_files.get(_mask_frame_number(path), path))[:8]


def _find_first_files(directory: Path) -> dict[str, Path]:
    return {_mask_frame_number(path): path for path in sorted(list_files(directory), reverse=True)}


def _mask_frame_number(path: Path) -> str:
    return LAST_NUMBER.sub("#", path.stem) + path.suffix
