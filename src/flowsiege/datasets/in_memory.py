"""Pairs that the caller holds in memory: a torch `Dataset`, or a list."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from threading import RLock
from typing import Any, NamedTuple, Self

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from flowsiege._utils.custom_code import convert_exceptions
from flowsiege._utils.seeding import encode_global_random_state, seed_global_generators
from flowsiege.datasets.items import ITEM_FORMS, convert_item
from flowsiege.datasets.pairs import Pairs, create_batch
from flowsiege.datasets.signatures import FrameSignature, add_motion, compute_signature
from flowsiege.errors import InputError
from flowsiege.structures.batch import Batch

Item = tuple[Tensor, Tensor, Tensor | None]

PROBED_ITEM_COUNT = 4
READS_PER_PROBE = 3
RANDOM_NOTE = (
    "The dataset draws random numbers, as random augmentation does. Each pair is evaluated on one fixed "
    "draw, and overlap between training and evaluation may be missed. Evaluate without augmentation."
)
UNREPEATABLE_NOTE = (
    "The dataset returns other content on each read, as random augmentation does. Results are not "
    "reproducible, rows are evaluated on different frames, and overlap between training and evaluation may "
    "be missed. Evaluate without augmentation."
)

# One lock for all datasets, because two of them may share a reader, as two `Subset`s do.
_READ_LOCK = RLock()


class ItemDigests(NamedTuple):
    """The SHA-256 of an item's frames, and that of its frames and flow."""

    frames: str
    content: str


class ItemReader:
    """Reads a user's `dataset` in one thread at a time, and memoizes each item's digests and signatures.

    Attributes:
        uses_global_generators: Whether reading consumes global random numbers. Reads are then seeded.
        is_repeatable: Whether equally seeded reads of an item are equal.
    """

    def __init__(self, dataset: Any):
        self.dataset = dataset
        self.uses_global_generators = False
        self.is_repeatable = True
        self._digests: dict[int, ItemDigests] = {}
        self._signatures: dict[int, list[FrameSignature]] = {}

    def read_item(self, index: int, seed: int | None = None) -> Item:
        """Return a copy of item `index`. `seed` selects its random augmentation; None is a fixed one."""
        seeding = seed_global_generators(index if seed is None else seed)
        with _READ_LOCK, seeding if self.uses_global_generators else nullcontext():
            with convert_exceptions(f"Cannot read item {index} of the dataset"):
                item = self.dataset[index]
            try:
                return convert_item(item)  # inside the lock, because a dataset may reuse its buffers
            except InputError as error:
                raise InputError(f"Item {index} of the dataset: {error}") from None

    def probe_randomness(self, indices: Sequence[int]) -> None:
        """Read the items at `indices` repeatedly, and set the attributes."""
        for index in indices:
            digests = set()
            for _ in range(READS_PER_PROBE):
                with _READ_LOCK, seed_global_generators(index):
                    state = encode_global_random_state()
                    digests.add(_hash_item(self.read_item(index)))
                    self.uses_global_generators |= state != encode_global_random_state()
            self.is_repeatable &= len(digests) == 1

    def compute_digests(self, index: int, item: Item | None = None) -> ItemDigests:
        """Return the digests of item `index`. `item` is `read_item(index)`, if the caller has it."""
        if index not in self._digests:
            self._digests.setdefault(index, _hash_item(item or self.read_item(index)))
        return self._digests[index]

    def compute_signatures(self, index: int, batch: Batch | None = None) -> list[FrameSignature]:
        """Return the signatures of the frames of item `index`, or of `batch`, which is one read of it."""
        if batch is not None:
            return self._compute_frame_signatures(batch.frame1[0], batch.frame2[0])
        if index not in self._signatures:
            self._signatures[index] = self._compute_frame_signatures(*self.read_item(index)[:2])
        return self._signatures[index]

    def _compute_frame_signatures(self, frame1: Tensor, frame2: Tensor) -> list[FrameSignature]:
        sequence = self.compute_digests(0).frames[:8]  # a dataset counts as one sequence
        return add_motion(compute_signature(frame1, sequence), compute_signature(frame2, sequence))


def _hash_item(item: Item) -> ItemDigests:
    frame1, frame2, flow = item
    digest = hashlib.sha256(ascii(tuple(frame1.shape)).encode())
    digest.update(frame1.numpy().data)
    digest.update(frame2.numpy().data)
    frames_digest = digest.hexdigest()
    if flow is not None:
        digest.update(flow.numpy().data)
    return ItemDigests(frames_digest, digest.hexdigest())


@dataclass(frozen=True)
class IndexedPairs(Pairs):
    """The items of `reader` at `indices`. A pair's id is its item's index and a hash of its frames."""

    reader: ItemReader
    indices: Sequence[int]

    def __len__(self) -> int:
        return len(self.indices)

    def read(self, index: int) -> Batch:
        item = self.reader.read_item(self.indices[index])
        return create_batch(self._build_id(index, item), *item)

    def read_training_pair(self, index: int, rng: np.random.Generator) -> Batch:
        if not self.reader.uses_global_generators:
            return self.read(index)
        item = self.reader.read_item(self.indices[index], seed=int(rng.integers(2**32)))
        return create_batch(self._build_id(index), *item)

    def select_pairs(self, chosen: slice) -> Self:
        return replace(self, indices=self.indices[chosen])

    def compute_fingerprint(self) -> str:
        digest = hashlib.sha256()
        for index in self.indices:
            digest.update(f"{index} {self.reader.compute_digests(index).content}\n".encode())
        return digest.hexdigest()

    def _build_id(self, index: int, item: Item | None = None) -> str:
        item_index = self.indices[index]
        return f"{item_index:06d}-{self.reader.compute_digests(item_index, item).frames[:8]}"


def open_in_memory(dataset: Any) -> IndexedPairs:
    """Return the pairs of `dataset`. All items of a list are validated now, and some of a `Dataset`."""
    indices = range(_count_items(dataset))
    reader = ItemReader(dataset)
    if type(dataset) in (list, tuple):
        for index in indices:
            reader.read_item(index)
    else:
        reader.probe_randomness(indices[:: max(1, len(indices) // PROBED_ITEM_COUNT)][:PROBED_ITEM_COUNT])
    pairs = IndexedPairs("in-memory pairs", reader, indices)
    if not reader.is_repeatable:
        return pairs.add_notes(UNREPEATABLE_NOTE)
    return pairs.add_notes(RANDOM_NOTE) if reader.uses_global_generators else pairs


def _count_items(dataset: Any) -> int:
    type_name = type(dataset).__name__
    if isinstance(dataset, DataLoader):
        raise InputError("The data is a DataLoader, which cannot be indexed. Give its `.dataset`.")
    if isinstance(dataset, IterableDataset):
        raise InputError(f"{type_name} is an IterableDataset, which cannot be indexed. Give `list(dataset)`.")
    if isinstance(dataset, Mapping) or not hasattr(dataset, "__getitem__"):
        raise InputError(f"The data must be a path, or a Dataset or list of {ITEM_FORMS}, got {type_name}.")
    if not hasattr(dataset, "__len__"):
        raise InputError(f"{type_name} has no __len__. Define it to return the number of pairs.")
    with convert_exceptions(f"Cannot get the length of {type_name}"):
        item_count = len(dataset)
    if not item_count:
        raise InputError(f"The dataset is empty. Give at least one item {ITEM_FORMS}.")
    return item_count
