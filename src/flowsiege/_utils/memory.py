"""Memory limits: rejecting frames before they are allocated, and reporting failed allocations."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path, PurePosixPath

import cv2
import psutil
import torch

from flowsiege.errors import InputError

# A lower bound for any network: two frames, their preprocessed copies, ground truth, flow and EPE.
MIN_BYTES_PER_PIXEL = 72
PROCESS_CGROUPS, CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# torch raises a plain RuntimeError for a failed CPU allocation, so only its message identifies it.
CPU_ALLOCATOR_MESSAGES = ("DefaultCPUAllocator", "std::bad_alloc")


def create_placeholder_frames(size: tuple[int, int], device: torch.device | str = "cpu") -> torch.Tensor:
    """Return (1,3,H,W) frames of `size` on `device` that occupy one element, for checks of their shape."""
    return torch.empty(1, device=device).expand(1, 3, *size)


def require_memory(bytes_per_pixel: float, frames: torch.Tensor, name: str) -> None:
    """Raise InputError if processing `frames` exceeds the memory limit of their device.

    Args:
        bytes_per_pixel: The peak memory per pixel of one pair; at least `MIN_BYTES_PER_PIXEL` is assumed.
        frames: (B,3,H,W). Only the shape and the device are read.
        name: What needs the memory, for the message.
    """
    count, _, height, width = frames.shape
    required = max(bytes_per_pixel, MIN_BYTES_PER_PIXEL) * count * height * width
    capacity = _get_capacity(frames.device)
    if required > capacity:
        raise InputError(
            f"{name} needs about {required / 1e9:.1f} GB for {count} pair(s) of {height}x{width}, and this "
            f"process may use {capacity / 1e9:.1f} GB of memory on {frames.device}. "
            "Give a smaller --resize or --crop (--train-crop in training)."
        )


def is_allocation_failure(error: BaseException) -> bool:
    """Return whether `error`, or an exception that caused it, reports a failed memory allocation."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    if isinstance(error, OSError) and error.errno == errno.ENOMEM:
        return True
    if isinstance(error, cv2.error) and error.code == cv2.Error.StsNoMem:
        return True
    if isinstance(error, RuntimeError) and any(message in str(error) for message in CPU_ALLOCATOR_MESSAGES):
        return True
    return error.__cause__ is not None and is_allocation_failure(error.__cause__)


@contextmanager
def report_allocation_failures() -> Iterator[None]:
    """Convert a failed allocation in torch, NumPy or OpenCV, on any device, to one InputError."""
    try:
        yield
    except Exception as error:
        if not is_allocation_failure(error):
            raise
        raise InputError(
            "The process ran out of memory. Give a smaller --resize, --crop or --batch-size, or raise its "
            "memory limit."
        ) from error


def _get_capacity(device: torch.device) -> int:
    """Return the bytes that this process may allocate on `device`."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return min([_get_physical_limit(), *_get_resource_limits()])


@cache
def _get_physical_limit() -> int:
    return min([int(psutil.virtual_memory().total), *_read_cgroup_limits()])


def _read_cgroup_limits() -> Iterator[int]:
    """Yield the limit in bytes of the process's cgroup and of each ancestor, for cgroup v1 and v2."""
    for line in _read_if_present(PROCESS_CGROUPS).splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers:
            mount, file_name = CGROUP_ROOT, "memory.max"
        elif "memory" in controllers.split(","):
            mount, file_name = CGROUP_ROOT / controllers, "memory.limit_in_bytes"
        else:
            continue
        cgroup = PurePosixPath(name.lstrip("/"))
        for ancestor in cgroup, *cgroup.parents:
            limit = _read_if_present(mount / ancestor / file_name).strip()
            if limit.isdecimal():
                yield int(limit)


def _read_if_present(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _get_resource_limits() -> Iterator[int]:
    """Yield the bytes that RLIMIT_AS and RLIMIT_DATA leave, where they are set."""
    if not psutil.LINUX:
        return
    process = psutil.Process()
    for resource, usage_field in (psutil.RLIMIT_AS, "vms"), (psutil.RLIMIT_DATA, "data"):
        soft_limit, _ = process.rlimit(resource)
        if soft_limit != psutil.RLIM_INFINITY:
            usage = min(_get_initial_usage(usage_field), getattr(process.memory_info(), usage_field))
            yield max(soft_limit - usage, 0)


@cache
def _get_initial_usage(usage_field: str) -> int:
    """Return the bytes mapped at the first check. Later usage includes freed blocks that malloc reuses."""
    return int(getattr(psutil.Process().memory_info(), usage_field))
