"""Ways to compute one convolution with fixed weights on a CPU. All give the same result."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from flowsiege.ops.cpu.packed import Kernel, create_direct_kernel, create_transposed_kernel
from flowsiege.ops.cpu.tiled import FOURIER_TILE, create_tiled_kernel
from flowsiege.ops.geometry import Geometry, Pair

LANES = 16  # floats in a vector register; oneDNN fills them with output channels
# Below these, the transforms of a tiled kernel cost more than they save.
MIN_TILED_PRODUCTS = 280
MIN_TILED_SIDE = 10
MIN_TILED_PIXELS = 150


def select_kernel_factory(weight: Tensor, geometry: Geometry, size: torch.Size) -> Callable[..., Kernel]:
    """Return the function that creates the fastest kernel for a convolution.

    Args:
        weight: Its weight.
        geometry: Its hyperparameters.
        size: The input's height and width.
    """
    outputs, inputs = weight.shape[1::-1] if geometry.transposed else weight.shape[:2]
    default = create_transposed_kernel if geometry.transposed else create_direct_kernel
    rows, columns = geometry.kernel
    taps = max(rows, columns)
    if inputs < LANES or geometry.dilation != (1, 1) or geometry.stride not in ((1, 1), (2, 2)):
        return default
    if 2 * outputs <= LANES:
        if geometry.stride == (1, 1):
            return create_blocked_kernel
        return create_phased_kernel if geometry.transposed else default
    # Products per value that must be transformed, and whether the input holds several tiles.
    products = rows * columns * inputs * outputs / (inputs + outputs)
    is_large = (
        min(size) >= (MIN_TILED_SIDE if taps <= 5 else 4 * MIN_TILED_SIDE)
        and size.numel() >= MIN_TILED_PIXELS
    )
    if geometry.stride == (1, 1):
        is_worthwhile = 3 <= taps <= FOURIER_TILE // 2 and products >= MIN_TILED_PRODUCTS and is_large
        return create_tiled_kernel if is_worthwhile else default
    is_foldable = not geometry.transposed and rows == columns == 5 and size.numel() >= 8 * MIN_TILED_PIXELS
    return (
        create_folded_kernel if is_foldable and products >= 3 * MIN_TILED_PRODUCTS and is_large else default
    )


def create_blocked_kernel(weight: Tensor, geometry: Geometry, output_padding: Pair) -> Kernel:
    """Return a kernel for few output channels: adjacent pixels fill the idle lanes as channels.

    Args:
        weight: The constant weight of the convolution.
        geometry: Its hyperparameters.
        output_padding: Additional output rows and columns; nonzero only if transposed.
    """
    outputs = len(weight)
    rows, columns = geometry.kernel
    padding_y, padding_x = geometry.padding
    block = LANES // outputs
    shifted = torch.cat([F.pad(weight, (n, block - 1 - n)) for n in range(block)])
    # A block more of padding on both sides covers any width; the surplus is cut off below.
    wide = Geometry((rows, columns + block - 1), (1, block), (padding_y, padding_x + block))
    inner_kernel = create_direct_kernel(shifted, wide)

    def run_kernel(x: Tensor, bias: Tensor | None) -> Tensor:
        pixels = inner_kernel(x, None if bias is None else bias.repeat(block)).permute(0, 2, 3, 1)
        pixels = pixels.reshape(*pixels.shape[:2], -1, outputs)
        return pixels[:, :, block : block + x.shape[3] + 2 * padding_x - columns + 1].permute(0, 3, 1, 2)

    return run_kernel


def create_phased_kernel(weight: Tensor, geometry: Geometry, output_padding: Pair) -> Kernel:
    """Return a transposed stride-2 kernel for few channels: a 2x2 output cell becomes channels.

    Args:
        weight: The constant weight of the convolution.
        geometry: Its hyperparameters.
        output_padding: Additional output rows and columns; nonzero only if transposed.
    """
    by_phase = _split_phases(weight).flip(2, 3).transpose(0, 1)
    rows, columns = by_phase.shape[2:]
    inner = Geometry((rows, columns), (1, 1), (rows - 1, columns - 1))
    inner_kernel = create_direct_kernel(by_phase, inner)

    def run_kernel(x: Tensor, bias: Tensor | None) -> Tensor:
        cells = inner_kernel(x, None if bias is None else bias.repeat(4)).permute(0, 2, 3, 1)
        full = cells.unflatten(3, (2, 2, -1)).transpose(2, 3).flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)
        top, left = geometry.padding
        height, width = (
            2 * (side - 1 - padding) + taps + added
            for side, padding, taps, added in zip(
                x.shape[2:], geometry.padding, geometry.kernel, output_padding, strict=True
            )
        )
        return F.pad(full, (-left, left + width - full.shape[3], -top, top + height - full.shape[2]))

    return run_kernel


def create_folded_kernel(weight: Tensor, geometry: Geometry, output_padding: Pair) -> Kernel:
    """Return a stride-2 kernel: each 2x2 input cell becomes channels of a tiled stride-1 kernel.

    Args:
        weight: The constant weight of the convolution.
        geometry: Its hyperparameters.
        output_padding: Additional output rows and columns; nonzero only if transposed.
    """
    by_phase = _split_phases(weight)
    inner_kernel = create_tiled_kernel(
        by_phase, Geometry((by_phase.shape[2], by_phase.shape[3]), (1, 1), (0, 0)), output_padding
    )

    def run_kernel(x: Tensor, bias: Tensor | None) -> Tensor:
        top, left = geometry.padding
        below, right = (
            2 * ((side + 2 * padding - taps) // 2 + cells) - side - padding
            for side, padding, taps, cells in zip(
                x.shape[2:], geometry.padding, geometry.kernel, by_phase.shape[2:], strict=True
            )
        )
        pixels = F.pad(x.permute(0, 2, 3, 1), (0, 0, left, right, top, below))
        cells = pixels.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).transpose(2, 3).flatten(3)
        return inner_kernel(cells.permute(0, 3, 1, 2), bias)

    return run_kernel


def _split_phases(weight: Tensor) -> Tensor:
    """(A,B,k,k) -> (A,4B,k/2,k/2), with a tap's index in its 2x2 cell as the slow index."""
    even = F.pad(weight, (0, weight.shape[3] % 2, 0, weight.shape[2] % 2))
    return even.unflatten(3, (-1, 2)).unflatten(2, (-1, 2)).permute(0, 3, 5, 1, 2, 4).flatten(1, 3)
