"""Collections of frame pairs, read one at a time."""

import hashlib
import operator
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from flowsiege._utils.memory import MIN_BYTES_PER_PIXEL, create_placeholder_frames, require_memory
from flowsiege._utils.seeding import create_generator
from flowsiege.datasets.scenes import generate_scene
from flowsiege.datasets.signatures import FrameIndex
from flowsiege.errors import InputError
from flowsiege.io.flows import read_flow
from flowsiege.io.hashing import hash_file
from flowsiege.io.images import read_image, to_tensor
from flowsiege.structures.batch import Batch


@dataclass(frozen=True)
class Pairs:
    """A dataset.

    Attributes:
        name: The kind of dataset.
        notes: What was missing or excluded.
        excluded_frames: Frames that must not be trained on, and that the pairs have not been compared with
            because there are too many to decode. Each pair is compared when it is drawn.
    """

    name: str
    notes: tuple[str, ...] = field(default=(), kw_only=True)
    excluded_frames: tuple[FrameIndex, ...] = field(default=(), kw_only=True, compare=False, repr=False)

    def __len__(self) -> int:
        raise NotImplementedError

    def __getitem__(self, index: int) -> tuple[Tensor, ...]:
        return unpack_pair(self.read(normalize_index(index, len(self))))

    def read(self, index: int) -> Batch:
        """Return pair `index` as a batch of one."""
        raise NotImplementedError

    def read_training_pair(self, index: int, rng: np.random.Generator) -> Batch:
        """Return pair `index`; `rng` seeds the dataset's random augmentation, if it has any."""
        return self.read(index)

    def select_pairs(self, chosen: slice) -> Self:
        """Return the pairs whose indices are in the slice `chosen`."""
        raise NotImplementedError

    def compute_fingerprint(self) -> str:
        """Return text that depends on the pairs' ids and the whole content of their files, not on paths."""
        raise NotImplementedError

    def hash_names(self) -> list[str]:
        """Return a hash of each pair's id and file size, which is how older weights list their pairs."""
        return []

    @property
    def checked_indices(self) -> Sequence[int]:
        """The pairs to read in order to know that all can be read, and their sizes."""
        return range(len(self))

    def add_notes(self, *notes: str) -> Self:
        """Return a copy with `notes` appended."""
        return replace(self, notes=(*self.notes, *notes))


def normalize_index(index: int, length: int) -> int:
    """Return `index`, which may be negative, as an index in [0, `length`); otherwise raise IndexError."""
    index = operator.index(index)
    if not -length <= index < length:
        raise IndexError(f"Index {index} is out of range for {length} pair(s).")
    return index % length


def unpack_pair(batch: Batch) -> tuple[Tensor, ...]:
    """Return a `batch` of one as (frame1, frame2), or with ground truth as (frame1, frame2, flow, valid)."""
    tensors = batch.frame1, batch.frame2, batch.truth, batch.valid
    return tuple(tensor[0] for tensor in tensors if tensor is not None)


def create_batch(name: str, frame1: Tensor, frame2: Tensor, truth: Tensor | None = None) -> Batch:
    """Return a batch of one.

    Args:
        name: The pair's id.
        frame1: (3,H,W) RGB in [0,1].
        frame2: Likewise.
        truth: (2,H,W) ground truth in pixels, NaN where unknown.
    """
    name = os.fsencode(name).decode(errors="replace")  # a result can only store valid Unicode
    if truth is None:
        return Batch(frame1[None], frame2[None], (name,))
    valid = ~truth[0].isnan()
    return Batch(frame1[None], frame2[None], (name,), truth.nan_to_num(0)[None], valid[None])


@dataclass(frozen=True, slots=True)
class FilePair:
    """The files of one pair.

    Attributes:
        id: Unique in its dataset.
        first: The first frame.
        second: The second frame.
        truth: The ground truth, if there is any.
        truth_step: The stride at which a ground truth larger than the frames is subsampled.
    """

    id: str
    first: Path
    second: Path
    truth: Path | None = None
    truth_step: int = 1  # Spring's ground truth has twice the frames' resolution

    def read(self) -> Batch:
        """Return the pair as a batch of one."""
        frame1, frame2 = read_image(self.first), read_image(self.second)
        truth = read_flow(self.truth) if self.truth else None
        if truth is not None and truth.shape[1:] != frame1.shape[1:]:
            truth = truth[:, :: self.truth_step, :: self.truth_step]
        for path, other in (self.second, frame2), (self.truth, truth):
            if other is not None and other.shape[1:] != frame1.shape[1:]:
                raise InputError(
                    f"{self.first} is {frame1.shape[1]}x{frame1.shape[2]}, but {path} is "
                    f"{other.shape[1]}x{other.shape[2]}. They must have the same size."
                )
        return create_batch(self.id, frame1, frame2, truth)

    @property
    def files(self) -> list[Path]:
        """The frames' files, and the ground truth's."""
        return [path for path in (self.first, self.second, self.truth) if path]


@dataclass(frozen=True)
class FilePairs(Pairs):
    """Pairs whose `items` are read from image and flow files."""

    items: Sequence[FilePair]

    def __len__(self) -> int:
        return len(self.items)

    def read(self, index: int) -> Batch:
        return self.items[index].read()

    def select_pairs(self, chosen: slice) -> Self:
        return replace(self, items=self.items[chosen])

    def hash_names(self) -> list[str]:
        names = (ascii((pair.id, pair.first.stat().st_size)).encode() for pair in self.items)
        return [hashlib.sha256(name).hexdigest()[:12] for name in names]

    def compute_fingerprint(self) -> str:
        digest = hashlib.sha256()
        for pair in self.items:
            digest.update(
                ascii((pair.id, pair.truth_step, [hash_file(path) for path in pair.files])).encode()
            )
        return digest.hexdigest()


@dataclass(frozen=True)
class ScenePairs(Pairs):
    """Generated scenes of (H,W) `size`, each seeded by `purpose` and one of `indices`."""

    purpose: str
    indices: range
    size: tuple[int, int]

    def __len__(self) -> int:
        return len(self.indices)

    def read(self, index: int) -> Batch:
        require_memory(MIN_BYTES_PER_PIXEL, create_placeholder_frames(self.size), "Generating a scene")
        scene_index = self.indices[index]
        first, second, flow = generate_scene(create_generator("scene", self.purpose, scene_index), *self.size)
        truth = torch.from_numpy(flow).permute(2, 0, 1).contiguous()
        return create_batch(f"{self.purpose}-{scene_index:04d}", to_tensor(first), to_tensor(second), truth)

    def select_pairs(self, chosen: slice) -> Self:
        return replace(self, indices=self.indices[chosen])

    def compute_fingerprint(self) -> str:
        return f"{self.purpose} {self.indices} {self.size}"

    @property
    def checked_indices(self) -> Sequence[int]:
        return range(1)
