"""The labeled batch of each step, as a pure function of the seed and the step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from flowsiege._utils.seeding import create_generator
from flowsiege.datasets.augmentation import augment_pair
from flowsiege.datasets.scenes import generate_scene
from flowsiege.datasets.transforms import sample_scaled_crop
from flowsiege.structures.batch import Batch
from flowsiege.training.distributed import DistributedContext
from flowsiege.training.stages import Step

PairSampler = Callable[[np.random.Generator], Batch]  # returns a random pair of one dataset


@dataclass(frozen=True)
class BatchSampler:
    """Samples this process's shard of each step's batch.

    Attributes:
        seed: Of all randomness.
        uses_augmentation: Whether a dataset's pairs get RAFT's augmentations, or only a random crop.
        context: Gives the rank.
    """

    seed: int
    uses_augmentation: bool
    context: DistributedContext

    def sample_batch(self, step: Step, samplers: Sequence[PairSampler]) -> Batch:
        """Return the batch of `step`, drawn equally from `samplers`; without any, from generated scenes."""
        first_index = self.context.rank * step.batch_size
        pairs = []
        for index in range(first_index, first_index + step.batch_size):
            generator = create_generator(self.seed, "supervised", step.global_index, index)
            if samplers:
                pair = self._sample_pair(generator, step, samplers)
            else:
                pair = _generate_pair(generator, step.size)
            pairs.append(replace(pair, ids=(f"{step.global_index}/{index}",)))
        return Batch.concatenate_batches(pairs)

    def _sample_pair(
        self, generator: np.random.Generator, step: Step, samplers: Sequence[PairSampler]
    ) -> Batch:
        pair = samplers[int(generator.integers(len(samplers)))](generator)
        if self.uses_augmentation:
            return augment_pair(
                pair, generator, step.size, step.stage.log_scale_range, flip=step.stage.uses_flips
            )
        return sample_scaled_crop(pair, generator, step.size, np.ones(2))


def _generate_pair(generator: np.random.Generator, size: tuple[int, int]) -> Batch:
    """The tensors keep the scene's channels-last layout, which is also that of the networks."""
    frame1, frame2, ground_truth = (
        torch.from_numpy(array[None]).permute(0, 3, 1, 2) for array in generate_scene(generator, *size)
    )
    return Batch(frame1 / 255, frame2 / 255, (), ground_truth, torch.ones(1, *size, dtype=torch.bool))
