"""The adapter through which a user's defense is called."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from flowsiege._utils.attributes import overridable_property
from flowsiege._utils.custom_code import CustomCodeAdapter, call_with_batch_fallback, convert_exceptions
from flowsiege._utils.module_state import set_training_mode
from flowsiege._utils.plugins import activate_imports
from flowsiege.defenses.base import Preprocessing, measure_change, overrides_method
from flowsiege.errors import InputError
from flowsiege.models.base import FlowModel
from flowsiege.models.foreign import as_flow_model
from flowsiege.ops.surrogates import add_identity_gradient
from flowsiege.structures.batch import check_frames

CALL_HINT = "It is called with (B,3,H,W) RGB frames in [0,1]."


class ForeignPreprocessing(Preprocessing, CustomCodeAdapter):
    """Calls a user's module, a `Preprocessing` or not, on copies of the frames and validates each output.

    Args:
        module: Maps (B,3,H,W) RGB frames in [0,1] to frames.

    Attributes:
        straight_through: For frame 1 and frame 2, whether the backward pass is the identity (BPDA).
    """

    straight_through = (False, False)

    def __init__(self, module: nn.Module):
        super().__init__()
        self.module = module

    @overridable_property
    def name(self) -> str:
        return str(getattr(self.module, "name", type(self.module).__name__))

    @overridable_property
    def order(self) -> int | None:
        return next((submodule.order for submodule in _find_defenses(self.module) if submodule.order), None)

    def format_settings(self) -> str:
        return self.module.format_settings() if isinstance(self.module, Preprocessing) else self.name

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        set_training_mode(self.module, mode)
        return self

    def forward(self, frames: Tensor) -> Tensor:
        """Defend single `frames`. A defense that has only `pair` gets each one as both frames."""
        if overrides_method(self.module, "pair") and not overrides_method(self.module, "forward"):
            return self.pair(frames, frames)[0]
        if not any(self.straight_through):
            return call_with_batch_fallback(self._call_forward, frames)[0]
        with torch.no_grad():
            (defended,) = call_with_batch_fallback(self._call_forward, frames.detach())
        return add_identity_gradient(defended, frames)

    def pair(self, frame1: Tensor, frame2: Tensor) -> tuple[Tensor, Tensor]:
        frames = frame1, frame2
        flags = self.straight_through
        inputs = [frame.detach() if flag else frame for frame, flag in zip(frames, flags, strict=True)]
        with torch.set_grad_enabled(torch.is_grad_enabled() and not all(flags)):
            if overrides_method(self.module, "pair"):
                outputs = call_with_batch_fallback(self._call_pair, *inputs)
            else:
                outputs = call_with_batch_fallback(self._call_forward, torch.cat(inputs))[0].chunk(2)
        first, second = (
            add_identity_gradient(output, frame) if flag else output
            for output, frame, flag in zip(outputs, frames, flags, strict=True)
        )
        return first, second

    def maps(self, frames: Tensor) -> dict[str, Tensor]:
        maps = {}
        if isinstance(self.module, Preprocessing) and overrides_method(self.module, "maps"):
            activate_imports(self.module)
            with convert_exceptions(f"{self.name}.maps failed", CALL_HINT):
                returned = self.module.maps(_copy_frames(frames))
            if not isinstance(returned, Mapping):
                raise InputError(f"{self.name}.maps must return a dict, got {type(returned).__name__}.")
            maps = {name: self._validate_map(name, values, frames) for name, values in returned.items()}
        if "marked" not in maps:
            maps["marked"] = measure_change(frames, self(frames))
        return maps

    def around(self, network: FlowModel) -> FlowModel:
        """Apply the module's `around` to `network`, or else that of the defenses that it contains."""
        activate_imports(self.module)
        with convert_exceptions(f"{self.name}.around failed"):
            return _apply_around(self.module, network)

    def _call_forward(self, frames: Tensor) -> list[Tensor]:
        with convert_exceptions(self._describe_failure(frames), CALL_HINT):
            output = self.module(_copy_frames(frames))
        return [self._validate_frames(output, frames)]

    def _call_pair(self, frame1: Tensor, frame2: Tensor) -> list[Tensor]:
        assert isinstance(self.module, Preprocessing)
        activate_imports(self.module)
        with convert_exceptions(self._describe_failure(frame1), CALL_HINT):
            first, second = self.module.pair(_copy_frames(frame1), _copy_frames(frame2))
        return [self._validate_frames(first, frame1), self._validate_frames(second, frame2)]

    def _describe_failure(self, frames: Tensor) -> str:
        return f"{self.name} failed on frames of {frames.shape[-2]}x{frames.shape[-1]}"

    def _validate_frames(self, output: Any, frames: Tensor) -> Tensor:
        output = _convert_array(output)
        try:
            check_frames(frames, output)
        except InputError as error:
            raise InputError(f"{self.name} must return frames like those that it gets. {error}") from None
        return output.to(frames, copy=True)  # the module may reuse its output buffer in the next call

    def _validate_map(self, name: str, values: Any, frames: Tensor) -> Tensor:
        values = _convert_array(values)
        if isinstance(values, Tensor) and values.ndim == 3:
            values = values[:, None]
        is_image = isinstance(values, Tensor) and values.ndim == 4 and values.shape[1] in (1, 3)
        if not is_image or (name == "marked" and values.shape[2:] != frames.shape[2:]):
            actual = tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__
            expected = (len(frames), 1, *frames.shape[2:])
            raise InputError(f"{self.name}.maps()['{name}'] must have shape {expected}, got {actual}.")
        return values.to(frames).nan_to_num(0).clamp(0, 1)


def _find_defenses(module: nn.Module) -> Iterator[Preprocessing]:
    return (submodule for submodule in module.modules() if isinstance(submodule, Preprocessing))


def _apply_around(module: nn.Module, network: FlowModel) -> FlowModel:
    if isinstance(module, Preprocessing) and overrides_method(module, "around"):
        return as_flow_model(module.around(network))
    for child in module.children():
        network = _apply_around(child, network)
    return network


def _copy_frames(frames: Tensor) -> Tensor:
    """Return a copy that the module may change in place, contiguous as OpenCV requires."""
    return frames.clone(memory_format=torch.contiguous_format)


def _convert_array(value: Any) -> Any:
    return torch.from_numpy(value.copy()) if isinstance(value, np.ndarray) else value
