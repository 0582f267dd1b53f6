"""What every public attack does around its own work."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from flowsiege._utils.custom_code import is_built_in
from flowsiege._utils.module_state import replace_inference_tensors
from flowsiege._utils.torch_modes import use_default_modes
from flowsiege.attacks.optimization import StepCallback, StepResult
from flowsiege.backends.base import CachedForward
from flowsiege.backends.dispatch import cache_forward
from flowsiege.datasets.discovery import open_data
from flowsiege.datasets.prefetch import prefetch_items
from flowsiege.datasets.sampling import RandomCropSampler
from flowsiege.datasets.transformed import TransformedDataset
from flowsiege.models.base import FlowModel
from flowsiege.models.foreign import as_flow_model, use_evaluation_mode
from flowsiege.ops.cpu.frozen import assume_constant_weights
from flowsiege.structures.batch import Batch

DEFAULT_CROP = (320, 512)


@contextmanager
def prepare_model(model: nn.Module) -> Iterator[FlowModel]:
    """Yield `model` in evaluation mode, outside the caller's autocast and inference mode, temporarily."""
    with use_default_modes():
        network = as_flow_model(model)
        with (
            replace_inference_tensors(network),
            use_evaluation_mode(network),
            assume_constant_weights() if is_built_in(network) else nullcontext(),
        ):
            yield network


def get_device(model: nn.Module, data: TransformedDataset) -> torch.device:
    """Return the device of the weights of `model` or, if it has none, of the frames of `data`."""
    tensors = [*model.parameters(), *model.buffers()]
    return tensors[0].device if tensors else data.read(0).frame1.device


def open_training_set(data: Any) -> TransformedDataset:
    """Return `data`, which is anything that `open_data` takes, as a training set."""
    return (
        data if isinstance(data, TransformedDataset) else TransformedDataset(open_data(data, training=True))
    )


def iterate_batches(
    model: FlowModel,
    samplers: Sequence[RandomCropSampler],
    steps: range,
    steps_per_pair: int,
    device: torch.device,
) -> Iterator[tuple[int, CachedForward]]:
    """Yield each step with its pairs, for `optimize`.

    Args:
        model: The attacked model.
        samplers: One for each instance; their batches are concatenated.
        steps: The indices of the steps.
        steps_per_pair: How many steps share one batch, and so one clean pass.
        device: The model's.
    """

    def sample_batch(visit: int) -> Batch:
        return Batch.concatenate_batches([sampler.sample_batch("training", visit) for sampler in samplers])

    visits = {visit: list(group) for visit, group in groupby(steps, lambda step: step // steps_per_pair)}
    for group, clean in zip(visits.values(), prefetch_items(sample_batch, visits), strict=True):
        cached = cache_forward(model, clean.to(device))
        for step in group:
            yield step, cached


class StepRecorder:
    """Collects the losses of an attack's steps.

    Args:
        callback: Gets each step's result. Without one, a gradient that gave nothing is a `RuntimeWarning`.
    """

    def __init__(self, callback: StepCallback | None):
        self.callback = callback
        self.steps: list[StepResult] = []

    def add_step(self, step: StepResult) -> None:
        """Record `step`, and pass it to the callback."""
        self.steps.append(step)
        if self.callback:
            self.callback(step)

    def collect_losses(self, instances: Tensor | slice = slice(None)) -> Tensor | None:
        """Return the (steps,K) losses, or None without a step. `instances` selects the gradients to check."""
        if not self.steps:
            return None
        gradients = torch.stack([step.max_gradients for step in self.steps])[:, instances]
        if not self.callback and not bool(gradients.isfinite().all() & gradients.any(0).all()):
            message = "The gradient was zero in every step, or not finite: this attack shows no robustness."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return torch.stack([step.losses for step in self.steps])
