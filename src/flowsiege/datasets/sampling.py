"""The crops that an attack is trained on, each a pure function of the seed and a key."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from flowsiege._utils.seeding import create_generator
from flowsiege.datasets.layouts.listing import MAX_NAMED
from flowsiege.datasets.signatures import encode_record
from flowsiege.datasets.splits import MAX_DECODED_PAIRS
from flowsiege.datasets.transformed import DrawLog, Size, TransformedDataset
from flowsiege.datasets.transforms import center_crop, resize_batch, sample_scaled_crop
from flowsiege.structures.batch import Batch


@dataclass
class RandomCropSampler:
    """Draws batches of crops from a dataset.

    Attributes:
        pairs: The training set.
        size: Height and width of the crops. Smaller frames are upsampled.
        batch_size: Pairs per batch.
        seed: Of all draws.
        stretch: Each axis is stretched by a random factor from 1 to this.
        is_centered: Whether to crop the center, unstretched, as for an attack that is tied to a position.
        keeps_ground_truth: Whether the crops keep any ground truth.
        unreadable: Collects a message for each damaged pair that was skipped.
        draws: Collects what was drawn.
    """

    pairs: TransformedDataset
    size: Size
    batch_size: int = 1
    seed: int = 0
    stretch: float = 1.0
    is_centered: bool = False
    keeps_ground_truth: bool = False
    unreadable: set[str] = field(default_factory=set)
    draws: DrawLog = field(default_factory=DrawLog)

    def sample_pair(self, *key: str | int) -> Batch:
        """Return the uncropped pair that belongs to `key`."""
        return self.pairs.sample_pair(create_generator(self.seed, "pair", *key), self.unreadable, self.draws)

    def sample_batch(self, *key: str | int) -> Batch:
        """Return the batch of crops that belongs to `key`."""
        return Batch.concatenate_batches([self._sample_crop(*key, index) for index in range(self.batch_size)])

    def list_notes(self) -> list[str]:
        """Return what is missing from the training set, and what was skipped so far."""
        notes = [*self.pairs.pairs.notes, *sorted(self.unreadable)[:MAX_NAMED]]
        if self.draws.excluded_ids:
            notes.append(
                f"{len(self.draws.excluded_ids)} drawn training pair(s) share a frame with the evaluated "
                "data and are excluded."
            )
        return notes

    def build_training_record(self) -> frozenset[str]:
        """Return the record of the frames drawn so far, and of all frames of a small training set."""
        signatures = set(self.draws.signatures)
        if len(self.pairs) <= MAX_DECODED_PAIRS and not self.pairs.pairs.excluded_frames:
            signatures.update(self.pairs.identifier.collect_signatures())
        return encode_record(signatures)

    def state_dict(self) -> dict[str, Any]:
        """Return what was drawn and skipped so far."""
        return {"unreadable": sorted(self.unreadable), "draws": self.draws.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Add the entries of `state` to the present ones."""
        self.unreadable.update(state["unreadable"])
        self.draws.load_state_dict(state["draws"])

    def _sample_crop(self, *key: str | int) -> Batch:
        pair = self.sample_pair(*key)
        generator = create_generator(self.seed, "view", *key)
        if not self.keeps_ground_truth:
            pair = Batch(pair.frame1, pair.frame2, pair.ids)
        if self.is_centered:
            height, width = np.minimum(self.size, pair.size).tolist()
            return resize_batch(center_crop(pair, (height, width)), self.size)
        return sample_scaled_crop(pair, generator, self.size, generator.uniform(1, self.stretch, 2))
