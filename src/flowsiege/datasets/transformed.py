"""`TransformedDataset`: pairs with the crop and resize that a command applies to them."""

from collections.abc import Generator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from torch import Tensor

from flowsiege._utils.progress import track_progress
from flowsiege.datasets.identification import PairIdentifier
from flowsiege.datasets.in_memory import IndexedPairs
from flowsiege.datasets.pairs import Pairs, normalize_index, unpack_pair
from flowsiege.datasets.prefetch import prefetch_items
from flowsiege.datasets.signatures import FrameSignature
from flowsiege.datasets.transforms import center_crop, resize_batch
from flowsiege.errors import InputError
from flowsiege.structures.batch import Batch

Size = tuple[int, int]  # height and width in pixels
MAX_DRAW_ATTEMPTS = 20


@dataclass
class DrawLog:
    """The `signatures` of the sampled frames, and the `excluded_ids` of copies of evaluated pairs."""

    signatures: set[FrameSignature] = field(default_factory=set)
    excluded_ids: set[str] = field(default_factory=set)

    def state_dict(self) -> dict[str, list[str]]:
        # Copied first, because prefetching threads add to the set.
        """Return the entries as sorted lists of text."""
        encoded = sorted(signature.encode() for signature in self.signatures.copy())
        return {"signatures": encoded, "excluded_ids": sorted(self.excluded_ids)}

    def load_state_dict(self, state: dict[str, list[str]]) -> None:
        """Add the entries of `state` to the present ones."""
        self.signatures.update(filter(None, map(FrameSignature.decode, state["signatures"])))
        self.excluded_ids.update(state["excluded_ids"])


@dataclass(frozen=True)
class TransformedDataset:
    """A map-style dataset of (frame1, frame2), or with ground truth (frame1, frame2, flow, valid).

    Frames are (3,H,W) RGB in [0,1], flow is (2,H,W) in pixels, and valid is (H,W) bool, all on the CPU.

    Attributes:
        pairs: The pairs at their original size.
        crop: Height and width of the center crop.
        resize: Height and width after the crop.
        uncropped: Whether to keep the whole frame, at the scale that the resized crop has.
    """

    pairs: Pairs
    crop: Size | None = None
    resize: Size | None = None
    uncropped: bool = False

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> tuple[Tensor, ...]:
        return unpack_pair(self.read(normalize_index(index, len(self))))

    @cached_property
    def identifier(self) -> PairIdentifier:
        """Computes the signatures of the untransformed pairs."""
        return PairIdentifier(self.pairs)

    def read(self, index: int) -> Batch:
        """Return pair `index`, cropped and resized, as a batch of one."""
        return self._transform_batch(self.pairs.read(index))

    def _read_and_identify(
        self, index: int, rng: np.random.Generator | None = None
    ) -> tuple[Batch, list[FrameSignature]]:
        batch = self.pairs.read(index) if rng is None else self.pairs.read_training_pair(index, rng)
        return self._transform_batch(batch), self.identifier.compute_signatures(index, batch)

    def _transform_batch(self, batch: Batch) -> Batch:
        if not self.uncropped:
            return crop_and_resize(batch, self.crop, self.resize)
        if not self.resize:
            return batch
        ratios = np.divide(self.resize, self.crop or batch.size)
        return resize_batch(batch, tuple(np.rint(ratios * batch.size).clip(1).astype(int).tolist()))

    def sample_pair(
        self, rng: np.random.Generator, unreadable: set[str], log: DrawLog | None = None
    ) -> Batch:
        """Return a random pair that shows none of `pairs.excluded_frames`.

        Args:
            rng: The source of randomness.
            unreadable: Receives a message for each damaged pair, which is skipped so that a long run goes on.
            log: Receives the returned pair's signatures, and the ids of the excluded pairs.
        """
        failure = InputError(
            f"{MAX_DRAW_ATTEMPTS} training pairs in a row share a frame with the evaluated data. "
            "Give other frames as --train-data."
        )
        log = log or DrawLog()
        for index in rng.integers(len(self), size=MAX_DRAW_ATTEMPTS):
            try:
                batch, signatures = self._read_and_identify(int(index), rng)
            except InputError as error:
                if isinstance(self.pairs, IndexedPairs):  # an invalid item is a bug, not a damaged file
                    raise
                failure = error
                unreadable.add(f"A training pair was skipped: {error}")
                continue
            if any(frames.match_pair(signatures) for frames in self.pairs.excluded_frames):
                log.excluded_ids.update(batch.ids)
                continue
            log.signatures.update(signatures)
            return batch
        raise failure

    def stream_pairs(self, start: int = 0) -> Generator[Batch]:
        """Yield the pairs from index `start`, and memoize their signatures if those will be needed."""
        if not self.identifier.is_needed:
            return prefetch_items(self.read, range(start, len(self)))
        return prefetch_items(lambda index: self._read_and_identify(index)[0], range(start, len(self)))

    def read_sizes(self, *, quiet: bool) -> set[Size]:
        """Return the distinct frame sizes. This reads the pairs now, so that a bad file stops a run early.

        This also memoizes their signatures for the overlap check. `quiet` hides the progress.
        """
        sizes = set()
        indices = self.pairs.checked_indices
        with track_progress("Checking the pairs", len(indices), quiet=quiet or len(indices) < 100) as advance:
            for batch, _ in prefetch_items(self._read_and_identify, indices):
                sizes.add(batch.size)
                advance()
        return sizes


def crop_and_resize(batch: Batch, crop: Size | None, resize: Size | None) -> Batch:
    """Crop the center, then resize.

    Args:
        batch: The pairs.
        crop: Height and width of the crop, or None.
        resize: Height and width of the result, or None.
    """
    batch = center_crop(batch, crop) if crop else batch
    return resize_batch(batch, resize) if resize else batch
