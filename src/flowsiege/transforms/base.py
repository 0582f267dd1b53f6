"""The contract of a transform."""

from collections.abc import Callable, Iterable
from typing import cast

import numpy as np
from torch import Tensor, nn

from flowsiege.errors import InputError
from flowsiege.structures.batch import Batch

Parameters = dict[str, Tensor]


class Transform(nn.Module):
    """A differentiable change of the colors of patches or frames, with its randomness drawn ahead."""

    def sample_parameters(self, generator: np.random.Generator, batch: Batch) -> Parameters:
        """Return the random values for one pair, as CPU tensors with a leading axis of length 1.

        Args:
            generator: The only source of randomness.
            batch: The one pair.
        """
        return {}

    def forward(self, images: Tensor, parameters: Parameters) -> Tensor:
        """Return the changed images, without randomness and without reading a value to the host.

        Args:
            images: (N,3,H,W) RGB in [0,1]. Both frames of a pair get the same `parameters`.
            parameters: What `sample_parameters` returned, concatenated over the N samples.
        """
        raise NotImplementedError


TransformLike = Transform | Callable[[Tensor], Tensor]


def list_transforms(transforms: Iterable[TransformLike] | TransformLike) -> list[TransformLike]:
    """Return `transforms`, which may also be a single one, as a list."""
    if callable(transforms) and not isinstance(transforms, nn.ModuleList):
        return [transforms]
    return list(cast(Iterable[TransformLike], transforms))


class Compose(Transform):
    """Several transforms in a row.

    Args:
        transforms: Each is a `Transform`, or a deterministic function from images to images.
        prefix: Keeps the names of their parameters apart from others in the same dictionary.
    """

    def __init__(self, transforms: Iterable[TransformLike] = (), prefix: str = "transform"):
        super().__init__()
        self.stages = nn.ModuleList(
            t if isinstance(t, Transform) else _Function(t) for t in list_transforms(transforms)
        )
        self.prefix = prefix

    def __len__(self) -> int:
        return len(self.stages)

    def sample_parameters(self, generator: np.random.Generator, batch: Batch) -> Parameters:
        return {
            f"{self.prefix}.{index}.{name}": value
            for index, stage in enumerate(self.stages)
            if isinstance(stage, Transform)
            for name, value in stage.sample_parameters(generator, batch).items()
        }

    def forward(self, images: Tensor, parameters: Parameters) -> Tensor:
        for index, stage in enumerate(self.stages):
            prefix, shape = f"{self.prefix}.{index}.", images.shape
            own = {name.removeprefix(prefix): v for name, v in parameters.items() if name.startswith(prefix)}
            images = stage(images, own)
            if not isinstance(images, Tensor) or images.shape != shape:
                raise InputError(f"A transform must return a tensor of its input's shape, {tuple(shape)}.")
        return images


class _Function(Transform):
    def __init__(self, function: Callable[[Tensor], Tensor]):
        super().__init__()
        self.function = function

    def forward(self, images: Tensor, parameters: Parameters) -> Tensor:
        return self.function(images)
