"""Detecting that a network has changed since a value was derived from it."""

from typing import Any

import torch
from torch import Tensor, nn


class NetworkSnapshot:
    """A copy of `network`'s weights, buffers, module ids, hook ids and scalar attributes."""

    def __init__(self, network: nn.Module):
        self.structure = _describe_structure(network)
        self.tensors = [tensor.detach().clone() for tensor in _list_tensors(network)]

    def matches_network(self, network: nn.Module) -> bool:
        """Return whether `network` equals the copy. This synchronizes with the device."""
        return self.structure == _describe_structure(network) and all(
            torch.equal(saved.to(current.device), current)
            for saved, current in zip(self.tensors, _list_tensors(network), strict=True)
        )


def _list_tensors(network: nn.Module) -> list[Tensor]:
    return [*network.parameters(), *network.buffers()]


def _describe_structure(network: nn.Module) -> list[Any]:
    structure: list[Any] = [tensor.dtype for tensor in _list_tensors(network)]
    for module in network.modules():
        scalars = {
            name: value
            for name, value in vars(module).items()
            if isinstance(value, int | float | str) and name != "training"
        }
        structure.append((id(module), scalars, [*module._forward_hooks, *module._forward_pre_hooks]))
    return structure
