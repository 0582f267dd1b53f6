"""The processes that torchrun starts, and their collective operations."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from flowsiege._utils.devices import select_device

TIMEOUT = timedelta(days=1)  # ranks above 0 wait while rank 0 validates and evaluates


@dataclass(frozen=True)
class DistributedContext:
    """This process's position in its process group.

    Attributes:
        device: This process's.
        rank: Its index.
        world_size: The count of processes.
    """

    device: torch.device
    rank: int = 0
    world_size: int = 1

    def average_tensor(self, values: Tensor) -> Tensor:
        """Return the differentiable mean of `values` over all processes."""
        return _AllReduceSum.apply(values) / self.world_size if self.world_size > 1 else values

    def broadcast_bytes(self, content: bytes) -> bytes:
        """Return the `content` of rank 0 on every rank. It must not be empty on any."""
        if self.world_size == 1:
            return content
        buffer = torch.frombuffer(bytearray(content), dtype=torch.uint8).to(self.device)
        length = torch.tensor(len(buffer), device=self.device)
        dist.broadcast(length, 0)
        if self.rank > 0:
            buffer = buffer.new_empty(int(length))
        dist.broadcast(buffer, 0)
        return buffer.cpu().numpy().tobytes()

    def wrap_module(self, module: nn.Module) -> nn.Module:
        """Return `module` in DDP, with its batch norm synchronized in place; in one process, unchanged."""
        if self.world_size == 1:
            return module
        for submodule in module.modules():
            if type(submodule) is nn.BatchNorm2d:
                submodule.__class__ = _SyncBatchNorm
        return nn.parallel.DistributedDataParallel(module, find_unused_parameters=True)


@contextmanager
def join_process_group(device_name: str | None) -> Iterator[DistributedContext]:
    """Join torchrun's other processes, if any. If `device_name` selects a GPU, each gets its own."""
    device = select_device(device_name)
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or "RANK" not in os.environ:
        yield DistributedContext(device)
        return
    if device.type == "cuda":
        device = select_device(f"cuda:{os.environ.get('LOCAL_RANK', '0')}")
        torch.cuda.set_device(device)
    owns_group = not dist.is_initialized()
    if owns_group:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=TIMEOUT)
    try:
        yield DistributedContext(device, dist.get_rank(), dist.get_world_size())
    finally:
        if owns_group:
            dist.destroy_process_group()


class _AllReduceSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _AllReduceSum.apply(gradient)


class _SyncBatchNorm(nn.BatchNorm2d):
    """Batch norm over all processes' equal batches. `nn.SyncBatchNorm` raises on a CPU."""

    running_mean: Tensor
    running_var: Tensor

    def forward(self, features: Tensor) -> Tensor:
        if not self.training:
            return super().forward(features)
        world_size = dist.get_world_size()
        mean = _AllReduceSum.apply(features.float().mean((0, 2, 3))) / world_size
        centered = features - mean[:, None, None]
        variance = _AllReduceSum.apply(centered.square().mean((0, 2, 3))) / world_size
        count = world_size * features[:, 0].numel()
        self.running_mean.lerp_(mean.detach(), self.momentum or 0)
        self.running_var.lerp_(variance.detach() * count / max(1, count - 1), self.momentum or 0)
        gain = self.weight * (variance + self.eps).rsqrt()
        return torch.addcmul(self.bias[:, None, None], centered, gain[:, None, None]).to(features.dtype)
