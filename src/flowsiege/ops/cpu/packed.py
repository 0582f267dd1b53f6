"""oneDNN's convolutions, with the weights rearranged for it once.

PyTorch rearranges them at every call, which for a deep layer costs more than the arithmetic. These
are the operators that `torch.compile` uses for frozen weights.
"""

from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from flowsiege.ops.geometry import Geometry, Pair

Kernel = Callable[[Tensor, Tensor | None], Tensor]  # (channels-last input, bias) -> output


def create_direct_kernel(
    weight: Tensor, geometry: Geometry, output_padding: Pair = (0, 0), groups: int = 1
) -> Kernel:
    """Return oneDNN's convolution.

    Args:
        weight: The constant weight of the convolution.
        geometry: Its hyperparameters.
        output_padding: Additional output rows and columns; nonzero only if transposed.
        groups: As for `F.conv2d`.
    """
    settings = geometry.padding, geometry.stride, geometry.dilation, groups
    weight = weight.contiguous(memory_format=torch.channels_last)
    packed = _cache_by_shape(
        lambda shape: torch.ops.mkldnn._reorder_convolution_weight(weight, *settings, shape)
    )
    run = torch.ops.mkldnn._convolution_pointwise
    return lambda x, bias: run(x, packed(x.shape), bias, *settings, "none", [], "")


def create_transposed_kernel(weight: Tensor, geometry: Geometry, output_padding: Pair) -> Kernel:
    """Return oneDNN's transposed convolution.

    Args:
        weight: The constant weight of the convolution.
        geometry: Its hyperparameters.
        output_padding: Additional output rows and columns; nonzero only if transposed.
    """
    settings = geometry.padding, output_padding, geometry.stride, geometry.dilation, 1
    pack = torch.ops.mkldnn._reorder_convolution_transpose_weight
    weight = weight.contiguous()
    packed = _cache_by_shape(lambda shape: pack(weight, *settings, shape))
    run = torch.ops.mkldnn._convolution_transpose_pointwise
    return lambda x, bias: run(x, packed(x.shape), bias, *settings, "none", [], "")


def _cache_by_shape(pack: Callable[[torch.Size], Tensor]) -> Callable[[torch.Size], Tensor]:
    """The best layout depends on the input's size, and converting between two is very slow. Keep each."""
    layouts: dict[bytes, Tensor] = {}

    @lru_cache(maxsize=4096)
    def get_packed_weight(shape: torch.Size) -> Tensor:
        weight = pack(shape)
        layout = torch.ops.mkldnn._get_mkldnn_serialized_md(weight).numpy().tobytes()
        return layouts.setdefault(layout, weight)

    return get_packed_weight
