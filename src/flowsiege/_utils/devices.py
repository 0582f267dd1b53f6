"""Device selection, float32 precision and allocator settings."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from flowsiege.errors import InputError

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
HAS_FP32_PRECISION = hasattr(torch.backends, "fp32_precision")  # since torch 2.9


def select_device(name: str | None) -> torch.device:
    """Return the device `name`; for None or `auto`, a GPU if there is one."""
    if name in (None, "auto"):
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        torch.zeros(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"Device '{name}' is not available here. Omit --device, or give 'cpu'.") from error
    return torch.device(name)


@contextmanager
def use_float32_precision(device: torch.device, *, tf32: bool) -> Iterator[None]:
    """Set the float32 precision of convolutions and matrix products, and restore the caller's on exit.

    Args:
        device: The device that computes. Only CUDA has settings to change.
        tf32: Whether to allow TF32, which rounds mantissas to 10 bits and which cuDNN uses by default.
    """
    with ExitStack() as stack:
        if device.type == "cuda":
            set_precision = _set_allow_tf32 if _uses_allow_tf32() else _set_fp32_precision
            set_precision(stack, tf32=tf32)
        yield


def _uses_allow_tf32() -> bool:
    """Return whether the `allow_tf32` flags describe the current state.

    Reading them raises once `fp32_precision` contradicts them, and `cudnn.flags` in a user's network reads
    them. So the API that the caller uses is the one to change.
    """
    if not HAS_FP32_PRECISION:
        return True
    backends: Any = torch.backends
    try:
        _ = backends.cudnn.allow_tf32, backends.cuda.matmul.allow_tf32, torch.get_float32_matmul_precision()
    except RuntimeError:
        return False
    return bool(backends.cudnn.fp32_precision == "none")


def _set_allow_tf32(stack: ExitStack, *, tf32: bool) -> None:
    backends: Any = torch.backends
    if HAS_FP32_PRECISION:  # the legacy setters also write these
        for operator in *_get_cuda_operators(), backends.mkldnn.matmul:
            stack.callback(_set_if_different, operator, "fp32_precision", operator.fp32_precision)
    _override_attribute(stack, backends.cudnn, "allow_tf32", tf32)
    if backends.cuda.matmul.allow_tf32 != tf32:
        # `allow_tf32` cannot restore the difference between "high" and "medium".
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("high" if tf32 else "highest")


def _set_fp32_precision(stack: ExitStack, *, tf32: bool) -> None:
    """Getters return inherited values. Writing from the root down overwrites only explicit values."""
    _override_attribute(stack, torch.backends, "fp32_precision", "none")
    for level in torch.backends.cudnn, *_get_cuda_operators():
        _override_attribute(stack, level, "fp32_precision", "tf32" if tf32 else "ieee")


def _get_cuda_operators() -> list[Any]:
    backends: Any = torch.backends
    return [backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul]


def _override_attribute(stack: ExitStack, owner: Any, name: str, value: str | bool) -> None:
    stack.callback(_set_if_different, owner, name, getattr(owner, name))
    _set_if_different(owner, name, value)


def _set_if_different(owner: Any, name: str, value: str | bool) -> None:
    """A write would turn an inherited value into an explicit one."""
    if getattr(owner, name) != value:
        setattr(owner, name, value)


def keep_freed_memory() -> None:
    """Let glibc reuse large blocks; by default it returns each, and every step faults them in anew."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        if not libc.mallopt(M_MMAP_THRESHOLD, 256 << 20):
            libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)  # the most that mallopt(3) promises
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
