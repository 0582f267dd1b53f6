"""Validating an item of a user's dataset, and converting it to float32 tensors on the CPU."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from flowsiege.errors import InputError
from flowsiege.io.flows import UNKNOWN_ABOVE
from flowsiege.structures.batch import RANGE_SLACK

ITEM_FORMS = "(frame1, frame2) or (frame1, frame2, flow[, valid])"
MAX_INTEGER_VALUES = {torch.uint8: 255, torch.uint16: 65535}


def convert_item(item: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return copies of the two (3,H,W) frames of `item`, and its (2,H,W) flow with NaN where unknown."""
    if not isinstance(item, tuple | list):
        raise InputError(f"expected a tuple {ITEM_FORMS}, got {type(item).__name__}.")
    if not 2 <= len(item) <= 4:
        raise InputError(f"expected a tuple {ITEM_FORMS}, got {len(item)} element(s).")
    frame1 = _convert_frame(item[0], "frame1")
    frame2 = _convert_frame(item[1], "frame2")
    _check_size(frame2, "frame2", frame1)
    if len(item) == 2 or item[2] is None:
        return frame1, frame2, None
    flow = _convert_flow(item[2])
    _check_size(flow, "flow", frame1)
    is_known = (flow.abs() < UNKNOWN_ABOVE).all(0)
    if len(item) == 4 and item[3] is not None:
        valid = _convert_valid(item[3])
        _check_size(valid, "valid", frame1)
        is_known &= valid
    return frame1, frame2, flow.masked_fill_(~is_known, torch.nan)


def _convert_frame(value: Any, name: str) -> Tensor:
    if isinstance(value, Image.Image):
        value = _convert_pil_image(value)
    planes = _convert_planes(value, name, channel_count=3)
    frame = _copy_as_float32(planes)
    if planes.dtype in MAX_INTEGER_VALUES:
        return frame.div_(MAX_INTEGER_VALUES[planes.dtype])
    if not planes.is_floating_point():
        raise InputError(f"{name} must be uint8, uint16 or floating point, got {planes.dtype}.")
    low, high = map(float, frame.aminmax())
    if not np.isfinite([low, high]).all():
        raise InputError(f"{name} contains NaN or infinity. Give finite values in [0,1].")
    if low < -RANGE_SLACK or high > 1 + RANGE_SLACK:
        hint = "Remove the normalization." if low < -RANGE_SLACK else "If that is 0-255, divide by 255."
        raise InputError(f"{name} must be in [0,1], but spans {low:.3g} to {high:.3g}. {hint}")
    return frame.clamp_(0, 1)


def _convert_pil_image(image: Image.Image) -> np.ndarray:
    if image.mode.startswith(("I", "F")):  # `convert` would clip these gray modes to 8 bits
        return np.stack([np.asarray(image)] * 3)
    return np.asarray(image.convert("RGB")).transpose(2, 0, 1)


def _convert_flow(value: Any) -> Tensor:
    planes = _convert_planes(value, "flow", channel_count=2)
    if not planes.dtype.is_signed or planes.is_complex():
        raise InputError(f"flow must be floating point, in pixels, got {planes.dtype}.")
    return _copy_as_float32(planes)


def _convert_valid(value: Any) -> Tensor:
    valid = _convert_array(value, "valid")
    if valid.ndim < 2 or any(length != 1 for length in valid.shape[:-2]):
        raise InputError(f"valid must have shape (H,W) or (1,H,W), got {tuple(valid.shape)}.")
    return _copy_as_float32(valid).reshape(valid.shape[-2:]) >= 0.5


def _convert_planes(value: Any, name: str, channel_count: int) -> Tensor:
    """Return a (C,H,W) tensor. Only NumPy arrays may be (H,W,C), which is their convention."""
    planes = _convert_array(value, name)
    shape = tuple(planes.shape)
    if planes.ndim == 4 and len(planes) == 1:
        planes = planes[0]
    hint = ""
    if planes.ndim == 3 and planes.numel():
        if len(planes) == channel_count:
            return planes
        if planes.shape[2] == channel_count:
            if isinstance(value, np.ndarray):
                return planes.permute(2, 0, 1)
            hint = " It is in HWC order: use .movedim(-1, -3)."
    elif planes.ndim == 4:
        hint = " Each item is one pair, not a batch."
    raise InputError(f"{name} must have shape ({channel_count},H,W), got {shape}.{hint}")


def _convert_array(value: Any, name: str) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach()
    if not isinstance(value, np.ndarray):
        raise InputError(f"{name} must be a tensor or a NumPy array, got {type(value).__name__}.")
    if value.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold real numbers, got {value.dtype}.")
    # torch rejects negative strides and foreign byte order, and warns about read-only arrays.
    return torch.from_numpy(np.array(value, value.dtype.newbyteorder("="), order="C"))


def _copy_as_float32(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", torch.float32, copy=True, memory_format=torch.contiguous_format)


def _check_size(tensor: Tensor, name: str, frame1: Tensor) -> None:
    if tensor.shape[-2:] != frame1.shape[-2:]:
        raise InputError(
            f"frame1 is {frame1.shape[-2]}x{frame1.shape[-1]}, but {name} is "
            f"{tensor.shape[-2]}x{tensor.shape[-1]}. They must have the same size."
        )
