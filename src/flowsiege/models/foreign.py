"""The adapter through which a user's network is called."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, Self, get_args

import torch
from torch import Tensor, nn

from flowsiege._utils.custom_code import CustomCodeAdapter, call_with_batch_fallback, convert_exceptions
from flowsiege._utils.module_state import set_training_mode
from flowsiege.errors import InputError, create_unknown_name_error
from flowsiege.models.base import FlowModel

InputRange = Literal["0..1", "0..255", "-1..1", "imagenet"]
Channels = Literal["rgb", "bgr"]
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # mean, standard deviation


class Foreign(FlowModel, CustomCodeAdapter):
    """Adapts a user's network. The adapter takes RGB frames in [0,1], at any size.

    Args:
        module: Maps two (B,3,H,W) frames to (B,2,H,W) flow in pixels, or to a list with the final flow last.
        input_range: The values that `module` expects: `0..1`, `0..255`, `-1..1` or `imagenet`.
        channels: The channel order that it expects: `rgb` or `bgr`.
        size_multiple: Height and width are padded to a multiple of this.
        smallest_side: Height and width are padded to at least this, in pixels.
    """

    def __init__(
        self,
        module: nn.Module,
        *,
        input_range: InputRange = "0..1",
        channels: Channels = "rgb",
        size_multiple: int = 1,
        smallest_side: int = 1,
    ):
        super().__init__()
        for kind, value, choices in ("input range", input_range, InputRange), ("order", channels, Channels):
            if value not in get_args(choices):
                raise create_unknown_name_error(kind, str(value), get_args(choices))
        if size_multiple < 1:
            raise InputError(f"size_multiple must be at least 1, got {size_multiple}.")
        self.module = unpack_exported_program(module)
        self.name = type(self.module).__name__
        self.input_range, self.channels = input_range, channels
        self.size_multiple, self.smallest_side = size_multiple, smallest_side

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        set_training_mode(self.module, mode)
        return self

    def _convert_frames(self, frames: Tensor) -> Tensor:
        if self.input_range == "imagenet":
            mean, std = frames.new_tensor(IMAGENET)[..., None, None]
            frames = (frames - mean) / std
        else:
            # Always a copy, since some networks normalize their input in place.
            low, high = map(int, self.input_range.split(".."))
            frames = frames * (high - low) + low
        return frames.flip(1) if self.channels == "bgr" else frames

    def call_module(self, frame1: Tensor, frame2: Tensor) -> Any:
        """Return the module's output for (B,3,H,W) `frame1` and `frame2`, which are in its convention."""
        return self.module(frame1, frame2)

    def estimate_flow(self, frame1: Tensor, frame2: Tensor) -> Tensor:
        return call_with_batch_fallback(self._estimate_batch, frame1, frame2)[0]

    def _estimate_batch(self, frame1: Tensor, frame2: Tensor) -> list[Tensor]:
        dtypes = {weight.dtype for weight in self.parameters() if weight.is_floating_point()}
        dtype = dtypes.pop() if len(dtypes) == 1 else frame1.dtype
        with convert_exceptions(
            f"{self.name} failed on frames of {frame1.shape[-2]}x{frame1.shape[-1]}",
            "It is called with two frames; if it needs a size multiple, set size_multiple; if it needs a "
            "fixed size, give that as --crop or --resize.",
        ):
            flow = self.call_module(
                self._convert_frames(frame1).to(dtype), self._convert_frames(frame2).to(dtype)
            )
        if isinstance(flow, list | tuple) and flow:
            flow = flow[-1]
        expected = (len(frame1), 2, *frame1.shape[-2:])
        if not isinstance(flow, Tensor) or flow.shape != expected:
            actual = f"shape {tuple(flow.shape)}" if isinstance(flow, Tensor) else f"a {type(flow).__name__}"
            raise InputError(
                f"{self.name} returned {actual}, but flow must have shape {expected}: pixels, at the "
                "frames' size. If it needs a size multiple, set size_multiple; otherwise wrap it in a "
                "module that returns that."
            )
        # A copy, since the module may reuse its output buffer in the next call.
        return [flow.to(frame1.device, torch.promote_types(frame1.dtype, torch.float32), copy=True)]


def unpack_exported_program(module: Any) -> Any:
    """Return the module of `module` if it is a `torch.export.ExportedProgram`, else `module` itself."""
    return module.module() if isinstance(module, torch.export.ExportedProgram) else module


def as_flow_model(module: nn.Module) -> FlowModel:
    """Return `module` itself if it is a `FlowModel`, and otherwise in a `Foreign` with the defaults."""
    module = unpack_exported_program(module)
    if not isinstance(module, nn.Module):
        raise InputError(f"A network must be a name or an nn.Module instance, got {module!r}.")
    return module if isinstance(module, FlowModel) else Foreign(module)


@contextmanager
def use_evaluation_mode(*modules: nn.Module) -> Iterator[None]:
    """Switch `modules` to evaluation mode, and restore the mode of every submodule on exit."""
    submodules = (submodule for module in modules for submodule in module.modules())
    # A frozen TorchScript module has no `training` attribute.
    modes = {submodule: submodule.training for submodule in submodules if hasattr(submodule, "training")}
    for module in modules:
        set_training_mode(module, False)
    try:
        yield
    finally:
        for submodule, training in modes.items():
            submodule.training = training
