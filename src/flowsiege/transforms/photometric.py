"""Random changes of lighting."""

import numpy as np
import torch
from torch import Tensor

from flowsiege.structures.batch import Batch
from flowsiege.transforms.base import Parameters, Transform


class RandomLighting(Transform):
    """Multiplies by a random gain, adds a random offset, and clips to [0,1].

    Args:
        gain: The gain is uniform in 1 ± `gain`.
        offset: The offset is uniform in ± `offset`, on the scale of [0,1].
    """

    def __init__(self, gain: float = 0.2, offset: float = 0.1):
        super().__init__()
        self.gain, self.offset = gain, offset

    def sample_parameters(self, generator: np.random.Generator, batch: Batch) -> Parameters:
        gain, offset = torch.tensor(generator.uniform(-1, 1, 2), dtype=torch.float32).view(2, 1, 1, 1, 1)
        return {"gain": 1 + self.gain * gain, "offset": self.offset * offset}

    def forward(self, images: Tensor, parameters: Parameters) -> Tensor:
        return (images * parameters["gain"] + parameters["offset"]).clamp(0, 1)
